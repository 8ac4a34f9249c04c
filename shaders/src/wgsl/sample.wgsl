// Sampling: one workgroup for each row. Every filter keeps the logits at or above some floor, so
// it finds that floor without sorting, then takes the largest logit plus Gumbel noise above it.
// Sums across threads are of integers or in a fixed order, so a draw is repeatable.
{% include "prelude" %}

{% include "sortable" %}

{% include "shaping" %}

const VOCAB = {{ logits.width }}u;
const SLICE = {{ slice }}u;
const SLICES = {{ maxima.width }}u;
const NOT_FINITE = 0xffffffffu;
const MINUS_INFINITY = 0x007fffffu;
// Probabilities are added as integers, of which this many make 1.
const WHOLE = 2147483648.0;

// What `find_floor` adds up.
const COUNT_SLICES = 0u;
const COUNT_TOKENS = 1u;
const PROBABILITY = 2u;

var<workgroup> bins: array<atomic<u32>, THREADS>;
// The sum of each 16 of them.
var<workgroup> coarse_bins: array<atomic<u32>, THREADS / 16u>;
var<workgroup> found: vec2<u32>;
// The slices that hold a logit at or above the floor, as bits and then as a list.
var<workgroup> live_bits: array<atomic<u32>, (SLICES + 31u) / 32u>;
var<workgroup> live_slices: array<u32, SLICES>;
var<workgroup> masses: array<f32, THREADS>;
var<workgroup> best_score: atomic<u32>;
var<workgroup> best_token: atomic<u32>;

struct Row { index: u32, is_shaped: bool, largest: f32, temperature: f32, live_tokens: u32 }

fn slice_key(row: u32, slice: u32) -> u32 { return {{ maxima.name }}[row * {{ maxima.stride }}u + {{ maxima.offset }}u + slice]; }
fn live_token(index: u32) -> u32 { return live_slices[index / SLICE] * SLICE + index % SLICE; }
fn log_weight(row: Row, key: u32) -> f32 { return max(unsorted(key) - row.largest, -1e30) / row.temperature; }
fn weight(row: Row, key: u32) -> f32 { return exp(max(log_weight(row, key), -80.0)); }

// Below every floor for an id past the vocabulary.
fn token_key(row: Row, token: u32) -> u32 {
    var bits: u32;
    if row.is_shaped {
        bits = {{ shaped.name }}[row.index * {{ shaped.stride }}u + {{ shaped.offset }}u + min(token, VOCAB - 1u)];
    } else {
        bits = {{ logits.name }}[row.index * {{ logits.stride }}u + {{ logits.offset }}u + min(token, VOCAB - 1u)];
    }
    return select(0u, sortable(bits), token < VOCAB);
}

// The highest floor, at least `lowest`, at or above which the items add up to `needed`. It is
// found a byte at a time, from a histogram of the keys that have the bytes so far.
fn find_floor(thread: u32, row: Row, items: u32, lowest: u32, needed: u32, units: f32) -> u32 {
    var prefix = 0u;
    var known = 0u;
    var missing = needed;
    for (var byte = 0u; byte < 4u; byte++) {
        let shift = 24u - 8u * byte;
        atomicStore(&bins[thread], 0u);
        atomicStore(&coarse_bins[thread / 16u], 0u);
        if thread == 0u {
            found = vec2(0u, missing);
        }
        workgroupBarrier();
        for (var index = thread; index < select(row.live_tokens, SLICES, items == COUNT_SLICES); index += THREADS) {
            var key: u32;
            if items == COUNT_SLICES {
                key = slice_key(row.index, index);
            } else {
                key = token_key(row, live_token(index));
            }
            if key >= lowest && (key & known) == prefix {
                atomicAdd(&bins[(key >> shift) & 255u], select(1u, u32(weight(row, key) * units + 0.5), items == PROBABILITY));
            }
        }
        workgroupBarrier();
        let own = atomicLoad(&bins[thread]);
        if own != 0u {
            atomicAdd(&coarse_bins[thread / 16u], own);
        }
        workgroupBarrier();
        var above = 0u;
        for (var other = 0u; other < 16u; other++) {
            above += select(0u, atomicLoad(&coarse_bins[other]), other > thread / 16u);
            above += select(0u, atomicLoad(&bins[thread / 16u * 16u + other]), other > thread % 16u);
        }
        if above < missing && above + own >= missing {
            found = vec2(thread, missing - above);
        }
        let digit = workgroupUniformLoad(&found);
        prefix |= digit.x << shift;
        known |= 255u << shift;
        missing = digit.y;
    }
    return max(prefix, lowest);
}

// Gives a value that any thread has, as one that a compiler knows all to have.
fn agree(thread: u32, value: u32) -> u32 {
    if thread == 0u {
        found.x = value;
    }
    return workgroupUniformLoad(&found).x;
}

