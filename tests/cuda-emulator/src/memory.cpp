#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

namespace emulated {
namespace {

constexpr size_t PAGE = 4096, GUARD_BYTES = size_t(1) << 30;
// Of a new allocation, which on hardware holds whatever was there before.
constexpr size_t POISONED_BYTES = 1 << 20;

// By address. Never destroyed, since other threads may still run when the process exits.
auto& allocations = *new std::map<size_t, Allocation>;
Allocation* last_found;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

const Allocation* find(const void* pointer, size_t bytes) {
    const Allocation* allocation = allocation_at(pointer);
    size_t offset = allocation ? reinterpret_cast<size_t>(pointer) - allocation->start : 0;
    if (allocation && offset + bytes > allocation->bytes)
        refuse(INVALID_VALUE, "an access out of bounds: %zu bytes at offset %zu of %zu", bytes, offset,
               allocation->bytes);
    return allocation;
}

}  // namespace

bool Allocation::is_reached_by_kernels_of(const Card& other) const {
    if (place == Place::Card) return card == &other || other.peers >> card->id() & 1;
    return mapped && (place == Place::PinnedForAllCards || card == &other);
}

Allocation* allocation_at(const void* pointer) {
    size_t address = reinterpret_cast<size_t>(pointer);
    if (last_found && address - last_found->start < last_found->bytes) return last_found;
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    Allocation& allocation = (--after)->second;
    return address - allocation.start < allocation.bytes ? last_found = &allocation : nullptr;
}

unsigned char* map_guarded(size_t bytes, bool poisoned) {
    size_t pages = round_up(bytes, PAGE);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* region = mmap(nullptr, pages + 2 * GUARD_BYTES, PROT_NONE, flags, -1, 0);
    auto* first = static_cast<unsigned char*>(region) + GUARD_BYTES;
    if (region == MAP_FAILED || mprotect(first, pages, PROT_READ | PROT_WRITE))
        refuse(OUT_OF_MEMORY, "the host cannot map %zu bytes", bytes);
    // The rest of the first page cannot be protected, but reading it can be made to show.
    if (poisoned) memset(first, POISON, std::min(pages, POISONED_BYTES));
    return first + pages - round_up(bytes, 16);
}

void* allocate(Card& card, Place place, size_t bytes, bool mapped) {
    if (bytes == 0) refuse(INVALID_VALUE, "an allocation of no bytes");
    if (place == Place::Card && bytes > CARD_BYTES - card.bytes) throw OUT_OF_MEMORY;
    static const char* most_pinned = getenv("LAGUNA_EMULATOR_PINNED");
    if (place != Place::Card && most_pinned && card.pinned_bytes + bytes > size_t(atoll(most_pinned))) throw OUT_OF_MEMORY;
    void* pointer = map_guarded(bytes, true);
    size_t start = reinterpret_cast<size_t>(pointer);
    allocations[start] = {&card, place, mapped, start, bytes};
    (place == Place::Card ? card.bytes : card.pinned_bytes) += bytes, card.allocations++;
    write_report();
    return pointer;
}

void release(void* pointer) {
    auto found = allocations.find(reinterpret_cast<size_t>(pointer));
    if (found == allocations.end()) refuse(INVALID_VALUE, "%p was not allocated", pointer);
    auto [card, place, mapped, address, bytes, words] = found->second;
    auto* first = reinterpret_cast<unsigned char*>(address / PAGE * PAGE);
    auto* start = static_cast<unsigned char*>(pointer);
    auto written = [](unsigned char byte) { return byte != POISON; };
    if (std::any_of(first, start, written))
        card->fail(ILLEGAL_ADDRESS, "a write out of bounds, before the start of a buffer");
    munmap(first - GUARD_BYTES, round_up(bytes, PAGE) + 2 * GUARD_BYTES);
    free(words), allocations.erase(found), last_found = nullptr;
    (place == Place::Card ? card->bytes : card->pinned_bytes) -= bytes;
    write_report();
}

void require_on_card(const Card& card, const void* pointer, size_t bytes) {
    const Allocation* allocation = find(pointer, bytes);
    if (!allocation || allocation->place != Place::Card)
        refuse(INVALID_VALUE, "%p is not in any card's memory", pointer);
    if (allocation->card != &card)
        refuse(INVALID_VALUE, "a pointer from another card: %d was given one from %d", card.id(),
               allocation->card->id());
}

void require_reachable(const Card& card, const void* pointer) {
    const Allocation* allocation = allocation_at(pointer);
    if (!allocation || !allocation->is_reached_by_kernels_of(card)) require_on_card(card, pointer, 0);
}

bool is_pinned(const Card& card, const void* pointer, size_t bytes) {
    const Allocation* allocation = find(pointer, bytes);
    if (!allocation) return false;
    if (allocation->place == Place::Card) refuse(INVALID_VALUE, "%p is not host memory", pointer);
    return allocation->place == Place::PinnedForAllCards || allocation->card == &card;
}

void fill(void* pointer, int value, size_t bytes) {
    size_t start = reinterpret_cast<size_t>(pointer), end = start + bytes;
    size_t first = round_up(start, PAGE), last = end / PAGE * PAGE;
    if (value != 0 || first >= last) return void(memset(pointer, value, bytes));
    memset(pointer, 0, first - start);
    madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
    memset(reinterpret_cast<void*>(last), 0, end - last);
}

std::string describe_address(const void* pointer) {
    size_t address = reinterpret_cast<size_t>(pointer);
    for (auto& [start, allocation] : allocations)
        if (address + GUARD_BYTES >= start && address < start + allocation.bytes + GUARD_BYTES)
            return "at offset " + std::to_string(ptrdiff_t(address - start)) + " of a buffer of " +
                   std::to_string(allocation.bytes) + " bytes";
    return "past the end of shared memory or far from any buffer";
}

}  // namespace emulated
