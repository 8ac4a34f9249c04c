// The online softmax of a lane's two queries, whose scores and weighted values are results of mma.

{% include "record" %}

// Weights are held times 2^10, which keeps small ones, and their low parts, within the range of f16.
constexpr float WEIGHT_GAIN_LOG2 = 10.0f, WEIGHT_GAIN = 1024.0f;
// The lanes that share a query, and the keys or channels of it that one mma gives each of them.
constexpr unsigned SHARERS = KEYS_ARE_ROWS ? 8 : 4, SHARER_STEP = KEYS_ARE_ROWS ? 4 : 1;
constexpr unsigned OWN_KEYS = STAGE_KEYS / SHARERS, OWN_CHANNELS = HEAD_DIM / SHARERS;

typedef float Scores[OWN_KEYS / 2][4];
typedef float Sums[16 * WORD_PAIRS / SHARERS / 2][4];
// For each word, the two channels that a lane has of query `lane / 4`.
typedef Parts QueryWords[2 * WORD_PAIRS];

// Which of the warp's queries is a lane's first or second.
__device__ __forceinline__ unsigned query_of(unsigned own, unsigned lane) { return KEYS_ARE_ROWS ? lane % 4 * 2 + own : 8 * own + lane / 4; }

// The `i`th score or sum that a lane has of a query, and its key or channel.
__device__ __forceinline__ float& element(float (*results)[4], unsigned own, unsigned i) {
    return results[i / 2][KEYS_ARE_ROWS ? i % 2 * 2 + own : 2 * own + i % 2];
}

__device__ __forceinline__ unsigned place_of(unsigned i, unsigned lane) { return KEYS_ARE_ROWS ? 8 * i + lane / 4 : i / 2 * 8 + lane % 4 * 2 + i % 2; }

// Splits a query, and gives the power of two that undoes its scaling. Bringing its largest channel
// to 2^13 makes the parts safe in f16 at any magnitude.
__device__ __forceinline__ float split_query(QueryWords& words, const float (&channels)[WORDS][2]) {
    float peak = 0.0f;
#pragma unroll
    for (unsigned word = 0; word < WORDS; word++) peak = fmaxf(peak, fmaxf(fabsf(channels[word][0]), fabsf(channels[word][1])));
    const unsigned exponent = min(max(__float_as_uint(max_lanes<4>(peak)) >> 23, 64u), 254u);
    const float factor = __uint_as_float((127 + 127 + 13 - exponent) << 23);
#pragma unroll
    for (unsigned word = 0; word < WORDS; word++) words[word] = split(mul(channels[word][0], factor), mul(channels[word][1], factor));
    return __uint_as_float((exponent - 13) << 23);
}

__device__ __forceinline__ float load_query(QueryWords& words, const float* query, unsigned lane) {
    float channels[WORDS][2];
#pragma unroll
    for (unsigned word = 0; word < WORDS; word++) {
        const uint2 pair = load8(query + 8 * word + lane % 4 * 2);
        channels[word][0] = __uint_as_float(pair.x);
        channels[word][1] = __uint_as_float(pair.y);
    }
    return split_query(words, channels);
}

struct Softmax {
    // 0 or 1, among the lane's queries.
    unsigned own;
    // The positions that the query sees.
    unsigned begin, end;
    // From an mma's result to a score.
    float scale;
    float largest, total;

    // Hides the keys that the query does not see, among the results for the stage at `position`.
    __device__ __forceinline__ void hide(Scores& scores, unsigned position, unsigned lane) const {
#pragma unroll
        for (unsigned i = 0; i < OWN_KEYS; i++) {
            const unsigned key = position + place_of(i, lane);
            if (key < begin || key >= end) element(scores, own, i) = __uint_as_float(0xff800000u);
        }
    }

    // Turns a stage's results into weights, and gives what the sums before it are to be multiplied by.
    __device__ __forceinline__ float weigh(Scores& scores) {
#pragma unroll
        for (unsigned i = 0; i < OWN_KEYS; i++) element(scores, own, i) = mul(element(scores, own, i), scale);
        const float before = largest;
#pragma unroll
        for (unsigned i = 0; i < OWN_KEYS; i++) largest = fmaxf(largest, element(scores, own, i));
#pragma unroll
        for (unsigned mask = 1; mask < SHARERS; mask *= 2) largest = fmaxf(largest, shuffle_xor_float(largest, mask * SHARER_STEP));
        const float rescale = rescaling(before, largest);

        float more = 0.0f;
#pragma unroll
        for (unsigned i = 0; i < OWN_KEYS; i++) {
            float& score = element(scores, own, i);
            score = power_of_two(fmaf(score - largest, LOG2_E, WEIGHT_GAIN_LOG2));
            more += score;
        }
#pragma unroll
        for (unsigned mask = 1; mask < SHARERS; mask *= 2) more += shuffle_xor_float(more, mask * SHARER_STEP);
        total = fmaf(total, rescale, more);
        return rescale;
    }

    // Goes on from what a launch over earlier keys stored.
    __device__ __forceinline__ void resume(Sums& sums, const float* record, unsigned lane) {
        if (record[TOTAL] == 0.0f) return;
        largest = record[LARGEST];
        total = mul(record[TOTAL], WEIGHT_GAIN);
#pragma unroll
        for (unsigned i = 0; i < OWN_CHANNELS; i++) element(sums, own, i) = mul(record[place_of(i, lane)], WEIGHT_GAIN);
    }

    __device__ __forceinline__ void store(Sums& sums, float* record, unsigned lane) const {
        const auto stored = [&](unsigned i) { return __float_as_uint(mul(element(sums, own, i), 1.0f / WEIGHT_GAIN)); };
        if (place_of(0, lane) == 0) store_state(record, largest, mul(total, 1.0f / WEIGHT_GAIN));
        if (total == 0.0f) return;
#pragma unroll
        for (unsigned i = 0; i < OWN_CHANNELS; i += KEYS_ARE_ROWS ? 1 : 2) {
            if (KEYS_ARE_ROWS) store4(record + place_of(i, lane), stored(i));
            else store8(record + place_of(i, lane), uint2{stored(i), stored(i + 1)});
        }
    }
};
