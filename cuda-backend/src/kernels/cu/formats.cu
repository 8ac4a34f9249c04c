// Stored rows of weights, as compiler/src/format describes them. A unit is 32 columns of a row.
constexpr unsigned UNIT = 32;

// The type of plain weights, or of scales.
enum class Numbers { f32, f16, bf16, f16_pair, e8m0, e4m3, integer, odd };
enum class Codes { plain, integer, zero_points, table, grid, e4m3 };
enum class Signs { each, even, run, group };

struct RowLayout {
    unsigned high_at, code_bytes, extras_at, side_bytes;
    // The entries of all grids, if the format has one.
    const unsigned* grids;

    __device__ __forceinline__ unsigned bytes() const { return code_bytes + side_bytes; }
};

// weight = (code - zero) * scale + offset
struct Affine {
    unsigned zero;
    float scale, offset;
};

// The float in the low bits of `bits`.
__device__ __forceinline__ float widen(Numbers type, unsigned bits) {
    if (type == Numbers::f32) return __uint_as_float(bits);
    if (type == Numbers::bf16) return __uint_as_float(bits << 16);
    if (type == Numbers::e8m0) return __uint_as_float(max((bits & 0xff) << 23, 1u << 22));
    return type == Numbers::f16 || type == Numbers::f16_pair ? widen_f16(bits) : mul(widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7), 256.0f);
}

template <class D> struct Format : D {
    static constexpr bool QUANTISED = D::CODES != Codes::plain;
    static constexpr bool TWO_LEVELS = D::NUMBERS == Numbers::e4m3 || D::NUMBERS == Numbers::integer || D::NUMBERS == Numbers::odd;
    static constexpr unsigned UNIT_GROUPS = D::GROUP < UNIT ? 2 : 1;
    // The words that hold a unit's fields: that of its scales, of its extra, and of its scales' end.
    static constexpr unsigned FIELD_WORDS = QUANTISED + (D::EXTRA_BITS != 0) + D::STRADDLES;

    // Bytes from a matrix to a row's codes, and to its side data. Rows lie in bundles of four.
    static __device__ __forceinline__ unsigned codes_at(RowLayout layout, unsigned row) {
        return row * layout.code_bytes + (QUANTISED ? (row & ~3u) * layout.side_bytes : 0);
    }

    static __device__ __forceinline__ unsigned side_at(RowLayout layout, unsigned row) {
        return ((row | 3) + 1) * layout.code_bytes + row * layout.side_bytes;
    }

    // Bits from a row's side data to a unit's first scale, and to its extra.
    static __device__ __forceinline__ unsigned scale_bit(unsigned unit) {
        return unit / (UNIT_GROUPS * D::GROUP / UNIT) * UNIT_GROUPS * D::SCALE_BITS;
    }

    static __device__ __forceinline__ unsigned extra_bit(RowLayout layout, unsigned unit) {
        return 8 * layout.extras_at + unit / (D::EXTRA_COLUMNS / UNIT) * D::EXTRA_BITS;
    }

    // Bytes from a row's side data to one of a unit's FIELD_WORDS.
    static __device__ __forceinline__ unsigned field_word_at(RowLayout layout, unsigned unit, unsigned index) {
        const unsigned last = index == 2 ? UNIT_GROUPS * D::SCALE_BITS - 1 : 0;
        return (index == 1 ? extra_bit(layout, unit) : scale_bit(unit) + last) / 32 * 4;
    }

    // The fields of a unit's scales, from its FIELD_WORDS.
    static __device__ __forceinline__ unsigned scale_fields(unsigned unit, const unsigned (&words)[3]) {
        const unsigned shift = scale_bit(unit) % 32;
        return D::STRADDLES ? (unsigned)(((unsigned long long)words[2] << 32 | words[0]) >> shift) : words[0] >> shift;
    }

    // Of one of a unit's groups, from the unit's FIELD_WORDS.
    static __device__ __forceinline__ Affine affine(RowLayout layout, unsigned unit, unsigned group, const unsigned (&words)[3]) {
        return affine_of(scale_fields(unit, words), words[1] >> extra_bit(layout, unit) % 32, group);
    }

    // The same from the unit's scale fields and its extra, above which may be any bits.
    static __device__ __forceinline__ Affine affine_of(unsigned fields, unsigned extra, unsigned group) {
        if constexpr (!TWO_LEVELS) {
            const unsigned zero = D::CODES == Codes::zero_points ? extra % (1u << D::EXTRA_BITS) : D::ZERO;
            return {zero, widen(D::NUMBERS, fields), D::MINIMUMS ? widen_f16(fields >> 16) : 0.0f};
        } else if constexpr (D::NUMBERS == Numbers::odd) {
            const unsigned half = (fields >> group * D::SCALE_BITS) % (1u << D::ODD_BITS);
            return {D::ZERO, mul(widen_f16(extra), (float)(2 * half + 1)), 0.0f};
        } else {
            constexpr unsigned LEVELS = 1u << (D::MINIMUMS ? D::SCALE_BITS / 2 : D::SCALE_BITS);
            const unsigned field = fields >> group * D::SCALE_BITS, scale = field % LEVELS;
            if (D::NUMBERS == Numbers::e4m3) return {D::ZERO, divide(widen(Numbers::e4m3, scale), __uint_as_float(extra)), 0.0f};
            if (!D::MINIMUMS) return {D::ZERO, mul(widen_f16(extra), (float)((int)scale - (int)LEVELS / 2)), 0.0f};
            return {D::ZERO, mul(widen_f16(extra), (float)scale), mul(-widen_f16(extra >> 16), (float)(field / LEVELS % LEVELS))};
        }
    }

    // The table codes of one of a unit's four runs, as a word of a four-bit plane: from the unit's
    // place in each plane and its `scale_fields`. compiler/src/format/grid.rs has the rules.
    static __device__ __forceinline__ unsigned expand(RowLayout layout, const unsigned char* low, const unsigned char* high, unsigned fields, unsigned run) {
        constexpr unsigned GROUP_RUNS = 4 / UNIT_GROUPS, RUN_BITS = 8 * D::LOW_BITS, INDEX_MASK = (1u << D::INDEX_BITS) - 1;
        const unsigned field = fields >> run / GROUP_RUNS * D::SCALE_BITS;
        unsigned code = load4(low + run * RUN_BITS / 32 * 4) >> run * RUN_BITS % 32 & (1u << RUN_BITS) - 1;
        if (D::HIGH_BITS != 0) code |= (load4(high) >> 8 * run & 0xff) << RUN_BITS;
        code |= (field >> D::ODD_BITS + run % GROUP_RUNS * D::SPILL_BITS & (1u << D::SPILL_BITS) - 1) << RUN_BITS + 8 * D::HIGH_BITS;
        const unsigned* const entries = layout.grids + D::FIRST_ENTRY;
        const unsigned levels = entries[code & INDEX_MASK] | (D::INDICES == 2 ? entries[code >> D::INDEX_BITS & INDEX_MASK] << 8 : 0);
        unsigned signs = code >> D::INDICES * D::INDEX_BITS;
        if (D::SIGNS == Signs::group) signs = field >> D::SCALE_BITS - 1 & 1;
        if (D::SIGNS == Signs::group || D::SIGNS == Signs::run) return levels | signs * 0x88888888u;
        if (D::SIGNS == Signs::even) signs |= __popc(signs) % 2 << 7;
        signs = (signs & 0x55) | (signs & 0xaa) << 15;
        signs = (signs | signs << 4) & 0x05050505u;
        return levels | ((signs | signs << 2) & 0x11111111u) << 3;
    }

    // The table's entries for the low four nibbles, as pairs of bf16: of 0 and 2, and of 1 and 3.
    static __device__ __forceinline__ uint2 look_up(unsigned nibbles) {
        const unsigned within = nibbles & 0x7777, which = 0x3210 | (nibbles & 0x8888) >> 1;
        const unsigned low = permute_bytes(permute_bytes(D::TABLE0, D::TABLE1, within), permute_bytes(D::TABLE2, D::TABLE3, within), which);
        const unsigned high = permute_bytes(permute_bytes(D::TABLE4, D::TABLE5, within), permute_bytes(D::TABLE6, D::TABLE7, within), which);
        return {permute_bytes(low, high, 0x6240), permute_bytes(low, high, 0x7351)};
    }
};

