{% include "prelude" %}

{% include "drawing" %}

{% include "slices" %}

{% include "ranking" %}

{% include "nomination" %}

// The candidates above the floor, as the threads come upon them.
struct Listed {
    Rank ranks[CANDIDATES];
    unsigned count, ties;
};
static_assert(sizeof(Listed) <= {{ listed_bytes }}, "the slices' maxima come after this");

__device__ __forceinline__ void list_candidates(Nomination& out, Listed& listed, const Draw& draw, EachToken each_token, const float* logits) {
    Shared& shared = *(Shared*)dynamic_shared();
    const auto candidate = [&](unsigned token) { return token == NO_TOKEN ? no_candidate() : Candidate{token, logits[token - each_token.first_token]}; };
    unsigned winner = NO_TOKEN;
    if (can_draw(draw.top)) {
        const unsigned top_k = nominated(draw);
        const unsigned floor = top_k == 1 ? draw.top : top_k_floor(shared, each_token, top_k);
        if (top_k != 0) {
            unsigned ties = 0;
            each_token(floor, [&](unsigned token, unsigned key, unsigned) {
                if (key == floor) ties++;
                else listed.ranks[atomicAdd(&listed.count, 1u)] = (Rank)key << 32 | ~token;
            });
            if (ties != 0) atomicAdd(&listed.ties, ties);
        } else if (threadIdx.x == 0) {
            listed.ties = 1;
        }
        // Its barriers also finish the list.
        winner = draw.best_token(shared, each_token, floor, top_k == 0 ? draw.top : floor);
    }
    if (threadIdx.x == 0) {
        out.top = draw.top;
        out.ties = listed.ties;
        out.candidates[0] = candidate(winner);
    }
    // Sorted, so that the order of the election's sums does not depend on that of the threads here.
    for (unsigned index = threadIdx.x; index < CANDIDATES - 1; index += blockDim.x) {
        if (index >= listed.count) {
            out.candidates[1 + index] = no_candidate();
            continue;
        }
        unsigned better = 0;
        for (unsigned other = 0; other < listed.count; other++) better += listed.ranks[other] > listed.ranks[index];
        out.candidates[1 + better] = candidate(token_of(listed.ranks[index]));
    }
}

__device__ __forceinline__ void list_likeliest(Nomination& out, const unsigned* record, const float* logits, unsigned first_token, unsigned vocab) {
    const unsigned scores = record[{{ output.scores }}], asked = record[{{ output.scored }}] - first_token;
    if (scores == 0) return;
    Ranking ranking(logits, vocab);
    const float largest = ranking.logit(), mass = sum_of_exponentials(logits, vocab, largest);
    if (threadIdx.x == 0) {
        out.mass = __float_as_uint(largest) == MINUS_INFINITY_BITS ? 0.0f : mass;
        out.scored = asked < vocab ? logits[asked] : __uint_as_float(MINUS_INFINITY_BITS);
    }
#pragma unroll 1
    for (unsigned rank = 0; rank < max(scores - 1, 1u); rank++) {
        if (rank > 0) ranking.advance();
        const unsigned token = ranking.token();
        if (threadIdx.x == 0) out.likeliest[rank] = token == NO_TOKEN ? no_candidate() : Candidate{first_token + token, ranking.logit()};
    }
}

// A card's part in sampling. Each row has a block for its draw, and one for its log-probabilities.
extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) nominate({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.x;
    if (row >= active_rows) return;
    const unsigned* const record = output_record(step, row);
    Nomination& nomination = *(Nomination*)out.row(row);
    if (blockIdx.y == 1) {
        list_likeliest(nomination, record, logits.row(row), first_token, vocab);
        return;
    }

    Listed& listed = *(Listed*)(dynamic_shared() + {{ state_bytes }});
    unsigned* const slice_keys = (unsigned*)(dynamic_shared() + {{ state_bytes + listed_bytes }});
    if (threadIdx.x == 0) listed.count = listed.ties = 0;
    const Draw draw(record, load_slice_keys(*(Shared*)dynamic_shared(), slice_keys, maxima.row(row), slices));
    const EachToken each_token = {slice_keys, is_shaped(record) ? shaped.row(row) : logits.row(row), slices, slice, first_token, vocab};
    list_candidates(nomination, listed, draw, each_token, logits.row(row));
}
