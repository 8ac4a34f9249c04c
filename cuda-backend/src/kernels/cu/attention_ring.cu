// The ring of keys and values: how pages get there, and how they are read as operands.

constexpr unsigned KEY_BLOCK = {{ key_block }};
constexpr unsigned STAGE_KEYS = {{ stage_keys }};
constexpr unsigned STAGES = {{ stages }};
constexpr unsigned WORD_BYTES = {{ word_bytes }};
constexpr unsigned HALF_BYTES = WORDS * STAGE_KEYS * WORD_BYTES;
// One head's page as it is cached, and a stage of the ring.
constexpr unsigned PAGE_BYTES = {{ page_bytes }};
constexpr unsigned STAGE_BYTES = STAGE_KEYS / PAGE * PAGE_BYTES;

// Where a word lies among a stage's keys, or its values. The swizzle frees both the copies and the
// reads of bank conflicts.
__device__ __forceinline__ unsigned word_at(unsigned word, unsigned key) {
    return (word * STAGE_KEYS + (key ^ word % 8)) * WORD_BYTES;
}

// The same for one word of a pair, and one of the 16 keys from `first`, in a form that leaves a lane
// only four distinct addresses. A word past the last repeats it, and only ever meets zeros or is dropped.
__device__ __forceinline__ unsigned operand_at(unsigned pair, unsigned word, unsigned first, unsigned key) {
    return word_at(pair % 4 * 2 + (2 * pair + 1 < WORDS ? word : 0), key) + (pair / 4 * 8 * STAGE_KEYS + first) * WORD_BYTES;
}

// Of 16 x 16 cached values, the half of the summed axis that register `i` has, and the half of the
// other axis. They are one first operand of an mma, or two second ones.
__device__ __forceinline__ unsigned summed_half(unsigned i) { return KEYS_ARE_ROWS ? i / 2 : i % 2; }
__device__ __forceinline__ unsigned other_half(unsigned i) { return KEYS_ARE_ROWS ? i % 2 : i / 2; }

// These two read 16 keys from `first`, in a pair of words.
{% if word_bytes == 16 %}
__device__ __forceinline__ void read_keys(Parts (&out)[4], const unsigned char* stage, unsigned first, unsigned pair, unsigned lane) {
    unsigned cached[4];
    load_matrices(cached, stage + operand_at(pair, summed_half(lane / 8), first, 8 * other_half(lane / 8) + lane % 8));
#pragma unroll
    for (unsigned i = 0; i < 4; i++) out[i] = {cached[i], 0};
}

__device__ __forceinline__ void read_values(Parts (&out)[4], const unsigned char* stage, unsigned first, unsigned pair, unsigned lane) {
    unsigned cached[4];
    load_matrices_transposed(cached, stage + HALF_BYTES + operand_at(pair, other_half(lane / 8), first, 8 * summed_half(lane / 8) + lane % 8));
#pragma unroll
    for (unsigned i = 0; i < 4; i++) out[i] = {cached[i], 0};
}
{% else %}
__device__ __forceinline__ void read_keys(Parts (&out)[4], const unsigned char* stage, unsigned first, unsigned pair, unsigned lane) {
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        const uint2 channels = load8(stage + operand_at(pair, summed_half(i), first, 8 * other_half(i) + lane / 4) + lane % 4 * 8);
        out[i] = split(__uint_as_float(channels.x), __uint_as_float(channels.y));
    }
}

__device__ __forceinline__ void read_values(Parts (&out)[4], const unsigned char* stage, unsigned first, unsigned pair, unsigned lane) {
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        const unsigned word = other_half(i), key = 8 * summed_half(i) + lane % 4 * 2;
        const unsigned char* const channel = stage + HALF_BYTES + lane / 4 * 4;
        out[i] = split(__uint_as_float(load4(channel + operand_at(pair, word, first, key))), __uint_as_float(load4(channel + operand_at(pair, word, first, key + 1))));
    }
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

// The stages of one split that have any of the positions `begin..end`, on their way through the ring.
// `head_page` gives the first byte of the block's head in the page with some id.
template <class HeadPage> struct Ring {
    const unsigned* table;
    HeadPage head_page;
    unsigned splits, begin, end;
    // The next stage to fetch. Its pages are looked up a stage ahead, so that no warp waits for them.
    unsigned next_key, pages[STAGE_KEYS / PAGE];

    __device__ __forceinline__ unsigned after(unsigned key) const {
        return key + STAGE_KEYS + ((key + STAGE_KEYS) % KEY_BLOCK == 0 ? (splits - 1) * KEY_BLOCK : 0);
    }

    __device__ __forceinline__ static unsigned char* slot(unsigned stage) { return dynamic_shared() + stage % STAGES * STAGE_BYTES; }

    __device__ __forceinline__ void aim(unsigned key) {
        next_key = key;
        if (key >= end) return;
        // A page wholly outside the range may not exist. Another stands in, and is not read.
#pragma unroll
        for (unsigned i = 0; i < STAGE_KEYS / PAGE; i++) pages[i] = table[min(max(key + i * PAGE, begin), end - 1) / PAGE];
    }

    __device__ __forceinline__ void fetch(unsigned stage) {
        if (next_key < end) {
#pragma unroll
            for (unsigned i = 0; i < STAGE_KEYS / PAGE; i++) fetch_page(slot(stage), i * PAGE, head_page(pages[i]), next_key + i * PAGE, begin, end);
            aim(after(next_key));
        }
        copy_commit();
    }

    __device__ __forceinline__ void fill() {
#pragma unroll 1
        for (unsigned stage = 0; stage + 1 < STAGES; stage++) fetch(stage);
    }

    // Waits for a stage, whose first key is at `key`. Some query does not see those from `hidden` on.
    __device__ __forceinline__ const unsigned char* take(unsigned stage, unsigned key, unsigned hidden) {
        copy_wait<STAGES - 2>();
        // All threads' copies have landed, and all warps are done with the stage that is refilled.
        __syncthreads();
        fetch(stage + STAGES - 1);
        unsigned char* const cached = readable(slot(stage), key, begin, end);
        if (min(key + STAGE_KEYS, end) > hidden) move_nans_to_keys(cached);
        return cached;
    }
};
