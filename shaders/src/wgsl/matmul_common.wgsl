{% include "prelude" %}

{% include "formats" %}
{% include "epilogue" %}

const TILE_ROWS = {{ tile_rows }}u;
// Rows of the weights that one workgroup covers.
const BLOCK = {{ block }}u;
const FOUR = vec4(0u, 1u, 2u, 3u);

// Up to TILE_ROWS rows of the result, all of one expert. A spare tile has none.
struct Tile { expert: u32, first: u32, count: u32 }

fn find_tile(index: u32) -> Tile {
{% if groups %}
    return Tile({{ groups.name }}[4u * index], {{ groups.name }}[4u * index + 1u], {{ groups.name }}[4u * index + 2u]);
{% elif route %}
    return Tile(workgroupUniformLoad(&chosen[index]), index, 1u);
{% elif routing %}
    let row = index / {{ slots }}u;
    let expert = {{ routing.name }}[row * {{ routing.stride }}u + {{ routing.offset }}u + index % {{ slots }}u];
    return Tile(expert, index, u32(row < row_count()));
{% else %}
    let first = index * TILE_ROWS;
    return Tile(0u, first, min(TILE_ROWS, max(row_count(), first) - first));
{% endif %}
}

// The result's row for a row of the tile. Rows past the tile's count repeat its last.
fn result_row(tile: Tile, index: u32) -> u32 {
    let listed = tile.first + min(index, tile.count - 1u);
{% if groups %}
    return {{ groups.name }}[listed];
{% else %}
    return listed;
{% endif %}
}

{% if input %}
{% include "inputs" %}

{% endif %}
// Where the input of a row of the tile starts, in 16-byte words of whatever form it has.
fn operand_at(tile: Tile, index: u32) -> u32 {
    let row = result_row(tile, index) / {{ pairs_per_input }}u;
    return {{ "input_at(row)" if input else "row * %du" | format(arranged.words if arranged else narrowed.words // 4) }};
}

// The weights that a workgroup covers: `rows` rows from word `at` of a source, which are the
// stack's from `first_row`; the workgroup's own start at `start`. No rows if it has no work.
struct Part { source: u32, at: u32, first_row: u32, rows: u32, start: u32 }

{% if places %}
fn find_part(block: u32, picked: u32) -> Part {
    // A spare row's expert is any number.
    let expert = {{ places.name }}[min(picked, {{ places.last }}u)];
{% else %}
fn find_part(block: u32, expert: u32) -> Part {
{% endif %}
    // With several returns, FXC would take the result for one that differs between threads.
    var found = Part();
{% for part in parts %}
    if block - {{ part.first_block }}u < {{ part.blocks }}u && expert - {{ part.first_expert }}u < {{ part.experts }}u {
        let at = {{ part.at }}u + (expert - {{ part.first_expert }}u) * {{ part.expert_words }}u;
        found = Part({{ part.source }}u, at, {{ part.first_row }}u, {{ part.rows }}u, (block - {{ part.first_block }}u) * BLOCK);
    }
{% endfor %}
    return found;
}

// Adds four columns of `x` times four rows of weights, given as one column of `w` per column of
// `x`. Explicit fma leaves a compiler no choice of rounding, so a row's sums are the same in the
// shaders for every tile height.
fn accumulate(sums: vec4<f32>, w: mat4x4<f32>, x: vec4<f32>) -> vec4<f32> {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sums))));
}

// Stores the sums of four rows of the part, which ascend. Those of a pair are neighbours.
fn store_sums(row: u32, part: Part, rows: vec4<u32>, sums: vec4<f32>) {
{% if paired %}
    for (var i = 0u; i < 4u && rows[i] < part.rows; i += 2u) {
        store(row, (part.first_row + rows[i]) / 2u, sums[i], sums[i + 1u]);
    }
{% else %}
    for (var i = 0u; i < 4u && rows[i] < part.rows; i++) {
        store(row, part.first_row + rows[i], sums[i], 0.0);
    }
{% endif %}
}
