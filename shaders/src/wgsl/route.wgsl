// Routing: one workgroup for each row.
{% include "prelude" %}

{% include "routing" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if workgroup.y < row_count() {
        choose_experts(workgroup.y, thread);
        store_routing(workgroup.y, thread);
    }
}
