#include "grid.h"

#include <algorithm>
#include <numeric>

#include "links.h"
#include "random.h"

namespace emulated {
namespace {

struct Grid {
    std::shared_ptr<const Launch> launch;
    std::shared_ptr<Task> task;
    std::vector<size_t> unstarted;
    std::vector<Block*> napping;
    Stores stores;
    // `delivered_words` when its naps were last looked at. They need no look until that changes.
    size_t looked_at = NEVER;

    static constexpr size_t NEVER = ~size_t(0);

    Card& card() const { return *launch->card; }
    bool is_finished() const { return unstarted.empty() && napping.empty() && stores.empty(); }
};

auto& open_grids = *new std::vector<std::unique_ptr<Grid>>;

// Gives whether it has ended.
bool run_in(Grid& grid, Block* block) {
    const Launch& launch = *grid.launch;
    std::vector<char>& variables = *launch.variables;
    outgoing = &grid.stores;
    std::copy(variables.begin(), variables.end(), launch.entry->variables_begin);
    bool ended = run_block(*block);
    std::copy_n(launch.entry->variables_begin, variables.size(), variables.begin());
    if (ended) recycle(block);
    return ended;
}

// Only one block for each multiprocessor is sure to be resident.
bool start_blocks(Grid& grid) {
    size_t before = grid.unstarted.size();
    uint3 shape = grid.launch->grid;
    while (!grid.unstarted.empty() && !grid.card().failure && grid.card().napping_blocks < MULTIPROCESSORS) {
        size_t id = grid.unstarted.back();
        grid.unstarted.pop_back();
        uint3 index = {unsigned(id % shape.x), unsigned(id / shape.x % shape.y), unsigned(id / shape.x / shape.y)};
        Block* block = new_block(*grid.launch, index);
        if (!run_in(grid, block)) grid.napping.push_back(block), grid.card().napping_blocks++;
    }
    return grid.unstarted.size() < before;
}

bool resume_blocks(Grid& grid) {
    if (grid.looked_at == delivered_words) return false;
    grid.looked_at = delivered_words;
    shuffle_items(grid.napping.data(), grid.napping.size());
    bool resumed = false;
    grid.card().napping_blocks -= std::erase_if(grid.napping, [&](Block* block) {
        return !grid.card().failure && wake(*block, false) && (resumed = true, run_in(grid, block));
    });
    return resumed;
}

bool step(Grid& grid) {
    bool delivers_first = !grid.stores.empty() && one_in(2);
    if (!delivers_first && (resume_blocks(grid) || start_blocks(grid))) return true;
    if (grid.stores.empty()) return grid.is_finished();
    return deliver_some(grid.stores), true;
}

void abandon(Grid& grid) {
    deliver_all(grid.stores);
    for (Block* block : grid.napping) recycle(block), grid.card().napping_blocks--;
}

}  // namespace

bool start_grid(std::shared_ptr<const Launch> launch, std::shared_ptr<Task> task) {
    Grid grid = {launch, task, std::vector<size_t>(size_t(launch->grid.x) * launch->grid.y * launch->grid.z)};
    std::iota(grid.unstarted.begin(), grid.unstarted.end(), 0);
    shuffle_items(grid.unstarted.data(), grid.unstarted.size());
    start_blocks(grid);
    if (grid.is_finished()) return true;
    return open_grids.push_back(std::make_unique<Grid>(std::move(grid))), false;
}

bool step_some_grid() {
    size_t count = open_grids.size(), first = random_below(count);
    for (size_t turn = 0; turn < count; turn++) {
        auto place = open_grids.begin() + (first + turn) % count;
        Grid& grid = **place;
        if (grid.card().failure || grid.card().stalled) return abandon(grid), open_grids.erase(place), true;
        if (!step(grid)) continue;
        if (grid.is_finished() && !grid.card().failure) finish(*grid.task), open_grids.erase(place);
        return true;
    }
    return false;
}

bool wake_grids() {
    bool any = false;
    for (auto& grid : open_grids) {
        grid->looked_at = Grid::NEVER;
        for (Block* block : grid->napping) any |= wake(*block, true);
    }
    return any;
}

void disturb_grids() {
    for (auto& grid : open_grids) deliver_all(grid->stores);
    wake_grids();
}

}  // namespace emulated
