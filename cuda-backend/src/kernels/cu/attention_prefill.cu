{% include "attention_common" %}

// Attention in prefill, which is bound by the tensor cores. A warp's 16 queries are the rows of each mma.

// Takes in the stage whose first key is at `position`. Unless it `masks`, every query sees all of it.
__device__ __forceinline__ void attend(Sums& sums, Softmax (&softmax)[2], const QueryWords (&words)[2], const unsigned char* stage,
                                       unsigned position, bool masks, unsigned lane, unsigned never) {
    Scores scores = {};
#pragma unroll
    for (unsigned pair = 0; pair < WORD_PAIRS; pair++) {
        const Parts queries[4] = {words[0][2 * pair], words[1][2 * pair], words[0][2 * pair + 1], words[1][2 * pair + 1]};
#pragma unroll
        for (unsigned first = 0; first < STAGE_KEYS; first += 16) {
            Parts keys[4];
            read_keys(keys, stage, first, pair, lane);
            add_product(scores[first / 8], queries, keys[0], keys[1]);
            add_product(scores[first / 8 + 1], queries, keys[2], keys[3]);
        }
    }

    if (masks) {
        softmax[0].hide(scores, position, lane);
        softmax[1].hide(scores, position, lane);
    }
    const float rescales[2] = {softmax[0].weigh(scores), softmax[1].weigh(scores)};
    Parts weights[STAGE_KEYS / 16][4];
#pragma unroll
    for (unsigned i = 0; i < STAGE_KEYS / 4; i++) weights[i / 4][i % 4] = split(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);

#pragma unroll
    for (unsigned pair = 0; pair < WORD_PAIRS; pair++) {
        if (stops_halfway(pair, never)) break;
        float more[2][4] = {};
#pragma unroll
        for (unsigned first = 0; first < STAGE_KEYS; first += 16) {
            Parts values[4];
            read_values(values, stage, first, pair, lane);
            add_product(more[0], weights[first / 16], values[0], values[1]);
            if (2 * pair + 1 < WORDS) add_product(more[1], weights[first / 16], values[2], values[3]);
        }
#pragma unroll
        for (unsigned i = 0; i < 8; i++) sums[2 * pair + i / 4][i % 4] = fmaf(sums[2 * pair + i / 4][i % 4], rescales[i % 4 / 2], more[i / 4][i % 4]);
    }
}

extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) attention_prefill({{ parameters }}) {
{{ locals }}
{% include "attention_work" %}

    ring.fill();
    QueryWords words[2] = {};
    if (computes) {
#pragma unroll
        for (unsigned own = 0; own < 2; own++) {
            const unsigned query = query_at(query_of(own, lane));
            softmax[own].scale = mul(load_query(words[own], queries.row(first_row + query / group) + head_of(query) * HEAD_DIM, lane), score_scale);
        }
        if (RESUMES) resume();
    }

    // The keys that all of the block's rows see.
    const unsigned common_begin = oldest_seen(last_position), common_end = min(first_position + 1, end);
#pragma unroll 1
    for (unsigned key = start, stage = 0; key < end; key = ring.after(key), stage++) {
        const unsigned char* const cached = ring.take(stage, key, first_position + 1);
        if (computes) attend(sums, softmax, words, cached, key, key < common_begin || key + STAGE_KEYS > common_end, lane, never);
    }
    copy_wait<0>();
    store_records();
}
