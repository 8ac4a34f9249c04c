// Elementwise: one thread for each element.
{% include "prelude" %}

{% include "epilogue" %}

{% if combine %}
{% include "combine" %}

{% endif %}
fn source(row: u32, column: u32) -> f32 {
{% if combine %}
    return combine(row, column);
{% elif merge %}
    // Attention's splits, each brought to the largest score of them all.
    const HEAD_DIM = {{ merge.head_dim }}u;
    const SPLITS = {{ merge.splits }}u;
    const RECORD = HEAD_DIM + 4u;
    let head_at = row * {{ merge.partials.stride }}u + column / HEAD_DIM * SPLITS * RECORD;
    var largest = {{ merge.partials.name }}[head_at + HEAD_DIM];
    for (var split = 1u; split < SPLITS; split++) {
        largest = max(largest, {{ merge.partials.name }}[head_at + split * RECORD + HEAD_DIM]);
    }
    var sum = 0.0;
    var total = 0.0;
    for (var split = 0u; split < SPLITS; split++) {
        let at = head_at + split * RECORD;
        let split_total = {{ merge.partials.name }}[at + HEAD_DIM + 1u];
        // Loaded whether or not the split saw a key, so that no load waits for another.
        let value = {{ merge.partials.name }}[at + column % HEAD_DIM];
        let rescale = exp(max({{ merge.partials.name }}[at + HEAD_DIM] - largest, -100.0));
        sum = fma(select(value, 0.0, split_total == 0.0), rescale, sum);
        total = fma(split_total, rescale, total);
    }
    return sum / total;
{% else %}
    return 0.0;
{% endif %}
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < {{ epilogue.out.width }}u && id.y < row_count() * {{ slots }}u {
        store(id.y, id.x, source(id.y, id.x), 0.0);
    }
}
