// The weighted sum of a row's experts, in slot order.
fn combine(row: u32, column: u32) -> f32 {
    let weights_at = row * {{ combine.routing.stride }}u + {{ combine.routing.offset + combine.slots }}u;
    var sum = 0.0;
    for (var slot = 0u; slot < {{ combine.slots }}u; slot++) {
        let pair = row * {{ combine.slots }}u + slot;
        let value = {{ combine.pairs.name }}[pair * {{ combine.pairs.stride }}u + {{ combine.pairs.offset }}u + column];
        sum = fma(bitcast<f32>({{ combine.routing.name }}[weights_at + slot]), value, sum);
    }
    return sum;
}
