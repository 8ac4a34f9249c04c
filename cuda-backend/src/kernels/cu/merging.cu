// The sum of a query's records. Each run of so many splits becomes one record, and then those do.
// A record of no keys adds nothing, and a run of one stays as it is. So the bits depend neither on
// how many empty splits are left out, nor on which block or kernel makes the sum.
constexpr unsigned RUN = {{ merge_run }};

// A warp merges `count` records, `stride` floats apart, with all their loads under way at once. It
// leaves a record at `merged`, which may be the first of them; or if that is null, gives each
// channel's result to `finish`.
template <class Finish>
__device__ __forceinline__ void merge_records(const float* records, unsigned stride, unsigned count, float* merged, Finish finish) {
    const unsigned lane = threadIdx.x % WARP;
    const uint2 state = lane < count ? load8(records + lane * stride + LARGEST) : uint2{__float_as_uint(NO_SCORE), 0};
    float largest, total;
#pragma unroll 1
    for (unsigned first = 0; first < HEAD_DIM; first += 4 * WARP) {
        // Spare lanes repeat the last channels, and store nothing.
        const unsigned channel = min(first + 4 * lane, HEAD_DIM - 4);
        float values[RUN][4], sums[4] = {};
#pragma unroll
        for (unsigned i = 0; i < RUN; i++) {
            if (i < count) load_floats(values[i], records + i * stride + channel);
        }
        largest = max_lanes<WARP>(__uint_as_float(state.x));
        const float own_share = state.y == 0 ? 0.0f : rescaling(__uint_as_float(state.x), largest);
        total = sum_lanes<WARP>(mul(own_share, __uint_as_float(state.y)));
#pragma unroll
        for (unsigned i = 0; i < RUN; i++) {
            const float share = shuffle_float(own_share, i);
            if (share == 0.0f) continue;
#pragma unroll
            for (unsigned j = 0; j < 4; j++) sums[j] = fmaf(values[i][j], share, sums[j]);
        }
        if (first + 4 * lane >= HEAD_DIM) continue;
        if (merged) {
            store_floats(merged + channel, sums);
        } else {
            // Adding 0 turns -0 into the +0 that one more merge would give.
#pragma unroll
            for (unsigned j = 0; j < 4; j++) finish(channel + j, divide(sums[j] + 0.0f, total));
        }
    }
    if (merged && lane == 0) store_state(merged, largest, total);
}
