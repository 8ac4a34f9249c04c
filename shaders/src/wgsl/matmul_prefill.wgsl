// Prefill matmul. A workgroup makes TILE_ROWS x 64 results, 32 columns of the input at a time:
// it decodes those into workgroup memory, then each thread makes THREAD_ROWS x 4 in registers.
{% include "matmul_common" %}

{% set thread_rows = tile_rows // 8 %}
{% set loads = tile_rows // 16 %}
const THREAD_ROWS = {{ thread_rows }}u;

// [row][quad]
var<workgroup> input_tile: array<vec4<f32>, TILE_ROWS * 8u>;
// [quad][row % 4][row / 4], so that neighbouring threads read neighbouring elements.
var<workgroup> weight_tile: array<vec4<f32>, 8u * BLOCK>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(workgroup.y);
    let part = find_part(workgroup.x, tile.expert);
    if tile.count == 0u || part.rows == 0u {
        return;
    }
    let across = thread % 16u;
    let first_row = thread / 16u * THREAD_ROWS;
{% for i in range(loads) %}
    let input{{ i }} = operand_at(tile, thread / 8u + {{ 16 * i }}u);
{% if norm %}
    var squares{{ i }} = 0.0;
{% endif %}
{% endfor %}
{% for r in range(thread_rows) %}
    var sums{{ r }} = vec4(0.0);
{% endfor %}

    for (var slab = 0u; slab < {{ (columns + 31) // 32 }}u; slab++) {
        let input_quad = slab * 8u + thread % 8u;
{% for i in range(loads) %}
        let x{{ i }} = load_input(input{{ i }}, input_quad);
{% if norm %}
        squares{{ i }} = add_squares(squares{{ i }}, x{{ i }});
{% endif %}
        input_tile[thread + {{ i }}u * THREADS] = x{{ i }}{{ " * load_gain(input_quad)" if norm else "" }};
{% endfor %}
{% for source in sources %}
{% set s = loop.index0 %}
{% set chunks = 8 // source.quads %}
        if part.source == {{ s }}u {
            for (var item = thread; item < BLOCK * {{ chunks }}u; item += THREADS) {
                let row = item / {{ chunks }}u;
                let stored = find_row{{ s }}(part.at, min(part.start + row, part.rows - 1u));
                let chunk = load{{ s }}(stored, slab * {{ chunks }}u + item % {{ chunks }}u);
                let place = item % {{ chunks }}u * {{ source.quads }}u * BLOCK + row % 4u * 16u + row / 4u;
{% for q in range(source.quads) %}
                weight_tile[place + {{ q }}u * BLOCK] = decode{{ s }}(chunk, {{ q }}u);
{% endfor %}
            }
        }
{% endfor %}
        workgroupBarrier();

        if first_row < tile.count {
            for (var quad = 0u; quad < 8u; quad++) {
                let at = quad * BLOCK + across;
                let w = transpose(mat4x4(weight_tile[at], weight_tile[at + 16u], weight_tile[at + 32u], weight_tile[at + 48u]));
{% for r in range(thread_rows) %}
                sums{{ r }} = accumulate(sums{{ r }}, w, input_tile[(first_row + {{ r }}u) * 8u + quad]);
{% endfor %}
            }
        }
        workgroupBarrier();
    }

{% if norm %}
{% for i in range(loads) %}
    input_tile[thread + {{ i }}u * THREADS] = vec4(squares{{ i }});
{% endfor %}
    workgroupBarrier();
{% endif %}
    var sums = array({% for r in range(thread_rows) %}sums{{ r }}{{ "" if loop.last else ", " }}{% endfor %});
    for (var r = 0u; r < THREAD_ROWS && first_row + r < tile.count; r++) {
        var total = sums[r];
{% if norm %}
        var squares = 0.0;
        for (var quad = 0u; quad < 8u; quad++) {
            squares += input_tile[(first_row + r) * 8u + quad].x;
        }
        total *= norm_scale(squares);
{% endif %}
        store_sums(result_row(tile, first_row + r), part, part.start + 4u * across + FOUR, total);
    }
}
