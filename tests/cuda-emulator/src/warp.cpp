// The instructions in which a warp's lanes work together.

#include <cstring>

#include "block.h"

namespace emulated {
namespace {

struct Word {
    unsigned value, source_lane, result;
};

struct Load {
    unsigned* fragments;
    int count;
    const void* row;
    bool transposed;
};

template <class T>
T* of(void* const* lanes, unsigned lane) {
    return static_cast<T*>(lanes[lane]);
}

unsigned exchange(unsigned mask, Word word, WarpOperation operation) {
    converge(mask, operation, &word);
    return word.result;
}

void shuffle_warp(void* const* lanes) {
    for (unsigned lane = 0; lane < 32; lane++) {
        Word* word = of<Word>(lanes, lane);
        if (!word) continue;
        // What an absent lane gives is undefined; NaN makes any use of it show.
        Word* source = of<Word>(lanes, word->source_lane % 32);
        word->result = source ? source->value : ~0u;
    }
}

unsigned lanes_with(void* const* lanes, unsigned value) {
    unsigned found = 0;
    for (unsigned lane = 0; lane < 32; lane++)
        if (lanes[lane] && of<Word>(lanes, lane)->value == value) found |= 1u << lane;
    return found;
}

void ballot_warp(void* const* lanes) {
    unsigned votes = lanes_with(lanes, 1);
    for (unsigned lane = 0; lane < 32; lane++)
        if (Word* word = of<Word>(lanes, lane)) word->result = votes;
}

void max_warp(void* const* lanes) {
    unsigned largest = 0;
    for (unsigned lane = 0; lane < 32; lane++)
        if (Word* word = of<Word>(lanes, lane); word && word->value > largest) largest = word->value;
    for (unsigned lane = 0; lane < 32; lane++)
        if (Word* word = of<Word>(lanes, lane)) word->result = largest;
}

void match_warp(void* const* lanes) {
    for (unsigned lane = 0; lane < 32; lane++)
        if (Word* word = of<Word>(lanes, lane)) word->result = lanes_with(lanes, word->value);
}

// Lane 8m + r names row r of matrix m. Lane l gets columns 2(l % 4) and the next of row l / 4.
void load_warp(void* const* lanes) {
    require_whole_warp(lanes, "ldmatrix");
    const Load& first = *of<Load>(lanes, 0);
    for (int matrix = 0; matrix < first.count; matrix++) {
        unsigned short rows[8][8];
        for (unsigned row = 0; row < 8; row++) {
            const void* address = of<Load>(lanes, 8 * matrix + row)->row;
            require_shared(address, 16, "ldmatrix");
            memcpy(rows[row], address, 16);
        }
        for (unsigned lane = 0; lane < 32; lane++) {
            unsigned row = lane / 4, column = lane % 4 * 2;
            of<Load>(lanes, lane)->fragments[matrix] =
                first.transposed ? rows[column][row] | unsigned(rows[column + 1][row]) << 16
                                 : rows[row][column] | unsigned(rows[row][column + 1]) << 16;
        }
    }
}

}  // namespace

unsigned shuffle(unsigned mask, unsigned value, unsigned source_lane) {
    return exchange(mask, {value, source_lane, 0}, shuffle_warp);
}

unsigned ballot(unsigned mask, bool predicate) { return exchange(mask, {predicate, 0, 0}, ballot_warp); }

unsigned reduce_max(unsigned mask, unsigned value) { return exchange(mask, {value, 0, 0}, max_warp); }

unsigned match_any(unsigned mask, unsigned value) { return exchange(mask, {value, 0, 0}, match_warp); }

void load_matrices(unsigned* fragments, int count, const void* row, bool transposed) {
    Load load = {fragments, count, row, transposed};
    converge(WHOLE_WARP, load_warp, &load);
}

}  // namespace emulated
