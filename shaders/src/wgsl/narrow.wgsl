// Writes a matmul's input in f16, brought into range by a power of two: one workgroup for each row.
{% include "prelude" %}

{% include "inputs" %}

{% if norm %}
{% include "squares" %}

{% endif %}
const QUADS = {{ (columns + 31) // 32 * 8 }}u;

var<workgroup> peak: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if workgroup.y >= row_count() * {{ slots }}u {
        return;
    }
    if thread == 0u {
        atomicStore(&peak, 0u);
    }
    workgroupBarrier();
    let at = input_at(workgroup.y);
    // As integers, NaN sorts above everything.
    var sizes = vec4(0u);
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        sizes = max(sizes, bitcast<vec4<u32>>(load_gained(at, quad)) & vec4(0x7fffffffu));
    }
    atomicMax(&peak, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
{% if norm %}
    if thread < NORM_LANES {
        add_up_squares(0u, at, thread);
    }
{% endif %}
    workgroupBarrier();

    // The peak comes to just under 2^15.
    let peak_exponent = atomicLoad(&peak) >> 23u;
    let exponent = clamp(peak_exponent, 64u, 254u) - 14u;
    let row_at = workgroup.y * {{ narrowed.words // 2 }}u;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        let x = load_gained(at, quad) * bitcast<f32>((254u - exponent) << 23u);
        narrowed[row_at + quad] = vec2(pack2x16float(x.xy), pack2x16float(x.zw));
    }
    if thread == 0u {
        let scale = bitcast<f32>(exponent << 23u){{ " * scale_of_squares(0u)" if norm else "" }};
        narrowed[row_at + QUADS] = vec2(select(bitcast<u32>(scale), 0x7fc00000u, peak_exponent == 255u));
    }
}
