{# Rounding inputs to 8 bits. Eight neighbouring threads of a subgroup share a unit of 32 columns. #}
// A thread's word of the unit's codes, and for threads 0, 1 and 2 a word of its side data.
struct Rounded { codes: u32, side: u32 }

// Every thread must take part.
fn round_quad(thread: u32, x: vec4<f32>) -> Rounded {
    // As integers, NaN sorts above everything, and so it reaches the scale.
    let sizes = bitcast<vec4<u32>>(x) & vec4(0x7fffffffu);
    var peak = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), bitcast<u32>(1e-30f));
{% for distance in [1, 2, 4] %}
    peak = max(peak, subgroupShuffleXor(peak, {{ distance }}u));
{% endfor %}
    let scale = bitcast<f32>(peak) * (1.0 / 127.0);
    let codes = vec4<i32>(round(x * (127.0 / bitcast<f32>(peak))));
    var sum = (codes.x + codes.y) + (codes.z + codes.w);
    sum += subgroupShuffleXor(sum, 1u);
    sum += subgroupShuffleXor(sum, 2u);
    let second_half = subgroupShuffleXor(sum, 4u);
    let side = select(scale * f32(select(sum, second_half, thread % 8u == 2u)), scale, thread % 8u == 0u);
    let own = pack4xI8(codes);
{% if in_order %}
    return Rounded(own, bitcast<u32>(side));
{% else %}
    let other = subgroupShuffleXor(own, 1u);
    return Rounded(select(zip_bytes(own, other), zip_bytes(other >> 16u, own >> 16u), thread % 2u == 1u), bitcast<u32>(side));
{% endif %}
}
