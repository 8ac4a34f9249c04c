{% include "sum_common" %}

// The three stages of a prefill step's sum, between which copies move shares: one warp for each unit
// of a share's row. Shares lie as [card][active row][share_words], so that one copy takes several.

{% if rounded %}
// A unit is 16-bit integers, and its scale lies after all of the row's. A unit with a NaN or an
// infinity has such a scale, which keeps it from passing for numbers.
__device__ __forceinline__ void write_unit(unsigned* row, unsigned column, unsigned share, uint4 words) {
    constexpr unsigned MAGNITUDE = 0x7fffffffu, LEAST_NORMAL = 0x00800000u;
    const unsigned peak = warp_max(max(max(words.x & MAGNITUDE, words.y & MAGNITUDE), max(words.z & MAGNITUDE, words.w & MAGNITUDE)));
    const unsigned scale = max(__float_as_uint(mul(__uint_as_float(peak), 1.0f / 32767.0f)), LEAST_NORMAL);
    // Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in its low bits.
    const auto code = [&](unsigned word) { return __float_as_uint(divide(__uint_as_float(word), __uint_as_float(scale)) + 12582912.0f); };
    store8(row + column / 2, uint2{permute_bytes(code(words.x), code(words.y), 0x5410), permute_bytes(code(words.z), code(words.w), 0x5410)});
    if (column % UNIT == 0) row[share / 2 + column / UNIT] = scale;
}

__device__ __forceinline__ uint4 read_unit(const unsigned* row, unsigned column, unsigned share) {
    const uint2 codes = load8(row + column / 2);
    const float scale = __uint_as_float(row[share / 2 + column / UNIT]);
    const auto value = [&](unsigned code) { return __float_as_uint(mul((float)(short)code, scale)); };
    return {value(codes.x), value(codes.x >> 16), value(codes.y), value(codes.y >> 16)};
}
{% else %}
__device__ __forceinline__ void write_unit(unsigned* row, unsigned column, unsigned, uint4 words) { store16(row + column, words); }
__device__ __forceinline__ uint4 read_unit(const unsigned* row, unsigned column, unsigned) { return load16(row + column); }
{% endif %}

extern "C" __global__ void sum_shares({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y, column = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
    if (row >= active_rows || column >= share) return;
    // What this card sends, which the results then replace; and the parts that it is sent.
    const auto sent = [&](unsigned card) { return workspace + (card * active_rows + row) * share_words; };
    const auto received = [&](unsigned card) { return sent(card) + CARDS * gridDim.y * share_words; };
{% if stage == "pack" %}
    write_unit(sent(blockIdx.z), column, share, load_part(part.row(row), blockIdx.z * share + column, width));
{% elif stage == "add" %}
    uint4 parts[CARDS];
#pragma unroll
    for (unsigned card = 0; card < CARDS; card++) parts[card] = read_unit(card == rank ? sent(card) : received(card), column, share);
{% if rounded %}
    // All lanes have read the scale that is replaced.
    __syncwarp();
{% endif %}
    write_unit(sent(rank), column, share, add_in_order(parts));
{% else %}
    store_sums(store, row, blockIdx.z * share + column, width, read_unit(sent(blockIdx.z), column, share));
{% endif %}
}
