{% include "matmul_common" %}

{% include "weight_operands" %}

// The prefill matmul with one product, for an input that `narrow` has rounded. A block takes up to
// 128 rows of weights and 128 tokens. Each warp streams its own rows of weights, so each weight is
// widened once. All warps share a ring of the input, with one unit of every token in a stage.

constexpr unsigned TOKENS = 8 * TOKEN_TILES;
constexpr bool EXPERTS = {{ "true" if experts else "false" }};
// Four threads copy a token's unit, and four lanes read it. Both go through a stage in order, 16
// bytes to a thread, so neither has a bank conflict.
constexpr unsigned TOKENS_AT_ONCE = WARPS * WARP / 4, OWN_TOKENS = TOKENS / TOKENS_AT_ONCE;
// Units that arrive while one is read.
constexpr unsigned AHEAD = {{ units_ahead }}, INPUT_STAGE_BYTES = TOKENS * UNIT * 2;

// Tensor cores truncate as they add, so a long chain of mma drifts toward zero. That stays far below
// the rounding of bf16, but would reach that of f16. So f16 products are summed a unit at a time.
template <class Operands> __device__ __forceinline__ void add_tokens(Sums& sums, const WeightOperands (&weights)[WARP_TILES], unsigned n, uint4 x) {
    float unit_sums[WARP_TILES][4] = {};
#pragma unroll
    for (unsigned mma = 0; mma < 2; mma++) {
#pragma unroll
        for (unsigned m = 0; m < WARP_TILES; m++) {
            if (Operands::IS_BF16) mma_bf16(sums[m][n], weights[m].pairs[mma], mma == 0 ? x.x : x.z, mma == 0 ? x.y : x.w);
            else mma_f16(unit_sums[m], weights[m].pairs[mma], mma == 0 ? x.x : x.z, mma == 0 ? x.y : x.w);
        }
    }
#pragma unroll
    for (unsigned m = 0; m < WARP_TILES && !Operands::IS_BF16; m++) {
#pragma unroll
        for (unsigned i = 0; i < 4; i++) sums[m][n][i] = fmaf(unit_sums[m][i], weights[m].factors[i / 2], sums[m][n][i]);
    }
}

