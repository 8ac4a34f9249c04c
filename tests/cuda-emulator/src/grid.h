// Runs a kernel's blocks in random order. A grid stays open while blocks nap or stores are on their way.
#pragma once

#include "block.h"
#include "streams.h"

namespace emulated {

// Gives whether the kernel has finished. If not, later steps finish `task`.
bool start_grid(std::shared_ptr<const Launch> launch, std::shared_ptr<Task> task);

// Runs blocks of one open grid, or delivers some of its stores. Gives false if none can go on.
bool step_some_grid();

// Ends every nap, since the clock or the host may have changed something. Gives whether there was any.
bool wake_grids();

// Leaves no store on its way and no word watched.
void disturb_grids();

}  // namespace emulated
