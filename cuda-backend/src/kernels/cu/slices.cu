// A row of logits, of which only the slices whose largest reaches a floor are read.

// Copies the slices' maxima to shared memory, and gives the largest.
__device__ __forceinline__ unsigned load_slice_keys(Shared& shared, unsigned* slice_keys, const unsigned* maxima, unsigned slices) {
    unsigned top = 0;
    for (unsigned index = threadIdx.x; index < slices; index += blockDim.x) {
        slice_keys[index] = maxima[index];
        top = max(top, slice_keys[index]);
    }
    return top_key(shared, top);
}

struct EachSlice {
    const unsigned* slice_keys;
    unsigned slices;

    template <class Visit> __device__ __forceinline__ void operator()(unsigned floor, Visit visit) const {
        for (unsigned index = threadIdx.x; index < slices; index += blockDim.x) {
            if (slice_keys[index] >= floor) visit(index, slice_keys[index], 1u);
        }
    }
};

struct EachToken {
    const unsigned* slice_keys;
    const float* logits;
    unsigned slices, slice, first_token, vocab;

    template <class Visit> __device__ __forceinline__ void operator()(unsigned floor, Visit visit) const {
        // Loading a batch before looking at it overlaps the loads.
        constexpr unsigned BATCH = 4;
#pragma unroll 1
        for (unsigned index = threadIdx.x / WARP; index < slices; index += blockDim.x / WARP) {
            if (slice_keys[index] < floor) continue;
            const unsigned end = min((index + 1) * slice, vocab);
#pragma unroll 1
            for (unsigned first = index * slice + threadIdx.x % WARP; first < end; first += BATCH * WARP) {
                unsigned keys[BATCH];
#pragma unroll
                for (unsigned i = 0; i < BATCH; i++) keys[i] = first + i * WARP < end ? sortable(logits[first + i * WARP]) : 0;
#pragma unroll
                for (unsigned i = 0; i < BATCH; i++) {
                    if (keys[i] >= floor) visit(first_token + first + i * WARP, keys[i], 1u);
                }
            }
        }
    }
};

// The `top_k`-th largest finite key, or LOWEST_FINITE if there are fewer.
__device__ __forceinline__ unsigned top_k_floor(Shared& shared, EachToken each_token, unsigned top_k) {
    if (top_k == 0 || top_k > each_token.vocab) return LOWEST_FINITE;
    // It is at least the `top_k`-th largest of the slices' maxima.
    const EachSlice each_slice = {each_token.slice_keys, each_token.slices};
    const unsigned lowest = top_k < each_slice.slices ? count_floor(shared, each_slice, LOWEST_FINITE, top_k) : LOWEST_FINITE;
    return count_floor(shared, each_token, lowest, top_k);
}
