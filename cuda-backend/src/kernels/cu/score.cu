{% include "prelude" %}

// Log-probabilities: one block for each row. A thread owns every blockDim-th token and knows its
// best. The likeliest tokens are taken one by one, and all threads then help the owner to its next.

constexpr unsigned NO_TOKEN = 0xffffffffu;

// A larger one is a better token: its logit's sortable key, then the complement of its id.
using Rank = unsigned long long;

__device__ __forceinline__ unsigned token_of(Rank rank) { return ~(unsigned)rank; }

// The best of the tokens `first`, `first + stride`, ... that rank below `above`.
__device__ __forceinline__ Rank best_below(const float* logits, unsigned vocab, Rank above, unsigned first, unsigned stride) {
    Rank best = 0;
#pragma unroll 8
    for (unsigned token = first; token < vocab; token += stride) {
        const Rank rank = (Rank)sortable(logits[token]) << 32 | ~token;
        if (rank < above && rank > best) best = rank;
    }
    return best;
}

// Each warp posts a word, and lane `i` of every warp gets that of warp `i`, or 0.
__device__ __forceinline__ unsigned across_warps(unsigned word) {
    unsigned* const posted = (unsigned*)dynamic_shared();
    const unsigned lane = threadIdx.x % WARP;
    __syncthreads();
    if (lane == 0) posted[threadIdx.x / WARP] = word;
    __syncthreads();
    return lane < blockDim.x / WARP ? posted[lane] : 0;
}

__device__ __forceinline__ Rank best_of_all(Rank own) {
    const unsigned high = warp_max(across_warps(warp_max((unsigned)(own >> 32))));
    const unsigned low = warp_max(across_warps(warp_max(own >> 32 == high ? (unsigned)own : 0u)));
    return (Rank)high << 32 | low;
}

extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) score({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.x;
    if (row >= active_rows) return;
    const unsigned* const record = output_record(step, row);
    const unsigned scores = record[{{ output.scores }}], asked = record[{{ output.scored }}], drawn = *tokens.row(row);
    if (scores == 0 || drawn == NO_TOKEN) return;
    const float* const own_logits = logits.row(row);

    Rank own = best_below(own_logits, vocab, ~0ull, threadIdx.x, blockDim.x);
    Rank best = best_of_all(own);
    const float largest = unsorted((unsigned)(best >> 32));

    float mass = 0.0f;
#pragma unroll 8
    for (unsigned token = threadIdx.x; token < vocab; token += blockDim.x) mass += expf(own_logits[token] - largest);
    const float log_mass = logf(sum_lanes<WARP>(__uint_as_float(across_warps(__float_as_uint(sum_lanes<WARP>(mass))))));
    const auto logprob = [&](unsigned token) { return __float_as_uint(fmaxf(own_logits[token] - largest - log_mass, lowest)); };
    if (threadIdx.x == 0) out.row(row)[0] = logprob(asked == NO_TOKEN ? drawn : asked);

#pragma unroll 1
    for (unsigned rank = 1; rank < scores; rank++) {
        if (threadIdx.x == 0) {
            out.row(row)[2 * rank - 1] = token_of(best);
            out.row(row)[2 * rank] = logprob(token_of(best));
        }
        const unsigned owner = token_of(best) % blockDim.x;
        const Rank next = best_of_all(best_below(own_logits, vocab, best, owner + threadIdx.x * blockDim.x, blockDim.x * blockDim.x));
        if (threadIdx.x == owner) own = next;
        best = best_of_all(own);
    }
}
