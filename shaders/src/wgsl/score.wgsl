// Log-probabilities: one workgroup for each row. A thread owns every THREADS-th token and knows its
// best. The likeliest tokens are taken one by one, and all threads then help the owner to its next.
{% include "prelude" %}

{% include "sortable" %}

const VOCAB = {{ logits.width }}u;
const NO_TOKEN = 0xffffffffu;

// Ranked by key, and then by the lower token.
struct Candidate { key: u32, token: u32 }

var<workgroup> best_key: atomic<u32>;
var<workgroup> best_token: atomic<u32>;
var<workgroup> masses: array<f32, THREADS>;

fn candidate(row: u32, token: u32) -> Candidate {
    return Candidate(sortable({{ logits.name }}[row * {{ logits.stride }}u + {{ logits.offset }}u + token]), token);
}

fn beats(a: Candidate, b: Candidate) -> bool { return a.key > b.key || (a.key == b.key && a.token < b.token); }

// The best of the tokens `first`, `first + stride`, ... that `above` beats.
fn best_below(row: u32, above: Candidate, first: u32, stride: u32) -> Candidate {
    var best = Candidate(0u, NO_TOKEN);
    for (var token = first; token < VOCAB; token += stride) {
        let other = candidate(row, token);
        if beats(above, other) && beats(other, best) {
            best = other;
        }
    }
    return best;
}

fn best_of_all(thread: u32, own: Candidate) -> Candidate {
    workgroupBarrier();
    if thread == 0u {
        atomicStore(&best_key, 0u);
        atomicStore(&best_token, NO_TOKEN);
    }
    workgroupBarrier();
    atomicMax(&best_key, own.key);
    workgroupBarrier();
    if own.key == atomicLoad(&best_key) {
        atomicMin(&best_token, own.token);
    }
    workgroupBarrier();
    return Candidate(atomicLoad(&best_key), atomicLoad(&best_token));
}

// How far a logit lies below the largest. It never computes with minus infinity.
fn distance_below(largest: f32, key: u32) -> f32 {
    return unsorted(max(key, sortable(bitcast<u32>(-1e30f)))) - largest;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.y;
    if row >= row_count() {
        return;
    }
    let record = output_record(row);
    let scores = step_words[record + {{ output.scores }}u];
    let drawn = {{ tokens.name }}[row * {{ tokens.stride }}u + {{ tokens.offset }}u];
    if scores == 0u || drawn == NO_TOKEN {
        return;
    }
    var own = best_below(row, Candidate(0xffffffffu, 0u), thread, THREADS);
    var best = best_of_all(thread, own);
    let largest = unsorted(best.key);

    var mass = 0.0;
    for (var token = thread; token < VOCAB; token += THREADS) {
        mass += exp(max(distance_below(largest, candidate(row, token).key), -80.0));
    }
    masses[thread] = mass;
    workgroupBarrier();
    let out_at = row * {{ out.stride }}u + {{ out.offset }}u;
    var log_mass = 0.0;
    if thread == 0u {
        for (var other = 1u; other < THREADS; other++) {
            mass += masses[other];
        }
        log_mass = max(log(mass), 0.0);
        let asked = step_words[record + {{ output.scored }}u];
        let scored = candidate(row, select(asked, drawn, asked == NO_TOKEN));
        {{ out.name }}[out_at] = bitcast<u32>(max(distance_below(largest, scored.key) - log_mass, {{ lowest }}));
    }

    for (var rank = 1u; rank < scores; rank++) {
        if thread == 0u {
            {{ out.name }}[out_at + 2u * rank - 1u] = best.token;
            {{ out.name }}[out_at + 2u * rank] = bitcast<u32>(max(distance_below(largest, best.key) - log_mass, {{ lowest }}));
        }
        let owner = best.token % THREADS;
        let next = best_of_all(thread, best_below(row, best, owner + thread * THREADS, THREADS * THREADS));
        if thread == owner {
            own = next;
        }
        best = best_of_all(thread, own);
    }
}
