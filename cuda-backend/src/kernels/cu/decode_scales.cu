// A round's side data. Each lane reads that of one row for a run of units, a round ahead, and leaves
// it widened in shared memory. Each of the four lanes that multiply by it would otherwise do so again.
constexpr unsigned RUN = ROUND * WARP_ROWS / WARP;

// The fields of a run of units, where each COLUMNS columns have BITS bits. They start at a multiple of ALIGNMENT bits.
template <unsigned BITS, unsigned COLUMNS, unsigned ALIGNMENT> struct FieldRun {
    // Units whose fields are read together. Groups that neither divide the run nor hold whole runs go unit by unit.
    static constexpr unsigned SPAN = COLUMNS % (RUN * UNIT) == 0 || RUN * UNIT % COLUMNS == 0 ? RUN : 1;
    static constexpr unsigned SPAN_COLUMNS = SPAN * UNIT > COLUMNS ? SPAN * UNIT : COLUMNS, SPAN_BITS = SPAN_COLUMNS / COLUMNS * BITS;
    // The power of two at whose multiples a span starts.
    static constexpr unsigned STEP = (SPAN_BITS | ALIGNMENT) & ~((SPAN_BITS | ALIGNMENT) - 1);
    static constexpr unsigned WORDS = (32 - STEP + SPAN_BITS + 31) / 32;

    unsigned words[RUN / SPAN][WORDS + 1] = {}, shifts[RUN / SPAN] = {};

    // The row's fields start `at` bytes into its side data.
    __device__ __forceinline__ void load(const unsigned* side, RowLayout layout, unsigned at, unsigned first_unit) {
#pragma unroll
        for (unsigned span = 0; span < RUN / SPAN; span++) {
            const unsigned bit = 8 * at + (first_unit + span * SPAN) / (SPAN_COLUMNS / UNIT) * SPAN_BITS;
            shifts[span] = STEP == 32 ? 0 : bit % 32;
#pragma unroll
            for (unsigned i = 0; i < WORDS; i++) {
                // Where the span needs a word less, the last comes twice.
                const unsigned word = i != 0 && i + 1 == WORDS && STEP != 32 ? (bit + SPAN_BITS - 1) / 32 : bit / 32 + i;
                words[span][i] = load_streamed4(side + (RAGGED ? min(word, layout.side_bytes / 4 - 1) : word));
            }
        }
    }

    // Those of a unit of the run, in the low bits.
    __device__ __forceinline__ unsigned of(unsigned unit) const {
        const unsigned span = unit / SPAN, bit = unit % SPAN * UNIT / COLUMNS * BITS;
        const auto aligned = [&](unsigned i) { return i < WORDS ? shift_pair(words[span][i], words[span][i + 1], shifts[span]) : 0; };
        return shift_pair(aligned(bit / 32), aligned(bit / 32 + 1), bit % 32);
    }
};

template <class F, bool = F::QUANTISED> struct RoundScales {
    static constexpr bool HAS_DETAIL = F::CODES == Codes::zero_points || F::CODES == Codes::grid;
    // What a unit of a row has: each group's scale, each group's offset, and the `detail` of `unpack_row`.
    static constexpr unsigned DETAIL = F::UNIT_GROUPS << F::MINIMUMS, KINDS = DETAIL + HAS_DETAIL;
    static constexpr unsigned BYTES = KINDS * WARP_ROWS * ROUND * 4;

    WarpRows rows;
    // [kind][slot][unit]
    unsigned char* widened;
    // That of the lane's row.
    const unsigned* side = nullptr;
    FieldRun<F::SCALE_BITS, F::GROUP, 32> fields = {};
    FieldRun<F::EXTRA_BITS ? F::EXTRA_BITS : 32, F::EXTRA_COLUMNS, F::EXTRA_BITS % 16 ? 8 : F::EXTRA_BITS | 32> extras = {};

    __device__ __forceinline__ unsigned char* place(unsigned kind, unsigned slot, unsigned unit) const {
        return widened + ((kind * WARP_ROWS + slot) * ROUND + unit) * 4;
    }

    __device__ __forceinline__ void start(unsigned first_unit) {
        side = (const unsigned*)as_computed(rows.first + F::side_at(rows.layout, min(threadIdx.x % WARP_ROWS, rows.count - 1)));
        load(first_unit);
    }

    __device__ __forceinline__ void load(unsigned first_unit) {
        const unsigned unit = first_unit + threadIdx.x % WARP / WARP_ROWS * RUN;
        fields.load(side, rows.layout, 0, unit);
        if constexpr (F::EXTRA_BITS != 0) extras.load(side, rows.layout, rows.layout.extras_at, unit);
    }

    __device__ __forceinline__ void widen() const {
        unsigned made[KINDS][RUN];
#pragma unroll
        for (unsigned unit = 0; unit < RUN; unit++) {
#pragma unroll
            for (unsigned group = 0; group < F::UNIT_GROUPS; group++) {
                const Affine affine = F::affine_of(fields.of(unit), extras.of(unit), group);
                made[group][unit] = __float_as_uint(affine.scale);
                if constexpr (F::MINIMUMS) made[F::UNIT_GROUPS + group][unit] = __float_as_uint(affine.offset);
                if constexpr (HAS_DETAIL) made[DETAIL][unit] = F::CODES == Codes::grid ? fields.of(unit) : affine.zero;
            }
        }
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (unsigned kind = 0; kind < KINDS; kind++) store_words(place(kind, slot_of(lane % WARP_ROWS), lane / WARP_ROWS * RUN), made[kind]);
    }

    // For one of a lane's rows, and N units from the one `within` the round.
    template <unsigned N>
    __device__ __forceinline__ void read(WeightFragments (&fragments)[N], unsigned (&details)[N], unsigned within, unsigned tile, unsigned half) const {
        unsigned words[KINDS][N];
#pragma unroll
        for (unsigned kind = 0; kind < KINDS; kind++) load_words(words[kind], place(kind, own_slot(tile, half), within));
#pragma unroll
        for (unsigned unit = 0; unit < N; unit++) {
#pragma unroll
            for (unsigned group = 0; group < F::UNIT_GROUPS; group++) {
                fragments[unit].scales[group][half] = __uint_as_float(words[group][unit]);
                if constexpr (F::MINIMUMS) fragments[unit].offsets[group][half] = __uint_as_float(words[F::UNIT_GROUPS + group][unit]);
            }
            if constexpr (HAS_DETAIL) details[unit] = words[DETAIL][unit];
            else details[unit] = F::ZERO;
        }
    }
};

// Floats have none.
template <class F> struct RoundScales<F, false> {
    static constexpr unsigned BYTES = 0;

    WarpRows rows;
    unsigned char* widened;

    __device__ __forceinline__ void start(unsigned) {}
    __device__ __forceinline__ void load(unsigned) {}
    __device__ __forceinline__ void widen() const {}
    template <unsigned N> __device__ __forceinline__ void read(WeightFragments (&)[N], unsigned (&)[N], unsigned, unsigned, unsigned) const {}
};
