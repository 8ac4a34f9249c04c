const LANES = {{ lanes }}u;
{% if lanes > 1 and not subgroups %}
var<workgroup> lane_parts: array<vec4<f32>, THREADS>;
{% endif %}

// Over each run of LANES threads, in a fixed order. Every thread must take part.
{% for name, join in [["sum", "%s + %s"]] + ([["max", "max(%s, %s)"]] if finds_peaks else []) %}
fn {{ name }}_lanes(thread: u32, part: vec4<f32>) -> vec4<f32> {
{% if lanes == 1 %}
    return part;
{% elif subgroups %}
    var joined = part;
    for (var distance = LANES / 2u; distance > 0u; distance /= 2u) {
        joined = {{ join | format("joined", "subgroupShuffleXor(joined, distance)") }};
    }
    return joined;
{% else %}
    let lane = thread % LANES;
    workgroupBarrier();
    lane_parts[thread] = part;
    workgroupBarrier();
    for (var distance = LANES / 2u; distance > 0u; distance /= 2u) {
        if lane < distance {
            lane_parts[thread] = {{ join | format("lane_parts[thread]", "lane_parts[thread + distance]") }};
        }
        workgroupBarrier();
    }
    return lane_parts[thread - lane];
{% endif %}
}
{% endfor %}
