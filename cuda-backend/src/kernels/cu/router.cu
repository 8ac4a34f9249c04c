{% include "prelude" %}

{% include "routing" %}

{% if groups %}
{% include "grouping" %}

{% endif %}
// The router of a decode step. Its matrix is too small to fill a card in tiles of 16 rows, so a block
// scores a few experts for a few tokens, on plain cores. The last block to finish picks each row's
// experts, and groups them. The order of a sum depends on the number of columns only.

constexpr unsigned EXPERTS = {{ block_experts }}, TOKENS = {{ block_tokens }};
constexpr bool NORM = {{ "true" if norm else "false" }};
// Columns that a thread takes at a time.
constexpr unsigned RUN = {{ run }};
// A token's dot products, and then its squares.
constexpr unsigned SUMS = EXPERTS + 1;
static_assert(EXPERTS == 4 && RUN == 8 && TOKENS * EXPERTS <= WARP, "the sums and loads below are written for these");

// The blocks that are done; zero between launches. Each stream loads its own copy of a module, so no
// two launches use it at once.
MODULE_VARIABLE unsigned arrivals;

// With zeros past the row's end.
__device__ __forceinline__ void load_run(float (&out)[RUN], const float* row, unsigned first, unsigned columns) {
{% if ragged %}
    if (first + RUN > columns) {
#pragma unroll
        for (unsigned i = 0; i < RUN; i++) out[i] = first + i < columns ? row[first + i] : 0.0f;
        return;
    }
{% endif %}
    load_floats(out, row + first);
    load_floats(out + 4, row + first + 4);
}

// Rows of weights are padded with zeros to whole runs.
__device__ __forceinline__ void load_weights(float (&out)[RUN], const unsigned char* row, unsigned first) {
{% if float == "f32" %}
    load_floats(out, row + 4 * first);
    load_floats(out + 4, row + 4 * first + 16);
{% else %}
    const uint4 words = load16(row + 2 * first);
    const unsigned pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (unsigned i = 0; i < RUN / 2; i++) {
{% if float == "f16" %}
        out[2 * i] = widen_f16(pairs[i]);
        out[2 * i + 1] = widen_f16(pairs[i] >> 16);
{% else %}
        out[2 * i] = __uint_as_float(pairs[i] << 16);
        out[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000u);
{% endif %}
    }
{% endif %}
}

// Lane `i` below SUMS gets the warp's total of `sums[i]`. At first a lane passes on half of what it
// has, which takes 8 shuffles in place of 25.
__device__ __forceinline__ float sum_each(const float (&sums)[SUMS]) {
    const auto halve = [](float even, float odd, unsigned bit) {
        const bool is_odd = threadIdx.x & bit;
        return (is_odd ? odd : even) + shuffle_xor_float(is_odd ? even : odd, bit);
    };
    const float low = halve(sums[0], sums[1], 1), high = halve(sums[2], sums[3], 1);
    const float dots = halve(low, high, 2), squares = sum_lanes<4>(sums[4]);
    float sum = halve(dots, squares, 4);
    sum += shuffle_xor_float(sum, 8);
    return sum + shuffle_xor_float(sum, 16);
}

extern "C" __global__ void __launch_bounds__({{ most_threads }}, {{ resident_blocks }}) router({{ parameters }}) {
{{ locals }}
    // The first tokens' blocks always run, so that their loads need not wait for the step's count.
    // It is volatile here, or the compiler would wait for it before the branch.
    const unsigned first_row = blockIdx.y * TOKENS, first_expert = blockIdx.x * EXPERTS;
    if (first_row != 0 && first_row >= ((const volatile unsigned*)step)[count_at]) return;
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, warps = blockDim.x / WARP;

    // Only the last block reads the bias, when the rest of the card waits for it.
    if (bias && threadIdx.x == 0) prefetch(bias + first_expert);

    // For each token, lane `i` below SUMS has the warp's sum `i`.
    float totals[TOKENS] = {};
#pragma unroll 1
    for (unsigned start = warp * WARP * RUN; start < columns; start += blockDim.x * RUN) {
        // Lanes past the row's end repeat the first one's work, and then drop it.
        const bool has_run = start + lane * RUN < columns;
        const unsigned first = has_run ? start + lane * RUN : start;
        float weights[EXPERTS][RUN], run_gains[RUN], x[TOKENS][RUN];
#pragma unroll
        for (unsigned e = 0; e < EXPERTS; e++) load_weights(weights[e], matrix + matrix_offset + min(first_expert + e, experts - 1) * row_bytes, first);
        if (NORM) load_run(run_gains, gains, first, columns);
#pragma unroll
        for (unsigned t = 0; t < TOKENS; t++) load_run(x[t], input.row(min(first_row + t, capacity - 1)), first, columns);
#pragma unroll
        for (unsigned i = 0; NORM && i < EXPERTS * RUN; i++) weights[i / RUN][i % RUN] = mul(weights[i / RUN][i % RUN], run_gains[i % RUN]);
#pragma unroll
        for (unsigned t = 0; t < TOKENS; t++) {
            float sums[SUMS] = {};
#pragma unroll
            for (unsigned s = 0; s < SUMS; s++) {
#pragma unroll
                for (unsigned i = 0; i < RUN; i++) sums[s] = fmaf(s < EXPERTS ? weights[s % EXPERTS][i] : x[t][i], x[t][i], sums[s]);
                if (!has_run) sums[s] = 0.0f;
            }
            totals[t] += sum_each(sums);
        }
    }

    // [warp][token][SUMS]
    float* const posted = (float*)dynamic_shared();
#pragma unroll
    for (unsigned t = 0; t < TOKENS && lane < SUMS; t++) posted[(warp * TOKENS + t) * SUMS + lane] = totals[t];
    __syncthreads();

    bool is_last = false;
    if (warp == 0) {
        const unsigned t = lane / EXPERTS, e = lane % EXPERTS;
        if (t < TOKENS && first_row + t < active_rows && first_expert + e < experts) {
            float dot = 0.0f, squares = 0.0f;
#pragma unroll 4
            for (unsigned other = 0; other < warps; other++) {
                dot += posted[(other * TOKENS + t) * SUMS + e];
                squares += posted[(other * TOKENS + t) * SUMS + EXPERTS];
            }
            store(first_row + t, first_expert + e, NORM ? mul(dot, norm_scale(squares, columns, eps)) : dot, 0.0f);
        }
        __threadfence();
        __syncwarp();
        const unsigned blocks = gridDim.x * max((active_rows + TOKENS - 1) / TOKENS, 1u);
        is_last = lane == 0 && atomicAdd(&arrivals, 1u) == blocks - 1;
        if (is_last) {
            arrivals = 0;
            // With the barrier, this lets the block's plain loads see all the scores. Those must not
            // go through the read-only cache, so `scores` is not declared constant.
            __threadfence();
        }
    }
    if (!__syncthreads_or(is_last)) return;

#pragma unroll 1
    for (unsigned row = warp; row < active_rows; row += warps) router_of(row).choose(0, routing.row(row));
{% if groups %}
    __syncthreads();
    group_pairs(routing, row_slots, active_rows * row_slots, grouped_experts, groups, tiles, tile_rows);
{% endif %}
}
