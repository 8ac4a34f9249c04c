// Takes a warp's rows of weights through a ring of stages in shared memory, and from there to
// tensor-core fragments. The ring is the warp's own, so it needs no barrier of the block.
//
// A unit is two mma, and a lane holds four neighbouring columns for each: the same ones of the
// weights and of the activations. A dot product does not care which they are.

constexpr unsigned WARP_TILES = {{ warp_tiles }};
constexpr unsigned WARP_ROWS = 16 * WARP_TILES;
constexpr unsigned RING_BYTES = {{ ring_bytes }};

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
    } else if constexpr (F::LOW_BITS < 8) {
        // Up to seven bits under 0x4300 are the bf16 of 128 plus the code.
        constexpr unsigned LOW_MASK = 0x10001u * ((1 << F::LOW_BITS) - 1), HIGH_MASK = 0x10001u * ((1 << F::HIGH_BITS) - 1);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            unsigned pair = (own_pairs<F, F::LOW_BITS>(unit, i / 2) >> i % 2 * F::LOW_BITS & LOW_MASK) | 0x43004300u;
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

// One plane of codes in a stage, as [cell][slot]. A cell is a unit, or the units of a 16-byte word.
template <class F, unsigned BITS, unsigned UNITS> struct StagePlane {
    static constexpr unsigned UNIT_BYTES = UNIT * BITS / 8, CELL_BYTES = UNIT_BYTES < 16 ? 16 : UNIT_BYTES;
    // One slot of padding puts a row's cells on different banks.
    static constexpr unsigned BYTES = UNITS * UNIT_BYTES * (WARP_ROWS + 1);

    // Where a byte of a row's share of the stage lies.
    static __device__ __forceinline__ unsigned place(unsigned slot, unsigned byte) {
        return (byte / CELL_BYTES * (WARP_ROWS + 1) + slot) * CELL_BYTES + byte % CELL_BYTES;
    }

    static __device__ __forceinline__ void fetch(unsigned char* to, const WarpRows& rows, unsigned plane_at, unsigned start, unsigned end_unit) {
        constexpr unsigned ROW_WORDS = UNITS * UNIT_BYTES / 16;
        const unsigned lane = threadIdx.x % WARP, byte = lane % ROW_WORDS * 16;
        if (start + byte / UNIT_BYTES >= end_unit) return;
#pragma unroll
        for (unsigned i = 0; i < WARP_ROWS * ROW_WORDS / WARP; i++) {
            const unsigned slot = i * (WARP / ROW_WORDS) + lane / ROW_WORDS;
            const unsigned char* const row = rows.first + F::codes_at(rows.layout, rows.in_slot(slot));
            copy_async16(to + place(slot, byte), row + (plane_at + start * UNIT_BYTES + byte), true);
        }
    }
};

// A stage is UNITS units of each row: the planes of codes, and then side data as [word][slot][unit].
template <class F, unsigned UNITS, unsigned STAGES> struct WeightStream {
    using Stored = F;
    using Low = StagePlane<F, F::LOW_BITS, UNITS>;
    using High = StagePlane<F, F::HIGH_BITS, UNITS>;
    static constexpr unsigned SIDE_AT = Low::BYTES + High::BYTES, SIDE_STRIDE = 4 * UNITS * WARP_ROWS;
    static constexpr unsigned STAGE_BYTES = SIDE_AT + F::SIDE_WORDS * SIDE_STRIDE;
    static_assert(STAGES * STAGE_BYTES <= RING_BYTES, "the emitter sized the ring for another layout");

    WarpRows rows;
    unsigned char* ring;
    unsigned first_unit, end_unit;
    // The stage that is being read.
    unsigned char* from = nullptr;

    // One of several equal runs of a row's units. Each starts on a 16-byte word of every plane.
    static __device__ __forceinline__ WeightStream of_share(WarpRows rows, unsigned char* ring, unsigned units, unsigned share, unsigned shares) {
        constexpr unsigned BITS = F::HIGH_BITS != 0 ? F::HIGH_BITS : F::LOW_BITS, WORD_UNITS = BITS < 4 ? 4 / BITS : 1;
        const unsigned length = (units + shares * WORD_UNITS - 1) / (shares * WORD_UNITS) * WORD_UNITS;
        return {rows, ring, share * length, min(units, (share + 1) * length)};
    }

    // Calls `act` with each index of [slot][unit] whose side data this lane looks after, and its unit.
    template <class Act> __device__ __forceinline__ void each_own_side(unsigned start, Act act) const {
        const unsigned lane = threadIdx.x % WARP, unit = start + lane % UNITS;
        if (unit >= end_unit) return;
#pragma unroll
        for (unsigned i = 0; i < WARP_ROWS * UNITS / WARP; i++) act(i * WARP + lane, unit);
    }

    __device__ __forceinline__ void fetch(unsigned stage) const {
        const unsigned start = first_unit + stage * UNITS;
        unsigned char* const to = ring + stage % STAGES * STAGE_BYTES;
        Low::fetch(to, rows, 0, start, end_unit);
        if constexpr (F::HIGH_BITS != 0) High::fetch(to + Low::BYTES, rows, rows.layout.high_at, start, end_unit);
        if constexpr (F::QUANTISED) {
            each_own_side(start, [&](unsigned index, unsigned unit) {
                const unsigned char* const side = rows.first + F::side_at(rows.layout, rows.in_slot(index / UNITS));
#pragma unroll
                for (unsigned i = 0; i < F::FIELD_WORDS; i++) {
                    copy_async4(to + SIDE_AT + i * SIDE_STRIDE + 4 * index, side + F::field_word_at(rows.layout, unit, i));
                }
            });
        }
        copy_commit();
    }

    __device__ __forceinline__ void start() const {
#pragma unroll 1
        for (unsigned stage = 0; stage + 1 < STAGES; stage++) fetch(stage);
    }

    __device__ __forceinline__ unsigned char* side_word(unsigned index, unsigned word) const { return from + SIDE_AT + word * SIDE_STRIDE + 4 * index; }

    __device__ __forceinline__ void load_fields(unsigned (&words)[3], unsigned index) const {
#pragma unroll
        for (unsigned i = 0; i < F::FIELD_WORDS; i++) words[i] = load4(side_word(index, i));
    }

    // Replaces two levels of fields by each group's scale and then its offset, as f32; a grid's
    // fields follow those, for their spills. The lane that copied them does it once, where each of
    // the four lanes that read them would do it again.
    __device__ __forceinline__ void widen_scales(unsigned start) const {
        each_own_side(start, [&](unsigned index, unsigned unit) {
            unsigned words[3] = {};
            load_fields(words, index);
#pragma unroll
            for (unsigned group = 0; group < F::UNIT_GROUPS; group++) {
                const Affine affine = F::affine(rows.layout, unit, group, words);
                store4(side_word(index, group), __float_as_uint(affine.scale));
                if (F::MINIMUMS) store4(side_word(index, F::UNIT_GROUPS + group), __float_as_uint(affine.offset));
            }
            if (F::CODES == Codes::grid) store4(side_word(index, F::UNIT_GROUPS), F::scale_fields(unit, words));
        });
    }

    // Call for each unit in turn, before reading it.
    __device__ __forceinline__ void advance(unsigned unit) {
        if ((unit - first_unit) % UNITS != 0) return;
        const unsigned stage = (unit - first_unit) / UNITS;
        from = ring + stage % STAGES * STAGE_BYTES;
        copy_wait<STAGES - 2>();
        if constexpr (F::TWO_LEVELS) widen_scales(unit);
        // All lanes' copies have landed, and all lanes are done with the stage that is refilled.
        __syncwarp();
        fetch(stage + STAGES - 1);
    }

    __device__ __forceinline__ WeightFragments read(unsigned unit, unsigned tile) const {
        const unsigned lane = threadIdx.x % WARP, within = (unit - first_unit) % UNITS;
        WeightFragments fragments = {};
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            const unsigned slot = 16 * tile + 8 * half + lane / 4, index = slot * UNITS + within;
            unsigned zero = F::ZERO, high[4], low[4] = {};
            if constexpr (F::TWO_LEVELS) {
#pragma unroll
                for (unsigned group = 0; group < F::UNIT_GROUPS; group++) {
                    fragments.scales[group][half] = __uint_as_float(load4(side_word(index, group)));
                    if (F::MINIMUMS) fragments.offsets[group][half] = __uint_as_float(load4(side_word(index, F::UNIT_GROUPS + group)));
                }
            } else if constexpr (F::QUANTISED) {
                unsigned words[3] = {};
                load_fields(words, index);
                const Affine affine = F::affine(rows.layout, unit, 0, words);
                zero = affine.zero;
                fragments.scales[0][half] = affine.scale;
                fragments.offsets[0][half] = affine.offset;
            }
            const unsigned char* const high_unit = from + Low::BYTES + High::place(slot, within * High::UNIT_BYTES);
            const unsigned char* const low_unit = from + Low::place(slot, within * Low::UNIT_BYTES);
            if constexpr (F::CODES == Codes::grid) unpack_runs<F>(rows.layout, low_unit, high_unit, load4(side_word(index, F::UNIT_GROUPS)), high);
            else unpack<F>(low_unit, high_unit, zero, high, low);
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                fragments.high[i / 2][i % 2 * 2 + half] = high[i];
                fragments.low[i / 2][i % 2 * 2 + half] = low[i];
            }
        }
        return fragments;
    }
};

{% for format in formats %}
using Stream{{ loop.index0 }} = WeightStream<Format{{ loop.index0 }}, {{ format.stage_units }}, {{ format.stages }}>;
{% endfor %}
