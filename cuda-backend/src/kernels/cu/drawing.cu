// What the samplers share. Every filter keeps the logits at or above some floor, so a block finds
// that floor without sorting, then takes the largest logit plus Gumbel noise above it. Sums across
// threads are of integers or in a fixed order, so a draw is repeatable.
//
// An `Each` takes a floor and a function, and calls that for this thread's share of the keys at or
// above the floor: with an id, the key, and how many tokens the id stands for. The whole block calls
// whatever takes a `Shared`.

constexpr unsigned NOT_FINITE = 0xffffffffu;
constexpr unsigned MINUS_INFINITY = 0x007fffffu, LOWEST_FINITE = MINUS_INFINITY + 1;
// Probabilities are added as integers, of which this many make 1.
constexpr float WHOLE = 2147483648.0f;
constexpr unsigned BINS = 256;

struct Shared {
    unsigned bins[BINS];
    float warp_masses[WARP];
    unsigned digit, missing, top, best_score, best_token;
};
static_assert(sizeof(Shared) <= {{ state_bytes }}, "a kernel's own shared words come after this");

// The largest of the threads' keys. It also readies `shared` for one `best_token`.
__device__ __forceinline__ unsigned top_key(Shared& shared, unsigned own) {
    if (threadIdx.x == 0) {
        shared.top = shared.best_score = 0;
        shared.best_token = NOT_FINITE;
    }
    __syncthreads();
    own = warp_max(own);
    if (threadIdx.x % WARP == 0) atomicMax(&shared.top, own);
    __syncthreads();
    return shared.top;
}

__device__ __forceinline__ bool can_draw(unsigned top) { return top != NOT_FINITE && top != MINUS_INFINITY; }

// The highest floor, at least `lowest`, at or above which the amounts add up to `needed`. It is
// found a byte at a time, from a histogram of the keys that have the bytes so far.
template <class Each, class Amount>
__device__ __forceinline__ unsigned find_floor(Shared& shared, Each each_key, Amount amount, unsigned lowest, unsigned needed) {
    unsigned prefix = 0, known = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (unsigned bin = threadIdx.x; bin < BINS; bin += blockDim.x) shared.bins[bin] = 0;
        __syncthreads();
        if (threadIdx.x == 0) {
            shared.digit = 0;
            shared.missing = needed;
        }
        each_key(max(lowest, prefix), [&](unsigned, unsigned key, unsigned count) {
            if ((key & known) == prefix) atomicAdd(&shared.bins[key >> shift & (BINS - 1)], count * amount(key));
        });
        __syncthreads();
        // One warp goes down the bins, a run to a lane.
        if (threadIdx.x < WARP) {
            constexpr unsigned RUN = BINS / WARP;
            const unsigned highest = BINS - 1 - threadIdx.x * RUN;
            unsigned own = 0;
            for (unsigned i = 0; i < RUN; i++) own += shared.bins[highest - i];
            unsigned above = running_sum(own) - own;
            for (unsigned i = 0; i < RUN; i++) {
                const unsigned through = above + shared.bins[highest - i];
                if (above < needed && through >= needed) {
                    shared.digit = highest - i;
                    shared.missing = needed - above;
                }
                above = through;
            }
        }
        __syncthreads();
        prefix |= shared.digit << shift;
        known |= (BINS - 1) << shift;
        needed = shared.missing;
    }
    return max(prefix, lowest);
}

// The `count`-th largest key, if that is above `lowest`.
template <class Each> __device__ __forceinline__ unsigned count_floor(Shared& shared, Each each_key, unsigned lowest, unsigned count) {
    return find_floor(shared, each_key, [](unsigned) { return 1u; }, lowest, count);
}

__device__ __forceinline__ unsigned mix_bits(unsigned x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

__device__ __forceinline__ float gumbel(const unsigned* noise_key, unsigned token) {
    const unsigned bits = mix_bits(mix_bits(token + noise_key[0]) ^ noise_key[1]);
    return -logf(-log1pf(-fminf(((float)bits + 0.5f) / 4294967296.0f, 0.99999994f)));
}

// How a row draws from logits of which `top` is the largest key.
struct Draw {
    float temperature, top_p, min_p;
    unsigned top_k, top;
    const unsigned* noise_key;

    __device__ __forceinline__ Draw(const unsigned* record, unsigned top)
        : temperature(__uint_as_float(record[{{ output.temperature }}])), top_p(__uint_as_float(record[{{ output.top_p }}])),
          min_p(__uint_as_float(record[{{ output.min_p }}])), top_k(record[{{ output.top_k }}]), top(top), noise_key(record + {{ output.noise_key }}) {}

    __device__ __forceinline__ bool greedy() const { return temperature == 0.0f; }
    __device__ __forceinline__ float log_weight(unsigned key) const { return (unsorted(key) - unsorted(top)) / temperature; }

    // Raises the floor of top-k to those of top-p and min-p.
    template <class Each> __device__ __forceinline__ unsigned probability_floor(Shared& shared, Each each_token, unsigned lowest) const {
        if (top_p < 1.0f) {
            float mass = 0.0f;
            each_token(lowest, [&](unsigned, unsigned key, unsigned count) { mass = fmaf((float)count, expf(log_weight(key)), mass); });
            mass = sum_lanes<WARP>(mass);
            if (threadIdx.x % WARP == 0) shared.warp_masses[threadIdx.x / WARP] = mass;
            __syncthreads();
            mass = 0.0f;
            for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) mass += shared.warp_masses[warp];
            const float units = WHOLE / mass;
            const auto probability = [&](unsigned key) { return (unsigned)fmaf(expf(log_weight(key)), units, 0.5f); };
            lowest = find_floor(shared, each_token, probability, lowest, max((unsigned)(top_p * WHOLE), 1u));
        }
        return min_p > 0.0f ? max(lowest, min(top, sortable(unsorted(top) + mul(temperature, logf(min_p))))) : lowest;
    }

    // The winner among the keys from `lowest` to `highest`, and the lower id among equals.
    template <class Each> __device__ __forceinline__ unsigned best_token(Shared& shared, Each each_token, unsigned lowest, unsigned highest) const {
        unsigned own_score = 0, own_token = NOT_FINITE;
        each_token(lowest, [&](unsigned token, unsigned key, unsigned) {
            if (key > highest) return;
            const unsigned score = sortable(greedy() ? 0.0f : log_weight(key) + gumbel(noise_key, token));
            if (score > own_score || (score == own_score && token < own_token)) {
                own_score = score;
                own_token = token;
            }
        });
        const unsigned warp_score = warp_max(own_score);
        if (threadIdx.x % WARP == 0) atomicMax(&shared.best_score, warp_score);
        __syncthreads();
        if (own_score == shared.best_score && own_token != NOT_FINITE) atomicMin(&shared.best_token, own_token);
        __syncthreads();
        return shared.best_token;
    }
};
