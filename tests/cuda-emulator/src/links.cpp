#include "links.h"

#include <chrono>
#include <cstdlib>

#include "block.h"
#include "random.h"

namespace emulated {

Stores* outgoing;
size_t delivered_words;

namespace {

constexpr unsigned char ALL_CARDS = 0xff;
// In the mantissa of an f32, above the bits that an exchange uses as a tag.
constexpr unsigned CORRUPTED_BIT = 1 << 12;

const bool PEER_STORES_ARE_WRONG = variable_is("LAGUNA_EMULATOR_PEER", "wrong");
const bool MAPPED_STORES_ARE_WRONG = variable_is("LAGUNA_EMULATOR_MAPPED", "wrong");
const bool MAPPED_STORES_ARE_LOST = variable_is("LAGUNA_EMULATOR_MAPPED", "lost");

Allocation& accessed(const void* at, unsigned words) {
    size_t address = reinterpret_cast<size_t>(at);
    if (address % (4 * words)) fault("a misaligned %u-byte access at system scope", 4 * words);
    Allocation* allocation = allocation_at(at);
    if (!allocation || address + 4 * words > allocation->start + allocation->bytes)
        fault("an access out of bounds, %s", describe_address(at).c_str());
    if (!allocation->is_reached_by_kernels_of(running_card()))
        fault("an access to memory that is neither mapped nor a peer's");
    return *allocation;
}

LinkedWord* linked_words(Allocation& allocation, const void* at) {
    if (!allocation.words) allocation.words = static_cast<LinkedWord*>(calloc(allocation.bytes / 4, sizeof(LinkedWord)));
    return allocation.words + (reinterpret_cast<size_t>(at) - allocation.start) / 4;
}

void deliver(Store store) {
    if (!store.word->writer) return;
    *static_cast<volatile unsigned*>(store.at) = store.word->stored;
    store.word->writer = 0, delivered_words++;
}

}  // namespace

void deliver_all(Stores& stores) {
    for (Store store : stores) deliver(store);
    stores.clear();
}

void deliver_some(Stores& stores) {
    if (one_in(2)) return deliver_all(stores);
    // A few stragglers are the worst case for a reader that takes one word as a sign of the rest.
    size_t one_stays_in = one_in(2) ? 2 : 16;
    std::erase_if(stores, [&](Store store) { return !one_in(one_stays_in) && (deliver(store), true); });
}

void load_system(unsigned* values, const void* at, unsigned count) {
    Card& card = running_card();
    Allocation& allocation = accessed(at, count);
    LinkedWord* words = linked_words(allocation, at);
    auto* memory = static_cast<unsigned*>(const_cast<void*>(at));
    unsigned fresh = 0;
    for (unsigned index = 0; index < count; index++) {
        LinkedWord& word = words[index];
        // A card sees its own stores.
        if (word.writer == card.id() + 1) deliver({memory + index, &word});
        values[index] = static_cast<volatile unsigned*>(memory)[index];
        watch(memory + index, values[index]);
        if (count == 1) break;
        if (word.known != values[index]) word.known = values[index], word.unread = ALL_CARDS;
        fresh += word.unread >> card.id() & 1, word.unread &= ~(1u << card.id());
    }
    if (!allocation.is_on(card)) card.link_bytes_read += 4 * fresh, card.link_polls += !fresh;
}

void store_system(void* at, const unsigned* values, unsigned count) {
    Card& card = running_card();
    Allocation& allocation = accessed(at, count);
    bool own = allocation.is_on(card);
    if (!own) card.link_bytes_written += 4 * count;
    if (allocation.mapped && MAPPED_STORES_ARE_LOST) return;
    bool wrong = allocation.mapped ? MAPPED_STORES_ARE_WRONG : !own && PEER_STORES_ARE_WRONG;
    LinkedWord* words = linked_words(allocation, at);
    for (unsigned index = 0; index < count; index++) {
        Store store = {static_cast<unsigned*>(at) + index, words + index};
        // Stores to one word stay in order.
        deliver(store);
        store.word->writer = card.id() + 1;
        store.word->stored = values[index] ^ (wrong && one_in(8) ? CORRUPTED_BIT : 0);
        own ? deliver(store) : outgoing->push_back(store);
    }
}

void prefetch(const void* global) {
    running_card().prefetches++;
    *static_cast<const volatile char*>(global);
}

unsigned long long nanoseconds() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace emulated
