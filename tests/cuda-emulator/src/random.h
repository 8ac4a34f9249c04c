// Every choice of order that hardware is free to make comes from here.
#pragma once

#include <cstdlib>

namespace emulated {

// SplitMix64.
inline unsigned long long random_bits() {
    static unsigned long long state = [] {
        const char* seed = getenv("LAGUNA_EMULATOR_SEED");
        return seed ? strtoull(seed, nullptr, 10) : 0;
    }();
    unsigned long long bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

inline size_t random_below(size_t count) { return (unsigned __int128)random_bits() * count >> 64; }

inline bool one_in(size_t count) { return random_below(count) == 0; }

template <class T>
void shuffle_items(T* items, size_t count) {
    for (; count > 1; count--) {
        size_t chosen = random_below(count);
        T last = items[count - 1];
        items[count - 1] = items[chosen], items[chosen] = last;
    }
}

}  // namespace emulated
