{% include "matmul_common" %}

// The matmul for tiles of 16 to 64 rows, which is bound by the tensor cores. Each warp streams its
// own rows of weights. The block splits each unit of activations once, into shared memory, where
// they lie in the order in which lanes read them; two units take turns there.

constexpr unsigned TOKENS = 8 * TOKEN_TILES;
// Four threads split a token's unit.
constexpr unsigned TOKENS_AT_ONCE = WARPS * WARP / 4;
constexpr unsigned OWN_TOKENS = (TOKENS + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE;
constexpr unsigned PLANE_BYTES = TOKENS * UNIT * 2;
// After the planes, for formats with minimums: the `totals` of the first four lanes of each tile of tokens.
constexpr unsigned TOTALS_BYTES = TOKEN_TILES * 4 * 16;

template <class Stream>
__device__ __forceinline__ void accumulate(Sums& sums, float (&squares)[OWN_TOKENS], Stream stream, unsigned units,
                                           const float* const (&inputs)[OWN_TOKENS], const float* gains, unsigned tokens, unsigned columns) {
    using F = typename Stream::Stored;
    float x[OWN_TOKENS][8] = {}, unit_gains[8] = {};
    const auto load = [&](unsigned unit) {
        if (NORM) load_columns<F>(unit_gains, gains, unit, columns);
#pragma unroll
        for (unsigned i = 0; i < OWN_TOKENS; i++) load_columns<F>(x[i], inputs[i], unit, columns);
    };
    stream.start();
    load(0);
#pragma unroll 1
    for (unsigned unit = 0; unit < units; unit++) {
        unsigned char* const planes = dynamic_shared() + WARPS * RING_BYTES + unit % 2 * 2 * PLANE_BYTES;
        unsigned char* const totals = dynamic_shared() + WARPS * RING_BYTES + 4 * PLANE_BYTES + unit % 2 * TOTALS_BYTES + threadIdx.x % 4 * 16;
#pragma unroll
        for (unsigned i = 0; i < OWN_TOKENS; i++) {
            const unsigned at = 16 * (i * WARPS * WARP + threadIdx.x);
            if (at >= PLANE_BYTES) break;
            const Activations split = split_activations<F>(x[i], unit_gains, squares[i]);
            store16(planes + at, split.high);
            store16(planes + PLANE_BYTES + at, split.low);
            if (F::MINIMUMS && threadIdx.x % WARP < 4) store_floats(totals + at / (16 * WARP) * 64, split.totals);
        }
        load(unit + 1);
        stream.advance(unit);
        __syncthreads();
        if (stream.rows.count == 0) continue;

        WeightFragments weights[WARP_TILES];
#pragma unroll
        for (unsigned m = 0; m < WARP_TILES; m++) weights[m] = stream.read(unit, m);
#pragma unroll
        for (unsigned n = 0; n < TOKEN_TILES; n++) {
            // An expert's tile is seldom full. Going by pairs leaves enough mma between branches.
            if (n % 2 == 0 && 8 * n >= tokens) break;
            const unsigned char* const at = planes + 16 * (n * WARP + threadIdx.x % WARP);
            Activations split = {load16(at), load16(at + PLANE_BYTES), {}};
            if (F::MINIMUMS) load_floats(split.totals, totals + n * 64);
#pragma unroll
            for (unsigned m = 0; m < WARP_TILES; m++) add_unit<F>(sums[m][n], weights[m], split);
        }
    }
    copy_wait<0>();
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP, 2) matmul_prefill({{ parameters }}) {
{{ locals }}
{% include "matmul_work" %}

    const WarpRows rows = part.from(warp * WARP_ROWS);
    const float* inputs[OWN_TOKENS];
#pragma unroll
    for (unsigned i = 0; i < OWN_TOKENS; i++) inputs[i] = input_of(i * TOKENS_AT_ONCE + threadIdx.x / 4);

    Sums sums = {};
    float squares[OWN_TOKENS] = {};
{% for format in formats %}
    if (part.format == {{ loop.index0 }}) {
        accumulate(sums, squares, Stream{{ loop.index0 }}{rows, ring, 0, rows.count == 0 ? 0 : units}, units, inputs, gains, tile.count, columns);
    }
{% endfor %}

    // The sums go through shared memory, so that a warp stores a run of one token's columns. The
    // padding keeps tokens on different banks, and holds each one's scale.
    constexpr unsigned BLOCK_ROWS = WARPS * WARP_ROWS, STRIDE = BLOCK_ROWS + 4;
    float* const results = (float*)dynamic_shared();
    __syncthreads();
#pragma unroll
    for (unsigned i = 0; i < OWN_TOKENS; i++) {
        const unsigned token = i * TOKENS_AT_ONCE + threadIdx.x / 4;
        const float scale = NORM ? norm_scale(sum_lanes<4>(squares[i]), columns, eps) : 1.0f;
        if (lane % 4 == 0 && token < TOKENS) results[token * STRIDE + BLOCK_ROWS] = scale;
    }
#pragma unroll
    for (unsigned column = 0; column < 2 * TOKEN_TILES; column++) {
        const unsigned n = column / 2, i = column % 2, token = 8 * n + lane % 4 * 2 + i;
#pragma unroll
        for (unsigned m = 0; m < WARP_TILES; m++) {
            store8(results + token * STRIDE + warp * WARP_ROWS + 16 * m + lane / 4 * 2,
                   uint2{__float_as_uint(sums[m][n][i]), __float_as_uint(sums[m][n][2 + i])});
        }
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned token = warp; token < tile.count; token += WARPS) {
        const float* const own = results + token * STRIDE;
#pragma unroll
        for (unsigned i = 0; i < BLOCK_ROWS / (2 * WARP); i++) {
            const unsigned first = 2 * (i * WARP + lane);
            store_sums(token, first, own[BLOCK_ROWS], own[first], own[first + 1]);
        }
    }
}
