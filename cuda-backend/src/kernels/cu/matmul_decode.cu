{% include "prelude" %}

{% include "formats" %}

{% include "unpack" %}

{% include "matmul_tiles" %}

{% include "decode_rounds" %}

{% if experts_per_lane %}
{% include "routing" %}

{% endif %}
{% if combines %}
// For each row of the step and each warp's rows of weights, the slots that are done; zero between
// launches. Each stream loads its own copy of a module, so no two launches use it at once.
MODULE_VARIABLE unsigned arrivals[{{ combines.counters }}];

{% endif %}
// The matmul for tiles of up to 16 rows, which is bound by reading weights. Each warp works alone until its sums are done.

constexpr unsigned ROW_WARPS = WARPS / COLUMN_WARPS;
// A lane stores two neighbouring rows of weights for a token.
constexpr unsigned STORING_LANES = WARP_ROWS / 2, TOKENS_AT_ONCE = WARP / STORING_LANES;

// What a warp leaves in its shared memory. The padding keeps tokens on different banks, and holds each one's squares.
using Results = float[TOKENS][WARP_ROWS + 8];
static_assert(sizeof(Results) <= WARP_BYTES, "a warp's sums fit its shared memory");

__device__ __forceinline__ void leave_results(Results& results, const Sums& sums, const Squares& squares) {
    const unsigned lane = threadIdx.x % WARP;
#pragma unroll
    for (unsigned i = 0; i < WARP_TILES * TOKEN_TILES; i++) {
        const unsigned m = i / TOKEN_TILES, n = i % TOKEN_TILES;
        const uint2 pair = {__float_as_uint(sums[m][n][0]), __float_as_uint(sums[m][n][1])};
        if (lane % 4 < TOKENS) store8(&results[4 * n + lane % 4][16 * m + lane / 4 * 2], pair);
    }
#pragma unroll
    for (unsigned pass = 0; NORM && pass < PASSES; pass++) {
        const float total = squares.total(pass);
        if (lane % TOKEN_LANES == 0) results[token_in(pass)][WARP_ROWS] = total;
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP, {{ resident_blocks }}) matmul_decode({{ parameters }}) {
{{ locals }}
    // Every lane gets the same, and the shuffle lets the compiler know.
    const unsigned warp = shuffle(threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
{% include "decode_work" %}

{% include "matmul_part" %}

    const unsigned share = warp % COLUMN_WARPS, first = (cut * ROW_WARPS + warp / COLUMN_WARPS) * own_rows;
    const WarpRows rows = part.from(first, own_rows);
    const auto find_inputs = [&] {
        if (!tile.listed) tile.count = min(tile_rows, max(load_in_turn4(step + count_at), first_token) - first_token);
        InputRows found = {{ "{{}" }}, tile.count};
#pragma unroll
        for (unsigned pass = 0; pass < PASSES; pass++) found.rows[pass] = input_of(min(token_in(pass), tile.count - 1));
        return found;
    };
    Sums sums = {};
    Squares squares;
{% for format in formats %}
    if (rows.count != 0 && part.format == {{ loop.index0 }}) {
        using Ring = CodeRing<Format{{ loop.index0 }}, {{ format.stage_units }}, {{ format.stages }}>;
        accumulate<Format{{ loop.index0 }}, Ring>(sums, squares, rows, warp, gains, columns, find_inputs);
    }
{% endfor %}

    __syncwarp();
    leave_results(*(Results*)(dynamic_shared() + warp * WARP_BYTES), sums, squares);
    if (COLUMN_WARPS > 1) __syncthreads();
    else __syncwarp();
    if (rows.count == 0) return;

    // The warps that shared the columns now share the tokens.
    const unsigned own_row = lane % STORING_LANES * 2;
#pragma unroll 1
    for (unsigned token = share * TOKENS_AT_ONCE + lane / STORING_LANES; token < tile.count; token += COLUMN_WARPS * TOKENS_AT_ONCE) {
        float totals[3] = {};
#pragma unroll
        for (unsigned other = 0; other < COLUMN_WARPS; other++) {
            const Results& results = *(const Results*)(dynamic_shared() + (warp - share + other) * WARP_BYTES);
            totals[0] += results[token][own_row];
            totals[1] += results[token][own_row + 1];
            if (NORM) totals[2] += results[token][WARP_ROWS];
        }
        if (own_row < rows.count) store_sums(token, first + own_row, NORM ? norm_scale(totals[2], columns, eps) : 1.0f, totals[0], totals[1]);
    }
{% if combines %}

    // Of the warps that make these columns for a row's slots, the last to finish adds them up. None
    // waits, and the order of the sum does not depend on which it is. A lane speaks for each token.
    constexpr unsigned SLOTS = {{ combines.slots }};
    const bool is_stored = lane < tile.count && lane / TOKENS_AT_ONCE % COLUMN_WARPS == share;
    const unsigned row = is_stored ? tile.row(lane) / SLOTS : 0;
    unsigned* const arrived = &arrivals[(row * gridDim.x + row_block) * ROW_WARPS + warp / COLUMN_WARPS];
    __threadfence();
    __syncwarp();
    const bool is_last = is_stored && atomicAdd(arrived, 1u) == SLOTS - 1;
    if (is_last) *arrived = 0;
    unsigned finished = __ballot_sync(~0u, is_last);
    if (finished == 0) return;
    __threadfence();
    __syncwarp();
    // Volatile, as other blocks wrote them, and this SM's L1 would not know.
    const View<const volatile float> pairs = {out.first, out.stride};
    const unsigned column = part.first_row + first + lane;
#pragma unroll 1
    for (; finished != 0; finished &= finished - 1) {
        const unsigned whole = shuffle(row, __ffs(finished) - 1);
        if (lane < rows.count) combined_store(whole, column, combine<SLOTS>(combined_routing, pairs, whole, column), 0.0f);
    }
{% endif %}
}
