{% include "prelude" %}

{% include "ranking" %}

// Log-probabilities: one block for each row.
extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) score({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.x;
    if (row >= active_rows) return;
    const unsigned* const record = output_record(step, row);
    const unsigned scores = record[{{ output.scores }}], asked = record[{{ output.scored }}], drawn = *tokens.row(row);
    if (scores == 0 || drawn == NO_TOKEN) return;
    const float* const own_logits = logits.row(row);

    Ranking ranking(own_logits, vocab);
    const float largest = ranking.logit();
    const Logprob logprob = {largest, logf(sum_of_exponentials(own_logits, vocab, largest)), lowest};
    if (threadIdx.x == 0) out.row(row)[0] = logprob(own_logits[asked == NO_TOKEN ? drawn : asked]);

#pragma unroll 1
    for (unsigned rank = 1; rank < scores; rank++) {
        if (rank > 1) ranking.advance();
        if (threadIdx.x == 0) {
            out.row(row)[2 * rank - 1] = ranking.token();
            out.row(row)[2 * rank] = logprob(ranking.logit());
        }
    }
}
