{% include "prelude" %}

// Paged attention on tensor cores, as an online softmax. A block takes one split of the keys of
// one KV head, for the queries of a tile: its rows times the heads of the group, 16 to a warp.
// All warps bring keys and values into a ring of stages in shared memory.
//
// A key that a row cannot see weighs exactly 0, a stage of such keys rescales by exactly 1, and
// stages start at fixed positions. So a row's result does not depend on the rows of its tile.

constexpr unsigned HEAD_DIM = {{ head_dim }};
constexpr unsigned KEY_BLOCK = {{ key_block }};
constexpr unsigned STAGE_KEYS = {{ stage_keys }};
constexpr unsigned STAGES = {{ stages }};
// A word is eight channels, and an mma takes two.
constexpr unsigned WORDS = HEAD_DIM / 8;
constexpr unsigned WORD_PAIRS = (WORDS + 1) / 2;
constexpr unsigned WORD_BYTES = {{ word_bytes }};
constexpr unsigned HALF_BYTES = WORDS * STAGE_KEYS * WORD_BYTES;
// One head's page as it is cached, and a stage of the ring.
constexpr unsigned PAGE_BYTES = {{ page_bytes }};
constexpr unsigned STAGE_BYTES = STAGE_KEYS / PAGE * PAGE_BYTES;
constexpr float NO_SCORE = -1e30f;
// Weights are held times this, which keeps the low parts of small ones within the range of f16.
constexpr float WEIGHT_GAIN = 1024.0f;

// Where a word lies among a stage's keys, or its values. The swizzle frees both the copies and the
// reads of bank conflicts. A word past the last repeats it, and only ever meets zeros or is dropped.
__device__ __forceinline__ unsigned word_at(unsigned word, unsigned key) {
    const unsigned kept = WORDS % 2 == 0 ? word : min(word, WORDS - 1);
    return (kept * STAGE_KEYS + (key ^ kept % 8)) * WORD_BYTES;
}

// 16 x 16 values as the sum of two parts: one first operand of an mma, or two second ones.
struct Operand {
    unsigned high[4], low[4];
};

{% if word_bytes == 16 %}
__device__ __forceinline__ void split(float first, float second, unsigned& high, unsigned& low) {
    high = pack_f16(first, second);
    low = pack_f16(first - widen_f16(high), second - widen_f16(high >> 16));
}

// 16 keys from `first`, in a pair of words.
__device__ __forceinline__ Operand read_keys(const unsigned char* keys, unsigned first, unsigned pair, unsigned lane) {
    Operand cached = {};
    load_matrices(cached.high, keys + word_at(2 * pair + lane / 8 % 2, first + lane / 16 * 8 + lane % 8));
    return cached;
}

__device__ __forceinline__ Operand read_values(const unsigned char* values, unsigned first, unsigned pair, unsigned lane) {
    Operand cached = {};
    load_matrices_transposed(cached.high, values + word_at(2 * pair + lane / 16, first + lane % 16));
    return cached;
}

// The cache is exact in f16, so it has no low part.
__device__ __forceinline__ void add_product(float (&sums)[4], const Operand& a, const Operand& cached, unsigned half) {
    mma_f16(sums, a.low, cached.high[2 * half], cached.high[2 * half + 1]);
    mma_f16(sums, a.high, cached.high[2 * half], cached.high[2 * half + 1]);
}
{% else %}
// An f32 cache may hold what f16 cannot.
__device__ __forceinline__ void split(float first, float second, unsigned& high, unsigned& low) {
    split_bf16(first, second, high, low);
}

// 16 keys from `first`, in a pair of words.
__device__ __forceinline__ Operand read_keys(const unsigned char* keys, unsigned first, unsigned pair, unsigned lane) {
    Operand cached;
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        const uint2 channels = load8(keys + word_at(2 * pair + i % 2, first + i / 2 * 8 + lane / 4) + lane % 4 * 8);
        split(__uint_as_float(channels.x), __uint_as_float(channels.y), cached.high[i], cached.low[i]);
    }
    return cached;
}

