{% include "prelude" %}

{% include "shaping" %}

{% include "drawing" %}

{% include "ranking" %}

{% include "nomination" %}

// The cards' nominations for one row.
struct Ballot {
    View<const unsigned> words;
    unsigned cards;

    __device__ __forceinline__ const Nomination& of(unsigned card) const { return *(const Nomination*)words.row(card); }
    __device__ __forceinline__ Candidate candidate(unsigned index) const { return of(index / CANDIDATES).candidates[index % CANDIDATES]; }
};

struct EachCandidate {
    Ballot ballot;
    // Of the shaped logits; 0 where there is no candidate.
    const unsigned* keys;

    template <class Visit> __device__ __forceinline__ void operator()(unsigned floor, Visit visit) const {
        for (unsigned index = threadIdx.x; index < ballot.cards * CANDIDATES; index += blockDim.x) {
            if (keys[index] >= floor) visit(ballot.candidate(index).token, keys[index], index % CANDIDATES == 0 ? ballot.of(index / CANDIDATES).ties : 1u);
        }
    }
};

__device__ __forceinline__ void store_scores(unsigned* out, Ballot ballot, const unsigned* record, unsigned drawn, float lowest) {
    const unsigned ranked = record[{{ output.scores }}] - 1;
    float largest = __uint_as_float(MINUS_INFINITY_BITS), scored = largest, mass = 0.0f;
    for (unsigned card = 0; card < ballot.cards; card++) {
        largest = fmaxf(largest, ballot.of(card).likeliest[0].logit);
        scored = fmaxf(scored, ballot.of(card).scored);
    }
    for (unsigned card = 0; card < ballot.cards; card++) mass = fmaf(ballot.of(card).mass, expf(ballot.of(card).likeliest[0].logit - largest), mass);
    const Logprob logprob = {largest, logf(mass), lowest};

    if (record[{{ output.scored }}] != NO_TOKEN) {
        if (threadIdx.x == 0) out[0] = logprob(scored);
    } else {
        for (unsigned index = threadIdx.x; index < ballot.cards * CANDIDATES; index += blockDim.x) {
            if (ballot.candidate(index).token == drawn) out[0] = logprob(ballot.candidate(index).logit);
        }
    }

    // A token's place is the number of better ones.
    for (unsigned index = threadIdx.x; index < ballot.cards * ranked; index += blockDim.x) {
        const Candidate own = ballot.of(index / ranked).likeliest[index % ranked];
        unsigned better = 0;
        for (unsigned card = 0; card < ballot.cards; card++) {
            const Candidate* const others = ballot.of(card).likeliest;
            for (unsigned i = 0; i < ranked; i++) better += rank_of(others[i].token, others[i].logit) > rank_of(own.token, own.logit);
        }
        if (better < ranked && own.token != NO_TOKEN) {
            out[1 + 2 * better] = own.token;
            out[2 + 2 * better] = logprob(own.logit);
        }
    }
}

// Draws from the cards' candidates, and puts their log-probabilities together: one block for each row.
extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) elect({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.x;
    if (row >= active_rows) return;
    Shared& shared = *(Shared*)dynamic_shared();
    unsigned* const keys = (unsigned*)(dynamic_shared() + {{ state_bytes }});
    const unsigned* const record = output_record(step, row);
    const Ballot ballot = { {nominations.row(row), capacity * nominations.stride}, cards};

    unsigned top = 0;
    for (unsigned index = threadIdx.x; index < cards * CANDIDATES; index += blockDim.x) {
        const Candidate candidate = ballot.candidate(index);
        keys[index] = candidate.token == NO_TOKEN ? 0 : sortable(shape(step, record, candidate.token, candidate.logit));
        top = max(top, ballot.of(index / CANDIDATES).top);
    }
    const Draw draw(record, top_key(shared, top));

    unsigned token = NOT_FINITE;
    if (can_draw(draw.top)) {
        const EachCandidate each = {ballot, keys};
        const unsigned top_k = nominated(draw);
        unsigned floor = top_k == 1 ? draw.top : LOWEST_FINITE;
        if (top_k > 1) floor = draw.probability_floor(shared, each, count_floor(shared, each, floor, top_k));
        token = draw.best_token(shared, each, floor, draw.top);
    }
    if (threadIdx.x == 0) *out.row(row) = token;
    if (token != NOT_FINITE && record[{{ output.scores }}] != 0) store_scores(out.row(row) + {{ scores_at }}, ballot, record, token, lowest);
}
