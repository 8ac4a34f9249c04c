// From a warp's rows of weights in shared memory to tensor-core fragments.
//
// A unit is two mma, and a lane holds four neighbouring columns for each: the same ones of the
// weights and of the activations. A dot product does not care which they are.

constexpr unsigned WARP_TILES = {{ warp_tiles }};
constexpr unsigned WARP_ROWS = 16 * WARP_TILES;

// One unit of 16 rows, as the first operands of two mma. Codes are exact in `high`.
struct WeightFragments {
    unsigned high[2][4], low[2][4];
    // [group][row of the lane's two]
    float scales[2][2], offsets[2][2];
};

// The rows that a warp reads. It has none if `count` is 0.
struct WarpRows {
    const unsigned char* first;
    unsigned count;
    RowLayout layout;

    // Slots g and g + 8 of a tile are neighbouring rows, so that a lane ends with both of a pair.
    __device__ __forceinline__ unsigned in_slot(unsigned slot) const { return min(slot / 16 * 16 + slot % 8 * 2 + slot / 8 % 2, count - 1); }
};

// The first of a lane's columns for one mma. Its eight are neighbours, and so take one load, unless
// each mma must keep to a group of 16.
template <class F> __device__ __forceinline__ unsigned own_column(unsigned mma) {
    return F::UNIT_GROUPS == 2 ? 16 * mma + threadIdx.x % 4 * 4 : threadIdx.x % 4 * 8 + 4 * mma;
}

// A lane's bits for one mma in a narrow plane: a pair at the foot of each half, and the next above it.
template <class F, unsigned BITS> __device__ __forceinline__ unsigned own_pairs(const unsigned char* unit, unsigned mma) {
    const unsigned bit = own_column<F>(F::UNIT_GROUPS == 2 ? mma : 0) * BITS;
    return load4(unit + bit / 32 * 4) >> bit % 32 / 2 >> (F::UNIT_GROUPS == 2 ? 0 : 2 * BITS * mma);
}

// A lane's eight weights of a unit as pairs of bf16; codes less their zero point.
template <class F>
__device__ __forceinline__ void unpack(const unsigned char* unit, const unsigned char* high_unit, unsigned zero, unsigned (&high)[4], unsigned (&low)[4]) {
    const unsigned char* const at = unit + own_column<F>(0) * F::LOW_BITS / 8;
    if constexpr (F::CODES == Codes::table) {
#pragma unroll
        for (unsigned mma = 0; mma < 2; mma++) {
            const uint2 entries = F::look_up(permute_bytes(own_pairs<F, 4>(unit, mma), 0, 0x4420));
            high[2 * mma] = entries.x;
            high[2 * mma + 1] = entries.y;
        }
    } else if constexpr (F::LOW_BITS == 4 && F::HIGH_BITS == 1 && F::UNIT_GROUPS == 1) {
        // As below, but a product puts the fifth bits of two pairs above their nibbles at once.
        const unsigned nibbles = own_pairs<F, 4>(unit, 0), fifths = own_pairs<F, 1>(high_unit, 0) & 0x000f000fu;
#pragma unroll
        for (unsigned i = 0; i < 2; i++) {
            const unsigned bytes = mask_and_flip(nibbles >> 4 * i, 0x0f0f0f0fu, fifths * (0x410u >> i) & 0x10101010u);
            high[i] = subtract_bf16x2(permute_bytes(bytes, 0x43, 0x4240), 0x43004300u + 0x10001u * zero);
            high[i + 2] = subtract_bf16x2(permute_bytes(bytes, 0x43, 0x4341), 0x43004300u + 0x10001u * zero);
        }
    } else if constexpr (F::LOW_BITS < 8) {
        // Up to seven bits under 0x4300 are the bf16 of 128 plus the code.
        constexpr unsigned LOW_MASK = 0x10001u * ((1 << F::LOW_BITS) - 1), HIGH_MASK = 0x10001u * ((1 << F::HIGH_BITS) - 1);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            unsigned pair = mask_and_flip(own_pairs<F, F::LOW_BITS>(unit, i / 2) >> i % 2 * F::LOW_BITS, LOW_MASK, 0x43004300u);
            if constexpr (F::HIGH_BITS != 0) {
                pair |= own_pairs<F, F::HIGH_BITS>(high_unit, i / 2) << (F::LOW_BITS - i % 2 * F::HIGH_BITS) & HIGH_MASK << F::LOW_BITS;
            }
            high[i] = subtract_bf16x2(pair, 0x43004300u + 0x10001u * zero);
        }
    } else if constexpr (F::CODES == Codes::e4m3) {
        // Moved to a bf16's places, FP8 is too small by 2^120, whether it is subnormal or not.
        const uint2 codes = load8(at);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            const unsigned pair = permute_bytes(i < 2 ? codes.x : codes.y, 0, i % 2 == 0 ? 0x1404 : 0x3424);
            high[i] = multiply_bf16x2((pair & 0x80008000u) | (pair >> 4 & 0x07f007f0u), 0x7b807b80u);
        }
    } else if constexpr (F::LOW_BITS == 8 && F::CODES == Codes::integer && F::ZERO == 128) {
        // A code less 128 is 128 plus its low seven bits, less 128 if its top bit is set, and else less 256.
        const uint2 codes = load8(at);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            const unsigned pair = permute_bytes(i < 2 ? codes.x : codes.y, 0, i % 2 == 0 ? 0x4140 : 0x4342);
            high[i] = subtract_bf16x2(mask_and_flip(pair, 0x007f007fu, 0x43004300u), mask_and_flip(pair, 0x00800080u, 0x43804380u));
        }
    } else if constexpr (F::LOW_BITS == 8) {
        // A byte under 0x4b000000 is the f32 of 2^23 plus the code. Differences have eight
        // significant bits, so their high halves are exact.
        const uint2 codes = load8(at);
        const float offset = __uint_as_float(0x4b000000u + zero);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            const unsigned word = i < 2 ? codes.x : codes.y;
            const float first = __uint_as_float(permute_bytes(word, 0x4b000000u, 0x7440 + i % 2 * 2)) - offset;
            const float second = __uint_as_float(permute_bytes(word, 0x4b000000u, 0x7441 + i % 2 * 2)) - offset;
            high[i] = permute_bytes(__float_as_uint(first), __float_as_uint(second), 0x7632);
        }
    } else if constexpr (F::LOW_BITS == 16) {
        const uint4 stored = load16(at);
        const unsigned pairs[4] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            if (F::NUMBERS == Numbers::bf16) high[i] = pairs[i];
            else split_bf16(widen_f16(pairs[i]), widen_f16(pairs[i] >> 16), high[i], low[i]);
        }
    } else {
        float values[8];
        load_floats(values, at);
        load_floats(values + 4, at + 16);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) split_bf16(values[2 * i], values[2 * i + 1], high[i], low[i]);
    }
}

