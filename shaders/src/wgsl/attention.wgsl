// Paged attention, as an online softmax. A workgroup takes one split of the keys of one KV head,
// for the queries of a tile, or of a part of one: its rows times the heads of the group.
//
// Its teams share the queries. In a team, a thread scores two keys of each block, and then adds up
// the weighted values of a few channels.
//
// A key that a row cannot see has a weight of exactly 0, and a block of such keys rescales by
// exactly 1. So a row's result does not depend on the rows that share its tile.
{% include "prelude" %}

{% include "sortable" %}

// The positions that this launch covers.
@group(0) @binding({{ bindings | length }}) var<uniform> key_range: vec2<u32>;

{% set team = keys // 2 %}
{% set teams = threads // team %}
{% set own_queries = (tile_rows * group + teams - 1) // teams %}
{# A thread's queries go in fours, whose weights for a key are one vector. #}
{% set fours = range(own_queries) | batch(4) | list %}
{% set own_quads = (head_dim // 4 + team - 1) // team %}
{% set items = keys * head_dim // 8 %}
{% set own_items = (items + threads - 1) // threads if staged else 0 %}
const KEYS = {{ keys }}u;
const TEAM = KEYS / 2u;
const TEAMS = THREADS / TEAM;
const FOURS = {{ fours | length }}u;
const GROUP = {{ group }}u;
const SPLITS = {{ splits }}u;
const MASKED = -1e30f;

{% include "attention_cache" %}

// [team][four][key]
var<workgroup> weights: array<vec4<f32>, TEAMS * FOURS * KEYS>;
// [team][query], as sortable integers.
var<workgroup> largest: array<atomic<u32>, TEAMS * FOURS * 4u>;

{% if jobs %}
var<workgroup> own_queries: array<vec4<f32>, GROUP * QUADS>;

{% include "span_jobs" %}
{% endif %}
fn add_products(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// `keys` has the low and the high quad of a word of each of two keys.
fn add_scores(sums: vec2<f32>, query_at: u32, keys: mat4x4<f32>) -> vec2<f32> {
    let low = {{ "own_queries" if jobs else queries.name }}[query_at];
    let high = {{ "own_queries" if jobs else queries.name }}[query_at + 1u];
    return vec2(add_products(add_products(sums.x, low, keys[0]), high, keys[1]), add_products(add_products(sums.y, low, keys[2]), high, keys[3]));
}

fn oldest_visible(position: u32) -> u32 {
{% if window %}
    return max(position + 1u, {{ window }}u) - {{ window }}u;
{% else %}
    return 0u;
{% endif %}
}

// Scales and masks a query's scores, and has them count towards its largest.
fn offer(range: Range, keys: vec2<u32>, position: u32, sums: vec2<f32>, at: u32, thread: u32) -> vec2<f32> {
    let visible = (keys >= vec2(max(range.begin, oldest_visible(position)))) & (keys < vec2(min(range.end, position + 1u)));
    let scores = select(vec2(MASKED), sums * {{ scale }}, visible);
    var top = max(sortable(bitcast<u32>(scores.x)), sortable(bitcast<u32>(scores.y)));
{% for distance in [1, 2, 4, 8, 16] if distance < shuffled %}
    top = max(top, subgroupShuffleXor(top, {{ distance }}u));
{% endfor %}
    if thread % {{ shuffled }}u == 0u {
        atomicMax(&largest[at], top);
    }
    return scores;
}

// A comparison keeps a NaN, which max would turn into a number.
fn weights_of(scores: vec2<f32>, top: f32) -> vec2<f32> {
    let below = scores - top;
    return select(exp(select(below, vec2(-80.0), below < vec2(-80.0))), vec2(0.0), scores <= vec2(MASKED));
}

// Where a query's partial result lies, in vec4: its weighted values, then its largest score and
// the sum of its weights.
fn record_at(first_row: u32, first_head: u32, split: u32, query: u32) -> u32 {
    let record = (first_head + query % GROUP) * SPLITS + split;
    return (first_row + query / GROUP) * {{ partials.stride // 4 }}u + record * (QUADS + 1u);
}

{# The guards nest, so that a tile with few rows meets only one. #}
{% macro for_each_four(indent) %}
{% for four in fours %}
{% if tile_rows > 1 and not loop.first %}
{{ indent }}if live > {{ four[0] * teams }}u {
{% endif %}
{{ caller(loop.index0, four) }}
{%- endfor %}
{% if tile_rows > 1 and fours | length > 1 %}
{{ indent }}{{ "}" * (fours | length - 1) }}
{% endif %}
{% endmacro %}
{% macro for_each_item() %}
{% for i in range(own_items) %}
        {{ "if thread < %du { " | format(items % threads) if loop.last and items % threads else "" }}{{ caller(i, "thread + %du" | format(i * threads)) | trim }}{{ " }" if loop.last and items % threads else "" }}
{% endfor %}
{% endmacro %}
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
    let split = workgroup.x % SPLITS;
    let first_head = ({{ first_head }}u + workgroup.z) * GROUP;
    let live = rows * GROUP;

    // The keys that any row of the tile sees, and where this split's first block of them starts.
    let begin = max(oldest_visible(position), key_range.x);
    let end = min(position + rows, key_range.y);
    let range = Range(step_words[tile_at + {{ tile.table_at }}u], workgroup.z, begin, end, position);
    var first = (begin / KEYS + (split + SPLITS - begin / KEYS % SPLITS) % SPLITS) * KEYS;
    let resumes = key_range.x > 0u;
    if first >= end {
        for (var query = thread; query < live && !resumes; query += THREADS) {
            {{ partials.name }}[record_at(first_row, first_head, split, query) + QUADS] = vec4(MASKED, 0.0, 0.0, 0.0);
        }
        return;
    }
{% if jobs %}
    // No other workgroup reads the new key and value.
    if position / KEYS % SPLITS == split {
{% for job in jobs %}
{% if job.cache %}
        job{{ loop.index0 }}(0u, select({{ job.spans }}u, workgroup.z, thread < LANES), thread);
{% endif %}
{% endfor %}
        storageBarrier();
    }
{% endif %}
{% for i in range(own_items) %}
    var held{{ i }}: Word;
{% endfor %}
{% call(i, item) for_each_item() %}held{{ i }} = fetch_key(range, first, {{ item }});{% endcall %}
{% for job in jobs or [] %}
{% if job.is_kept %}
    for (var done = 0u; done < GROUP; done += THREADS / LANES) {
        let head = done + thread / LANES;
        job{{ loop.index0 }}(0u, select({{ job.spans }}u, first_head + head, head < GROUP), thread);
    }
{% endif %}
{% endfor %}

    let team = thread / TEAM;
    let lane = thread % TEAM;
    let largest_at = team * FOURS * 4u;
    for (var at = thread; at < TEAMS * FOURS * 4u; at += THREADS) {
        atomicStore(&largest[at], 0u);
    }
{% if tile_rows > 1 %}
    if thread == 0u {
        atomicStore(&first_spoilt, end);
    }
{% endif %}
{% for c in range(own_quads) %}
    let quad{{ c }} = min(lane + {{ c }}u * TEAM, QUADS - 1u);
{% endfor %}
{% for i in range(own_queries) %}
    // A spare query repeats the last.
    let query{{ i }} = min(team + {{ i }}u * TEAMS, live - 1u);
{% if jobs %}
    let query_at{{ i }} = query{{ i }} * QUADS;
{% else %}
    let query_at{{ i }} = (first_row + query{{ i }} / GROUP) * {{ queries.stride // 4 }}u + {{ queries.offset // 4 }}u + (first_head + query{{ i }} % GROUP) * QUADS;
{% endif %}
    var top{{ i }} = MASKED;
    var total{{ i }} = 0.0;
{% for c in range(own_quads) %}
    var sum{{ i }}_{{ c }} = vec4(0.0);
{% endfor %}
{% endfor %}
{% if not jobs %}
    if resumes {
{% for i in range(own_queries) %}
        let at{{ i }} = record_at(first_row, first_head, split, query{{ i }});
        let ending{{ i }} = {{ partials.name }}[at{{ i }} + QUADS];
        top{{ i }} = ending{{ i }}.x;
        total{{ i }} = ending{{ i }}.y;
{% for c in range(own_quads) %}
        sum{{ i }}_{{ c }} = select({{ partials.name }}[at{{ i }} + quad{{ c }}], vec4(0.0), total{{ i }} == 0.0);
{% endfor %}
{% endfor %}
        storageBarrier();
    }
{% endif %}

    for (; first < end; first += SPLITS * KEYS) {
{% call(i, item) for_each_item() %}stage_key({{ item }}, held{{ i }}); held{{ i }} = fetch_value(range, first, {{ item }});{% endcall %}
        workgroupBarrier();

{% for i in range(own_queries) %}
        var scores{{ i }} = vec2(0.0);
{% endfor %}
        for (var word = 0u; word < WORDS; word++) {
            let near = read_key(range, first, lane, word);
            let far = read_key(range, first, lane + TEAM, word);
            let keys = mat4x4(widen(near.low), widen(near.high), widen(far.low), widen(far.high));
{% call(f, four) for_each_four("            ") %}
{% for i in four %}
            scores{{ i }} = add_scores(scores{{ i }}, query_at{{ i }} + 2u * word, keys);
{% endfor %}
{% endcall %}
        }
{% call(f, four) for_each_four("        ") %}
{% for i in four %}
        scores{{ i }} = offer(range, first + vec2(lane, lane + TEAM), position + query{{ i }} / GROUP, scores{{ i }}, largest_at + {{ i }}u, thread);
{% endfor %}
{% endcall %}
        workgroupBarrier();

{% call(i, item) for_each_item() %}stage_value(range, first, {{ item }}, held{{ i }}); held{{ i }} = fetch_key(range, first + SPLITS * KEYS, {{ item }});{% endcall %}
{% call(f, four) for_each_four("        ") %}
{% for i in four %}
        let now{{ i }} = unsorted(max(sortable(bitcast<u32>(top{{ i }})), atomicLoad(&largest[largest_at + {{ i }}u])));
        let rescale{{ i }} = select(exp(max(top{{ i }} - now{{ i }}, -80.0)), 1.0, top{{ i }} == now{{ i }});
        let weights{{ i }} = weights_of(scores{{ i }}, now{{ i }});
        top{{ i }} = now{{ i }};
        total{{ i }} *= rescale{{ i }};
{% for c in range(own_quads) %}
        sum{{ i }}_{{ c }} *= rescale{{ i }};
{% endfor %}
{% endfor %}
{% for half in "xy" %}
        weights[(team * FOURS + {{ f }}u) * KEYS + lane + {{ loop.index0 }}u * TEAM] = vec4({% for k in range(4) %}{{ "weights%d.%s" | format(four[k], half) if k < four | length else "0.0" }}{{ "" if loop.last else ", " }}{% endfor %});
{% endfor %}
{% endcall %}
        workgroupBarrier();

        for (var key = (max(begin, first) - first) / {{ run }}u * {{ run }}u; key < min(end - first, KEYS); key += {{ run }}u) {
{% for k in range(run) %}
{% for c in range(own_quads) %}
            let value{{ k }}_{{ c }} = read_value(range, first, key + {{ k }}u, quad{{ c }});
{% endfor %}
{% endfor %}
{% call(f, four) for_each_four("            ") %}
{% for k in range(run) %}
            let four{{ f }}_{{ k }} = weights[(team * FOURS + {{ f }}u) * KEYS + key + {{ k }}u];
{% for i in four %}
{% set weight = "four%d_%d.%s" | format(f, k, "xyzw"[loop.index0]) %}
            total{{ i }} += {{ weight }};
{% for c in range(own_quads) %}
            sum{{ i }}_{{ c }} = fma(vec4({{ weight }}), value{{ k }}_{{ c }}, sum{{ i }}_{{ c }});
{% endfor %}
{% endfor %}
{% endfor %}
{% endcall %}
        }
        workgroupBarrier();
    }

{% for i in range(own_queries) %}
    if team + {{ i }}u * TEAMS < live {
        let at = record_at(first_row, first_head, split, query{{ i }});
{% if tile_rows > 1 %}
        if atomicLoad(&first_spoilt) < min(end, position + query{{ i }} / GROUP + 1u) {
            // WGSL has no constant NaN.
            sum{{ i }}_0 = vec4(bitcast<f32>(0x7fc00000u | (lane & 1u)));
        }
{% endif %}
{% for c in range(own_quads) %}
        if total{{ i }} != 0.0 && lane + {{ c }}u * TEAM < QUADS {
            {{ partials.name }}[at + quad{{ c }}] = sum{{ i }}_{{ c }};
        }
{% endfor %}
        if lane == 0u {
            {{ partials.name }}[at + QUADS] = vec4(top{{ i }}, total{{ i }}, 0.0, 0.0);
        }
    }
{% endfor %}
}
