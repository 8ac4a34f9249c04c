{% include "prelude" %}

// Gives slots to one layer's experts, and lists the copies for `fetch`: one block. With `ahead`, the
// layer is the next one, all of whose experts are wanted.

// The key of a slot that this wave needs.
constexpr unsigned KEPT = ~0u;

// What is left of a score after so many rows, out of 2^16.
__device__ __forceinline__ unsigned decay_over(unsigned rows) {
    unsigned left = 1u << 16;
    for (unsigned factor = {{ decay }}; rows != 0; rows >>= 1, factor = factor * factor >> 16) {
        if (rows & 1) left = left * factor >> 16;
    }
    return left;
}

// The slot with the lowest key, or KEPT if all are. The whole warp calls this.
__device__ __forceinline__ unsigned find_victim(const unsigned* keys, unsigned count) {
    unsigned best = KEPT, at = KEPT;
    for (unsigned slot = threadIdx.x; slot < count; slot += WARP) {
        if (keys[slot] < best) best = keys[slot], at = slot;
    }
#pragma unroll
    for (unsigned mask = 1; mask < WARP; mask *= 2) {
        const unsigned other = shuffle_xor(best, mask), other_at = shuffle_xor(at, mask);
        if (other < best || (other == best && other_at < at)) best = other, at = other_at;
    }
    return at;
}

extern "C" __global__ void admit({{ parameters }}) {
{{ locals }}
    unsigned *const slot_of = ledger + {{ slots_at }}, *const scores = ledger + scores_at, *const tenants = ledger + tenants_at;
    unsigned *const pending = ledger + pending_at, *const copies = ledger + copies_at;
    // For each expert, the rows that picked it; and for each slot, what its tenant is worth.
    unsigned *const wanted = (unsigned*)dynamic_shared(), *const keys = wanted + experts;
    const bool streams = active_rows * top_k >= streaming_pairs, is_first = !ahead && wave == 0;

    for (unsigned expert = threadIdx.x; expert < experts; expert += blockDim.x) wanted[expert] = ahead ? streams : wave != 0 && pending[expert];
    __syncthreads();
    for (unsigned pair = threadIdx.x; is_first && pair < active_rows * top_k; pair += blockDim.x) {
        const unsigned expert = routing.row(pair / top_k)[pair % top_k];
        if (expert < experts) atomicAdd(&wanted[expert], 1u);
    }
    __syncthreads();
    if (is_first && active_rows != 0) {
        const unsigned left = decay_over(active_rows), each = ((1u << 16) - left) * ({{ full_score }}u >> 16) / active_rows;
        for (unsigned expert = threadIdx.x; expert < experts; expert += blockDim.x) {
            unsigned& score = scores[first_entry + expert];
            score = (unsigned)((unsigned long long)score * left >> 16) + wanted[expert] * each;
        }
    }
    __syncthreads();
    for (unsigned slot = threadIdx.x; slot < bank_slots; slot += blockDim.x) {
        const unsigned entry = tenants[slot] - 1, own = entry - first_entry;
        if (tenants[slot] == 0) keys[slot] = 0;
        else keys[slot] = (own < experts && wanted[own]) || entry - first_in_use < entries_in_use ? KEPT : scores[entry] + 1;
    }
    __syncthreads();
    if (threadIdx.x >= WARP) return;

    unsigned hits = 0, misses = 0, copied = 0;
    for (unsigned first = 0; first < experts; first += WARP) {
        const unsigned expert = first + threadIdx.x;
        const bool is_wanted = expert < experts && wanted[expert] != 0;
        unsigned slot = is_wanted ? slot_of[first_entry + expert] : 0;
        unsigned missing = __ballot_sync(~0u, is_wanted && slot == 0);
        hits += __popc(__ballot_sync(~0u, slot != 0));
        misses += __popc(missing);
        for (; missing != 0; missing &= missing - 1) {
            const unsigned victim = find_victim(keys, bank_slots);
            if (victim == KEPT) break;
            __syncwarp();
            if (threadIdx.x == (unsigned)__ffs(missing) - 1) {
                if (tenants[victim] != 0) slot_of[tenants[victim] - 1] = 0;
                tenants[victim] = first_entry + expert + 1;
                slot_of[first_entry + expert] = slot = victim + 1;
                keys[victim] = KEPT;
                copies[1 + 2 * copied] = expert;
                copies[2 + 2 * copied] = victim;
            }
            copied++;
            __syncwarp();
        }
        if (expert < experts && !ahead) {
            pending[expert] = is_wanted && slot == 0;
            table[expert] = slot != 0 ? experts + slot : 0;
        }
    }
    if (threadIdx.x != 0) return;
    if (!ahead) table[experts] = wave == 0 ? experts : 0;
    copies[0] = copied;
    unsigned long long* const counters = (unsigned long long*)ledger;
    if (ahead || (is_first && !(is_foreseen && streams))) counters[0] += hits, counters[1] += misses;
    counters[2] += 16ull * copied * expert_words;
}
