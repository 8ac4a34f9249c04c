{% include "prelude" %}

// Copies the experts that `admit` has listed from host memory to their slots. Words are 16 bytes.
extern "C" __global__ void fetch({{ parameters }}) {
    // Loading a batch before storing it overlaps the trips across the bus.
    constexpr unsigned BATCH = {{ batch }};
    const unsigned* const copies = ledger + copies_at;
    const unsigned threads = gridDim.x * blockDim.x;
#pragma unroll 1
    for (unsigned copy = 0; copy < copies[0]; copy++) {
        const uint4* const from = host + (unsigned long long)copies[1 + 2 * copy] * expert_words;
        uint4* const to = bank + (unsigned long long)copies[2 + 2 * copy] * slot_words;
#pragma unroll 1
        for (unsigned first = blockIdx.x * blockDim.x + threadIdx.x; first < expert_words; first += BATCH * threads) {
            uint4 words[BATCH];
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) {
                if (first + i * threads < expert_words) words[i] = load16(from + first + i * threads);
            }
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) {
                if (first + i * threads < expert_words) store16(to + first + i * threads, words[i]);
            }
        }
    }
}
