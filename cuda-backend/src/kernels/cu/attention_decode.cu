{% include "attention_common" %}

// Attention in decode. Keys, and then channels, are the 16 rows of each mma, and a warp's eight
// queries are its columns, so that one row's few queries waste little of it. More rows only add warps.

{% if spans %}
{% include "span" %}

{% endif %}
{% if arrivals %}
{% include "merging" %}

// The blocks that have stored their records: for each run of a tile's queries and each KV head, a
// count for each run of splits, and one of those runs. All are zero between launches. Each stream
// loads its own copy of a module, so no two launches use it at once.
MODULE_VARIABLE unsigned arrivals[{{ arrivals }}];

// Whether this block is the last of `count` to get here. If so, it can read what all of them stored.
__device__ __forceinline__ bool arrives_last(unsigned* counter, unsigned count) {
    __threadfence();
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        last = atomicAdd(counter, 1u) == count - 1;
        if (last) *counter = 0;
        __threadfence();
    }
    return __syncthreads_or(last);
}

{% endif %}
// Takes in the stage whose first key is at `position`.
__device__ __forceinline__ void attend(Sums& sums, Softmax (&softmax)[2], const QueryWords& words, const unsigned char* stage,
                                       unsigned position, unsigned lane, unsigned never) {
    Scores scores = {};
#pragma unroll
    for (unsigned pair = 0; pair < WORD_PAIRS; pair++) {
#pragma unroll
        for (unsigned first = 0; first < STAGE_KEYS; first += 16) {
            Parts keys[4];
            read_keys(keys, stage, first, pair, lane);
            add_product(scores[first / 16], keys, words[2 * pair], words[2 * pair + 1]);
        }
    }

    softmax[0].hide(scores, position, lane);
    softmax[1].hide(scores, position, lane);
    const float rescales[2] = {softmax[0].weigh(scores), softmax[1].weigh(scores)};
    // A lane has one key of two queries, and needs two keys of one.
    Parts weights[OWN_KEYS];
#pragma unroll
    for (unsigned i = 0; i < OWN_KEYS; i++) {
        const Parts parts = split(element(scores, 0, i), element(scores, 1, i));
        weights[i] = {transpose_matrix(parts.high), QUERIES_SPLIT ? transpose_matrix(parts.low) : 0};
    }

#pragma unroll
    for (unsigned pair = 0; pair < WORD_PAIRS; pair++) {
        if (stops_halfway(pair, never)) break;
        float more[4] = {};
#pragma unroll
        for (unsigned first = 0; first < STAGE_KEYS; first += 16) {
            Parts values[4];
            read_values(values, stage, first, pair, lane);
            add_product(more, values, weights[first / 8], weights[first / 8 + 1]);
        }
#pragma unroll
        for (unsigned i = 0; i < 4; i++) sums[pair][i] = fmaf(sums[pair][i], rescales[i % 2], more[i]);
    }
}

extern "C" __global__ void __launch_bounds__({{ most_threads }}, 1) attention_decode({{ parameters }}) {
{{ locals }}
{% include "attention_work" %}

{% if spans %}
    // The step's first position of this sequence, which may have had other tiles before this one.
    unsigned fresh = position;
    for (unsigned back = 1; back <= blockIdx.z; back++) {
        const unsigned* const earlier = tile - back * {{ tile.words }};
        if (earlier[{{ tile.table_at }}] != tile[{{ tile.table_at }}]) break;
        fresh = earlier[{{ tile.position }}];
    }
    // Each block caches the new keys and values of its split, so none waits for another. Where two
    // blocks need the same, they store the same bits.
    fresh = first_of_split(max(fresh, min(begin, position)));
    if (fresh <= last_position) {
#pragma unroll 1
        for (unsigned task = warp; fresh + task / 2 <= last_position; task += warps) {
            const unsigned at = fresh + task / 2;
            if (at / KEY_BLOCK % splits != own_split) continue;
            if (task % 2 == 0) keys_write(first_row + at - position, head);
            else values_write(first_row + at - position, head);
        }
        __syncthreads();
    }
{% endif %}
    ring.fill();
    QueryWords words = {};
    if (computes) {
        const unsigned query = query_at(lane / 4), row = first_row + query / group;
{% if spans %}
        float channels[WORDS][2];
        queries_span(row, head_of(query)).read_in_fours(channels);
        const float scale = mul(split_query(words, channels), score_scale);
{% else %}
        const float scale = mul(load_query(words, queries.row(row) + head_of(query) * HEAD_DIM, lane), score_scale);
{% endif %}
#pragma unroll
        for (unsigned own = 0; own < 2; own++) softmax[own].scale = shuffle_float(scale, 4 * query_of(own, lane));
        if (RESUMES) resume();
    }
{% if prefetches %}
    if (blockIdx.z == 0) {
        // The first keys must not queue behind the weights.
        copy_wait<STAGES - 2>();
        const unsigned blocks = (tile_queries + block_queries - 1) / block_queries * splits;
        prefetch_weights((head * blocks + blockIdx.x) * blockDim.x + threadIdx.x, gridDim.y * blocks * blockDim.x);
    }
{% endif %}
{% if arrivals %}
    // Splits past the end of the sequence take no further part.
    const unsigned used_splits = min(splits, last_position / KEY_BLOCK + 1);
    if (own_split >= used_splits) return;
{% endif %}

#pragma unroll 1
    for (unsigned key = start, stage = 0; key < end; key = ring.after(key), stage++) {
        const unsigned char* const cached = ring.take(stage, key, first_position + 1);
        if (computes) attend(sums, softmax, words, cached, key, lane, never);
    }
    copy_wait<0>();
    store_records();
{% if arrivals %}

    // The last block of each run of splits merges that run into its first record, and the last of
    // those blocks merges the runs. None waits, and the order of the sum does not depend on which it is.
    const unsigned run = own_split / RUN, runs = (used_splits + RUN - 1) / RUN, most_runs = (splits + RUN - 1) / RUN;
    unsigned* const counters = arrivals + ((blockIdx.z * gridDim.y + head) * (gridDim.x / splits) + blockIdx.x / splits) * (most_runs + 1);
#pragma unroll 1
    for (bool of_runs = false;; of_runs = true) {
        const unsigned count = of_runs ? runs : min(used_splits - run * RUN, RUN);
        if (!arrives_last(counters + (of_runs ? most_runs : run), count)) return;
        const bool finishes = of_runs || runs == 1;
#pragma unroll 1
        for (unsigned query = first_query + warp; query < end_query; query += warps) {
            const auto finish = [&](unsigned channel, float value) { store(first_row + query / group, head_of(query) * HEAD_DIM + channel, value, 0.0f); };
            float* const records = records_of(query) + (of_runs ? 0 : run * RUN * RECORD);
            merge_records(records, of_runs ? RUN * RECORD : RECORD, count, finishes ? nullptr : records, finish);
        }
        if (finishes) return;
    }
{% endif %}
}
