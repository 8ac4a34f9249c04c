{% include "prelude" %}

// Makes the copies that the host has listed in mapped memory, in order. As a graph's first and last
// node, it brings the step and takes the tokens away, so that a step is one call to the driver.

constexpr unsigned THREADS = {{ threads }};

// The list has an entry for each thread: the source, the destination and the words. One with no words
// ends it.
struct Entry {
    const unsigned* from;
    unsigned* to;
    unsigned words, unused[3];
};

extern "C" __global__ void __launch_bounds__(THREADS) courier({{ parameters }}) {
    // Loading a batch before storing it overlaps the trips across the bus.
    constexpr unsigned BATCH = 8;
    Entry* const entries = (Entry*)dynamic_shared();
#pragma unroll
    for (unsigned half = 0; half < 2; half++) store16((uint4*)(entries + threadIdx.x) + half, load16_system(list + 8 * threadIdx.x + 4 * half));
#pragma unroll 1
    for (unsigned index = 0; index < THREADS; index++) {
        __syncthreads();
        const Entry entry = entries[index];
        if (entry.words == 0) return;
#pragma unroll 1
        for (unsigned first = threadIdx.x; first < entry.words; first += BATCH * THREADS) {
            unsigned words[BATCH];
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) {
                if (first + i * THREADS < entry.words) words[i] = load4_system(entry.from + first + i * THREADS);
            }
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) {
                if (first + i * THREADS < entry.words) store4_system(entry.to + first + i * THREADS, words[i]);
            }
        }
    }
}