// What a description leaves unsaid.
struct Plain {
    static constexpr Codes CODES = Codes::plain;
    static constexpr unsigned HIGH_BITS = 0, ZERO = 0, GROUP = UNIT, SCALE_BITS = 0, EXTRA_COLUMNS = UNIT, EXTRA_BITS = 0, SIDE_WORDS = 0;
    static constexpr bool MINIMUMS = false, STRADDLES = false;
};

{% for format in formats %}
struct Description{{ loop.index0 }} : Plain {
{% if format.float %}
    static constexpr Numbers NUMBERS = Numbers::{{ format.float }};
    static constexpr unsigned LOW_BITS = {{ format.bits }};
{% else %}
    static constexpr Codes CODES = Codes::{{ format.codes }};
    static constexpr Numbers NUMBERS = Numbers::{{ format.scales }};
    static constexpr unsigned LOW_BITS = {{ format.planes[0] }}, HIGH_BITS = {{ format.planes[1] }}, ZERO = {{ format.zero }};
    static constexpr unsigned GROUP = {{ format.scale.columns }}, SCALE_BITS = {{ format.scale.bits }}, SIDE_WORDS = {{ format.side_words }};
    static constexpr bool MINIMUMS = {{ "true" if format.minimums else "false" }}, STRADDLES = {{ "true" if format.scale.straddles else "false" }};
{% if format.extra %}
    static constexpr unsigned EXTRA_COLUMNS = {{ format.extra.columns }}, EXTRA_BITS = {{ format.extra.bits }};
{% endif %}
{% if format.grid %}
    static constexpr unsigned FIRST_ENTRY = {{ format.grid.first_entry }}, INDICES = {{ format.grid.indices }}, INDEX_BITS = {{ format.grid.index_bits }};
    static constexpr unsigned ODD_BITS = {{ format.grid.scale_bits }}, SPILL_BITS = {{ format.grid.spill_bits }};
    static constexpr Signs SIGNS = Signs::{{ format.grid.signs }};
{% endif %}
{% for word in format.table | default([]) %}
    static constexpr unsigned TABLE{{ loop.index0 }} = {{ word }}u;
{% endfor %}
{% endif %}
};
using Format{{ loop.index0 }} = Format<Description{{ loop.index0 }}>;
{% endfor %}
