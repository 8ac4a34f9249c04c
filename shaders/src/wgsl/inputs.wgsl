{# A matmul's input as it is stored, and its norm. #}
// Where a row of the input starts, in vec4.
fn input_at(row: u32) -> u32 {
{% if select_outputs %}
    return step_words[output_record(row) + {{ output.row }}u] * {{ input.stride // 4 }}u + {{ input.offset // 4 }}u;
{% else %}
    return row * {{ input.stride // 4 }}u + {{ input.offset // 4 }}u;
{% endif %}
}

{% if columns % 32 == 0 %}
fn load_input(at: u32, quad: u32) -> vec4<f32> { return {{ input.name }}[at + quad]; }
{% else %}
// Weights are padded to 32 columns; the input reads as 0 there.
fn load_input(at: u32, quad: u32) -> vec4<f32> {
    let inside = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4({{ columns }}u);
    return select(vec4(0.0), {{ input.name }}[at + min(quad, {{ (columns - 1) // 4 }}u)], inside);
}
{% endif %}

{% if norm %}
// The norm's weight goes on the input, and its scale on the finished dot product.
fn load_gain(quad: u32) -> vec4<f32> { return {{ norm.name }}[min(quad, {{ (columns - 1) // 4 }}u)]; }
fn load_gained(at: u32, quad: u32) -> vec4<f32> { return load_input(at, quad) * load_gain(quad); }
fn add_squares(sum: f32, x: vec4<f32>) -> f32 { return fma(x.w, x.w, fma(x.z, x.z, fma(x.y, x.y, fma(x.x, x.x, sum)))); }
fn norm_scale(squares: f32) -> f32 { return inverseSqrt(fma(squares, 1.0 / {{ columns }}.0, {{ norm.eps }})); }
{% else %}
fn load_gained(at: u32, quad: u32) -> vec4<f32> { return load_input(at, quad); }
{% endif %}
