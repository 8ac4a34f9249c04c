{% include "matmul_common" %}

{% if experts_per_lane %}
{% include "routing" %}

{% endif %}
{% if combines %}
// For each 16 columns, the slots that are done; zero between launches. Each stream loads its own
// copy of a module, so no two launches use it at once.
MODULE_VARIABLE unsigned arrivals[{{ widest_combine }} / 16];

{% endif %}
// The matmul for up to 16 rows, which is bound by reading weights. Each warp works alone: it
// streams its rows of weights over its share of the columns, and reads activations a round ahead.
// How many warps share a row depends on the number of columns only, and so does the order of a sum.

// Units in a round. A round waits for L2 once, so one unit would starve an SM that has one block.
constexpr unsigned ROUND = 2;

template <class Stream>
__device__ __forceinline__ void accumulate(Sums& sums, float (&squares)[TOKEN_TILES], Stream stream,
                                           const float* const (&inputs)[TOKEN_TILES], const float* gains, unsigned tokens, unsigned columns) {
    using F = typename Stream::Stored;
    float x[ROUND][TOKEN_TILES][8] = {}, unit_gains[ROUND][8] = {};
    const auto load = [&](unsigned first) {
#pragma unroll
        for (unsigned i = 0; i < ROUND; i++) {
            if (NORM) load_columns<F>(unit_gains[i], gains, first + i, columns);
#pragma unroll
            for (unsigned n = 0; n < TOKEN_TILES; n++) load_columns<F>(x[i][n], inputs[n], first + i, columns);
        }
    };
    stream.start();
    load(stream.first_unit);
    // The kernel before this one left the activations in L2, but not the gains.
    for (unsigned unit = stream.first_unit + threadIdx.x % WARP; NORM && unit < stream.end_unit; unit += WARP) prefetch(gains + unit * UNIT);
#pragma unroll 1
    for (unsigned first = stream.first_unit; first < stream.end_unit; first += ROUND) {
        Activations split[ROUND][TOKEN_TILES] = {};
#pragma unroll
        for (unsigned i = 0; i < ROUND && first + i < stream.end_unit; i++) {
#pragma unroll
            for (unsigned n = 0; n < TOKEN_TILES; n++) {
                if (n == 0 || 8 * n < tokens) split[i][n] = split_activations<F>(x[i][n], unit_gains[i], squares[n]);
            }
        }
        load(first + ROUND);
#pragma unroll
        for (unsigned i = 0; i < ROUND && first + i < stream.end_unit; i++) {
            stream.advance(first + i);
#pragma unroll
            for (unsigned m = 0; m < WARP_TILES; m++) {
                const WeightFragments weights = stream.read(first + i, m);
#pragma unroll
                for (unsigned n = 0; n < TOKEN_TILES; n++) {
                    if (n == 0 || 8 * n < tokens) add_unit<F>(sums[m][n], weights, split[i][n]);
                }
            }
        }
    }
    copy_wait<0>();
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP, {{ resident_blocks }}) matmul_decode({{ parameters }}) {
{{ locals }}
{% include "matmul_work" %}

    const unsigned share = warp % column_warps, first = warp / column_warps * WARP_ROWS;
    const WarpRows rows = part.from(first);
    const float* inputs[TOKEN_TILES];
#pragma unroll
    for (unsigned n = 0; n < TOKEN_TILES; n++) inputs[n] = input_of(8 * n + lane / 4);

    Sums sums = {};
    float squares[TOKEN_TILES] = {};
{% for format in formats %}
    if (rows.count != 0 && part.format == {{ loop.index0 }}) {
        accumulate(sums, squares, Stream{{ loop.index0 }}::of_share(rows, ring, units, share, column_warps), inputs, gains, tile.count, columns);
    }
{% endfor %}

    // The first warp of each row adds the others' shares, which they leave in their rings.
    constexpr unsigned PER_TILE = 4 * WARP_TILES + 1;
    static_assert(TOKEN_TILES * PER_TILE * WARP * 4 <= RING_BYTES, "a warp's sums fit its ring");
    if (column_warps > 1) {
        __syncwarp();
        float* const own = (float*)ring + lane;
#pragma unroll
        for (unsigned n = 0; n < TOKEN_TILES; n++) {
#pragma unroll
            for (unsigned i = 0; i < 4 * WARP_TILES; i++) own[(n * PER_TILE + i) * WARP] = sums[i / 4][n][i % 4];
            if (NORM) own[(n * PER_TILE + 4 * WARP_TILES) * WARP] = squares[n];
        }
        __syncthreads();
        if (share != 0) return;
#pragma unroll 1
        for (unsigned later = 1; later < column_warps; later++) {
            const float* const other = own + later * (RING_BYTES / 4);
#pragma unroll
            for (unsigned n = 0; n < TOKEN_TILES; n++) {
#pragma unroll
                for (unsigned i = 0; i < 4 * WARP_TILES; i++) sums[i / 4][n][i % 4] += other[(n * PER_TILE + i) * WARP];
                if (NORM) squares[n] += other[(n * PER_TILE + 4 * WARP_TILES) * WARP];
            }
        }
    }
    if (rows.count == 0) return;

#pragma unroll
    for (unsigned n = 0; n < TOKEN_TILES; n++) {
        const float loaded_scale = NORM ? norm_scale(sum_lanes<4>(squares[n]), columns, eps) : 1.0f;
#pragma unroll
        for (unsigned i = 0; i < 2; i++) {
            const unsigned token = lane % 4 * 2 + i;
            const float scale = NORM ? shuffle_float(loaded_scale, 4 * token) : 1.0f;
#pragma unroll
            for (unsigned m = 0; m < WARP_TILES; m++) {
                store_sums(8 * n + token, first + 16 * m + lane / 4 * 2, scale, sums[m][n][i], sums[m][n][2 + i]);
            }
        }
    }
{% if combines %}

    // The step has one row. Of the warps that make these columns for its slots, the last to finish
    // adds them up. None waits, and the order of the sum does not depend on which it is.
    const unsigned column = part.first_row + first;
    __threadfence();
    __syncwarp();
    const unsigned earlier = lane == 0 ? atomicAdd(&arrivals[column / 16], 1u) : 0;
    if (shuffle(earlier, 0) != {{ combines - 1 }}) return;
    if (lane == 0) arrivals[column / 16] = 0;
    __threadfence();
    __syncwarp();
    // Volatile, as other blocks wrote them, and this SM's L1 would not know.
    const View<const volatile float> pairs = {out.first, out.stride};
    if (lane < rows.count) combined_store(0, column + lane, combine<{{ combines }}>(tile_words, pairs, 0, column + lane), 0.0f);
{% endif %}
}
