// A warp's dot products. A row is cut into rounds, which are dealt in turn to the warps that share it.
// How many those are depends on the number of columns only, and so does the order of a sum.
constexpr unsigned ROUND = 4, COLUMN_WARPS = {{ column_warps }}, ROUND_STRIDE = COLUMN_WARPS * ROUND;
// Whether a row ends inside a round.
constexpr bool RAGGED = {{ "true" if ragged else "false" }};
// The shared memory of each warp, which needs no barrier of the block.
constexpr unsigned WARP_BYTES = {{ warp_bytes }};

// The inverse of `WarpRows::in_slot`. A slot without a row holds any bits, and its sums are dropped.
__device__ __forceinline__ unsigned slot_of(unsigned row) { return row / 16 * 16 + row % 2 * 8 + row % 16 / 2; }

__device__ __forceinline__ unsigned own_slot(unsigned tile, unsigned half) { return 16 * tile + 8 * half + threadIdx.x % WARP / 4; }

// The 32 bits that start `shift` bits into `low`, with `high` above it.
__device__ __forceinline__ unsigned shift_pair(unsigned low, unsigned high, unsigned shift) {
    return (unsigned)(((unsigned long long)high << 32 | low) >> shift);
}

// One aligned access of one, two or four words.
template <unsigned N> __device__ __forceinline__ void load_words(unsigned (&out)[N], const void* at) {
    if constexpr (N == 4) {
        const uint4 words = load16(at);
        out[0] = words.x, out[1] = words.y, out[2] = words.z, out[3] = words.w;
    } else if constexpr (N == 2) {
        const uint2 words = load8(at);
        out[0] = words.x, out[1] = words.y;
    } else {
        out[0] = load4(at);
    }
}

template <unsigned N> __device__ __forceinline__ void store_words(void* at, const unsigned (&words)[N]) {
    if constexpr (N == 4) store16(at, uint4{words[0], words[1], words[2], words[3]});
    else store8(at, uint2{words[0], words[1]});
}

{% include "decode_codes" %}

{% include "decode_scales" %}

{% include "decode_inputs" %}

// [tile of weights][tile of tokens][row of the lane's two]
using Sums = float[WARP_TILES][TOKEN_TILES][2];

// Tensor cores cut a sum toward zero, so each group starts from zero and joins the row's sum by an ordinary add.
template <class F>
__device__ __forceinline__ void add_group(float (&sums)[2], const WeightFragments& weights, unsigned group, uint4 x, float total) {
    float products[4] = {};
    const auto multiply = [&](const unsigned (&operands)[2][4]) {
        if (group == 0) mma_bf16(products, operands[0], x.x, x.y);
        if (group == F::UNIT_GROUPS - 1) mma_bf16(products, operands[1], x.z, x.w);
    };
    if (!F::QUANTISED && F::NUMBERS != Numbers::bf16) multiply(weights.low);
    multiply(weights.high);
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const float product = products[2 * half] + products[2 * half + 1];
        sums[half] = F::QUANTISED ? fmaf(product, weights.scales[group][half], sums[half]) : sums[half] + product;
        if (F::MINIMUMS) sums[half] = fmaf(total, weights.offsets[group][half], sums[half]);
    }
}

// Adds N units from the one `within` the round, of which a ragged row may have only `left`.
template <unsigned N, class F, class Ring>
__device__ __forceinline__ void add_units(Sums& sums, const Ring& codes, const RoundScales<F>& scales, const Inputs<F>& inputs, unsigned within, unsigned left) {
    WeightFragments weights[WARP_TILES][N] = {};
#pragma unroll
    for (unsigned row = 0; row < 2 * WARP_TILES; row++) {
        unsigned details[N] = {};
        scales.read(weights[row / 2], details, within, row / 2, row % 2);
#pragma unroll
        for (unsigned unit = 0; unit < N; unit++) codes.read(weights[row / 2][unit], within + unit, row / 2, row % 2, details[unit]);
    }
#pragma unroll
    for (unsigned n = 0; n < TOKEN_TILES; n++) {
        if (n != 0 && 4 * n >= inputs.from.tokens) break;
        unsigned totals[F::UNIT_GROUPS][N] = {};
#pragma unroll
        for (unsigned group = 0; group < F::UNIT_GROUPS; group++) {
            if (F::MINIMUMS) inputs.totals(totals[group], group, within, n);
        }
#pragma unroll
        for (unsigned unit = 0; unit < N; unit++) {
            if (RAGGED && unit >= left) break;
            const uint4 x = inputs.operands(within + unit, n);
#pragma unroll
            for (unsigned i = 0; i < WARP_TILES * F::UNIT_GROUPS; i++) {
                const unsigned m = i / F::UNIT_GROUPS, group = i % F::UNIT_GROUPS;
                add_group<F>(sums[m][n], weights[m][unit], group, x, __uint_as_float(totals[group][unit]));
            }
        }
    }
}

// The weights are under way before `find_inputs` reads anything of the step.
template <class F, class Ring, class FindInputs>
__device__ __forceinline__ void accumulate(Sums& sums, Squares& squares, WarpRows rows, unsigned warp, const float* gains,
                                           unsigned columns, FindInputs find_inputs) {
    static_assert(Ring::BYTES + RoundScales<F>::BYTES + Inputs<F>::BYTES <= WARP_BYTES, "the emitter sized shared memory for another layout");
    // The units between two barriers of the warp.
    constexpr unsigned STEP = Ring::STAGE_UNITS < PIECE ? Ring::STAGE_UNITS : PIECE;
    const unsigned units = (columns + UNIT - 1) / UNIT, share = warp % COLUMN_WARPS;
    unsigned char* const own = dynamic_shared() + warp * WARP_BYTES;
    Ring codes = {rows, own};
    RoundScales<F> scales = {rows, own + Ring::BYTES};
    codes.start(share * ROUND, units);
    scales.start(share * ROUND);
    // Or ptxas moves the load of the step's rows, and the wait for it, ahead of those copies.
    __syncwarp();

    Inputs<F> inputs = {find_inputs(), gains, columns, own + Ring::BYTES + RoundScales<F>::BYTES};
    if (inputs.from.tokens == 0) return copy_wait<0>();
#pragma unroll
    for (unsigned piece = 0; piece < PIECES; piece++) inputs.load(share * ROUND, piece);
    // The kernel before this one left the activations in L2, but not the gains.
#pragma unroll 1
    for (unsigned unit = share * WARP + threadIdx.x % WARP; NORM && unit < units; unit += COLUMN_WARPS * WARP) prefetch(gains + unit * UNIT);

#pragma unroll 1
    for (unsigned first = share * ROUND; first < units; first += ROUND_STRIDE) {
        const unsigned next = first + ROUND_STRIDE;
        scales.widen();
        if (next < units) scales.load(next);
#pragma unroll
        for (unsigned within = 0; within < ROUND; within += STEP) {
            if (RAGGED && first + within >= units) break;
            if (within % PIECE == 0) {
                inputs.split(within / PIECE, squares);
                if (next < units) inputs.load(next, within / PIECE);
            }
            if (within % Ring::STAGE_UNITS == 0) codes.wait();
            __syncwarp();
            add_units<STEP>(sums, codes, scales, inputs, within, units - first - within);
            __syncwarp();
            if ((within + STEP) % Ring::STAGE_UNITS == 0) codes.refill(within, units - first);
        }
    }
    copy_wait<0>();
}
