{% include "prelude" %}

{% include "formats" %}

{% include "weight_stream" %}

{% include "matmul_tiles" %}

constexpr unsigned TOKEN_TILES = {{ token_tiles }};

// [tile of weights][tile of tokens]; see `mma_bf16`.
using Sums = float[WARP_TILES][TOKEN_TILES][4];

// A thread's eight columns of a unit, with zeros past the row's end. Where there is no such row or
// unit, it leaves `out` as it is.
template <class F> __device__ __forceinline__ void load_columns(float (&out)[8], const float* row, unsigned unit, unsigned columns) {
    if (!row || unit * UNIT >= columns) return;
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const unsigned first = unit * UNIT + own_column<F>(half);
{% if ragged %}
        if (first + 4 > columns) {
#pragma unroll
            for (unsigned i = 0; i < 4; i++) out[4 * half + i] = first + i < columns ? row[first + i] : 0.0f;
            continue;
        }
{% endif %}
        load_floats(out + 4 * half, row + first);
    }
}

// Eight activations as pairs of bf16.
struct Activations {
    uint4 high, low;
    // For formats with minimums, the sums of each group's activations: [group][token of the lane's two].
    float totals[4];
};

// The norm's gains go on the input, and its scale on the finished dot product. The whole warp calls this.
template <class F> __device__ __forceinline__ Activations split_activations(const float (&x)[8], const float (&gains)[8], float& squares) {
    unsigned high[4], low[4];
    float pair_sums[4];
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        float first = x[2 * i], second = x[2 * i + 1];
        if (NORM) {
            squares = fmaf(second, second, fmaf(first, first, squares));
            first = mul(first, gains[2 * i]);
            second = mul(second, gains[2 * i + 1]);
        }
        split_bf16(first, second, high[i], low[i]);
        pair_sums[i] = first + second;
    }
    Activations split = {uint4{high[0], high[1], high[2], high[3]}, uint4{low[0], low[1], low[2], low[3]}, {}};
    if constexpr (F::MINIMUMS) {
        // One mma with ones for weights adds up across lanes, and leaves each total beside its
        // token's sums. With two groups, rows 0 to 7 pick the first and the others the second.
        constexpr unsigned FIRST = F::UNIT_GROUPS == 1 ? 0x3f803f80u : 0x3f80u, SECOND = 0x3f800000u;
        const unsigned ones[4] = {FIRST, SECOND, FIRST, SECOND};
        unsigned sums_high, sums_low;
        split_bf16(pair_sums[0] + pair_sums[1], pair_sums[2] + pair_sums[3], sums_high, sums_low);
        mma_bf16(split.totals, ones, sums_high, sums_low);
    }
    return split;
}

// Of both mma of a unit, or of those from FIRST to before END.
template <unsigned FIRST = 0, unsigned END = 2>
__device__ __forceinline__ void add_products(float (&sums)[4], const unsigned (&weights)[2][4], uint4 x) {
    if (FIRST == 0) mma_bf16(sums, weights[0], x.x, x.y);
    if (END == 2) mma_bf16(sums, weights[1], x.z, x.w);
}

template <class F, unsigned GROUP> __device__ __forceinline__ void add_group(float (&sums)[4], const WeightFragments& weights, const Activations& x) {
    constexpr unsigned END = GROUP + 2 / F::UNIT_GROUPS;
    float unscaled[4] = {};
    add_products<GROUP, END>(unscaled, weights.high, x.low);
    add_products<GROUP, END>(unscaled, weights.high, x.high);
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        sums[i] = fmaf(unscaled[i], weights.scales[GROUP][i / 2], sums[i]);
        if (F::MINIMUMS) sums[i] = fmaf(x.totals[2 * GROUP + i % 2], weights.offsets[GROUP][i / 2], sums[i]);
    }
}

template <class F> __device__ __forceinline__ void add_unit(float (&sums)[4], const WeightFragments& weights, const Activations& x) {
    if constexpr (F::QUANTISED) {
        add_group<F, 0>(sums, weights, x);
        if constexpr (F::UNIT_GROUPS == 2) add_group<F, 1>(sums, weights, x);
    } else {
        // Tensor cores cut a sum toward zero, so a chain along the whole row would drift.
        float own[4] = {};
        if (F::NUMBERS != Numbers::bf16) add_products(own, weights.low, x.high);
        add_products(own, weights.high, x.low);
        add_products(own, weights.high, x.high);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) sums[i] += own[i];
    }
}
