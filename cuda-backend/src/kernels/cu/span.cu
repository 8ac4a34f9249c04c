// Norms, rotations and cache writes, of one span of a row.

// What f16 cannot hold is cached as NaN, so that its request fails.
__device__ __forceinline__ float within_f16(float value) {
    return value >= -65504.0f && value <= 65504.0f ? value : __uint_as_float(0x7fc00000u);
}

// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in its low bits.
__device__ __forceinline__ unsigned int8_code(float value, float scale) {
    return __float_as_uint(fminf(fmaxf(divide(value, scale), -127.0f), 127.0f) + (12582912.0f + 128.0f)) & 255;
}

// A row's values of the rotary table that starts at `offset` among them.
__device__ __forceinline__ const float* angles_of(const unsigned* step, unsigned row, unsigned offset) {
    return (const float*)step + (step[step[{{ header.rope_at }}] + row] + offset);
}

// One span, and what is done to it on the way out.
template <bool NORM, bool ROTATES> struct Span {
    const float* input;
    unsigned width;
    const float* gains;
    float eps;
    // The row's cosines, then its sines, for `pairs` pairs of channels.
    const float* angles;
    unsigned pairs;
    float scale;

    // Comes before any value is read. The lanes are a warp, or the whole block.
    template <unsigned LANES> __device__ __forceinline__ void find_scale() {
        if (!NORM) return;
        float squares = 0.0f;
#pragma unroll 4
        for (unsigned first = 0; first < width; first += LANES) {
            const unsigned column = first + threadIdx.x % LANES;
            const float x = column < width ? input[column] : 0.0f;
            squares = fmaf(x, x, squares);
        }
        squares = sum_lanes<WARP>(squares);
        if (LANES > WARP) {
            float* const warp_squares = (float*)dynamic_shared();
            if (threadIdx.x % WARP == 0) warp_squares[threadIdx.x / WARP] = squares;
            __syncthreads();
            squares = 0.0f;
            for (unsigned warp = 0; warp < LANES / WARP; warp++) squares += warp_squares[warp];
        }
        scale = norm_scale(squares, width, eps);
    }

    __device__ __forceinline__ float normed(unsigned column) const {
        return NORM ? mul(input[column], mul(scale, gains[column])) : input[column];
    }

    // It has no branch, so that the loads for several columns can be under way at once.
    __device__ __forceinline__ float value(unsigned column) const {
        if (!ROTATES) return normed(column);
        const bool low = column < pairs, turns = column < 2 * pairs;
        const unsigned pair = low ? column : turns ? column - pairs : 0;
        const float own = normed(column), sine = angles[pairs + pair];
        const float turned = fmaf(normed(low ? column + pairs : pair), low ? -sine : sine, mul(own, angles[pair]));
        return turns ? turned : own;
    }

    // Four lanes read the span, each two columns of every eight, as an mma wants them. Each stands for
    // eight lanes of `find_scale`, and adds as they would.
    template <unsigned WORDS> __device__ __forceinline__ void read_in_fours(float (&values)[WORDS][2]) {
        const unsigned first = threadIdx.x % 4 * 2;
        if (NORM) {
            float squares[4][2] = {}, sums[4];
#pragma unroll
            for (unsigned i = 0; i < 2 * WORDS; i++) {
                const float x = input[i / 2 * 8 + first + i % 2];
                squares[i / 2 % 4][i % 2] = fmaf(x, x, squares[i / 2 % 4][i % 2]);
            }
#pragma unroll
            for (unsigned i = 0; i < 4; i++) sums[i] = sum_lanes<4>(squares[i][0] + squares[i][1]);
            scale = norm_scale((sums[0] + sums[1]) + (sums[2] + sums[3]), width, eps);
        }
#pragma unroll
        for (unsigned i = 0; i < 2 * WORDS; i++) values[i / 2][i % 2] = value(i / 2 * 8 + first + i % 2);
    }

    // The least scale of four significant bits whose int8 codes reach every value, or NaN if there is none.
    __device__ __forceinline__ float int8_scale() const {
        unsigned peak = 0;
#pragma unroll 4
        for (unsigned first = 0; first < width; first += WARP) {
            peak = max(peak, __float_as_uint(value(min(first + threadIdx.x % WARP, width - 1))) & 0x7fffffffu);
        }
        peak = warp_max(peak);
        const unsigned least = min(max(__float_as_uint(mul(__uint_as_float(peak), 1.0f / 127.0f)), {{ int8_scales[0] }}u), {{ int8_scales[1] }}u);
        return __uint_as_float(peak > __float_as_uint(127.0f * __uint_as_float({{ int8_scales[1] }}u)) ? 0x7fc00000u : (least + 0xfffffu) & 0xfff00000u);
    }

    // A warp writes the span as a key or a value, at a position, in one head's page of BYTES a channel.
    template <bool KEY, unsigned BYTES> __device__ __forceinline__ void cache(unsigned char* page, unsigned position) {
        constexpr unsigned OWN = BYTES == 1 ? 4 : 2;
        const unsigned lane = threadIdx.x % WARP, slot = position % PAGE;
        find_scale<WARP>();
        const float unit = BYTES == 1 ? int8_scale() : 0.0f;
        if (BYTES == 1 && lane == 0) store4(page + 2 * PAGE * width + 4 * (KEY ? slot : PAGE + slot), __float_as_uint(unit));
#pragma unroll 2
        for (unsigned first = 0; first < width; first += OWN * WARP) {
            const unsigned column = first + OWN * lane;
            if (column >= width) break;
            unsigned char* const at = page + BYTES * (KEY ? (column / 8 * PAGE + slot) * 8 + column % 8 : (PAGE + slot) * width + column);
            const float x = value(column), y = value(column + 1);
            if (BYTES == 1) {
                const unsigned later = int8_code(value(column + 2), unit) | int8_code(value(column + 3), unit) << 8;
                store4(at, int8_code(x, unit) | int8_code(y, unit) << 8 | later << 16);
            } else if (BYTES == 2) {
                store4(at, pack_f16(within_f16(x), within_f16(y)));
            } else {
                store8(at, uint2{__float_as_uint(x), __float_as_uint(y)});
            }
        }
    }
};
