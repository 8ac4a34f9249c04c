{% include "prelude" %}

// Sampling: one block for each row. Every filter keeps the logits at or above some floor, so it
// finds that floor without sorting, then takes the largest logit plus Gumbel noise above it. Only
// slices whose largest logit reaches the floor are read. Sums across threads are of integers or in
// a fixed order, so a draw is repeatable.

constexpr unsigned NOT_FINITE = 0xffffffffu;
constexpr unsigned MINUS_INFINITY = 0x007fffffu;
// Probabilities are added as integers, of which this many make 1.
constexpr float WHOLE = 2147483648.0f;
constexpr unsigned BINS = 256;

struct Shared {
    unsigned bins[BINS];
    float warp_masses[WARP];
    unsigned digit, missing, top, best_score, best_token;
};
static_assert(sizeof(Shared) <= {{ state_bytes }}, "the slices' maxima come after this");

// These two visit this thread's share of the keys at or above a floor, in rising order of id.
struct EachSlice {
    const unsigned* slice_keys;
    unsigned slices;

    template <class Visit> __device__ __forceinline__ void operator()(unsigned floor, Visit visit) const {
        for (unsigned index = threadIdx.x; index < slices; index += blockDim.x) {
            if (slice_keys[index] >= floor) visit(index, slice_keys[index]);
        }
    }
};

struct EachToken {
    const unsigned* slice_keys;
    const float* logits;
    unsigned slices, slice, vocab;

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
                    if (keys[i] >= floor) visit(first + i * WARP, keys[i]);
                }
            }
        }
    }
};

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
        each_key(max(lowest, prefix), [&](unsigned, unsigned key) {
            if ((key & known) == prefix) atomicAdd(&shared.bins[key >> shift & (BINS - 1)], amount(key));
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

__device__ __forceinline__ unsigned mix_bits(unsigned x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

__device__ __forceinline__ float gumbel(const unsigned* noise_key, unsigned token) {
    const unsigned bits = mix_bits(mix_bits(token + noise_key[0]) ^ noise_key[1]);
    return -logf(-log1pf(-fminf(((float)bits + 0.5f) / 4294967296.0f, 0.99999994f)));
}

extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) sample({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.x;
    if (row >= active_rows) return;
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    Shared& shared = *(Shared*)dynamic_shared();
    unsigned* const slice_keys = (unsigned*)(dynamic_shared() + {{ state_bytes }});
    const unsigned* const record = output_record(step, row);
    const float temperature = __uint_as_float(record[{{ output.temperature }}]);
    const float top_p = __uint_as_float(record[{{ output.top_p }}]), min_p = __uint_as_float(record[{{ output.min_p }}]);
    const unsigned top_k = record[{{ output.top_k }}];
    const bool greedy = temperature == 0.0f;

    if (threadIdx.x == 0) {
        shared.top = shared.best_score = 0;
        shared.best_token = NOT_FINITE;
    }
    __syncthreads();
    unsigned top = 0;
    for (unsigned index = threadIdx.x; index < slices; index += blockDim.x) {
        slice_keys[index] = maxima.row(row)[index];
        top = max(top, slice_keys[index]);
    }
    top = warp_max(top);
    if (lane == 0) atomicMax(&shared.top, top);
    __syncthreads();
    top = shared.top;
    if (top == NOT_FINITE || top == MINUS_INFINITY) {
        if (threadIdx.x == 0) *out.row(row) = NOT_FINITE;
        return;
    }
    const float largest = unsorted(top);

    const EachSlice each_slice = {slice_keys, slices};
    const EachToken each_token = {slice_keys, is_shaped(record) ? shaped.row(row) : logits.row(row), slices, slice, vocab};
    const auto log_weight = [&](unsigned key) { return (unsorted(key) - largest) / temperature; };

    unsigned lowest = greedy ? top : MINUS_INFINITY + 1;
    if (!greedy && top_k != 0 && top_k < vocab) {
        const auto one = [](unsigned) { return 1u; };
        // The k-th largest logit is at least the k-th largest of the slices' maxima.
        if (top_k < slices) lowest = find_floor(shared, each_slice, one, lowest, top_k);
        lowest = find_floor(shared, each_token, one, lowest, top_k);
    }
    if (!greedy && top_p < 1.0f) {
        float mass = 0.0f;
        each_token(lowest, [&](unsigned, unsigned key) { mass += expf(log_weight(key)); });
        mass = sum_lanes<WARP>(mass);
        if (lane == 0) shared.warp_masses[warp] = mass;
        __syncthreads();
        mass = 0.0f;
        for (unsigned other = 0; other < warps; other++) mass += shared.warp_masses[other];
        const float units = WHOLE / mass;
        const auto probability = [&](unsigned key) { return (unsigned)fmaf(expf(log_weight(key)), units, 0.5f); };
        lowest = find_floor(shared, each_token, probability, lowest, max((unsigned)(top_p * WHOLE), 1u));
    }
    if (!greedy && min_p > 0.0f) lowest = max(lowest, min(top, sortable(largest + mul(temperature, logf(min_p)))));

    unsigned own_score = 0, own_token = NOT_FINITE;
    each_token(lowest, [&](unsigned token, unsigned key) {
        const unsigned score = sortable(greedy ? 0.0f : log_weight(key) + gumbel(record + {{ output.noise_key }}, token));
        if (score > own_score) {
            own_score = score;
            own_token = token;
        }
    });
    const unsigned warp_score = warp_max(own_score);
    if (lane == 0) atomicMax(&shared.best_score, warp_score);
    __syncthreads();
    if (own_score == shared.best_score) atomicMin(&shared.best_token, own_token);
    __syncthreads();
    if (threadIdx.x == 0) *out.row(row) = shared.best_token;
}
