{% include "prelude" %}

// What all forms of a sum across cards share, so that they give the same bits.

constexpr unsigned CARDS = {{ cards }};
// The bits that are cleared in parts and in results.
constexpr unsigned TAG_BITS = 3;
// The columns that a warp takes at a time, four to a lane.
constexpr unsigned UNIT = 4 * WARP;

__device__ __forceinline__ uint4 tagged(uint4 words, unsigned tag) {
    return {(words.x & ~TAG_BITS) | tag, (words.y & ~TAG_BITS) | tag, (words.z & ~TAG_BITS) | tag, (words.w & ~TAG_BITS) | tag};
}

__device__ __forceinline__ uint4 cleared(uint4 words) { return tagged(words, 0); }

// Four columns of a row, with zeros past its end.
__device__ __forceinline__ uint4 load_part(const float* row, unsigned column, unsigned width) {
    if (column >= width) return {0, 0, 0, 0};
    const uint4 words = load16(row + column);
    return {words.x, column + 1 < width ? words.y : 0, column + 2 < width ? words.z : 0, column + 3 < width ? words.w : 0};
}

__device__ __forceinline__ uint4 add_in_order(const uint4 (&parts)[CARDS]) {
    const auto add = [](unsigned a, unsigned b) { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); };
    uint4 sum = cleared(parts[0]);
#pragma unroll
    for (unsigned card = 1; card < CARDS; card++) {
        const uint4 part = cleared(parts[card]);
        sum = {add(sum.x, part.x), add(sum.y, part.y), add(sum.z, part.z), add(sum.w, part.w)};
    }
    return cleared(sum);
}

template <class Store> __device__ __forceinline__ void store_sums(Store store, unsigned row, unsigned column, unsigned width, uint4 sums) {
    const unsigned words[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        if (column + i < width) store(row, column + i, __uint_as_float(words[i]), 0.0f);
    }
}
