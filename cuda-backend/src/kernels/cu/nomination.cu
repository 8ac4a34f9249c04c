// What a card says of its part of a row's logits; compiler/src/plan/election.rs describes it.
constexpr unsigned CANDIDATES = {{ candidates }}, LIKELIEST = {{ likeliest }};
constexpr unsigned MINUS_INFINITY_BITS = 0xff800000u;

struct Candidate {
    unsigned token;
    float logit;
};

struct Nomination {
    unsigned top, ties;
    float mass, scored;
    Candidate candidates[CANDIDATES], likeliest[LIKELIEST];
};
static_assert(sizeof(Nomination) == {{ nomination_bytes }}, "it is laid out as the compiler's");

__device__ __forceinline__ Candidate no_candidate() { return {NO_TOKEN, __uint_as_float(MINUS_INFINITY_BITS)}; }

// The top-k by which cards nominate, or 0 if nothing filters.
__device__ __forceinline__ unsigned nominated(const Draw& draw) {
    if (draw.greedy()) return 1;
    if (draw.top_k != 0) return min(draw.top_k, CANDIDATES);
    return draw.top_p < 1.0f || draw.min_p > 0.0f ? CANDIDATES : 0;
}
