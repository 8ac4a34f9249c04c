// The cards' memory and pinned host memory. Each allocation lies between inaccessible pages.
#pragma once

#include <string>

#include "cards.h"

namespace emulated {

// NaN in every float format.
constexpr int POISON = 0xff;

// Ends within 15 bytes of the next inaccessible page, and is aligned to 16.
unsigned char* map_guarded(size_t bytes, bool poisoned);

enum class Place { Card, Pinned, PinnedForAllCards };

// What the links know of one word of memory.
struct LinkedWord {
    // A store that is on its way from the card with this number less one, or 0.
    unsigned char writer;
    // The cards that have yet to read `known`, as a bit mask.
    unsigned char unread;
    unsigned known, stored;
};

struct Allocation {
    Card* card;
    Place place;
    // Pinned memory that kernels may use.
    bool mapped;
    size_t start, bytes;
    // One for each word, from the first access at system scope.
    LinkedWord* words = nullptr;

    bool is_on(const Card& other) const { return place == Place::Card && card == &other; }
    bool is_reached_by_kernels_of(const Card& other) const;
};

// Null if there is none.
Allocation* allocation_at(const void* pointer);

void* allocate(Card& card, Place place, size_t bytes, bool mapped = false);
void release(void* pointer);

// Refuses a range that is not within one allocation on `card`.
void require_on_card(const Card& card, const void* pointer, size_t bytes);
// Refuses a pointer that kernels of `card` cannot use.
void require_reachable(const Card& card, const void* pointer);
// Whether `card` can copy to and from this range while the host goes on.
bool is_pinned(const Card& card, const void* pointer, size_t bytes);

// Like memset, but zeros take no memory, so that large caches cost only what is used.
void fill(void* pointer, int value, size_t bytes);

std::string describe_address(const void* address);

}  // namespace emulated
