// A row's experts, and their weights.
template <bool HAS_BIAS, bool SOFTMAX> struct Router {
    const float *scores, *bias;
    unsigned experts, top_k, slots;
    float scale;

    // Gives the expert of slot `wanted`. If `out` is not null, it also stores all the slots there.
    // The whole warp calls this: it holds the experts' keys in registers, and takes one in each round.
    __device__ __forceinline__ unsigned choose(unsigned wanted, unsigned* out) const {
        constexpr unsigned PER_LANE = {{ experts_per_lane }};
        const unsigned lane = threadIdx.x % WARP, rounds = out ? top_k : wanted < top_k ? wanted + 1 : 0;
        // 0 marks an expert that is taken or does not exist.
        unsigned keys[PER_LANE];
#pragma unroll
        for (unsigned i = 0; i < PER_LANE; i++) {
            const unsigned expert = i * WARP + lane;
            keys[i] = expert < experts ? max(sortable(HAS_BIAS ? scores[expert] + bias[expert] : scores[expert]), 1u) : 0;
        }
        float total = 0.0f, best_score = 0.0f;
        // What an expert's weight is in proportion to.
        const auto share = [&](unsigned expert) { return SOFTMAX ? expf(scores[expert] - best_score) : scores[expert]; };
        unsigned found = experts;
        for (unsigned slot = 0; slot < rounds; slot++) {
            unsigned best_key = 0, best = 0;
#pragma unroll
            for (unsigned i = 0; i < PER_LANE; i++) {
                if (keys[i] > best_key) {
                    best_key = keys[i];
                    best = i * WARP + lane;
                }
            }
            // The largest complement is the lowest id.
            const unsigned top = warp_max(best_key);
            const unsigned chosen = ~warp_max(best_key == top ? ~best : 0);
#pragma unroll
            for (unsigned i = 0; i < PER_LANE; i++) {
                if (i * WARP + lane == chosen) keys[i] = 0;
            }
            if (slot == wanted) found = chosen;
            if (SOFTMAX && out && slot == 0) best_score = scores[chosen];
            if (out) total += share(chosen);
            if (out && slot % WARP == lane) out[slot] = chosen;
        }
        for (unsigned slot = lane; out && slot < slots; slot += WARP) {
            if (slot == top_k) out[slot] = experts;
            out[slots + slot] = __float_as_uint(slot == top_k ? 1.0f : mul(share(out[slot]) / total, scale));
        }
        return found;
    }
};
