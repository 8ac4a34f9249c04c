// The largest logit of each slice of the vocabulary, after the row's edits and mask: one workgroup
// for each slice of each row.
{% include "prelude" %}

{% include "sortable" %}

{% include "shaping" %}

const MINUS_INFINITY_BITS = 0xff800000u;

var<workgroup> largest: atomic<u32>;

// Where a token's edit lies in the sorted list that the step describes at `list`, or 0.
fn find_edit(list: u32, token: u32) -> u32 {
    var first = step_words[list];
    var count = step_words[list + 1u];
    while count > 0u {
        let middle = first + 2u * (count / 2u);
        let listed = step_words[middle] >> 1u;
        if listed == token {
            return middle;
        }
        first = select(first, middle + 2u, listed < token);
        count = (count - u32(listed < token)) / 2u;
    }
    return 0u;
}

// A logit that is not finite stays as it is, so that no mask can hide a broken row.
fn shape(record: u32, token: u32, bits: u32) -> u32 {
    if (bits & 0x7fffffffu) >= 0x7f800000u {
        return bits;
    }
    let mask_at = step_words[record + {{ output.mask_at }}u];
    if mask_at != 0u && ((step_words[mask_at + token / 32u] >> (token % 32u)) & 1u) == 0u {
        return MINUS_INFINITY_BITS;
    }
    var edit = find_edit(record + {{ output.own_edits }}u, token);
    if edit == 0u {
        edit = find_edit(record + {{ output.edits }}u, token);
    }
    if edit == 0u {
        return bits;
    }
    let logit = bitcast<f32>(bits);
    let repetition = bitcast<f32>(step_words[record + {{ output.repetition }}u + u32(logit > 0.0)]);
    let factor = select(1.0, repetition, (step_words[edit] & 1u) == 1u);
    return bitcast<u32>(fma(logit, factor, bitcast<f32>(step_words[edit + 1u])));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.y;
    if row >= row_count() {
        return;
    }
    if thread == 0u {
        atomicStore(&largest, 0u);
    }
    workgroupBarrier();
    let record = output_record(row);
    let row_is_shaped = is_shaped(record);
    var own = 0u;
    let end = min((workgroup.x + 1u) * {{ slice }}u, {{ logits.width }}u);
    for (var token = workgroup.x * {{ slice }}u + thread; token < end; token += THREADS) {
        // Tested as bits, since a compiler may assume that no float is NaN.
        var bits = {{ logits.name }}[row * {{ logits.stride }}u + {{ logits.offset }}u + token];
        if row_is_shaped {
            bits = shape(record, token, bits);
            {{ shaped.name }}[row * {{ shaped.stride }}u + {{ shaped.offset }}u + token] = bits;
        }
        let broken = (bits & 0x7fffffffu) > 0x7f800000u || bits == 0x7f800000u;
        own = max(own, select(sortable(bits), 0xffffffffu, broken));
    }
    atomicMax(&largest, own);
    workgroupBarrier();
    if thread == 0u {
        {{ maxima.name }}[row * {{ maxima.stride }}u + {{ maxima.offset }}u + workgroup.x] = atomicLoad(&largest);
    }
}
