// Decode matmul. LANES neighbouring threads share four rows of the weights and read consecutive
// chunks of each. A chunk is decoded once and feeds every row of the tile.
{% include "matmul_common" %}

{% include "lanes" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(workgroup.y);
    let part = find_part(workgroup.x, tile.expert);
    if tile.count == 0u || part.rows == 0u {
        return;
    }
    let lane = thread % LANES;
    let first = part.start + thread / LANES * 4u;
    let weight_rows = min(first + vec4(0u, 1u, 2u, 3u), vec4(part.rows - 1u));
{% for r in range(tile_rows) %}
    let input{{ r }} = input_at(result_row(tile, {{ r }}u));
    var sums{{ r }} = vec4(0.0);
{% if norm %}
    var squares{{ r }} = 0.0;
{% endif %}
{% endfor %}

{% for source in sources %}
{% set s = loop.index0 %}
    if part.source == {{ s }}u {
{% for c in "xyzw" %}
        let row_{{ c }} = find_row{{ s }}(part.at, weight_rows.{{ c }});
{% endfor %}
        for (var chunk = lane; chunk < {{ source.chunks }}u; chunk += LANES) {
{% for c in "xyzw" %}
            let chunk_{{ c }} = load{{ s }}(row_{{ c }}, chunk);
{% endfor %}
{% set unrolled = [unroll, source.quads] | min %}
            for (var first_quad = 0u; first_quad < {{ source.quads }}u; first_quad += {{ unrolled }}u) {
{% for q in range(unrolled) %}
                {
                    let q = first_quad + {{ q }}u;
                    let quad = chunk * {{ source.quads }}u + q;
                    let w = transpose(mat4x4({% for c in "xyzw" %}decode{{ s }}(chunk_{{ c }}, q){{ "" if loop.last else ", " }}{% endfor %}));
{% if norm %}
                    let gain = load_gain(quad);
{% endif %}
{% for r in range(tile_rows) %}
                    {{ "if tile.count > %du " | format(r) if r in guarded_rows else "" }}{
{% if norm %}
                        let x = load_input(input{{ r }}, quad);
                        squares{{ r }} = add_squares(squares{{ r }}, x);
                        sums{{ r }} = accumulate(sums{{ r }}, w, x * gain);
{% else %}
                        sums{{ r }} = accumulate(sums{{ r }}, w, load_input(input{{ r }}, quad));
{% endif %}
                    }
{% endfor %}
                }
{% endfor %}
            }
        }
    }
{% endfor %}

    var sums = array({% for r in range(tile_rows) %}sums{{ r }}{{ "" if loop.last else ", " }}{% endfor %});
{% if norm %}
    var squares = array({% for r in range(tile_rows) %}squares{{ r }}{{ "" if loop.last else ", " }}{% endfor %});
{% endif %}
    for (var r = 0u; r < tile.count; r++) {
        var total = sum_lanes(thread, sums[r]);
{% if norm %}
        total *= norm_scale(sum_lanes(thread, vec4(squares[r])).x);
{% endif %}
        if lane == 0u {
            store_sums(result_row(tile, r), part, first, total);
        }
    }
}