__device__ __forceinline__ Operand read_values(const unsigned char* values, unsigned first, unsigned pair, unsigned lane) {
    Operand cached;
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        const unsigned word = 2 * pair + i / 2, key = first + i % 2 * 8 + lane % 4 * 2;
        const unsigned char* const channel = values + lane / 4 * 4;
        split(__uint_as_float(load4(channel + word_at(word, key))), __uint_as_float(load4(channel + word_at(word, key + 1))), cached.high[i], cached.low[i]);
    }
    return cached;
}

__device__ __forceinline__ void add_product(float (&sums)[4], const Operand& a, const Operand& cached, unsigned half) {
    mma_bf16(sums, a.high, cached.low[2 * half], cached.low[2 * half + 1]);
    mma_bf16(sums, a.low, cached.high[2 * half], cached.high[2 * half + 1]);
    mma_bf16(sums, a.high, cached.high[2 * half], cached.high[2 * half + 1]);
}
{% endif %}

{% if int8 %}
// Starts copying one head's page, as it is, for the keys from `slot` of a stage.
__device__ __forceinline__ void fetch_page(unsigned char* stage, unsigned slot, const unsigned char* page, unsigned position, unsigned begin, unsigned end) {
    const bool present = position + PAGE > begin && position < end;
#pragma unroll 1
    for (unsigned at = 16 * threadIdx.x; at < PAGE_BYTES; at += 16 * blockDim.x) copy_async16(stage + slot / PAGE * PAGE_BYTES + at, page + at, present);
}

// Eight codes times their scale, which is exact in f16. A byte under 0x6400 is 1024 plus the code.
__device__ __forceinline__ uint4 widen_word(const unsigned char* at, const unsigned char* scale_at, bool present) {
    const uint2 codes = load8(at);
    const float scale = present ? __uint_as_float(load4(scale_at)) : 0.0f;
    const unsigned scales = pack_f16(scale, scale);
    const auto pair = [&](unsigned word, unsigned selector) {
        constexpr unsigned ONES = 0x3c003c00u, MINUS_1152 = 0xe480e480u;
        return fma_f16x2(fma_f16x2(permute_bytes(word, 0x64, selector), ONES, MINUS_1152), scales, 0);
    };
    return {pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140), pair(codes.y, 0x4342)};
}

// All warps turn a stage into what an f16 cache would have given, once for all their queries.
// Positions outside `begin..end` have stale scales, perhaps NaN, and become zeros.
__device__ __forceinline__ unsigned char* readable(const unsigned char* stage, unsigned position, unsigned begin, unsigned end) {
    unsigned char* const wide = dynamic_shared() + STAGES * STAGE_BYTES;
#pragma unroll 2
    for (unsigned index = threadIdx.x; index < STAGE_KEYS * WORDS; index += blockDim.x) {
        const unsigned within = index % (PAGE * WORDS), slot = index / (PAGE * WORDS) * PAGE;
        const unsigned key = within % PAGE, value = within / WORDS;
        const unsigned char *const page = stage + slot / PAGE * PAGE_BYTES, *const scales = page + 2 * PAGE * HEAD_DIM;
        const auto present = [&](unsigned own) { return position + slot + own >= begin && position + slot + own < end; };
        store16(wide + word_at(within / PAGE, slot + key), widen_word(page + 8 * within, scales + 4 * key, present(key)));
        store16(wide + HALF_BYTES + word_at(within % WORDS, slot + value),
                widen_word(page + 8 * (PAGE * WORDS + within), scales + 4 * (PAGE + value), present(value)));
    }
    __syncthreads();
    return wide;
}
{% else %}
// Starts copying one head's page to the keys from `slot` of a stage. Positions outside
// `begin..end` hold stale bits, perhaps NaN, and become zeros.
__device__ __forceinline__ void fetch_page(unsigned char* stage, unsigned slot, const unsigned char* page, unsigned position, unsigned begin, unsigned end) {
    constexpr unsigned PIECES = WORD_BYTES / 16, HALF_PIECES = PAGE * WORDS * PIECES;
#pragma unroll 1
    for (unsigned piece = threadIdx.x; piece < HALF_PIECES; piece += blockDim.x) {
        const unsigned index = piece / PIECES, within = piece % PIECES * 16;
        const unsigned key = index % PAGE, value = index / WORDS;
        copy_async16(stage + word_at(index / PAGE, slot + key) + within, page + 16 * piece,
                     position + key >= begin && position + key < end);
        copy_async16(stage + HALF_BYTES + word_at(index % WORDS, slot + value) + within, page + 16 * (HALF_PIECES + piece),
                     position + value >= begin && position + value < end);
    }
}

