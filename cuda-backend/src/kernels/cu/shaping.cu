// A token's edit in the sorted list that `list` describes, or null.
__device__ __forceinline__ const unsigned* find_edit(const unsigned* step, const unsigned* list, unsigned token) {
    const unsigned* first = step + list[0];
    for (unsigned count = list[1]; count > 0;) {
        const unsigned* const middle = first + 2 * (count / 2);
        const unsigned listed = *middle >> 1;
        if (listed == token) return middle;
        if (listed < token) first = middle + 2;
        count = (count - (listed < token)) / 2;
    }
    return nullptr;
}

// A logit that is not finite stays as it is, so that no mask can hide a broken row.
__device__ __forceinline__ float shape(const unsigned* step, const unsigned* record, unsigned token, float logit) {
    if ((__float_as_uint(logit) & 0x7fffffffu) >= 0x7f800000u) return logit;
    const unsigned mask_at = record[{{ output.mask_at }}];
    if (mask_at != 0 && (step[mask_at + token / 32] >> token % 32 & 1) == 0) return __uint_as_float(0xff800000u);
    const unsigned* edit = find_edit(step, record + {{ output.own_edits }}, token);
    if (!edit) edit = find_edit(step, record + {{ output.edits }}, token);
    if (!edit) return logit;
    const float factor = edit[0] & 1 ? __uint_as_float(record[{{ output.repetition }} + (logit > 0.0f)]) : 1.0f;
    return fmaf(logit, factor, __uint_as_float(edit[1]));
}

__device__ __forceinline__ unsigned key_of(float logit) {
    const unsigned bits = __float_as_uint(logit);
    const bool broken = (bits & 0x7fffffffu) > 0x7f800000u || bits == 0x7f800000u;
    return broken ? 0xffffffffu : sortable(logit);
}
