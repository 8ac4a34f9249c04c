// Prefill matmul on cooperative matrices. As in the plain one, a workgroup makes TILE_ROWS x 64
// results, 32 columns of the input at a time.
//
// The matrices hold f16, so an operand goes in as a high and a low part, which keep 21 of its bits,
// and each row of the input is first scaled into range by a power of two.
enable f16;
enable wgpu_cooperative_matrix;
// naga cannot tell that a whole workgroup returns or none of it, and this is its switch for that check.
diagnostic(off, derivative_uniformity);

{% include "matmul_common" %}

{% set loads = tile_rows // 16 %}
{% set row_tiles = tile_rows // matrix_size %}
{% set own_tiles = block // matrix_subgroups // matrix_size %}
const SIZE = {{ matrix_size }}u;
// 32 columns, and 16 bytes that keep neighbouring rows on different banks.
const STRIDE = 40u;
// The rows of the input come first, and then those of the weights.
const LOW = (TILE_ROWS + BLOCK) * STRIDE;

alias Input = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, A>;
alias Weights = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, B>;
alias Sums = coop_mat{{ matrix_size }}x{{ matrix_size }}<f32, C>;

// [high, low][row][column]
var<workgroup> operands: array<f16, 2u * LOW>;
// For each row of the input, eight threads' largest magnitudes and sums of squares.
var<workgroup> surveys: array<vec2<f32>, TILE_ROWS * 8u>;
// What a row's sums are still to be multiplied by.
var<workgroup> row_scales: array<f32, TILE_ROWS>;
var<workgroup> results: array<f32, SIZE * BLOCK>;

fn stage(row: u32, quad: u32, values: vec4<f32>) {
    // By a mask, since a compiler may take a conversion to f16 and back for no change.
    let high = bitcast<vec4<f32>>(bitcast<vec4<u32>>(values) & vec4(0xffffe000u));
    let at = row * STRIDE + 4u * quad;
{% for c in "xyzw" %}
    operands[at + {{ loop.index0 }}u] = f16(high.{{ c }});
    operands[at + LOW + {{ loop.index0 }}u] = f16(values.{{ c }} - high.{{ c }});
{% endfor %}
}

// A thread's share of the survey of a row.
fn survey(at: u32, thread: u32) -> vec2<f32> {
    var peak = vec4(0.0);
    var squares = 0.0;
    for (var quad = thread % 8u; quad < {{ (columns + 31) // 32 * 8 }}u; quad += 8u) {
        let x = load_input(at, quad);
        peak = max(peak, abs(x{{ " * load_gain(quad)" if norm else "" }}));
{% if norm %}
        squares = add_squares(squares, x);
{% endif %}
    }
    return vec2(max(max(peak.x, peak.y), max(peak.z, peak.w)), squares);
}

// Gives the power of two that brings a surveyed row just under 2^15.
fn scale_row(row: u32, thread: u32) -> f32 {
    var whole = vec2(0.0);
    for (var at = 8u * row; at < 8u * row + 8u; at++) {
        whole = vec2(max(whole.x, surveys[at].x), whole.y + surveys[at].y);
    }
    let exponent = clamp(bitcast<u32>(whole.x) >> 23u, 64u, 254u) - 14u;
    if thread % 8u == 0u {
        row_scales[row] = bitcast<f32>(exponent << 23u){{ " * norm_scale(whole.y)" if norm else "" }};
    }
    return bitcast<f32>((254u - exponent) << 23u);
}

// Stores `results`, which are those of the tile's rows from `first_row`.
fn store_results(tile: Tile, part: Part, first_row: u32, thread: u32) {
    workgroupBarrier();
    for (var at = 4u * thread; at < SIZE * BLOCK && first_row + at / BLOCK < tile.count; at += 4u * THREADS) {
        let row = first_row + at / BLOCK;
        let sums = vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
        store_sums(result_row(tile, row), part, part.start + at % BLOCK, sums * row_scales[row]);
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
{% for i in range(loads) %}
    let input{{ i }} = input_at(result_row(tile, thread / 8u + {{ 16 * i }}u));
    surveys[thread + {{ i }}u * THREADS] = survey(input{{ i }}, thread);
{% endfor %}
    workgroupBarrier();
{% for i in range(loads) %}
    let scale{{ i }} = scale_row(thread / 8u + {{ 16 * i }}u, thread);
{% endfor %}

    // A subgroup's first row of weights. If subgroups are smaller than expected, some repeat others.
    let own = subgroup % {{ matrix_subgroups }}u * {{ own_tiles }}u * SIZE;
{% for m in range(row_tiles) %}
{% for n in range(own_tiles) %}
    var sums{{ m }}_{{ n }} = Sums();
{% endfor %}
{% endfor %}
    for (var slab = 0u; slab < {{ (columns + 31) // 32 }}u; slab++) {
        let quad = slab * 8u + thread % 8u;
{% for i in range(loads) %}
        stage(thread / 8u + {{ 16 * i }}u, thread % 8u, load_input(input{{ i }}, quad){{ " * load_gain(quad)" if norm else "" }} * scale{{ i }});
{% endfor %}
{% for source in sources %}
{% set s = loop.index0 %}
{% set chunks = 8 // source.quads %}
        if part.source == {{ s }}u {
            for (var item = thread; item < BLOCK * {{ chunks }}u; item += THREADS) {
                let stored = find_row{{ s }}(part.at, min(part.start + item / {{ chunks }}u, part.rows - 1u));
                let chunk = load{{ s }}(stored, slab * {{ chunks }}u + item % {{ chunks }}u);
{% for q in range(source.quads) %}
                stage(TILE_ROWS + item / {{ chunks }}u, item % {{ chunks }}u * {{ source.quads }}u + {{ q }}u, decode{{ s }}(chunk, {{ q }}u));
{% endfor %}
            }
        }
{% endfor %}
        workgroupBarrier();

        for (var column = 0u; column < 32u; column += SIZE) {
{% for n in range(own_tiles) %}
            let high_weights{{ n }} = coopLoad<Weights>(&operands[(TILE_ROWS + own + {{ n }}u * SIZE) * STRIDE + column], STRIDE);
            let low_weights{{ n }} = coopLoad<Weights>(&operands[LOW + (TILE_ROWS + own + {{ n }}u * SIZE) * STRIDE + column], STRIDE);
{% endfor %}
{% for m in range(row_tiles) %}
            let high{{ m }} = coopLoadT<Input>(&operands[{{ m }}u * SIZE * STRIDE + column], STRIDE);
            let low{{ m }} = coopLoadT<Input>(&operands[LOW + {{ m }}u * SIZE * STRIDE + column], STRIDE);
{% for n in range(own_tiles) %}
            sums{{ m }}_{{ n }} = coopMultiplyAdd(low{{ m }}, high_weights{{ n }}, sums{{ m }}_{{ n }});
            sums{{ m }}_{{ n }} = coopMultiplyAdd(high{{ m }}, low_weights{{ n }}, sums{{ m }}_{{ n }});
            sums{{ m }}_{{ n }} = coopMultiplyAdd(high{{ m }}, high_weights{{ n }}, sums{{ m }}_{{ n }});
{% endfor %}
{% endfor %}
        }
        workgroupBarrier();
    }

{% for m in range(row_tiles) %}
{% for n in range(own_tiles) %}
    coopStoreT(sums{{ m }}_{{ n }}, &results[own + {{ n }}u * SIZE], BLOCK);
{% endfor %}
    store_results(tile, part, {{ m }}u * SIZE, thread);
{% endfor %}
}
