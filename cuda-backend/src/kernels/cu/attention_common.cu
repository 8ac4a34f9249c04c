{% include "prelude" %}

// Paged attention on tensor cores, as an online softmax. A block takes one split of the keys of one
// KV head, for a run of a tile's queries: its rows times the heads of the group. All warps bring
// keys and values into a ring of stages in shared memory.
//
// A key that a row cannot see weighs exactly 0, a stage of such keys rescales by exactly 1, and
// stages start at fixed positions. So a row's result does not depend on the rows of its tile.

constexpr unsigned HEAD_DIM = {{ head_dim }};
// A word is eight channels, and an mma takes two.
constexpr unsigned WORDS = HEAD_DIM / 8;
constexpr unsigned WORD_PAIRS = (WORDS + 1) / 2;
// Whether the cache gives an mma its 16 rows and queries are its 8 columns, or the reverse.
constexpr bool KEYS_ARE_ROWS = {{ "true" if keys_are_rows else "false" }};
constexpr unsigned WARP_QUERIES = KEYS_ARE_ROWS ? 8 : 16;
// Whether queries and weights have a low part, and whether keys and values do.
constexpr bool QUERIES_SPLIT = {{ "false" if rounded else "true" }};
constexpr bool CACHE_SPLIT = {{ "false" if word_bytes == 16 else "true" }};
// Whether the launch goes on from one over earlier keys.
constexpr bool RESUMES = {{ "true" if resumes else "false" }};

// Two 16-bit values, each as the sum of two parts.
struct Parts {
    unsigned high, low;
};

__device__ __forceinline__ Parts split(float first, float second) {
    Parts parts = {};
    if (CACHE_SPLIT) {
        // An f32 cache may hold what f16 cannot.
        split_bf16(first, second, parts.high, parts.low);
    } else {
        parts.high = pack_f16(first, second);
        if (QUERIES_SPLIT) parts.low = pack_f16(first - widen_f16(parts.high), second - widen_f16(parts.high >> 16));
    }
    return parts;
}

// Tensor cores cut their sums toward zero, so a long chain of these would drift. Each chain starts
// from zero, and ends with its stage.
__device__ __forceinline__ void add_product(float (&sums)[4], const Parts (&a)[4], Parts b0, Parts b1) {
    const unsigned high[4] = {a[0].high, a[1].high, a[2].high, a[3].high}, low[4] = {a[0].low, a[1].low, a[2].low, a[3].low};
{% set mma = "mma_f16" if word_bytes == 16 else "mma_bf16" %}
    if (KEYS_ARE_ROWS ? QUERIES_SPLIT : CACHE_SPLIT) {{ mma }}(sums, high, b0.low, b1.low);
    if (KEYS_ARE_ROWS ? CACHE_SPLIT : QUERIES_SPLIT) {{ mma }}(sums, low, b0.high, b1.high);
    {{ mma }}(sums, high, b0.high, b1.high);
}

// `never` is 0, which the compiler cannot know. Without a branch among the pairs of words it starts
// all their chains at once, and runs out of registers.
__device__ __forceinline__ bool stops_halfway(unsigned pair, unsigned never) { return pair == WORD_PAIRS / 2 && never != 0; }

{% include "attention_ring" %}

{% include "attention_softmax" %}
