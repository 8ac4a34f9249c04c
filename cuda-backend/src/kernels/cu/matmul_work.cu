    // Blocks that are launched together cover a few tiles of the same weights, which L2 then serves.
    const unsigned tile_index = blockIdx.z * gridDim.x + blockIdx.x, row_block = blockIdx.y;
    if (tile_index >= tiles) return;
    Tile tile = {0, tile_index * tile_rows, 0, nullptr};
    if (tile_source == {{ tile_sources.groups }}) {
        const uint4 record = load16(tile_words.first + 4 * tile_index);
        tile = {record.x, record.y, record.z, tile_words.first};
    } else if (tile.first < active_rows) {
        tile.count = min(tile_rows, active_rows - tile.first);
    }
    if (tile.count == 0) return;

{% include "matmul_part" %}
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const unsigned units = (columns + UNIT - 1) / UNIT;
    unsigned char* const ring = dynamic_shared() + warp * RING_BYTES;
