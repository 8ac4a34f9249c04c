// Prefill matmul on cooperative matrices of f16. A workgroup makes TILE_ROWS x 64 results, 64 columns
// of the narrowed input at a time, while the next 64 are on their way.
enable f16;
enable wgpu_cooperative_matrix;
// naga cannot tell that a whole workgroup returns or none of it, and this is its switch for that check.
diagnostic(off, derivative_uniformity);

{% include "matmul_common" %}

{% set loads = tile_rows // 16 %}
{# The subgroups share the weights between two, and any further ones share the rows. #}
{% set across = [matrix_subgroups, 2] | min %}
{% set down = matrix_subgroups // across %}
{% set row_tiles = tile_rows // down // matrix_size %}
{% set own_tiles = block // across // matrix_size %}
const SIZE = {{ matrix_size }}u;
const UNITS = {{ (columns + 31) // 32 }}u;

alias Input = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, A>;
alias Weights = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, B>;
alias Sums = coop_mat{{ matrix_size }}x{{ matrix_size }}<f32, C>;

// 64 columns, and 16 bytes that keep neighbouring rows on different banks.
const STRIDE = 72u;

// [row][column]: the rows of the input, and then those of the weights.
var<workgroup> operands: array<f16, (TILE_ROWS + BLOCK) * STRIDE>;
// One matrix for each subgroup.
var<workgroup> results: array<f32, {{ matrix_subgroups }}u * SIZE * SIZE>;

// Eight columns.
fn stage(row: u32, word: u32, halves: vec4<u32>) {
{% for c in "xyzw" %}
    operands[row * STRIDE + 8u * word + {{ 2 * loop.index0 }}u] = f16(unpack2x16float(halves.{{ c }}).x);
    operands[row * STRIDE + 8u * word + {{ 2 * loop.index0 + 1 }}u] = f16(unpack2x16float(halves.{{ c }}).y);
{% endfor %}
}

fn halve(low: vec4<f32>, high: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}

// Past the end of a row, the input is 0.
fn load_halves(at: u32, word: u32) -> vec4<u32> {
{% if (columns + 31) // 32 % 2 %}
    return select(vec4(0u), narrowed[at + min(word, 4u * UNITS - 1u)], word < 4u * UNITS);
{% else %}
    return narrowed[at + word];
{% endif %}
}

// Stores `results`, which are each subgroup's matrix `m` down and `n` across.
fn store_results(tile: Tile, part: Part, m: u32, n: u32, thread: u32) {
    workgroupBarrier();
    for (var at = 4u * thread; at < {{ matrix_subgroups }}u * SIZE * SIZE; at += 4u * THREADS) {
        let owner = at / (SIZE * SIZE);
        let row = (m * {{ down }}u + owner / {{ across }}u) * SIZE + at / SIZE % SIZE;
        if row < tile.count {
            let scale = bitcast<f32>(narrowed[operand_at(tile, row) + 4u * UNITS].x);
            let sums = vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
            store_sums(result_row(tile, row), part, part.start + (owner % {{ across }}u * {{ own_tiles }}u + n) * SIZE + at % SIZE + FOUR, sums * scale);
        }
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let tile = find_tile(workgroup.y);
    let part = find_part(workgroup.x, tile.expert);
    if tile.count == 0u || part.rows == 0u {
        return;
    }
    // If subgroups are smaller than expected, some repeat others.
    let own = subgroup % {{ matrix_subgroups }}u;
    let weights_at = (TILE_ROWS + own % {{ across }}u * {{ own_tiles }}u * SIZE) * STRIDE;
    let inputs_at = own / {{ across }}u * SIZE * STRIDE;
{% for m in range(row_tiles) %}
{% for n in range(own_tiles) %}
    var sums{{ m }}_{{ n }} = Sums();
{% endfor %}
{% endfor %}
{% for i in range(loads) %}
    let input{{ i }} = operand_at(tile, thread / 8u + {{ 16 * i }}u);
    var halves{{ i }} = load_halves(input{{ i }}, thread % 8u);
{% endfor %}
    // A thread decodes one unit of one row of the weights.
    let weight_row = min(part.start + thread / 2u, part.rows - 1u);
{% for i in range(8 // sources | map(attribute="quads") | min) %}
    var fetched{{ i }}: Fetched;
{% endfor %}
{% macro fetch_weights(first_unit) %}
{% for source in sources %}
{% set s = loop.index0 %}
        if part.source == {{ s }}u {
{% for i in range(8 // source.quads) %}
            fetched{{ i }} = fetch{{ s }}(find_row{{ s }}(part.at, weight_row), min({{ first_unit }} + thread % 2u, UNITS - 1u) * {{ 8 // source.quads }}u + {{ i }}u);
{% endfor %}
        }
{% endfor %}
{% endmacro %}
{{ fetch_weights("0u") }}
    for (var first_unit = 0u; first_unit < UNITS; first_unit += 2u) {
{% for i in range(loads) %}
        stage(thread / 8u + {{ 16 * i }}u, thread % 8u, halves{{ i }});
{% endfor %}
{% for source in sources %}
{% set s = loop.index0 %}
        if part.source == {{ s }}u {
{% for i in range(8 // source.quads) %}
            let chunk{{ i }} = open{{ s }}(fetched{{ i }}, min(first_unit + thread % 2u, UNITS - 1u) * {{ 8 // source.quads }}u + {{ i }}u);
{% endfor %}
{% for word in range(4) %}
            stage(TILE_ROWS + thread / 2u, thread % 2u * 4u + {{ word }}u, halve({% for q in [2 * word, 2 * word + 1] %}decode{{ s }}(chunk{{ q // source.quads }}, {{ q % source.quads }}u){{ "" if loop.last else ", " }}{% endfor %}));
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
        if first_unit + 2u < UNITS {
{% for i in range(loads) %}
        {{ "if tile.count > %du " | format(16 * i) if groups and i else "" }}{
            halves{{ i }} = load_halves(input{{ i }}, 4u * first_unit + 8u + thread % 8u);
        }
{% endfor %}
{{ fetch_weights("first_unit + 2u") }}        }

        for (var column = 0u; column < 64u; column += SIZE) {
{% for n in range(own_tiles) %}
            let weights{{ n }} = coopLoad<Weights>(&operands[weights_at + {{ n }}u * SIZE * STRIDE + column], STRIDE);
{% endfor %}
{% for m in range(row_tiles) %}
            {{ "if tile.count > %du " | format(m * down * matrix_size) if groups and m else "" }}{
                let rows = coopLoadT<Input>(&operands[inputs_at + {{ m * down }}u * SIZE * STRIDE + column], STRIDE);
{% for n in range(own_tiles) %}
                sums{{ m }}_{{ n }} = coopMultiplyAdd(rows, weights{{ n }}, sums{{ m }}_{{ n }});
{% endfor %}
            }
{% endfor %}
        }
        workgroupBarrier();
    }

{% for m in range(row_tiles) %}
    if tile.count > {{ m * down * matrix_size }}u {
{% for n in range(own_tiles) %}
        coopStoreT(sums{{ m }}_{{ n }}, &results[own * SIZE * SIZE], SIZE);
        store_results(tile, part, {{ m }}u, {{ n }}u, thread);
{% endfor %}
    }
{% endfor %}
}