__device__ __forceinline__ unsigned char* readable(unsigned char* stage, unsigned, unsigned, unsigned) { return stage; }
{% endif %}

// The mask hides a key from the rows before it, but a weight of 0 does not hide a value that is NaN
// or infinite. So such a value becomes 0, and its key NaN, which spoils only the rows that see it.
__device__ __forceinline__ void move_nans_to_keys(unsigned char* stage) {
    // Adding its lowest bit to an exponent of all ones carries into the sign.
    constexpr unsigned EXPONENTS = WORD_BYTES == 16 ? 0x7c007c00u : 0x7f800000u;
    constexpr unsigned LOWEST = WORD_BYTES == 16 ? 0x04000400u : 0x00800000u;
    const auto carries = [](unsigned bits) { return ((bits & EXPONENTS) + LOWEST) & ~EXPONENTS; };
#pragma unroll 1
    for (unsigned at = 16 * threadIdx.x; at < HALF_BYTES; at += 16 * blockDim.x) {
        const uint4 values = load16(stage + HALF_BYTES + at);
        if ((carries(values.x) | carries(values.y) | carries(values.z) | carries(values.w)) == 0) continue;
        store16(stage + HALF_BYTES + at, uint4{0, 0, 0, 0});
        store4(stage + at, 0x7fff7fffu);
    }
    __syncthreads();
}

// One of a lane's two queries, and the state of its softmax.
struct Query {
    // Where its result goes; null if the tile has no such query.
    float* record;
    // The positions that it sees.
    unsigned begin, end;
    // From an mma's result to a score.
    float scale;
    float largest, total;
};

// Splits a query into its half of `operands`, and gives the power of two that undoes its scaling.
// Bringing its largest channel to 2^13 makes the parts safe in f16 at any magnitude.
__device__ __forceinline__ float load_query(Operand (&operands)[WORD_PAIRS], unsigned half, const float* channels, unsigned lane) {
    float values[2 * WORD_PAIRS][2] = {}, peak = 0.0f;
#pragma unroll
    for (unsigned word = 0; word < WORDS; word++) {
        const uint2 pair = channels ? load8(channels + 8 * word + lane % 4 * 2) : uint2{0, 0};
        values[word][0] = __uint_as_float(pair.x);
        values[word][1] = __uint_as_float(pair.y);
        peak = fmaxf(peak, fmaxf(fabsf(values[word][0]), fabsf(values[word][1])));
    }
    const unsigned exponent = min(max(__float_as_uint(max_lanes<4>(peak)) >> 23, 64u), 254u);
    const float factor = __uint_as_float((127 + 127 + 13 - exponent) << 23);
#pragma unroll
    for (unsigned word = 0; word < 2 * WORD_PAIRS; word++) {
        Operand& operand = operands[word / 2];
        const unsigned i = word % 2 * 2 + half;
        split(mul(values[word][0], factor), mul(values[word][1], factor), operand.high[i], operand.low[i]);
    }
    return __uint_as_float((exponent - 13) << 23);
}

