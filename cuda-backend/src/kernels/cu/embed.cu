{% include "prelude" %}

{% include "formats" %}

// Embedding: one thread for each element.

// A column's bits in one plane.
template <unsigned BITS> __device__ __forceinline__ unsigned plane_bits(const unsigned char* plane, unsigned column) {
    const unsigned bit = column * BITS, shift = BITS >= 8 ? bit % 32 : bit % 32 / (2 * BITS) * BITS + column % 2 * 16;
    return load4(plane + bit / 32 * 4) >> shift & ~0u >> (32 - BITS);
}

template <class F> __device__ __forceinline__ float weight_at(const unsigned char* matrix, RowLayout layout, unsigned row, unsigned column) {
    const unsigned char* const codes = matrix + F::codes_at(layout, row);
    unsigned code = plane_bits<F::LOW_BITS>(codes, column);
    if constexpr (!F::QUANTISED) {
        return widen(F::NUMBERS, code);
    } else {
        if constexpr (F::HIGH_BITS != 0) code |= plane_bits<F::HIGH_BITS>(codes + layout.high_at, column) << F::LOW_BITS;
        const unsigned unit = column / UNIT;
        unsigned words[3] = {};
#pragma unroll
        for (unsigned i = 0; i < F::FIELD_WORDS; i++) words[i] = load4(matrix + F::side_at(layout, row) + F::field_word_at(layout, unit, i));
        const Affine affine = F::affine(layout, unit, column % UNIT / (UNIT / F::UNIT_GROUPS), words);
        if constexpr (F::CODES == Codes::grid) {
            const unsigned char* const high = codes + layout.high_at + unit * 4 * F::HIGH_BITS;
            const unsigned run = F::expand(layout, codes + unit * 4 * F::LOW_BITS, high, F::scale_fields(unit, words), column % UNIT / 8);
            code = run >> column % 8 / 2 * 4 + column % 2 * 16 & 15;
        }
        float value = F::CODES == Codes::e4m3 ? widen(Numbers::e4m3, code) : (float)code - (float)affine.zero;
        if constexpr (F::CODES == Codes::table || F::CODES == Codes::grid) value = widen(Numbers::bf16, F::look_up(code).x);
        return fmaf(value, affine.scale, affine.offset);
    }
}

extern "C" __global__ void embed({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= active_rows || column >= columns) return;
    const unsigned token = row_record(step, row)[{{ row.token }}];
{% for part in parts %}
    if (const unsigned index = token - {{ part.first_row }}; index < {{ part.rows }}) {
        out.row(row)[column] = weight_at<Format{{ part.format }}>({{ part.buffer }} + {{ part.offset }}, layout{{ part.format }}, index, column);
    }
{% endfor %}
}
