// Writes a matmul's input as an ArrangedRow. A thread takes four columns, and where there is a norm,
// a row's last workgroup finds its scale.
{% include "prelude" %}

{% include "inputs" %}

{% if norm %}
{% include "squares" %}

{% endif %}
{% if arranged.has_integers %}
{% include "zip" %}

{% include "rounding" %}

{% endif %}
{% include "arranged" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if workgroup.y >= row_count() * {{ slots }}u {
        return;
    }
    let at = input_at(workgroup.y);
    let row_at = workgroup.y * {{ arranged.words }}u;
{% if norm %}
    if workgroup.x == {{ blocks }}u {
        if thread < NORM_LANES {
            add_up_squares(0u, at, thread);
        }
        workgroupBarrier();
        if thread == 0u {
            arranged[4u * (row_at + {{ arranged.scale_at }}u)] = bitcast<u32>(scale_of_squares(0u));
        }
        return;
    }
{% endif %}
    const QUADS = {{ (columns + 31) // 32 * 8 }}u;
    let quad = workgroup.x * THREADS + thread;
    let x = load_gained(at, min(quad, QUADS - 1u));
{% if arranged.has_integers %}
    let rounded = round_quad(thread, x);
{% endif %}
    if quad < QUADS {
{% if arranged.has_floats %}
        let word = 4u * (row_at + float_word(quad));
{% for c in "xyzw" %}
        arranged[word + {{ loop.index0 }}u] = bitcast<u32>(x.{{ c }});
{% endfor %}
{% endif %}
{% if arranged.has_integers %}
        arranged[4u * (row_at + integer_word(quad / 8u, quad % 8u / 4u)) + quad % 4u] = rounded.codes;
        if quad % 8u < 4u {
            arranged[4u * (row_at + integer_word(quad / 8u, 2u)) + quad % 4u] = rounded.side;
        }
{% endif %}
    }
}
