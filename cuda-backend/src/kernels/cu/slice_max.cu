{% include "prelude" %}

{% include "shaping" %}

// The largest logit of each slice of the vocabulary, after the row's edits and mask: one warp for
// each slice of each row.
extern "C" __global__ void slice_max({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y, lane = threadIdx.x % WARP;
    const unsigned index = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (row >= active_rows || index >= slices) return;
    const unsigned* const record = output_record(step, row);
    const unsigned first = index * slice + lane, end = min((index + 1) * slice, vocab);
    unsigned largest = 0;
    if (is_shaped(record)) {
#pragma unroll 1
        for (unsigned token = first; token < end; token += WARP) {
            const float logit = shape(step, record, first_token + token, logits.row(row)[token]);
            shaped.row(row)[token] = logit;
            largest = max(largest, key_of(logit));
        }
    } else {
#pragma unroll 8
        for (unsigned token = first; token < end; token += WARP) largest = max(largest, key_of(logits.row(row)[token]));
    }
    largest = warp_max(largest);
    if (lane == 0) maxima.row(row)[index] = largest;
}
