{% include "sum_common" %}

// A decode step's sum, once copies have brought every card's part: one thread for four columns.
extern "C" __global__ void sum_gathered({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y, column = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
    if (row >= active_rows || column >= width) return;
    uint4 parts[CARDS];
#pragma unroll
    for (unsigned card = 0; card < CARDS; card++) parts[card] = load_part(gathered.row(card * gridDim.y + row), column, width);
    store_sums(store, row, column, width, add_in_order(parts));
}
