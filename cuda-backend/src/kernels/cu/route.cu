{% include "prelude" %}

{% include "routing" %}

// Routing: one warp for each row.
extern "C" __global__ void __launch_bounds__(WARP) route({{ parameters }}) {
{{ locals }}
    if (blockIdx.x < active_rows) router_of(blockIdx.x).choose(0, routing.row(blockIdx.x));
}
