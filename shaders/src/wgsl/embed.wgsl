// Embedding: one thread for each four columns of each row.
{% include "prelude" %}

{% include "formats" %}
@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let quad = id.x;
    let row = id.y;
    if row >= row_count() || 4u * quad >= {{ columns }}u {
        return;
    }
    let token = step_words[row_record(row) + {{ row.token }}u];
    var values: vec4<f32>;
{% for part in parts %}
{% set source = sources[part.source] %}
    {{ "" if loop.first else "} else " }}if token - {{ part.first_row }}u < {{ part.rows }}u {
        let stored = find_row{{ part.source }}({{ part.at }}u, token - {{ part.first_row }}u);
        values = decode{{ part.source }}(load{{ part.source }}(stored, quad / {{ source.quads }}u), quad % {{ source.quads }}u);
{% endfor %}
    } else {
        return;
    }
    for (var i = 0u; i < min(4u, {{ columns }}u - 4u * quad); i++) {
        {{ out.name }}[row * {{ out.stride }}u + {{ out.offset }}u + 4u * quad + i] = values[i];
    }
}
