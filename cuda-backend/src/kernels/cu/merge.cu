{% include "prelude" %}

constexpr unsigned HEAD_DIM = {{ head_dim }};

{% include "record" %}

{% include "merging" %}

// Attention's output from its splits: a block for each head of each row, and a warp for each run.
extern "C" __global__ void __launch_bounds__(RUN * WARP) merge({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y, head = blockIdx.x;
    if (row >= active_rows) return;
    const unsigned run = threadIdx.x / WARP, runs = blockDim.x / WARP;
    float* const of_runs = (float*)dynamic_shared();
    const auto finish = [&](unsigned channel, float value) { store(row, head * HEAD_DIM + channel, value, 0.0f); };
    const float* const records = partials.row(row) + (head * splits + run * RUN) * RECORD;
    merge_records(records, RECORD, min(splits - run * RUN, RUN), runs > 1 ? of_runs + run * RECORD : nullptr, finish);
    if (runs == 1) return;
    __syncthreads();
    if (run == 0) merge_records(of_runs, RECORD, runs, nullptr, finish);
}
