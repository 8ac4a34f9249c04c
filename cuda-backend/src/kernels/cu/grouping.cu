// Sorts the step's pairs by expert, by counting, and cuts them into tiles. The whole block calls
// this. It takes three words of shared memory for each expert.
template <class Word>
__device__ __forceinline__ void group_pairs(View<Word> routing, unsigned row_slots, unsigned pairs, unsigned experts,
                                            unsigned* groups, unsigned tiles, unsigned tile_rows) {
    // For each expert: its pairs, where the next of them goes in the list, and its first tile.
    unsigned* const counts = (unsigned*)dynamic_shared();
    unsigned* const cursors = counts + experts;
    unsigned* const first_tiles = cursors + experts;
    const auto expert_of = [&](unsigned pair) { return routing.row(pair / row_slots)[pair % row_slots]; };
    const auto tiles_of = [&](unsigned count) { return (count + tile_rows - 1) / tile_rows; };

    for (unsigned expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;
    for (unsigned tile = threadIdx.x; tile < tiles; tile += blockDim.x) store16(groups + 4 * tile, uint4{0, 0, 0, 0});
    __syncthreads();
    for (unsigned pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomicAdd(&counts[expert_of(pair)], 1u);
    __syncthreads();

    // One warp takes the prefix sums, a run of experts to a lane.
    if (threadIdx.x < WARP) {
        const unsigned run = (experts + WARP - 1) / WARP;
        const unsigned first = threadIdx.x * run, end = min(first + run, experts);
        unsigned own_pairs = 0, own_tiles = 0;
        for (unsigned expert = first; expert < end; expert++) {
            own_pairs += counts[expert];
            own_tiles += tiles_of(counts[expert]);
        }
        unsigned cursor = 4 * tiles + running_sum(own_pairs) - own_pairs;
        unsigned tile = running_sum(own_tiles) - own_tiles;
        for (unsigned expert = first; expert < end; expert++) {
            cursors[expert] = cursor;
            first_tiles[expert] = tile;
            cursor += counts[expert];
            tile += tiles_of(counts[expert]);
        }
    }
    __syncthreads();

    for (unsigned expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        for (unsigned done = 0, tile = first_tiles[expert]; done < counts[expert]; done += tile_rows, tile++) {
            store16(groups + 4 * tile, uint4{expert, cursors[expert] + done, min(tile_rows, counts[expert] - done), 0});
        }
    }
    __syncthreads();
    for (unsigned pair = threadIdx.x; pair < pairs; pair += blockDim.x) groups[atomicAdd(&cursors[expert_of(pair)], 1u)] = pair;
}
