{# Adding up the sums of LANES threads through workgroup memory: first runs of them, then the runs. #}
{% if lanes > 1 %}
const SUM_RUN = {{ [lanes, 8] | min }}u;
const RUNS = LANES / SUM_RUN;
// The gaps keep the threads that add up on different banks.
const SUMS_STRIDE = THREADS + THREADS / SUM_RUN;

// [row of a round][thread]
var<workgroup> lane_sums: array<vec4<f32>, {{ round_rows }}u * SUMS_STRIDE>;

fn sum_at(row: u32, thread: u32) -> u32 { return row * SUMS_STRIDE + thread + thread / SUM_RUN; }

// Gives lane `r` the total of row `r` of the round. Every thread must take part.
fn add_lanes(thread: u32) -> vec4<f32> {
    let lane = thread % LANES;
    var total = vec4(0.0);
    workgroupBarrier();
    if lane < {{ round_rows }}u * RUNS {
        let at = sum_at(lane / RUNS, thread - lane + lane % RUNS * SUM_RUN);
        total = lane_sums[at]{% for i in range(1, [lanes, 8] | min) %} + lane_sums[at + {{ i }}u]{% endfor %};
{% if lanes > 8 %}
        lane_sums[at] = total;
    }
    workgroupBarrier();
    if lane < {{ round_rows }}u {
        let at = sum_at(lane, thread - lane);
        total = lane_sums[at]{% for i in range(1, lanes // 8) %} + lane_sums[at + {{ 9 * i }}u]{% endfor %};
{% endif %}
    }
    return total;
}

{% endif %}
// Stores the total of a row of the tile.
fn finish(tile: Tile, part: Part, rows: vec4<u32>, index: u32, total: vec4<f32>) {
{% if norm and arranged %}
    let scale = bitcast<f32>(arranged[operand_at(tile, index) + {{ arranged.scale_at }}u].x);
{% elif norm %}
    let scale = scale_of_squares(index);
{% endif %}
    store_sums(result_row(tile, index), part, rows, total{{ " * scale" if norm else "" }});
}
