// Kernels' loads and stores at system scope. A store arrives late, and each of its words alone.
#pragma once

#include <vector>

#include "memory.h"

namespace emulated {

struct Store {
    unsigned* at;
    LinkedWord* word;
};

// Those of one kernel that are on their way.
using Stores = std::vector<Store>;

// Where the kernel that is running leaves its stores.
extern Stores* outgoing;
extern size_t delivered_words;

void deliver_all(Stores& stores);
// Which and how many is left to chance.
void deliver_some(Stores& stores);

}  // namespace emulated
