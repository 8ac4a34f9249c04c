// What log-probabilities are made from. The whole block calls these, and they take a word of shared
// memory for each warp.

constexpr unsigned NO_TOKEN = 0xffffffffu;

// A larger one is a better token: its logit's sortable key, then the complement of its id.
using Rank = unsigned long long;

__device__ __forceinline__ Rank rank_of(unsigned token, float logit) { return (Rank)sortable(logit) << 32 | ~token; }
__device__ __forceinline__ unsigned token_of(Rank rank) { return ~(unsigned)rank; }

// The best of the tokens `first`, `first + stride`, ... that rank below `above`.
__device__ __forceinline__ Rank best_below(const float* logits, unsigned vocab, Rank above, unsigned first, unsigned stride) {
    Rank best = 0;
#pragma unroll 8
    for (unsigned token = first; token < vocab; token += stride) {
        const Rank rank = rank_of(token, logits[token]);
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

// The tokens of some logits, best first. A thread owns every blockDim-th token and knows its best.
// When that is taken, all threads help the owner to its next.
struct Ranking {
    const float* logits;
    unsigned vocab;
    Rank own, best;

    __device__ __forceinline__ Ranking(const float* logits, unsigned vocab)
        : logits(logits), vocab(vocab), own(best_below(logits, vocab, ~0ull, threadIdx.x, blockDim.x)), best(best_of_all(own)) {}

    // NO_TOKEN once all have been taken.
    __device__ __forceinline__ unsigned token() const { return token_of(best); }
    __device__ __forceinline__ float logit() const { return unsorted((unsigned)(best >> 32)); }

    __device__ __forceinline__ void advance() {
        const unsigned owner = token() % blockDim.x;
        const Rank next = best_of_all(best_below(logits, vocab, best, owner + threadIdx.x * blockDim.x, blockDim.x * blockDim.x));
        if (threadIdx.x == owner) own = next;
        best = best_of_all(own);
    }
};

__device__ __forceinline__ float sum_of_exponentials(const float* logits, unsigned vocab, float largest) {
    float mass = 0.0f;
#pragma unroll 8
    for (unsigned token = threadIdx.x; token < vocab; token += blockDim.x) mass += expf(logits[token] - largest);
    return sum_lanes<WARP>(__uint_as_float(across_warps(__float_as_uint(sum_lanes<WARP>(mass)))));
}

// As the bits that a row of scores holds.
struct Logprob {
    float largest, log_mass, lowest;

    __device__ __forceinline__ unsigned operator()(float logit) const { return __float_as_uint(fmaxf(logit - largest - log_mass, lowest)); }
};
