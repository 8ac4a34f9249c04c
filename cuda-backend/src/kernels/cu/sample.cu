{% include "prelude" %}

{% include "drawing" %}

{% include "slices" %}

// Sampling: one block for each row.
extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) sample({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.x;
    if (row >= active_rows) return;
    Shared& shared = *(Shared*)dynamic_shared();
    unsigned* const slice_keys = (unsigned*)(dynamic_shared() + {{ state_bytes }});
    const unsigned* const record = output_record(step, row);
    const Draw draw(record, load_slice_keys(shared, slice_keys, maxima.row(row), slices));

    unsigned token = NOT_FINITE;
    if (can_draw(draw.top)) {
        const EachToken each_token = {slice_keys, is_shaped(record) ? shaped.row(row) : logits.row(row), slices, slice, first_token, vocab};
        const unsigned lowest = draw.greedy() ? draw.top : draw.probability_floor(shared, each_token, top_k_floor(shared, each_token, draw.top_k));
        token = draw.best_token(shared, each_token, lowest, draw.top);
    }
    if (threadIdx.x == 0) *out.row(row) = token;
}
