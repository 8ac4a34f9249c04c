{% include "prelude" %}

{% include "grouping" %}

// Grouping: one block for the whole step.
extern "C" __global__ void group({{ parameters }}) {
{{ locals }}
    group_pairs(routing, row_slots, active_rows * row_slots, grouped_experts, groups, tiles, tile_rows);
}
