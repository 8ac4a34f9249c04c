// Makes the weights in a stage of a `WeightStream` into operands for a single product: bf16 where
// they are stored as bf16 or f32, and f16 otherwise.
//
// An f16 operand is a weight divided by a factor, which each unit of each row has in f32. So scales
// of any size are safe. Where a unit has one scale and no minimum, the factor is that scale and the
// operand is exact. Otherwise the factor is the unit's largest scale, and the operand is rounded.
//
// A lane holds eight neighbouring columns of a unit, which lie in one group.

struct WeightOperands {
    // [mma][register]
    unsigned pairs[2][4];
    // Of the lane's two rows.
    float factors[2];
};

constexpr unsigned BF16_ONES = 0x3f803f80u, F16_ONES = 0x3c003c00u, F16_NEGATIVE_ZEROS = 0x80008000u;

template <class Stream> struct OperandStream : Stream {
    using F = typename Stream::Stored;
    static constexpr bool IS_BF16 = !F::QUANTISED && F::NUMBERS != Numbers::f16;
    static constexpr bool HAS_OFFSETS = F::MINIMUMS || F::CODES == Codes::zero_points;
    static constexpr bool HAS_RATIOS = HAS_OFFSETS || F::UNIT_GROUPS == 2;
    // After `divide_scales`, a unit's side words are its factor; if it has ratios, as f16, the scale
    // and the offset of its one group, or a word of scales and one of offsets; and a grid's fields.
    static constexpr unsigned FIELDS_AT = 1 + HAS_RATIOS + (HAS_OFFSETS && F::UNIT_GROUPS == 2);
    static_assert(!F::QUANTISED || FIELDS_AT + (F::CODES == Codes::grid) <= F::SIDE_WORDS, "a stage has no room for the ratios");

    // For the stage that starts at `start`. The lane that copied a unit's fields does this for all that read them.
    __device__ __forceinline__ void divide_scales(unsigned start) const {
        this->each_own_side(start, [&](unsigned index, unsigned unit) {
            unsigned words[3] = {};
            this->load_fields(words, index);
            const Affine first = F::affine(this->rows.layout, unit, 0, words), last = F::affine(this->rows.layout, unit, F::UNIT_GROUPS - 1, words);
            float factor = F::CODES == Codes::e4m3 ? mul(first.scale, 256.0f) : first.scale;
            if constexpr (F::CODES == Codes::zero_points) {
                store4(this->side_word(index, 1), pack_f16(1.0f, -(float)first.zero));
            } else if constexpr (HAS_RATIOS) {
                // A group may have a minimum and no scale, or neither.
                const float offsets = mul(fmaxf(fabsf(first.offset), fabsf(last.offset)), 0x1p-10f);
                factor = fmaxf(fmaxf(fabsf(first.scale), fabsf(last.scale)), fmaxf(offsets, 0x1p-120f));
                const float inverse = divide(1.0f, factor);
                store4(this->side_word(index, 1), pack_f16(mul(first.scale, inverse), mul(F::UNIT_GROUPS == 2 ? last.scale : first.offset, inverse)));
                if (FIELDS_AT == 3) store4(this->side_word(index, 2), pack_f16(mul(first.offset, inverse), mul(last.offset, inverse)));
            }
            store4(this->side_word(index, 0), __float_as_uint(factor));
            if (F::CODES == Codes::grid) store4(this->side_word(index, FIELDS_AT), F::scale_fields(unit, words));
        });
    }

    // A lane's eight codes in a narrow plane: a pair at the foot of each half, and the others above it.
    template <unsigned BITS> static __device__ __forceinline__ unsigned own_codes(const unsigned char* unit) {
        const unsigned bit = threadIdx.x % 4 * 8 * BITS;
        return load4(unit + bit / 32 * 4) >> bit % 32 / 2;
    }

    // What a lane's codes stand for, as pairs of f16. Zero points are left to the offsets, and FP8 is too small by 256.
    __device__ __forceinline__ void widen_codes(unsigned (&pairs)[4], const unsigned char* low, const unsigned char* high, unsigned index) const {
        if constexpr (F::CODES == Codes::table || F::CODES == Codes::grid) {
            unsigned codes;
            if constexpr (F::CODES == Codes::table) codes = own_codes<4>(low);
            else codes = F::expand(this->rows.layout, low, high, load4(this->side_word(index, FIELDS_AT)), threadIdx.x % 4);
            const uint2 first = F::look_up(permute_bytes(codes, 0, 0x4420)), second = F::look_up(permute_bytes(codes, 0, 0x4431));
            pairs[0] = first.x, pairs[1] = first.y, pairs[2] = second.x, pairs[3] = second.y;
        } else {
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                // Up to ten bits under 0x6400 are the f16 of 1024 plus the code.
                unsigned biased = 0x64006400u;
                if constexpr (F::LOW_BITS == 8) {
                    const uint2 codes = load8(low + threadIdx.x % 4 * 8);
                    const unsigned word = i < 2 ? codes.x : codes.y;
                    if constexpr (F::CODES == Codes::e4m3) {
                        const unsigned bytes = permute_bytes(word, 0, i % 2 == 0 ? 0x1404 : 0x3424);
                        pairs[i] = (bytes & 0x80008000u) | (bytes >> 1 & 0x3f803f80u);
                        continue;
                    }
                    biased = permute_bytes(word, biased, i % 2 == 0 ? 0x5150 : 0x5352);
                } else {
                    biased |= own_codes<F::LOW_BITS>(low) >> i * F::LOW_BITS & 0x10001u * ((1 << F::LOW_BITS) - 1);
                    if constexpr (F::HIGH_BITS != 0) {
                        biased |= (own_codes<F::HIGH_BITS>(high) >> i * F::HIGH_BITS & 0x10001u * ((1 << F::HIGH_BITS) - 1)) << F::LOW_BITS;
                    }
                }
                pairs[i] = fma_f16x2(biased, F16_ONES, 0xe400e400u + 0x10001u * (F::CODES == Codes::zero_points ? 0 : F::ZERO));
            }
        }
    }

    __device__ __forceinline__ void apply_ratios(unsigned (&pairs)[4], unsigned index) const {
        const unsigned own_group = F::UNIT_GROUPS == 2 && threadIdx.x % 4 >= 2 ? 0x3232 : 0x1010;
        const unsigned ratios = load4(this->side_word(index, 1)), scales = permute_bytes(ratios, 0, own_group);
        unsigned offsets = F16_NEGATIVE_ZEROS;
        if (HAS_OFFSETS) offsets = F::UNIT_GROUPS == 2 ? permute_bytes(load4(this->side_word(index, 2)), 0, own_group) : permute_bytes(ratios, 0, 0x3232);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) pairs[i] = fma_f16x2(pairs[i], scales, offsets);
    }

    // One tile of 16 rows, of the stage's unit `within`. A stage has `units`.
    __device__ __forceinline__ WeightOperands operands(unsigned within, unsigned units, unsigned tile) const {
        using Low = typename Stream::Low;
        using High = typename Stream::High;
        WeightOperands operands;
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            const unsigned slot = 16 * tile + 8 * half + threadIdx.x % WARP / 4, index = slot * units + within;
            const unsigned char* const low = this->from + Low::place(slot, within * Low::UNIT_BYTES);
            unsigned pairs[4];
            operands.factors[half] = F::QUANTISED ? __uint_as_float(load4(this->side_word(index, 0))) : 1.0f;
            if constexpr (F::QUANTISED) {
                widen_codes(pairs, low, this->from + Low::BYTES + High::place(slot, within * High::UNIT_BYTES), index);
                if constexpr (HAS_RATIOS) apply_ratios(pairs, index);
            } else if constexpr (F::NUMBERS == Numbers::f32) {
                float values[8];
                load_floats(values, low + threadIdx.x % 4 * 32);
                load_floats(values + 4, low + threadIdx.x % 4 * 32 + 16);
#pragma unroll
                for (unsigned i = 0; i < 4; i++) pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
            } else {
                const uint4 stored = load16(low + threadIdx.x % 4 * 16);
                const unsigned words[4] = {stored.x, stored.y, stored.z, stored.w};
                // An mma wants two rows' words in alternate registers. Were they plain copies, ptxas
                // would copy them again for each mma. A product with one is made once.
#pragma unroll
                for (unsigned i = 0; i < 4; i++) pairs[i] = IS_BF16 ? multiply_bf16x2(words[i], BF16_ONES) : fma_f16x2(words[i], F16_ONES, F16_NEGATIVE_ZEROS);
            }
#pragma unroll
            for (unsigned i = 0; i < 4; i++) operands.pairs[i / 2][i % 2 * 2 + half] = pairs[i];
        }
        return operands;
    }
};
