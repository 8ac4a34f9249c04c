    // Finds the block's work. Tiles are the slowest axis, so that spare ones delay no other.
    if (blockIdx.z >= step[{{ header.tiles }}]) return;
    const unsigned* const tile = step + step[{{ header.tiles_at }}] + blockIdx.z * {{ tile.words }};
    const unsigned first_row = tile[{{ tile.first_row }}], position = tile[{{ tile.position }}], tile_queries = tile[{{ tile.rows }}] * group;
    const unsigned own_split = blockIdx.x % splits, head = blockIdx.y;
    const unsigned first_query = blockIdx.x / splits * block_queries, end_query = min(first_query + block_queries, tile_queries);
    if (first_query >= end_query) return;
    const auto head_of = [&](unsigned query) { return (first_head + head) * group + query % group; };
    const auto records_of = [&](unsigned query) { return partials.row(first_row + query / group) + head_of(query) * splits * RECORD; };

    // A single row keeps one or two warps busy. Turning by the block spreads those over an SM's tensor
    // cores. The shuffle tells the compiler that a warp's lanes take the same branches.
    const unsigned lane = threadIdx.x % WARP, warps = blockDim.x / WARP, warp = shuffle((threadIdx.x / WARP + blockIdx.x) % warps, 0);
    const unsigned warp_query = first_query + WARP_QUERIES * warp;
    // A spare place in a warp repeats the block's last query, and stores nothing.
    const auto query_at = [&](unsigned place) { return min(warp_query + place, end_query - 1); };

    // The keys that any of the block's rows sees, and this split's first stage of them.
    const auto oldest_seen = [&](unsigned from) { return max(max(from + 1, window) - window, RESUMES ? first_key : 0); };
    const unsigned first_position = position + first_query / group, last_position = position + (end_query - 1) / group;
    const unsigned begin = oldest_seen(first_position), end = min(last_position + 1, end_key);
    const auto first_of_split = [&](unsigned from) {
        return max(from, (from / KEY_BLOCK + (own_split + splits - from / KEY_BLOCK % splits) % splits) * KEY_BLOCK);
    };
    const unsigned start = begin < end ? first_of_split(begin) / STAGE_KEYS * STAGE_KEYS : end;
    const bool computes = warp_query < end_query && start < end;
    const auto head_page = [&](unsigned page) { return cache_page(page) + head * PAGE_BYTES; };
    Ring<decltype(head_page)> ring = {page_table + tile[{{ tile.table_at }}], head_page, splits, begin, end};
    ring.aim(start);

    Sums sums = {};
    Softmax softmax[2];
#pragma unroll
    for (unsigned own = 0; own < 2; own++) {
        const unsigned at = position + query_at(query_of(own, lane)) / group;
        softmax[own] = {own, oldest_seen(at), min(at + 1, end), 0.0f, NO_SCORE, 0.0f};
    }
    const auto resume = [&] {
#pragma unroll
        for (unsigned own = 0; own < 2; own++) softmax[own].resume(sums, records_of(query_at(query_of(own, lane))) + own_split * RECORD, lane);
    };
    const auto store_records = [&] {
#pragma unroll
        for (unsigned own = 0; own < 2; own++) {
            const unsigned query = warp_query + query_of(own, lane);
            if (query < end_query && (computes || !RESUMES)) softmax[own].store(sums, records_of(query) + own_split * RECORD, lane);
        }
    };
