constexpr unsigned WARP = 32;
constexpr unsigned PAGE = {{ page }};

// Some columns of a row-major matrix. No buffer has more than 2^29 elements.
template <class Element> struct View {
    Element* first;
    unsigned stride;

    __device__ __forceinline__ Element* row(unsigned index) const { return first + index * stride; }
};

// Where the step describes a row, and an output.
__device__ __forceinline__ const unsigned* row_record(const unsigned* step, unsigned row) {
    return step + step[{{ header.rows_at }}] + row * {{ row.words }};
}

__device__ __forceinline__ const unsigned* output_record(const unsigned* step, unsigned output) {
    return step + step[{{ header.outputs_at }}] + output * {{ output.words }};
}

// Whether an output draws from other logits than the model's.
__device__ __forceinline__ bool is_shaped(const unsigned* record) {
    return (record[{{ output.mask_at }}] | record[{{ output.edits + 1 }}] | record[{{ output.own_edits + 1 }}]) != 0;
}

__device__ __forceinline__ float shuffle_float(float value, unsigned lane) {
    return __uint_as_float(shuffle(__float_as_uint(value), lane));
}

__device__ __forceinline__ float shuffle_xor_float(float value, unsigned mask) {
    return __uint_as_float(shuffle_xor(__float_as_uint(value), mask));
}

// Over each run of LANES lanes, all of which get the same bits.
template <unsigned LANES> __device__ __forceinline__ float sum_lanes(float value) {
#pragma unroll
    for (unsigned mask = 1; mask < LANES; mask *= 2) value += shuffle_xor_float(value, mask);
    return value;
}

template <unsigned LANES> __device__ __forceinline__ float max_lanes(float value) {
#pragma unroll
    for (unsigned mask = 1; mask < LANES; mask *= 2) value = fmaxf(value, shuffle_xor_float(value, mask));
    return value;
}

// The sum over this lane and those before it.
__device__ __forceinline__ unsigned running_sum(unsigned value) {
    const unsigned lane = threadIdx.x % WARP;
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        const unsigned earlier = shuffle(value, (lane - distance) % WARP);
        value += lane >= distance ? earlier : 0;
    }
    return value;
}

__device__ __forceinline__ void load_floats(float* out, const void* at) {
    const uint4 words = load16(at);
    out[0] = __uint_as_float(words.x);
    out[1] = __uint_as_float(words.y);
    out[2] = __uint_as_float(words.z);
    out[3] = __uint_as_float(words.w);
}

__device__ __forceinline__ void store_floats(void* at, const float* values) {
    store16(at, uint4{__float_as_uint(values[0]), __float_as_uint(values[1]), __float_as_uint(values[2]), __float_as_uint(values[3])});
}

// Some threads together ask for bytes to be brought into L2, which fetches 64 at a time.
__device__ __forceinline__ void prefetch_stretch(const unsigned char* first, unsigned bytes, unsigned thread, unsigned threads) {
#pragma unroll 4
    for (unsigned at = 64 * thread; at < bytes; at += 64 * threads) prefetch(first + at);
}

// Two floats as pairs of bf16 whose sums keep 16 bits of each.
__device__ __forceinline__ void split_bf16(float first, float second, unsigned& high, unsigned& low) {
    high = pack_bf16(first, second);
    low = pack_bf16(first - __uint_as_float(high << 16), second - __uint_as_float(high & 0xffff0000u));
}

// An integer that sorts like the float, with both zeros equal.
__device__ __forceinline__ unsigned sortable(float value) {
    const unsigned bits = __float_as_uint(value);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

__device__ __forceinline__ float unsorted(unsigned key) { return __uint_as_float(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

__device__ __forceinline__ float norm_scale(float squares, unsigned count, float eps) {
    return rsqrtf(squares / (float)count + eps);
}

// The weighted sum of a row's experts, in slot order. Unrolled, all their loads are under way at once.
template <unsigned SLOTS, class Pair>
__device__ __forceinline__ float combine(View<const unsigned> routing, View<Pair> pairs, unsigned row, unsigned column) {
    float sum = 0.0f;
#pragma unroll
    for (unsigned slot = 0; slot < SLOTS; slot++) {
        sum = fmaf(__uint_as_float(routing.row(row)[SLOTS + slot]), pairs.row(row * SLOTS + slot)[column], sum);
    }
    return sum;
}

// The functions of epilogues.
__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
__device__ __forceinline__ float silu(float x) { return x / (1.0f + expf(-x)); }
__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }
