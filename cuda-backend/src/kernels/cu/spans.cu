{% include "prelude" %}

// Norms, rotations and cache writes. A warp takes a span of one row; the block takes a wide one.

constexpr unsigned THREADS = {{ threads }};

// One span, and what is done to it on the way out.
template <bool NORM, unsigned LANES> struct Span {
    const float* input;
    const float* gains;
    // The row's cosines, then its sines, for `pairs` pairs of channels.
    const float* angles;
    unsigned pairs;
    float scale;

    __device__ __forceinline__ void find_scale(unsigned width, float eps) {
        float squares = 0.0f;
#pragma unroll 4
        for (unsigned column = threadIdx.x % LANES; column < width; column += LANES) squares = fmaf(input[column], input[column], squares);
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

    __device__ __forceinline__ float value(unsigned column) const {
        if (column >= 2 * pairs) return normed(column);
        const bool low = column < pairs;
        const unsigned pair = low ? column : column - pairs;
        const float sine = low ? -angles[pairs + pair] : angles[pairs + pair];
        return fmaf(normed(low ? column + pairs : pair), sine, mul(normed(column), angles[pair]));
    }

    // The least scale of four significant bits whose int8 codes reach every value, or NaN if one is.
    // A head is a warp's.
    __device__ __forceinline__ float int8_scale(unsigned width) const {
        unsigned peak = 0;
        for (unsigned column = threadIdx.x % WARP; column < width; column += WARP) peak = max(peak, __float_as_uint(value(column)) & 0x7fffffffu);
        peak = warp_max(peak);
        const unsigned least = min(max(__float_as_uint(mul(__uint_as_float(peak), 1.0f / 127.0f)), {{ int8_scales[0] }}u), {{ int8_scales[1] }}u);
        return __uint_as_float(peak > 0x7f800000u ? peak : (least + 0xfffffu) & 0xfff00000u);
    }
};

// Comparisons keep a NaN, which fminf would turn into a number.
__device__ __forceinline__ float saturate_f16(float value) {
    return value > 65504.0f ? 65504.0f : value < -65504.0f ? -65504.0f : value;
}

// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in its low bits.
__device__ __forceinline__ unsigned int8_code(float value, float scale) {
    return __float_as_uint(fminf(fmaxf(divide(value, scale), -127.0f), 127.0f) + (12582912.0f + 128.0f)) & 255;
}

extern "C" __global__ void __launch_bounds__(THREADS) spans({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y;
    if (row >= active_rows) return;
{% for job in jobs %}
{% set j = "job" ~ loop.index0 %}

    if (blockIdx.x < {{ j }}_end_block) {
        constexpr unsigned LANES = {{ job.lanes }};
        const unsigned index = ((blockIdx.x - {{ "0" if loop.first else "job%d_end_block" | format(loop.index0 - 1) }}) * THREADS + threadIdx.x) / LANES;
        const unsigned lane = threadIdx.x % LANES, width = {{ j }}_span;
        if (index >= {{ j }}_spans) return;
        const unsigned input_row = {{ "output_record(step, row)[%d]" | format(output.row) if job.select_outputs else "row" }};
        Span<{{ "true" if job.norm else "false" }}, LANES> span = { {{- j }}_input.row(input_row) + index * width, nullptr, nullptr, 0, 1.0f};
{% if job.rotates %}
        span.angles = (const float*)step + (step[step[{{ header.rope_at }}] + row] + {{ j }}_angles_at);
        span.pairs = {{ j }}_pairs;
{% endif %}
{% if job.norm %}
        span.gains = {{ j }}_gains;
        span.find_scale(width, {{ j }}_eps);
{% endif %}
{% if job.cache %}
        const unsigned* const record = row_record(step, row);
        const unsigned slot = record[{{ row.position }}] % PAGE;
        unsigned char* const head = {{ j }}_cache_page(record[{{ row.pages }} + {{ j }}_pool]) + index * {{ j }}_head_bytes;
{% set int8 = job.cache.element == "int8" %}
{% if int8 %}
        const float scale = span.int8_scale(width);
        if (lane == 0) store4(head + 2 * PAGE * width + 4 * ({{ "" if job.cache.keys else "PAGE + " }}slot), __float_as_uint(scale));
{% endif %}
        constexpr unsigned RUN = {{ 4 if int8 else 2 }};
        for (unsigned column = RUN * lane; column < width; column += RUN * LANES) {
{% if job.cache.keys %}
            const unsigned element = (column / 8 * PAGE + slot) * 8 + column % 8;
{% else %}
            const unsigned element = (PAGE + slot) * width + column;
{% endif %}
            const float first = span.value(column), second = span.value(column + 1);
{% if int8 %}
            const unsigned later = int8_code(span.value(column + 2), scale) | int8_code(span.value(column + 3), scale) << 8;
            store4(head + element, int8_code(first, scale) | int8_code(second, scale) << 8 | later << 16);
{% elif job.cache.element == "f16" %}
            store4(head + 2 * element, pack_f16(saturate_f16(first), saturate_f16(second)));
{% else %}
            store8(head + 4 * element, uint2{__float_as_uint(first), __float_as_uint(second)});
{% endif %}
        }
{% else %}
#pragma unroll 4
        for (unsigned column = lane; column < width; column += LANES) {{ j }}_out.row(row)[index * width + column] = span.value(column);
{% endif %}
        return;
    }
{% endfor %}
}
