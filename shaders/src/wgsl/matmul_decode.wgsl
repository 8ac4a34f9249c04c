// Decode matmul. LANES neighbouring threads share four rows of the weights and read consecutive
// chunks of each. A chunk is decoded once and feeds every row of the tile.
{% include "matmul_common" %}

{% include "lanes" %}

{% if route %}
{% include "routing" %}

{% endif %}
{% if combine %}
{% include "combine" %}

{% endif %}
// Makes the tile's results for four rows of the part, from `first`. Every thread must take part.
fn multiply(tile: Tile, part: Part, first: u32, thread: u32) {
    let lane = thread % LANES;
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
{% set bundle_words = 4 * source.code_words + source.side_quarters %}
{# Under 1 KiB it gains less than it costs to compile. #}
{% if prefetch and bundle_words >= 64 %}
        // One load for each cache line of the four rows, four lines at a time.
        var touched = 0u;
        for (var word = 0u; word < {{ bundle_words }}u; word += 16u) {
{% for line in range(4) %}
            touched |= {{ source.name }}[row_x.codes + min(word + {{ 4 * line }}u, {{ bundle_words - 1 }}u)].x;
{% endfor %}
        }
        // Never true, but it keeps a compiler from dropping the loads.
        if touched == 1u && arrayLength(&{{ source.name }}) == 0u {
            return;
        }
{% endif %}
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
    for (var r = 0u; r < {{ "1u" if tile_rows == 1 else "tile.count" }}; r++) {
        var total = sum_lanes(thread, sums[r]);
{% if norm %}
        total *= norm_scale(sum_lanes(thread, vec4(squares[r])).x);
{% endif %}
        if lane == 0u {
            store_sums(result_row(tile, r), part, first, total);
        }
    }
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
    // The workgroup makes the same few columns for every slot, and so can add them up. Teams of its
    // threads take turns at the slots.
    const TEAM = THREADS / {{ teams }}u;
    for (var done = 0u; done < {{ slots }}u; done += {{ teams }}u) {
        let slot = done{{ " + thread / TEAM" if teams > 1 else "" }};
        let tile = find_tile(min(slot, {{ slots - 1 }}u));
        var part = find_part(workgroup.x, tile.expert);
        if slot >= {{ slots }}u {
            part = Part({{ sources | length }}u, 0u, 0u, 0u, 0u);
        }
        multiply(tile, part, part.start + thread % TEAM / LANES * 4u, thread);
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
        multiply(tile, part, part.start + thread / LANES * 4u, thread);
    }
{% endif %}
}
