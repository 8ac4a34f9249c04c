    // Blocks that are launched together cover a few tiles of the same weights, which L2 then serves.
    const unsigned tile_index = blockIdx.z * gridDim.x + blockIdx.x;
    if (tile_index >= tiles) return;
    Tile tile = {0, tile_index * tile_rows, 0, nullptr};
    if (tile_source == {{ tile_sources.groups }}) {
        const uint4 record = load16(tile_words.first + 4 * tile_index);
        tile = {record.x, record.y, record.z, tile_words.first};
    } else if (tile.first < active_rows) {
        tile.count = min(tile_rows, active_rows - tile.first);
{% if experts_per_lane %}
        // The step has one row. Each warp finds its own slot's expert, and the very first stores them all.
        const bool stores_routing = tile_index + blockIdx.y + threadIdx.x / WARP == 0;
        tile.expert = router_of(0).choose(tile_index, stores_routing ? routing.row(0) : nullptr);
{% else %}
        if (tile_source == {{ tile_sources.routing }}) tile.expert = tile_words.row(tile_index / slots)[tile_index % slots];
{% endif %}
    }
    if (tile.count == 0) return;

    Part part = {};
{% for part in parts %}
    if (const unsigned start = (blockIdx.y - {{ part.first_block }}) * block_rows; start < {{ part.rows }} && tile.expert - {{ part.first_expert }} < {{ part.experts }}) {
        const RowLayout layout = layout{{ part.format }};
        const unsigned at = {{ part.offset }} + (tile.expert - {{ part.first_expert }}) * {{ part.expert_stride }} + start * layout.bytes();
        part = {{ "{" }}{{ part.buffer }} + at, {{ part.format }}, {{ part.first_row }} + start, {{ part.rows }} - start, layout};
    }
{% endfor %}
    if (part.rows == 0) return;

    const auto input_of = [&](unsigned token) -> const float* {
        if (token >= tile.count) return nullptr;
        const unsigned row = tile.row(token);
        return input.row(select_outputs ? output_record(step, row)[{{ output.row }}] : row / pairs_per_input);
    };
    // Stores a token's sums for rows `first` and `first + 1` of the part.
    const auto store_sums = [&](unsigned token, unsigned first, float scale, float sum0, float sum1) {
        if (token >= tile.count || first >= part.rows) return;
        const unsigned row = tile.row(token);
{% if paired %}
        store(row, (part.first_row + first) / 2, mul(sum0, scale), mul(sum1, scale));
{% else %}
        store(row, part.first_row + first, mul(sum0, scale), 0.0f);
        if (first + 1 < part.rows) store(row, part.first_row + first + 1, mul(sum1, scale), 0.0f);
{% endif %}
    };
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const unsigned units = (columns + UNIT - 1) / UNIT;
    unsigned char* const ring = dynamic_shared() + warp * RING_BYTES;
