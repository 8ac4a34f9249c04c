// Runs one block of a kernel, with its threads as fibers.
#pragma once

#include <memory>
#include <vector>

#include "cards.h"
#include "runtime.h"

namespace emulated {

struct Launch {
    const Entry* entry;
    Card* card;
    uint3 grid, block;
    unsigned shared_bytes;
    std::vector<unsigned long long> arguments;
    // The module's own, as all modules of one image share their code and its data.
    std::shared_ptr<std::vector<char>> variables;
};

struct Block;

Block* new_block(const Launch& launch, uint3 index);
void recycle(Block* block);

// Gives true if it has ended or has failed its card, and false if all that could go on naps.
bool run_block(Block& block);

// Wakes the napping warps that would now load something else, or all. Gives whether any is awake.
bool wake(Block& block, bool all);

// The rest is for the instructions of the thread that is running.

Card& running_card();

constexpr unsigned WHOLE_WARP = ~0u;

// Gets the operands of each lane of a warp; null for a lane that takes no part.
using WarpOperation = void (*)(void* const* lanes);

// Waits for the other lanes of `mask`. The last to arrive runs `operation` for them all.
void converge(unsigned mask, WarpOperation operation, void* operands);

void require_whole_warp(void* const* lanes, const char* instruction);
void require_shared(const void* pointer, unsigned bytes, const char* instruction);

// If the warp naps, a change of this word wakes it.
void watch(const unsigned* word, unsigned value);

}  // namespace emulated
