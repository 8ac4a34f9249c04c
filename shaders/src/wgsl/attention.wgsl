// Paged attention, as an online softmax. A workgroup takes one split of the keys of one KV head,
// for the queries of a tile, or of a part of one: its rows times the heads of the group.
//
// A key that a row cannot see has a weight of exactly 0, and a block of such keys rescales by
// exactly 1. So a row's result does not depend on the rows that share its tile.
{% include "prelude" %}

// The positions that this launch covers.
@group(0) @binding({{ bindings | length }}) var<uniform> key_range: vec2<u32>;

{% set words = head_dim // 8 %}
{% set subsets = threads // words %}
{% set own_queries = (tile_rows * group + subsets - 1) // subsets %}
const PAGE = {{ page }}u;
const GROUP = {{ group }}u;
const SPLITS = {{ splits }}u;
const QUERIES = {{ tile_rows }}u * GROUP;
// A word is eight channels.
const WORDS = {{ words }}u;
// For the weighted sum, a thread takes one word for every SUBSETS-th query.
const SUBSETS = {{ subsets }}u;
const MASKED = -1e30;
// The odd stride keeps the queries on different banks.
const STRIDE = THREADS + 1u;

// [query][key of the block]: first scores, then their weights.
var<workgroup> scores: array<f32, QUERIES * STRIDE>;
var<workgroup> largest: array<f32, QUERIES>;
var<workgroup> rescale: array<f32, QUERIES>;

struct Word { low: vec4<f32>, high: vec4<f32> }

// 16 bytes of one head's page.
fn load_page(page: u32, head: u32, index: u32) -> vec4<u32> {
    let at = (page % {{ cache.pages_per_shard }}u * {{ heads }}u + head) * {{ cache.head_page_bytes // 16 }}u + index;
{% for shard in cache.shards %}
    {{ "" if loop.last else "if page < %du " | format(loop.index * cache.pages_per_shard) }}{
        return {{ shard }}[at];
    }
{% endfor %}
}

// The scales of four neighbouring keys; from `first` = PAGE on, of values.
fn load_scales(page: u32, head: u32, first: u32) -> vec4<f32> {
{% if cache.element == "int8" %}
    return bitcast<vec4<f32>>(load_page(page, head, PAGE * WORDS + first / 4u));
{% else %}
    return vec4(1.0);
{% endif %}
}

// A word of one head's keys and values in a page.
fn load_word(page: u32, head: u32, word: u32, scale: f32) -> Word {
{% if cache.element == "int8" %}
    let two = load_page(page, head, word / 2u);
    let codes = select(two.xy, two.zw, word % 2u == 1u);
    let low = (codes.xxxx >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    let high = (codes.yyyy >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    return Word(fma(vec4<f32>(low), vec4(scale), vec4(-128.0 * scale)), fma(vec4<f32>(high), vec4(scale), vec4(-128.0 * scale)));
{% elif cache.element == "f16" %}
    let halves = load_page(page, head, word);
    return Word(
        vec4(unpack2x16float(halves.x), unpack2x16float(halves.y)),
        vec4(unpack2x16float(halves.z), unpack2x16float(halves.w)),
    );
{% else %}
    return Word(bitcast<vec4<f32>>(load_page(page, head, 2u * word)), bitcast<vec4<f32>>(load_page(page, head, 2u * word + 1u)));
{% endif %}
}

fn add_products(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn add_score(sum: f32, query_at: u32, key: Word) -> f32 {
    return add_products(add_products(sum, {{ queries.name }}[query_at], key.low), {{ queries.name }}[query_at + 1u], key.high);
}

// A comparison keeps a NaN, which max would turn into a number.
fn weight_of(score: f32, top: f32) -> f32 {
    let below = score - top;
    return select(exp(select(below, -80.0, below < -80.0)), 0.0, score <= MASKED);
}

fn add_value(sum: Word, weight: f32, value: Word) -> Word {
    return Word(fma(vec4(weight), value.low, sum.low), fma(vec4(weight), value.high, sum.high));
}

fn is_finite(value: Word) -> bool {
    let exponent = vec4(0x7f800000u);
    return all((bitcast<vec4<u32>>(value.low) & exponent) != exponent) && all((bitcast<vec4<u32>>(value.high) & exponent) != exponent);
}

fn oldest_visible(position: u32) -> u32 {
{% if window %}
    return max(position + 1u, {{ window }}u) - {{ window }}u;
{% else %}
    return 0u;
{% endif %}
}

// Where a query's partial result lies, in vec4: its weighted values, then its largest score and
// the sum of its weights.
fn record_at(first_row: u32, first_head: u32, split: u32, query: u32) -> u32 {
    let record = (first_head + query % GROUP) * SPLITS + split;
    return (first_row + query / GROUP) * {{ partials.stride // 4 }}u + record * (2u * WORDS + 1u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if workgroup.y >= step_words[{{ header.tiles }}] {
        return;
    }
    let tile_at = step_words[{{ header.tiles_at }}] + workgroup.y * {{ tile.words }}u;
    let skipped = workgroup.x / SPLITS * {{ tile_rows }}u;
    if skipped >= step_words[tile_at + {{ tile.rows }}u] {
        return;
    }
    let first_row = step_words[tile_at + {{ tile.first_row }}u] + skipped;
    let rows = min(step_words[tile_at + {{ tile.rows }}u] - skipped, {{ tile_rows }}u);
    let position = step_words[tile_at + {{ tile.position }}u] + skipped;
    let table_at = step_words[tile_at + {{ tile.table_at }}u];
    let split = workgroup.x % SPLITS;
    let head = workgroup.z;
    let first_head = ({{ first_head }}u + head) * GROUP;
    let queries_at = first_row * {{ queries.stride // 4 }}u + {{ queries.offset // 4 }}u + first_head * 2u * WORDS;
    let live = rows * GROUP;

    // The keys that any row of the tile sees, and this split's first block of them.
    let begin = max(oldest_visible(position), key_range.x);
    let end = min(position + rows, key_range.y);
    var block = begin / THREADS + (split + SPLITS - begin / THREADS % SPLITS) % SPLITS;
    let resumes = key_range.x > 0u;
    if resumes && block * THREADS >= end {
        return;
    }

    let word = thread % WORDS;
    // Threads left over when WORDS does not divide THREADS get no live query.
    let subset = select(QUERIES, thread / WORDS, thread / WORDS < SUBSETS);
    for (var query = thread; query < live; query += THREADS) {
        largest[query] = MASKED;
        if resumes {
            largest[query] = {{ partials.name }}[record_at(first_row, first_head, split, query) + 2u * WORDS].x;
        }
    }
{% for i in range(own_queries) %}
    let query{{ i }} = subset + {{ i }}u * SUBSETS;
    var sum{{ i }} = Word();
    var total{{ i }} = 0.0;
    if resumes && query{{ i }} < live {
        let at = record_at(first_row, first_head, split, query{{ i }});
        total{{ i }} = {{ partials.name }}[at + 2u * WORDS].y;
        if total{{ i }} != 0.0 {
            sum{{ i }} = Word({{ partials.name }}[at + 2u * word], {{ partials.name }}[at + 2u * word + 1u]);
        }
    }
{% endfor %}
{% if tile_rows > 1 %}
    // A weight of 0 does not hide a value that is NaN or infinite from the rows before it. So such
    // a value counts as 0, and the rows from the first of them on become NaN at the end.
    var first_spoilt = end;
{% endif %}
    storageBarrier();
    workgroupBarrier();

    for (; block * THREADS < end; block += SPLITS) {
        // Each thread scores one key against every query.
        let key = block * THREADS + thread;
{% for query in range(tile_rows * group) %}
        var score{{ query }} = 0.0;
{% endfor %}
        if key >= begin && key < end {
            let page = page_table[table_at + key / PAGE];
            let scales = load_scales(page, head, key % PAGE);
            let scale_pair = select(scales.xy, scales.zw, key % 4u >= 2u);
            let key_scale = select(scale_pair.x, scale_pair.y, key % 2u == 1u);
            for (var w = 0u; w < WORDS; w++) {
                let channels = load_word(page, head, w * PAGE + key % PAGE, key_scale);
{% for r in range(tile_rows) %}
                if rows > {{ r }}u {
{% for h in range(group) %}
                    score{{ r * group + h }} = add_score(score{{ r * group + h }}, queries_at + {{ r * queries.stride // 4 + h * 2 * words }}u + 2u * w, channels);
{% endfor %}
                }
{% endfor %}
            }
        }
{% for r in range(tile_rows) %}
        if rows > {{ r }}u {
            let visible = key >= max(begin, oldest_visible(position + {{ r }}u)) && key < min(end, position + {{ r + 1 }}u);
{% for query in range(r * group, (r + 1) * group) %}
            scores[{{ query }}u * STRIDE + thread] = select(MASKED, score{{ query }} * {{ scale }}, visible);
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();

        for (var query = thread; query < live; query += THREADS) {
            let before = largest[query];
            var now = before;
            for (var at = query * STRIDE; at < query * STRIDE + THREADS; at += 4u) {
                now = max(max(now, max(scores[at], scores[at + 1u])), max(scores[at + 2u], scores[at + 3u]));
            }
            largest[query] = now;
            rescale[query] = select(exp(max(before - now, -80.0)), 1.0, before == now);
        }
        workgroupBarrier();

{% for r in range(tile_rows) %}
        if rows > {{ r }}u {
{% for query in range(r * group, (r + 1) * group) %}
            score{{ query }} = scores[{{ query }}u * STRIDE + thread];
            scores[{{ query }}u * STRIDE + thread] = weight_of(score{{ query }}, largest[{{ query }}]);
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();

{% for i in range(own_queries) %}
        if query{{ i }} < live {
            sum{{ i }} = Word(sum{{ i }}.low * rescale[query{{ i }}], sum{{ i }}.high * rescale[query{{ i }}]);
            total{{ i }} *= rescale[query{{ i }}];
        }
{% endfor %}
        // Four keys at a time, which share a page. Outside the range, a page holds stale bits.
        let block_end = min(end, (block + 1u) * THREADS);
        for (var first = max(begin / 4u * 4u, block * THREADS); first < block_end; first += 4u) {
            let page = page_table[table_at + first / PAGE];
            let scales = load_scales(page, head, PAGE + first % PAGE);
{% for k in range(4) %}
            var value{{ k }} = Word();
            if first + {{ k }}u >= begin && first + {{ k }}u < end {
                value{{ k }} = load_word(page, head, (PAGE + first % PAGE + {{ k }}u) * WORDS + word, scales[{{ k }}]);
            }
{% endfor %}
{% if tile_rows > 1 %}
            if rows > 1u && first + 3u > position {
{% for k in range(4) %}
                if !is_finite(value{{ k }}) {
                    value{{ k }} = Word();
                    first_spoilt = min(first_spoilt, first + {{ k }}u);
                }
{% endfor %}
            }
{% endif %}
{% for i in range(own_queries) %}
            if query{{ i }} < live {
                let at = query{{ i }} * STRIDE + first % THREADS;
                let weights = vec4(scores[at], scores[at + 1u], scores[at + 2u], scores[at + 3u]);
                sum{{ i }} = add_value(add_value(add_value(add_value(sum{{ i }}, weights.x, value0), weights.y, value1), weights.z, value2), weights.w, value3);
                total{{ i }} += (weights.x + weights.y) + (weights.z + weights.w);
            }
{% endfor %}
        }
        workgroupBarrier();
    }

{% for i in range(own_queries) %}
    if query{{ i }} < live {
        let at = record_at(first_row, first_head, split, query{{ i }});
{% if tile_rows > 1 %}
        if first_spoilt < min(end, position + query{{ i }} / GROUP + 1u) {
            // WGSL has no constant NaN.
            sum{{ i }}.low = vec4(bitcast<f32>(0x7fc00000u | (first_spoilt & 1u)));
        }
{% endif %}
        if total{{ i }} != 0.0 {
            {{ partials.name }}[at + 2u * word] = sum{{ i }}.low;
            {{ partials.name }}[at + 2u * word + 1u] = sum{{ i }}.high;
        }
        if word == 0u {
            {{ partials.name }}[at + 2u * WORDS] = vec4(largest[query{{ i }}], total{{ i }}, 0.0, 0.0);
        }
    }
{% endfor %}
}
