// A lane's copies of one plane of a stage: the same 16 bytes of every ROWS_AT_ONCE rows.
template <class F, class Plane> struct PlaneCopies {
    static constexpr unsigned ROWS_AT_ONCE = WARP / Plane::ROW_WORDS;
    static_assert(ROWS_AT_ONCE % 4 == 0, "only whole bundles are all the same distance apart");

    static __device__ __forceinline__ unsigned row() { return threadIdx.x % WARP / Plane::ROW_WORDS; }
    static __device__ __forceinline__ unsigned byte() { return threadIdx.x % Plane::ROW_WORDS * 16; }
    static __device__ __forceinline__ unsigned place() { return Plane::place(slot_of(row()), byte()); }

    static __device__ __forceinline__ const unsigned char* source(const WarpRows& rows, unsigned plane_at, unsigned unit) {
        return as_computed(rows.first + (F::codes_at(rows.layout, row()) + plane_at + byte() + unit * Plane::UNIT_BYTES));
    }

    // The rows have `left` units from here on.
    static __device__ __forceinline__ void fetch(unsigned char* to, const unsigned char* from, const WarpRows& rows, unsigned left) {
        if (RAGGED && byte() / Plane::UNIT_BYTES >= left) return;
#pragma unroll
        for (unsigned later = 0; later < WARP_ROWS; later += ROWS_AT_ONCE) {
            if (row() + later < rows.count) copy_streamed16(to + Plane::place(slot_of(later), 0), from + later * rows.layout.bytes());
        }
    }
};

// A warp's ring of codes in shared memory. A stage is UNITS units of each row: the low plane, and then the high one.
template <class F, unsigned UNITS, unsigned STAGES> struct CodeRing {
    using Low = StagePlane<F::LOW_BITS, UNITS>;
    using High = StagePlane<F::HIGH_BITS, UNITS>;
    using LowCopies = PlaneCopies<F, Low>;
    using HighCopies = PlaneCopies<F, High>;
    static constexpr unsigned STAGE_UNITS = UNITS, ROUND_STAGES = ROUND / UNITS;
    static constexpr unsigned STAGE_BYTES = Low::BYTES + High::BYTES, BYTES = STAGES * STAGE_BYTES;

    WarpRows rows;
    // At the start of the warp's shared memory.
    const unsigned char* ring;
    // Where the lane's copies come from in the present round.
    const unsigned char *low = nullptr, *high = nullptr;
    // The stage that is read next, in 16-byte words from the ring, and where in shared memory the lane's
    // first copy for it goes. Were the second made from a uniform register, that would displace the cache hint.
    unsigned stage_at = 0, copy_at = first_copy_at();

    static __device__ __forceinline__ unsigned first_copy_at() { return threadIdx.x / WARP * WARP_BYTES + LowCopies::place(); }

    // Asks for the warp's stage number `stage`, counted from the present round, from which the rows have `left` units.
    __device__ __forceinline__ void fetch(unsigned to, unsigned stage, unsigned left) const {
        const unsigned unit = stage / ROUND_STAGES * ROUND_STRIDE + stage % ROUND_STAGES * UNITS;
        if (unit < left) {
            LowCopies::fetch(dynamic_shared() + to, low + unit * Low::UNIT_BYTES, rows, left - unit);
            if constexpr (F::HIGH_BITS != 0) {
                const unsigned high_to = to - LowCopies::place() + Low::BYTES + HighCopies::place();
                HighCopies::fetch(dynamic_shared() + high_to, high + unit * High::UNIT_BYTES, rows, left - unit);
            }
        }
        copy_commit();
    }

    __device__ __forceinline__ void start(unsigned first_unit, unsigned units) {
        low = LowCopies::source(rows, 0, first_unit);
        if constexpr (F::HIGH_BITS != 0) high = HighCopies::source(rows, rows.layout.high_at, first_unit);
#pragma unroll
        for (unsigned stage = 0; stage < STAGES; stage++) fetch(copy_at + stage * STAGE_BYTES, stage, units - first_unit);
    }

    // For this lane's copies of the next stage.
    __device__ __forceinline__ void wait() const { copy_wait<STAGES - 1>(); }

    // Call when all lanes are done with the stage that holds the unit `within` the round.
    __device__ __forceinline__ void refill(unsigned within, unsigned left) {
        fetch(copy_at, within / UNITS + STAGES, left);
        const bool is_last = stage_at == (BYTES - STAGE_BYTES) / 16;
        stage_at = is_last ? 0 : stage_at + STAGE_BYTES / 16;
        copy_at = is_last ? first_copy_at() : copy_at + STAGE_BYTES;
        if (within / UNITS + 1 < ROUND_STAGES) return;
        low += ROUND_STRIDE * Low::UNIT_BYTES;
        if (F::HIGH_BITS != 0) high += ROUND_STRIDE * High::UNIT_BYTES;
    }

    __device__ __forceinline__ void read(WeightFragments& fragments, unsigned within, unsigned tile, unsigned half, unsigned detail) const {
        const unsigned char* const stage = ring + 16 * stage_at;
        const unsigned slot = own_slot(tile, half), unit = within % UNITS;
        unpack_row<F>(fragments, half, rows.layout, stage + Low::place(slot, unit * Low::UNIT_BYTES),
                      stage + Low::BYTES + High::place(slot, unit * High::UNIT_BYTES), detail);
    }
};