// Fills `live_slices`, in their order, and gives their count.
fn list_slices(thread: u32, row: u32, lowest: u32) -> u32 {
    for (var slice = thread; slice < SLICES; slice += THREADS) {
        if slice_key(row, slice) >= lowest {
            atomicOr(&live_bits[slice / 32u], 1u << (slice % 32u));
        }
    }
    workgroupBarrier();
    var count = 0u;
    for (var first = 0u; first < SLICES; first += 32u) {
        let bits = atomicLoad(&live_bits[first / 32u]);
        if thread < 32u && ((bits >> thread) & 1u) == 1u {
            live_slices[count + countOneBits(bits & ((1u << thread) - 1u))] = first + thread;
        }
        count += countOneBits(bits);
    }
    return agree(thread, count);
}

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16u)) * 0x7feb352du;
    x = (x ^ (x >> 15u)) * 0x846ca68bu;
    return x ^ (x >> 16u);
}

fn gumbel(noise_key: vec2<u32>, token: u32) -> f32 {
    let u = min((f32(mix_bits(mix_bits(token + noise_key.x) ^ noise_key.y)) + 0.5) / 4294967296.0, 0.99999994);
    // -log(1 - u). A GPU's log is only absolutely accurate near 1, and small u matter most.
    let exponential = select(-log(1.0 - u), u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * 0.25))), u < 0.03125);
    return -log(exponential);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if workgroup.y >= row_count() {
        return;
    }
    let record = output_record(workgroup.y);
    let temperature = bitcast<f32>(step_words[record + {{ output.temperature }}u]);
    let top_k = step_words[record + {{ output.top_k }}u];
    let top_p = bitcast<f32>(step_words[record + {{ output.top_p }}u]);
    let min_p = bitcast<f32>(step_words[record + {{ output.min_p }}u]);
    let noise_key = vec2(step_words[record + {{ output.noise_key }}u], step_words[record + {{ output.noise_key + 1 }}u]);
    let greedy = temperature == 0.0;
    let cuts_by_count = !greedy && top_k > 0u && top_k < VOCAB;
    let out_at = workgroup.y * {{ out.stride }}u + {{ out.offset }}u;

    if thread == 0u {
        atomicStore(&best_score, 0u);
    }
    if thread < (SLICES + 31u) / 32u {
        atomicStore(&live_bits[thread], 0u);
    }
    workgroupBarrier();
    for (var slice = thread; slice < SLICES; slice += THREADS) {
        atomicMax(&best_score, slice_key(workgroup.y, slice));
    }
    workgroupBarrier();
    let top = agree(thread, atomicLoad(&best_score));
    if top == NOT_FINITE || top == MINUS_INFINITY {
        if thread == 0u {
            {{ out.name }}[out_at] = NOT_FINITE;
        }
        return;
    }
    var row = Row(workgroup.y, is_shaped(record), unsorted(top), select(temperature, 1.0, greedy), 0u);

    var lowest = select(MINUS_INFINITY + 1u, top, greedy);
    if cuts_by_count && top_k < SLICES {
        // The k-th largest logit is at least the k-th largest of the slices' maxima.
        lowest = find_floor(thread, row, COUNT_SLICES, lowest, top_k, 0.0);
    }
    row.live_tokens = SLICE * list_slices(thread, row.index, lowest);
    if thread == 0u {
        atomicStore(&best_score, 0u);
        atomicStore(&best_token, NOT_FINITE);
    }
    workgroupBarrier();

    if cuts_by_count {
        lowest = find_floor(thread, row, COUNT_TOKENS, lowest, top_k, 0.0);
    }
    if !greedy && top_p < 1.0 {
        var own = 0.0;
        for (var index = thread; index < row.live_tokens; index += THREADS) {
            let key = token_key(row, live_token(index));
            own += select(0.0, weight(row, key), key >= lowest);
        }
        masses[thread] = own;
        workgroupBarrier();
        var mass = 0.0;
        for (var other = 0u; other < THREADS; other++) {
            mass += masses[other];
        }
        lowest = find_floor(thread, row, PROBABILITY, lowest, max(u32(top_p * WHOLE), 1u), WHOLE / mass);
    }
    if !greedy && min_p > 0.0 {
        lowest = max(lowest, min(top, sortable(bitcast<u32>(fma(temperature, log(min_p), row.largest)))));
    }

    var own_score = 0u;
    var own_token = NOT_FINITE;
    for (var index = thread; index < row.live_tokens; index += THREADS) {
        let token = live_token(index);
        let key = token_key(row, token);
        if key >= lowest {
            let score = sortable(bitcast<u32>(log_weight(row, key) + select(gumbel(noise_key, token), 0.0, greedy)));
            if score > own_score {
                own_score = score;
                own_token = token;
            }
        }
    }
    atomicMax(&best_score, own_score);
    workgroupBarrier();
    if own_score == atomicLoad(&best_score) {
        atomicMin(&best_token, own_token);
    }
    workgroupBarrier();
    if thread == 0u {
        {{ out.name }}[out_at] = atomicLoad(&best_token);
    }
}
