{% include "unpack" %}

// In prefill, takes a warp's rows of weights through a ring of stages in shared memory, and from there
// to tensor-core fragments. The ring is the warp's own, so it needs no barrier of the block.

constexpr unsigned RING_BYTES = {{ ring_bytes }};

template <class F, class Plane>
__device__ __forceinline__ void fetch_plane(unsigned char* to, const WarpRows& rows, unsigned plane_at, unsigned start, unsigned end_unit) {
    const unsigned lane = threadIdx.x % WARP, byte = lane % Plane::ROW_WORDS * 16;
    if (start + byte / Plane::UNIT_BYTES >= end_unit) return;
#pragma unroll
    for (unsigned i = 0; i < WARP_ROWS * Plane::ROW_WORDS / WARP; i++) {
        const unsigned slot = i * (WARP / Plane::ROW_WORDS) + lane / Plane::ROW_WORDS;
        const unsigned char* const row = rows.first + F::codes_at(rows.layout, rows.in_slot(slot));
        copy_async16(to + Plane::place(slot, byte), row + (plane_at + start * Plane::UNIT_BYTES + byte), true);
    }
}

// A stage is UNITS units of each row: the planes of codes, and then side data as [word][slot][unit].
template <class F, unsigned UNITS, unsigned STAGES> struct WeightStream {
    using Stored = F;
    using Low = StagePlane<F::LOW_BITS, UNITS>;
    using High = StagePlane<F::HIGH_BITS, UNITS>;
    static constexpr unsigned SIDE_AT = Low::BYTES + High::BYTES, SIDE_STRIDE = 4 * UNITS * WARP_ROWS;
    static constexpr unsigned STAGE_BYTES = SIDE_AT + F::SIDE_WORDS * SIDE_STRIDE;
    static_assert(STAGES * STAGE_BYTES <= RING_BYTES, "the emitter sized the ring for another layout");

    WarpRows rows;
    unsigned char* ring;
    unsigned first_unit, end_unit;
    // The stage that is being read.
    unsigned char* from = nullptr;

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
        fetch_plane<F, Low>(to, rows, 0, start, end_unit);
        if constexpr (F::HIGH_BITS != 0) fetch_plane<F, High>(to + Low::BYTES, rows, rows.layout.high_at, start, end_unit);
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
            unsigned detail = F::ZERO;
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
                detail = affine.zero;
                fragments.scales[0][half] = affine.scale;
                fragments.offsets[0][half] = affine.offset;
            }
            const unsigned char* const high_unit = from + Low::BYTES + High::place(slot, within * High::UNIT_BYTES);
            const unsigned char* const low_unit = from + Low::place(slot, within * Low::UNIT_BYTES);
            if (F::CODES == Codes::grid) detail = load4(side_word(index, F::UNIT_GROUPS));
            unpack_row<F>(fragments, half, rows.layout, low_unit, high_unit, detail);
        }
        return fragments;
    }
};

{% for format in formats %}
using Stream{{ loop.index0 }} = WeightStream<Format{{ loop.index0 }}, {{ format.stage_units }}, {{ format.stages }}>;
{% endfor %}
