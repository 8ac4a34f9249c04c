// Prefill matmul in 8-bit integers. A workgroup makes TILE_ROWS x 64 results, two units of 32 columns
// at a time: it unpacks those into workgroup memory, then each thread makes THREAD_ROWS x 4.
{% include "matmul_common" %}

{% include "integers" %}
{% set thread_rows = tile_rows // 8 %}
{% set loads = (6 * tile_rows + threads - 1) // threads %}
const THREAD_ROWS = {{ thread_rows }}u;
const UNITS = {{ (columns + 31) // 32 }}u;

// [row][unit][word]
var<workgroup> input_tile: array<vec4<u32>, TILE_ROWS * 6u>;
// [unit][word][row % 4][row / 4], so that neighbouring threads read neighbouring elements.
var<workgroup> weight_tile: array<vec4<u32>, 6u * BLOCK>;

fn staged_input(row: u32, unit: u32) -> Codes {
    let at = 6u * row + 3u * unit;
    return Codes(input_tile[at], input_tile[at + 1u], bitcast<vec4<f32>>(input_tile[at + 2u]));
}

fn staged_weights(place: u32, unit: u32) -> Codes {
    let at = 3u * unit * BLOCK + place;
    return Codes(weight_tile[at], weight_tile[at + BLOCK], bitcast<vec4<f32>>(weight_tile[at + 2u * BLOCK]));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(workgroup.y);
    let part = find_part(workgroup.x, tile.expert);
    if tile.count == 0u || part.rows == 0u {
        return;
    }
    let across = thread % 16u;
    let first_row = thread / 16u * THREAD_ROWS;
    let own_row = thread / 2u;
{% for i in range(loads) %}
    let item{{ i }} = thread + {{ i }}u * THREADS;
    let input{{ i }} = operand_at(tile, item{{ i }} / 6u);
{% endfor %}
{% for r in range(thread_rows) %}
    var sums{{ r }} = vec4(0.0);
{% endfor %}

{% for source in sources %}
{% set s = loop.index0 %}
{% set add = "add_halves" if source.quantised.scale.columns == 16 else "add_unit" %}
    if part.source == {{ s }}u {
        let stored = find_row{{ s }}(part.at, min(part.start + own_row, part.rows - 1u));
        for (var first_unit = 0u; first_unit < UNITS; first_unit += 2u) {
            let own_unit = min(first_unit + thread % 2u, UNITS - 1u);
{% if source.bits == 8 %}
            var own = codes{{ s }}(load{{ s }}(stored, 2u * own_unit));
            own.high = codes{{ s }}(load{{ s }}(stored, 2u * own_unit + 1u)).low;
{% else %}
            let own = codes{{ s }}(load{{ s }}(stored, own_unit));
{% endif %}
{% for i in range(loads) %}
            let word{{ i }} = arranged[input{{ i }} + min(3u * first_unit + item{{ i }} % 6u, 3u * UNITS - 1u)];
{% endfor %}
            workgroupBarrier();
            let place = thread % 2u * 3u * BLOCK + own_row % 4u * 16u + own_row / 4u;
            weight_tile[place] = own.low;
            weight_tile[place + BLOCK] = own.high;
            weight_tile[place + 2u * BLOCK] = bitcast<vec4<u32>>(own.side);
{% for i in range(loads) %}
            if item{{ i }} < TILE_ROWS * 6u {
                input_tile[item{{ i }}] = word{{ i }};
            }
{% endfor %}
            workgroupBarrier();

            for (var unit = 0u; unit < min(2u, UNITS - first_unit) && first_row < tile.count; unit++) {
{% for c in "xyzw" %}
                let w_{{ c }} = staged_weights(across + {{ 16 * loop.index0 }}u, unit);
{% endfor %}
{% for r in range(thread_rows) %}
                let x{{ r }} = staged_input(first_row + {{ r }}u, unit);
                sums{{ r }} = vec4({% for c in "xyzw" %}{{ add }}(sums{{ r }}.{{ c }}, w_{{ c }}, x{{ r }}){{ "" if loop.last else ", " }}{% endfor %});
{% endfor %}
            }
        }
    }
{% endfor %}

    var sums = array({% for r in range(thread_rows) %}sums{{ r }}{{ "" if loop.last else ", " }}{% endfor %});
    for (var r = 0u; r < THREAD_ROWS && first_row + r < tile.count; r++) {
        var total = sums[r];
{% if norm %}
        total *= bitcast<f32>(arranged[operand_at(tile, first_row + r) + {{ arranged.scale_at }}u].x);
{% endif %}
        store_sums(result_row(tile, first_row + r), part, part.start + 4u * across + FOUR, total);
    }
}