// Each unit closes one group of copies: the input of a later unit, and any stage of weights that is
// due. `inputs` are offsets in `plane`, to the thread's own 16 bytes of the first unit.
template <class F, unsigned UNITS, unsigned STAGES>
__device__ __forceinline__ void accumulate(Sums& sums, WeightStream<F, UNITS, STAGES> weight_stream, unsigned units,
                                           const float* plane, const unsigned (&inputs)[OWN_TOKENS], unsigned tokens) {
    using Operands = OperandStream<WeightStream<F, UNITS, STAGES>>;
    static_assert((STAGES - 1) * UNITS >= AHEAD && STAGES <= AHEAD + 1, "a stage is read before it has arrived");
    // Tiles of tokens that are multiplied or skipped together. An expert's tile is seldom full. A
    // dense one needs no branch, but without any, ptxas keeps so many units' sums in flight that it spills.
    constexpr unsigned RUN = EXPERTS ? 1 : Operands::IS_BF16 ? TOKEN_TILES : 4;
    Operands stream = {weight_stream};
    unsigned char* const input_ring = dynamic_shared() + WARPS * RING_BYTES;
    const auto fetch_input = [&](unsigned unit, unsigned stage) {
        if (unit >= units) return;
        unsigned char* const to = input_ring + stage * INPUT_STAGE_BYTES + 16 * threadIdx.x;
#pragma unroll
        for (unsigned i = 0; i < OWN_TOKENS; i++) {
            const bool is_wanted = !EXPERTS || i * TOKENS_AT_ONCE + threadIdx.x / 4 < tokens;
            copy_async16(to + i * 16 * WARPS * WARP, plane + (inputs[i] + unit * (UNIT / 2)), is_wanted);
        }
    };
#pragma unroll
    for (unsigned stage = 0; stage < AHEAD; stage++) {
        fetch_input(stage, stage);
        if (stage + 1 < STAGES) stream.fetch(stage);
        else copy_commit();
    }

    unsigned input_stage = 0;
#pragma unroll 1
    for (unsigned unit = 0; unit < units; unit++) {
        const unsigned within = unit % UNITS;
        copy_wait<AHEAD - 1>();
        if (within == 0) {
            stream.from = stream.ring + unit / UNITS % STAGES * Operands::STAGE_BYTES;
            if constexpr (F::QUANTISED) stream.divide_scales(unit);
        }
        // All threads' copies have landed, and all are done with the stages that are refilled.
        __syncthreads();
        fetch_input(unit + AHEAD, input_stage == 0 ? AHEAD : input_stage - 1);
        if (within == 0) stream.fetch(unit / UNITS + STAGES - 1);
        else copy_commit();
        const unsigned char* const own_input = input_ring + input_stage * INPUT_STAGE_BYTES + 16 * (threadIdx.x % WARP);
        input_stage = input_stage == AHEAD ? 0 : input_stage + 1;
        if (stream.rows.count == 0) continue;

        WeightOperands weights[WARP_TILES];
#pragma unroll
        for (unsigned m = 0; m < WARP_TILES; m++) weights[m] = stream.operands(within, UNITS, m);
#pragma unroll
        for (unsigned first = 0; first < TOKEN_TILES; first += RUN) {
            if (first != 0 && 8 * first >= tokens) continue;
#pragma unroll
            for (unsigned n = first; n < first + RUN; n++) add_tokens<Operands>(sums, weights, n, load16(own_input + n * 16 * WARP));
        }
    }
    copy_wait<0>();
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP, 2) matmul_rounded({{ parameters }}) {
{{ locals }}
{% include "matmul_work" %}

    const WarpRows rows = part.from(warp * WARP_ROWS);
    // Spare tokens stand for the last.
    const auto real = [&](unsigned token) { return min(token, tile.count - 1); };
    unsigned inputs[OWN_TOKENS];
#pragma unroll
    for (unsigned i = 0; i < OWN_TOKENS; i++) inputs[i] = input_of(real(i * TOKENS_AT_ONCE + threadIdx.x / 4)) - input.first + threadIdx.x % 4 * 4;

    Sums sums = {};
{% for format in formats %}
    if (part.format == {{ loop.index0 }}) {
        accumulate(sums, Stream{{ loop.index0 }}{rows, ring, 0, rows.count == 0 ? 0 : units}, units, input.first + {{ format.plane }} * plane_words, inputs, tile.count);
    }
{% endfor %}
    if (rows.count == 0) return;

    // For each 32 tokens, the row of the result and the scale of the lane's own.
    uint2 own_tokens[TOKENS / WARP];
#pragma unroll
    for (unsigned i = 0; i < TOKENS / WARP; i++) own_tokens[i] = {tile.row(real(i * WARP + lane)), load4(input_of(real(i * WARP + lane)) + scale_at)};

    // The sums of 32 tokens at a time go through the warp's ring, so that it stores runs of a token's
    // columns. The padding keeps tokens on different banks, and holds `own_tokens`.
    constexpr unsigned STRIDE = WARP_ROWS + 4, RESULTS = {{ 2 if paired else 1 }}, LANES = WARP_ROWS / RESULTS;
    static_assert(WARP * STRIDE * 4 <= RING_BYTES, "the sums of 32 tokens fit a ring");
    float* const results = (float*)ring;
    const unsigned first = lane % LANES * RESULTS, column = (part.first_row + warp * WARP_ROWS + first) / RESULTS;
#pragma unroll
    for (unsigned pass = 0; pass < TOKENS / WARP; pass++) {
        if (pass * WARP >= tile.count) break;
        __syncwarp();
        store8(results + lane * STRIDE + WARP_ROWS, own_tokens[pass]);
#pragma unroll
        for (unsigned i = 0; i < 8 * WARP_TILES; i++) {
            const unsigned m = i / 8, n = i % 8 / 2, token = 8 * n + lane % 4 * 2 + i % 2;
            const float (&own)[4] = sums[m][4 * pass + n];
            store8(results + token * STRIDE + 16 * m + lane / 4 * 2, uint2{__float_as_uint(own[i % 2]), __float_as_uint(own[2 + i % 2])});
        }
        __syncwarp();
        const unsigned tokens = first < rows.count ? min(tile.count - pass * WARP, WARP) : 0;
#pragma unroll 4
        for (unsigned token = lane / LANES; token < tokens; token += WARP / LANES) {
            const float* const own = results + token * STRIDE;
            const uint2 row_and_scale = load8(own + WARP_ROWS);
            const float scale = __uint_as_float(row_and_scale.y);
            store(row_and_scale.x, column, mul(own[first], scale), mul(own[first + RESULTS - 1], scale));
        }
    }
}
