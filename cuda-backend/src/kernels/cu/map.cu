{% include "prelude" %}

// Elementwise: one thread for each element.
extern "C" __global__ void map({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= active_rows || column >= width) return;
    store(row, column, {{ "combine<%d>(routing, pairs, row, column)" | format(combines) if combines else "0.0f" }}, 0.0f);
}
