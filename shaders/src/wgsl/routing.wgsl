{% include "sortable" %}

const EXPERTS = {{ route.scores.width }}u;
const TOP_K = {{ route.top_k }}u;
const SUBSETS = {{ [route.scores.width, [32, route.top_k] | max] | min }}u;

var<workgroup> subset_best: array<u32, SUBSETS>;
var<workgroup> threshold: u32;
var<workgroup> candidate_count: atomic<u32>;
// A key and its expert.
var<workgroup> candidates: array<vec2<u32>, EXPERTS>;
// The expert of each slot. The shared one is last.
var<workgroup> chosen: array<u32, TOP_K + 1u>;

fn score_of(row: u32, expert: u32) -> f32 {
    return {{ route.scores.name }}[row * {{ route.scores.stride }}u + {{ route.scores.offset }}u + expert];
}

fn key_of(row: u32, expert: u32) -> u32 { return sortable(bitcast<u32>(score_of(row, expert){% if route.bias %} + {{ route.bias }}[expert]{% endif %})); }

fn beats(a: vec2<u32>, b: vec2<u32>) -> u32 { return u32(a.x > b.x || (a.x == b.x && a.y < b.y)); }

// Fills `chosen`. Every thread must take part.
//
// An expert's slot is the number of those that beat it. Few need to count them: of the best keys of
// some subsets, the TOP_K-th is a threshold that all the winners reach, and hardly any others.
fn choose_experts(row: u32, thread: u32) {
    for (var subset = thread; subset < SUBSETS; subset += THREADS) {
        var best = 0u;
        for (var first = 0u; first < EXPERTS; first += SUBSETS) {
            best = max(best, key_of(row, select(subset, first + subset, first + subset < EXPERTS)));
        }
        subset_best[subset] = best;
    }
    workgroupBarrier();
    for (var subset = thread; subset < SUBSETS; subset += THREADS) {
        let best = subset_best[subset];
        var rank = 0u;
        for (var other = 0u; other < SUBSETS; other++) {
            rank += beats(vec2(subset_best[other], other), vec2(best, subset));
        }
        if rank == TOP_K - 1u {
            threshold = best;
            atomicStore(&candidate_count, 0u);
            chosen[TOP_K] = EXPERTS;
        }
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let key = key_of(row, expert);
        if key >= threshold {
            candidates[atomicAdd(&candidate_count, 1u)] = vec2(key, expert);
        }
    }
    workgroupBarrier();
    let count = atomicLoad(&candidate_count);
    for (var index = thread; index < count; index += THREADS) {
        let candidate = candidates[index];
        var rank = 0u;
        for (var other = 0u; other < count; other++) {
            rank += beats(candidates[other], candidate);
        }
        if rank < TOP_K {
            chosen[rank] = candidate.y;
        }
    }
    workgroupBarrier();
}

// What a slot's weight is in proportion to.
fn share_of(row: u32, slot: u32) -> f32 {
{% if route.softmax %}
    return exp(score_of(row, chosen[slot]) - score_of(row, chosen[0]));
{% else %}
    return score_of(row, chosen[slot]);
{% endif %}
}

// Stores the chosen experts and their weights.
fn store_routing(row: u32, thread: u32) {
    const SLOTS = {{ route.out.width // 2 }}u;
    let at = row * {{ route.out.stride }}u + {{ route.out.offset }}u;
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        var weight = 1.0;
        if slot < TOP_K {
            var total = 0.0;
            for (var other = 0u; other < TOP_K; other++) {
                total += share_of(row, other);
            }
            weight = share_of(row, slot) / total * {{ route.scale }};
        }
        {{ route.out.name }}[at + slot] = chosen[slot];
        {{ route.out.name }}[at + SLOTS + slot] = bitcast<u32>(weight);
    }
}
