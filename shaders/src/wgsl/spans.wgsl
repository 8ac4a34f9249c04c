// Norms, rotations and cache writes.
{% include "prelude" %}

{% include "span_jobs" %}
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.y;
    if row >= row_count() * {{ slots }}u {
        return;
    }
{% for job in jobs %}
    {{ "" if loop.first else "} else " }}if workgroup.x < {{ job.first_block + job.blocks }}u {
        job{{ loop.index0 }}(row, ((workgroup.x - {{ job.first_block }}u) * THREADS + thread) / LANES, thread);
{% endfor %}
    }
}
