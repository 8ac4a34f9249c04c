    // A block's tile, and its rows of weights: each warp's `own_rows`, in one `cut` of a `row_block`.
{% if tile_source == "dense" %}
    // Blocks that are launched together cover all the tiles of the same weights, which L2 then serves.
    const unsigned row_block = blockIdx.y, cut = 0, own_rows = warp_rows, first_token = blockIdx.x * tile_rows;
    Tile tile = {0, first_token, 0, nullptr};
{% else %}
    // The shared expert comes first, as it is often the longest. It has every row in its last slot,
    // so its blocks need no routing. They may be cut smaller than the others.
    const bool is_shared = blockIdx.y < shared_blocks;
    const unsigned shift = is_shared ? shared_shift : 0, index = is_shared ? blockIdx.y >> shift : blockIdx.y - shared_blocks;
    const unsigned row_block = blockIdx.x, cut = blockIdx.y - (blockIdx.y >> shift << shift), own_rows = warp_rows >> shift;
    const unsigned first_token = is_shared ? index * tile_rows : 0;
    Tile tile = {routed_experts, is_shared ? first_token * slots + slots - 1 : index, 0, nullptr, slots};
    if (!is_shared) {
{% if tile_source == "groups" %}
        const uint4 record = load16(tile_words.first + 4 * index);
        if (record.z == 0 || record.x == routed_experts) return;
        tile = {record.x, record.y, record.z, tile_words.first};
{% elif experts_per_lane %}
        // The step has one row. Each warp finds its own slot's expert, and the very first stores them all.
        if (active_rows == 0) return;
        tile.expert = router_of(0).choose(index, index + row_block + warp == 0 ? routing.row(0) : nullptr);
{% else %}
        // The step has one row. If that is spare, this is any number, which matches a part or does not.
        tile.expert = tile_words.first[index];
{% endif %}
    }
{% endif %}
