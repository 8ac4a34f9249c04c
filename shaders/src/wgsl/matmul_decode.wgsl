// Decode matmul. LANES neighbouring threads share four rows of the weights and read consecutive
// chunks of each. A chunk is decoded once and feeds every row of the tile.
{% include "matmul_common" %}

const LANES = {{ lanes }}u;
// Where a workgroup adds up a row's slots, a team of its threads takes each.
const TEAMS = {{ teams }}u;
const TEAM = BLOCK / 4u * LANES;

{% if has_integers %}
{% include "integers" %}
{% endif %}
{% include "decode_inputs" %}

{% if norm and not arranged %}
{% include "squares" %}

{% endif %}
{% include "decode_sums" %}

{% if route %}
{% include "routing" %}

{% endif %}
{% if combine %}
{% include "combine" %}

{% endif %}
{# The guards nest, so that an expert's usual tile of one row meets only one. #}
{% macro for_each_row(indent) %}
{% for r in range(tile_rows) %}
{% if r in guarded_rows %}
{{ indent }}if tile.count > {{ r }}u {
{% endif %}
{{ indent }}{{ caller(r) | trim }}
{% endfor %}
{% if guarded_rows %}
{{ indent }}{{ "}" * guarded_rows | length }}
{% endif %}
{% endmacro %}
// A thread's four rows of the part. Where SHARERS runs of lanes make up a subgroup, they take rows in
// turn, so that one load finds the side data of all in one bundle.
fn rows_of(part: Part, thread: u32) -> vec4<u32> {
    const SHARERS = {{ sharers }}u;
    const TOGETHER = {{ 2 if paired else 1 }}u;
    let run = thread % TEAM / LANES;
    return part.start + run / SHARERS * SHARERS * 4u + (FOUR / TOGETHER * SHARERS + run % SHARERS) * TOGETHER + FOUR % TOGETHER;
}

// Every thread must take part.
fn multiply(tile: Tile, part: Part, first_input: u32, thread: u32) {
    let lane = thread % LANES;
    let team = thread / TEAM;
    let rows = rows_of(part, thread);
    let weight_rows = min(rows, vec4(part.rows - 1u));
{% for r in range(tile_rows) %}
    let input{{ r }} = operand_at(tile, {{ r }}u);
    var sums{{ r }} = vec4(0.0);
{% endfor %}

{% for source in sources %}
{% set s = loop.index0 %}
{% set staged = slab and source.quantised %}
{# Teams may have different sources, and all of them stage. #}
    {{ "" if staged and combine else "if part.source == %du " | format(s) }}{
        let chunks = select(0u, {{ source.chunks }}u, part.source == {{ s }}u);
        var chunk = lane;
{% for c in "xyzw" %}
        let row_{{ c }} = find_row{{ s }}(part.at, weight_rows.{{ c }});
{% endfor %}
{% set bundle_words = 4 * source.code_words + source.side_quarters %}
{% if lanes > 1 %}
        // Loads run one turn ahead, and the first are under way while the input is made ready.
{% for c in "xyzw" %}
        var next_{{ c }}: Fetched;
{% endfor %}
        if chunk < chunks {
{% for c in "xyzw" %}
            next_{{ c }} = fetch{{ s }}(row_{{ c }}, chunk);
{% endfor %}
        }
{# Under 1 KiB it gains less than it costs to compile. #}
{% elif prefetch and bundle_words >= 64 %}
        // One load for each cache line of the four rows, four lines at a time.
        var touched = 0u;
        for (var word = 0u; word < {{ bundle_words }}u; word += 16u) {
{% for line in range(4) %}
            touched |= {{ source.name }}[row_x.codes + min(word + {{ 4 * line }}u, {{ bundle_words - 1 }}u)].x;
{% endfor %}
        }
        // Never true, but it keeps a compiler from dropping the loads.
        if touched == 1u && arrayLength(&{{ source.name }}) == 0u {
            chunk = chunks;
        }
{% endif %}
{% if norm and not arranged %}
        for (var index = thread / NORM_LANES; index < tile.count; index += THREADS / NORM_LANES) {
            add_up_squares(index, operand_at(tile, index), thread % NORM_LANES);
        }
{% endif %}
{% if staged %}
        for (var first_unit = 0u; first_unit < UNITS; first_unit += SLAB) {
{% if combine or 32 * slab < columns %}
        workgroupBarrier();
{% endif %}
        stage_{{ "integers" if source.integers else "floats" }}(first_input, first_unit, thread);
        workgroupBarrier();
        for (; chunk < min(chunks, (first_unit + SLAB) * {{ 8 // source.quads }}u); chunk += LANES) {
{% else %}
        for (; chunk < chunks; chunk += LANES) {
{% endif %}
{% for c in "xyzw" %}
{% set opened = "open%d(next_%s, chunk)" | format(s, c) if lanes > 1 else "load%d(row_%s, chunk)" | format(s, c) %}
            let chunk_{{ c }} = {{ "codes%d(%s)" | format(s, opened) if source.integers else opened }};
{% endfor %}
{% if lanes > 1 and source.chunks > lanes %}
            if chunk + LANES < chunks {
{% for c in "xyzw" %}
                next_{{ c }} = fetch{{ s }}(row_{{ c }}, chunk + LANES);
{% endfor %}
            }
{% endif %}
{% if source.integers %}
{% set add = "add_chunk" if source.bits == 8 else "add_halves" if source.quantised.scale.columns == 16 else "add_unit" %}
{% call(r) for_each_row("            ") %}
            let x{{ r }} = {{ "read_chunk" if source.bits == 8 else "read_unit" }}({{ "team" if staged else "input%d" | format(r) }}, chunk);
            sums{{ r }} = vec4({% for c in "xyzw" %}{{ add }}(sums{{ r }}.{{ c }}, chunk_{{ c }}, x{{ r }}){{ "" if loop.last else ", " }}{% endfor %});
{% endcall %}
{% else %}
{% set unrolled = [unroll, source.quads] | min %}
            for (var first_quad = 0u; first_quad < {{ source.quads }}u; first_quad += {{ unrolled }}u) {
{% for q in range(unrolled) %}
                {
                    let q = first_quad + {{ q }}u;
                    let quad = chunk * {{ source.quads }}u + q;
                    let w = transpose(mat4x4({% for c in "xyzw" %}decode{{ s }}(chunk_{{ c }}, q){{ "" if loop.last else ", " }}{% endfor %}));
{% if norm and not staged and not arranged %}
                    let gain = load_gain(quad);
{% endif %}
{% call(r) for_each_row("                    ") %}
{% if staged or arranged %}
                    sums{{ r }} = accumulate(sums{{ r }}, w, read_floats({{ "team" if staged else "input%d" | format(r) }}, quad));
{% else %}
                    sums{{ r }} = accumulate(sums{{ r }}, w, load_input(input{{ r }}, quad){{ " * gain" if norm else "" }});
{% endif %}
{% endcall %}
                }
{% endfor %}
            }
{% endif %}
        }
{% if staged %}
        }
{% endif %}
    }
{% endfor %}

{% if lanes == 1 %}
{% if norm and not arranged %}
    workgroupBarrier();
{% endif %}
    var sums = array({% for r in range(tile_rows) %}sums{{ r }}{{ "" if loop.last else ", " }}{% endfor %});
    for (var index = 0u; index < {{ "1u" if tile_rows == 1 else "tile.count" }}; index++) {
        finish(tile, part, rows, index, sums[index]);
    }
{% else %}
{% for start in range(0, tile_rows, round_rows) %}
    {{ "if tile.count > %du " | format(start) if start else "" }}{
{% if start or combine %}
        workgroupBarrier();
{% endif %}
{% for r in range(start, [start + round_rows, tile_rows] | min) %}
        lane_sums[sum_at({{ r - start }}u, thread)] = sums{{ r }};
{% endfor %}
        let total = add_lanes(thread);
        if lane < {{ round_rows }}u && {{ start }}u + lane < tile.count {
            finish(tile, part, rows, {{ start }}u + lane, total);
        }
    }
{% endfor %}
{% endif %}
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
{% if route or combine %}
    // The step has one row.
    if row_count() == 0u {
        return;
    }
{% endif %}
{% if route %}
    choose_experts(0u, thread);
    if workgroup.x + workgroup.y == 0u {
        store_routing(0u, thread);
    }
{% endif %}
{% if combine %}
    // The workgroup makes the same few columns for every slot, and so can add them up.
    for (var done = 0u; done < {{ slots }}u; done += TEAMS) {
        let slot = done + thread / TEAM;
        let tile = find_tile(min(slot, {{ slots - 1 }}u));
        var part = find_part(workgroup.x, tile.expert);
        if slot >= {{ slots }}u {
            part = Part({{ sources | length }}u, 0u, 0u, 0u, 0u);
        }
        multiply(tile, part, done, thread);
    }
    storageBarrier();
    let end = min((workgroup.x + 1u) * BLOCK, {{ combined.out.width }}u);
    for (var column = workgroup.x * BLOCK + thread; column < end; column += THREADS) {
        store_combined(0u, column, combine(0u, column), 0.0);
    }
{% else %}
    let tile = find_tile(workgroup.y);
    let part = find_part(workgroup.x, tile.expert);
    if tile.count != 0u && part.rows != 0u {
        multiply(tile, part, result_row(tile, 0u) / {{ pairs_per_input }}u, thread);
    }
{% endif %}
}