// Takes in the stage whose first key is at `position`.
__device__ __forceinline__ void attend(float (&sums)[2 * WORD_PAIRS][4], Query (&own)[2], const Operand (&operands)[WORD_PAIRS],
                                       const unsigned char* stage, unsigned position, unsigned lane) {
    float scores[STAGE_KEYS / 8][4] = {};
#pragma unroll
    for (unsigned pair = 0; pair < WORD_PAIRS; pair++) {
#pragma unroll
        for (unsigned first = 0; first < STAGE_KEYS; first += 16) {
            const Operand keys = read_keys(stage, first, pair, lane);
            add_product(scores[first / 8], operands[pair], keys, 0);
            add_product(scores[first / 8 + 1], operands[pair], keys, 1);
        }
    }

    Operand weights[STAGE_KEYS / 16];
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        Query& query = own[half];
        float largest = query.largest, total = 0.0f;
#pragma unroll
        for (unsigned i = 0; i < STAGE_KEYS / 4; i++) {
            float& score = scores[i / 2][2 * half + i % 2];
            const unsigned key = position + i / 2 * 8 + lane % 4 * 2 + i % 2;
            score = key >= query.begin && key < query.end ? mul(score, query.scale) : NO_SCORE;
            largest = fmaxf(largest, score);
        }
        largest = max_lanes<4>(largest);
        const float rescale = largest == query.largest ? 1.0f : expf(query.largest - largest);
#pragma unroll
        for (unsigned n = 0; n < STAGE_KEYS / 8; n++) {
            float pair[2];
#pragma unroll
            for (unsigned i = 0; i < 2; i++) {
                const float score = scores[n][2 * half + i];
                pair[i] = score == NO_SCORE ? 0.0f : mul(expf(score - largest), WEIGHT_GAIN);
                total += pair[i];
            }
            split(pair[0], pair[1], weights[n / 2].high[n % 2 * 2 + half], weights[n / 2].low[n % 2 * 2 + half]);
        }
        query.total = fmaf(query.total, rescale, sum_lanes<4>(total));
        query.largest = largest;
#pragma unroll
        for (unsigned i = 0; i < 2 * WORDS; i++) sums[i / 2][2 * half + i % 2] = mul(sums[i / 2][2 * half + i % 2], rescale);
    }

#pragma unroll
    for (unsigned first = 0; first < STAGE_KEYS; first += 16) {
#pragma unroll
        for (unsigned pair = 0; pair < WORD_PAIRS; pair++) {
            const Operand values = read_values(stage + HALF_BYTES, first, pair, lane);
            add_product(sums[2 * pair], weights[first / 16], values, 0);
            if (2 * pair + 1 < WORDS) add_product(sums[2 * pair + 1], weights[first / 16], values, 1);
        }
    }
}

extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) attention({{ parameters }}) {
{{ locals }}
    if (blockIdx.y >= step[{{ header.tiles }}]) return;
    const unsigned* const tile = step + step[{{ header.tiles_at }}] + blockIdx.y * {{ tile.words }};
    const unsigned first_row = tile[{{ tile.first_row }}], rows = tile[{{ tile.rows }}], position = tile[{{ tile.position }}];
    const unsigned* const table = page_table + tile[{{ tile.table_at }}];
    const unsigned own_split = blockIdx.x % splits, head = blockIdx.z;
    const unsigned lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    // One row keeps one warp busy. Turning by the block spreads those over an SM's tensor cores.
    const unsigned first_query = 16 * (blockIdx.x / splits * warps + (threadIdx.x / WARP + blockIdx.x) % warps);
    const bool computes = first_query < rows * group;

    // The keys that any row of the tile sees, and this split's first stage of them.
    const auto oldest_seen = [&](unsigned from) { return max(max(from + 1, window) - window, first_key); };
    const unsigned begin = oldest_seen(position), end = min(position + rows, end_key);
    const unsigned first_block = begin / KEY_BLOCK + (own_split + splits - begin / KEY_BLOCK % splits) % splits;
    const unsigned start = max(first_block * KEY_BLOCK, begin / STAGE_KEYS * STAGE_KEYS);
    const bool resumes = first_key != 0, has_keys = start < end && begin < end;
    if (resumes && !has_keys) return;

    const auto after = [&](unsigned key) {
        return key + STAGE_KEYS + ((key + STAGE_KEYS) % KEY_BLOCK == 0 ? (splits - 1) * KEY_BLOCK : 0);
    };
    const auto stage_at = [&](unsigned stage) { return dynamic_shared() + stage % STAGES * STAGE_BYTES; };
    unsigned next_key = start;
    const auto fetch = [&](unsigned stage) {
        if (next_key < end) {
            unsigned pages[STAGE_KEYS / PAGE];
#pragma unroll
            for (unsigned i = 0; i < STAGE_KEYS / PAGE; i++) {
                // A page wholly outside the range may not exist. Another stands in, and is not read.
                pages[i] = table[min(max(next_key + i * PAGE, begin), end - 1) / PAGE];
            }
#pragma unroll
            for (unsigned i = 0; i < STAGE_KEYS / PAGE; i++) {
                const unsigned char* const page = cache_page(pages[i]) + head * PAGE_BYTES;
                fetch_page(stage_at(stage), i * PAGE, page, next_key + i * PAGE, begin, end);
            }
            next_key = after(next_key);
        }
        copy_commit();
    };
#pragma unroll 1
    for (unsigned stage = 0; has_keys && stage + 1 < STAGES; stage++) fetch(stage);

    Query own[2];
    Operand operands[WORD_PAIRS] = {};
    float sums[2 * WORD_PAIRS][4] = {};
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const unsigned index = first_query + 8 * half + lane / 4;
        const unsigned row = index / group, query_head = (first_head + head) * group + index % group;
        const bool exists = row < rows;
        Query& query = own[half];
        query = {nullptr, 0, 0, 0.0f, NO_SCORE, 0.0f};
        if (exists) {
            query.record = partials.row(first_row + row) + (query_head * splits + own_split) * (HEAD_DIM + 4);
            query.begin = oldest_seen(position + row);
            query.end = min(position + row + 1, end);
        }
        if (computes && has_keys) {
            const float* const channels = exists ? queries.row(first_row + row) + query_head * HEAD_DIM : nullptr;
            query.scale = mul(load_query(operands, half, channels, lane), score_scale);
        }
        if (resumes && exists && query.record[HEAD_DIM + 1] != 0.0f) {
            query.largest = query.record[HEAD_DIM];
            query.total = mul(query.record[HEAD_DIM + 1], WEIGHT_GAIN);
#pragma unroll
            for (unsigned i = 0; i < 2 * WORDS; i++) {
                sums[i / 2][2 * half + i % 2] = mul(query.record[i / 2 * 8 + lane % 4 * 2 + i % 2], WEIGHT_GAIN);
            }
        }
    }

#pragma unroll 1
    for (unsigned key = start, stage = 0; has_keys && key < end; key = after(key), stage++) {
        copy_wait<STAGES - 2>();
        // All threads' copies have landed, and all warps are done with the stage that is refilled.
        __syncthreads();
        fetch(stage + STAGES - 1);
        unsigned char* const cached = readable(stage_at(stage), key, begin, end);
        if (min(key + STAGE_KEYS, end) > position + 1) move_nans_to_keys(cached);
        if (computes) attend(sums, own, operands, cached, key, lane);
    }
    copy_wait<0>();

    const auto stored = [](float value) { return __float_as_uint(mul(value, 1.0f / WEIGHT_GAIN)); };
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const Query& query = own[half];
        if (!query.record) continue;
        if (lane % 4 == 0) store16(query.record + HEAD_DIM, uint4{__float_as_uint(query.largest), stored(query.total), 0, 0});
        if (query.total == 0.0f) continue;
#pragma unroll
        for (unsigned word = 0; word < WORDS; word++) {
            store8(query.record + 8 * word + lane % 4 * 2, uint2{stored(sums[word][2 * half]), stored(sums[word][2 * half + 1])});
        }
    }
}
