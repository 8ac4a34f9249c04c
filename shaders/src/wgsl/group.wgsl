// Grouping: one workgroup sorts the step's pairs by expert, by counting, and cuts them into tiles.
{% include "prelude" %}

const EXPERTS = {{ experts }}u;
const SLOTS = {{ routing.width // 2 }}u;
const TILES = {{ tiles }}u;
const TILE_ROWS = {{ tile_rows }}u;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
// The pairs and the tiles of each 16 experts.
var<workgroup> coarse: array<vec2<u32>, (EXPERTS + 15u) / 16u>;
// Where each expert's next pair goes in the list.
var<workgroup> cursors: array<atomic<u32>, EXPERTS>;

fn expert_of(pair: u32) -> u32 {
    return {{ routing.name }}[pair / SLOTS * {{ routing.stride }}u + {{ routing.offset }}u + pair % SLOTS];
}

// The pairs and the tiles of the experts from `first`, a multiple of 16, up to `end` or the next multiple.
fn count_run(first: u32, end: u32) -> vec2<u32> {
    var sum = vec2(0u);
    for (var index = 0u; index < 16u; index++) {
        let count = select(0u, atomicLoad(&counts[min(first + index, EXPERTS - 1u)]), first + index < end);
        sum += vec2(count, (count + TILE_ROWS - 1u) / TILE_ROWS);
    }
    return sum;
}

fn write_tile(tile: u32, expert: u32, first: u32, count: u32) {
    {{ groups.name }}[4u * tile] = expert;
    {{ groups.name }}[4u * tile + 1u] = first;
    {{ groups.name }}[4u * tile + 2u] = count;
    {{ groups.name }}[4u * tile + 3u] = 0u;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let pairs = row_count() * SLOTS;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    for (var tile = thread; tile < TILES; tile += THREADS) {
        write_tile(tile, 0u, 0u, 0u);
    }
    storageBarrier();
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        atomicAdd(&counts[expert_of(pair)], 1u);
    }
    workgroupBarrier();
    for (var first = 16u * thread; first < EXPERTS; first += 16u * THREADS) {
        coarse[first / 16u] = count_run(first, EXPERTS);
    }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var before = count_run(expert / 16u * 16u, expert);
        for (var run = 0u; run < expert / 16u; run++) {
            before += coarse[run];
        }
        let first = 4u * TILES + before.x;
        let tile = before.y;
        atomicStore(&cursors[expert], first);
        let count = atomicLoad(&counts[expert]);
        for (var done = 0u; done < count; done += TILE_ROWS) {
            write_tile(tile + done / TILE_ROWS, expert, first + done, min(TILE_ROWS, count - done));
        }
    }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        {{ groups.name }}[atomicAdd(&cursors[expert_of(pair)], 1u)] = pair;
    }
}