// The same for a grid, given the unit's `scale_fields`.
template <class F>
__device__ __forceinline__ void unpack_runs(RowLayout layout, const unsigned char* unit, const unsigned char* high_unit, unsigned fields, unsigned (&high)[4]) {
#pragma unroll
    for (unsigned mma = 0; mma < 2; mma++) {
        // Where the lane's eight columns are one run, the compiler expands it once.
        const unsigned column = own_column<F>(mma), run = own_column<F>(F::UNIT_GROUPS == 2 ? mma : 0) / 8;
        const unsigned pairs = F::expand(layout, unit, high_unit, fields, run) >> column % 8 * 2;
        const uint2 entries = F::look_up(permute_bytes(pairs, 0, 0x4420));
        high[2 * mma] = entries.x;
        high[2 * mma + 1] = entries.y;
    }
}

// Fills in the codes of the first or the second of a lane's rows. `detail` is the unit's zero point, or a grid's `scale_fields`.
template <class F>
__device__ __forceinline__ void unpack_row(WeightFragments& fragments, unsigned half, RowLayout layout, const unsigned char* unit,
                                           const unsigned char* high_unit, unsigned detail) {
    unsigned high[4], low[4] = {};
    if constexpr (F::CODES == Codes::grid) unpack_runs<F>(layout, unit, high_unit, detail, high);
    else unpack<F>(unit, high_unit, detail, high, low);
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        fragments.high[i / 2][i % 2 * 2 + half] = high[i];
        fragments.low[i / 2][i % 2 * 2 + half] = low[i];
    }
}

// One plane of codes in a stage, as [cell][slot]. A cell is a unit, or the units of a 16-byte word.
template <unsigned BITS, unsigned UNITS> struct StagePlane {
    static constexpr unsigned UNIT_BYTES = UNIT * BITS / 8, CELL_BYTES = UNIT_BYTES < 16 ? 16 : UNIT_BYTES;
    // One slot of padding puts a row's cells on different banks.
    static constexpr unsigned BYTES = UNITS * UNIT_BYTES * (WARP_ROWS + 1);
    // The 16-byte words of each row.
    static constexpr unsigned ROW_WORDS = UNITS * UNIT_BYTES / 16;

    // Where a byte of a row's share of the stage lies.
    static __device__ __forceinline__ unsigned place(unsigned slot, unsigned byte) {
        return (byte / CELL_BYTES * (WARP_ROWS + 1) + slot) * CELL_BYTES + byte % CELL_BYTES;
    }
};
