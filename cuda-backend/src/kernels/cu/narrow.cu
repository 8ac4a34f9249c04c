{% include "prelude" %}

// Rounds the input of a matmul to 16 bits, one row to a block. The norm's gains go on the values.
// Its scale goes on the finished dot product, with the power of two that brings the row into f16's range.

extern "C" __global__ void narrow({{ parameters }}) {
{{ locals }}
    if (blockIdx.x >= active_rows) return;
    const float* const row = input.row(blockIdx.x);
    unsigned* const narrowed = out.row(blockIdx.x);
    // Four columns, with zeros past the row's end.
    const auto load = [&](float (&values)[4], const float* from, unsigned first) {
{% if ragged %}
        if (first + 4 > columns) {
#pragma unroll
            for (unsigned i = 0; i < 4; i++) values[i] = first + i < columns ? from[first + i] : 0.0f;
            return;
        }
{% endif %}
        load_floats(values, from + first);
    };
    float squares = 0.0f, largest = 0.0f;
    const auto load_with_gains = [&](float (&x)[4], unsigned first) {
        load(x, row, first);
{% if norm %}
        float own_gains[4];
        load(own_gains, gains, first);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            squares = fmaf(x[i], x[i], squares);
            x[i] = mul(x[i], own_gains[i]);
        }
{% endif %}
    };

#pragma unroll 4
    for (unsigned first = 4 * threadIdx.x; first < columns; first += 4 * blockDim.x) {
        float x[4];
        load_with_gains(x, first);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) largest = fmaxf(largest, fabsf(x[i]));
    }
    // [warp][squares, largest]
    float* const of_warps = (float*)dynamic_shared();
    squares = sum_lanes<WARP>(squares);
    largest = max_lanes<WARP>(largest);
    if (threadIdx.x % WARP == 0) store8(of_warps + threadIdx.x / WARP * 2, uint2{__float_as_uint(squares), __float_as_uint(largest)});
    __syncthreads();
    float all_squares = 0.0f;
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
        all_squares += of_warps[2 * warp];
        largest = fmaxf(largest, of_warps[2 * warp + 1]);
    }

    // The largest value comes to lie from 2^14 to 2^15, so all within 2^28 of it keep their 11 bits.
    // The bound keeps both powers of two among the normal floats.
    const unsigned exponent = max(__float_as_uint(largest) >> 23, 15u) - 14;
    const float down = __uint_as_float(exponent << 23), up = __uint_as_float((254 - exponent) << 23);
    if (threadIdx.x == 0) narrowed[scale_at] = __float_as_uint({{ "mul(down, norm_scale(all_squares, columns, eps))" if norm else "down" }});

    // The row is still in L1.
#pragma unroll 4
    for (unsigned first = 4 * threadIdx.x; first < 2 * plane_words; first += 4 * blockDim.x) {
        float x[4];
        load_with_gains(x, first);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) x[i] = mul(x[i], up);
{% for plane in planes %}
        store8(narrowed + {{ loop.index0 }} * plane_words + first / 2, uint2{pack_{{ plane }}(x[0], x[1]), pack_{{ plane }}(x[2], x[3])});
{% endfor %}
    }
}
