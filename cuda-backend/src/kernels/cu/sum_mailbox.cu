{% include "sum_common" %}

{% include "mailbox" %}

// A decode step's sum through mailboxes. A warp takes the same unit of each card's share of a row:
// it sends its parts to their owners, adds up the parts of its own share, and reads the others' results.
//
// A mailbox is [unit][parts, results][card][UNIT]. One slot is enough: a card sends its next part
// only after that part's result has come back, and a result only after all the next parts have come.

// Between peers, an owner writes its result to each reader's own memory. Else they read its mailbox.
constexpr bool PUSHES = {{ "true" if pushes else "false" }};

extern "C" __global__ void __launch_bounds__({{ threads }}) sum_mailbox({{ parameters }}) {
{{ locals }}
    if (blockIdx.x >= blocks) return prefetch_weights((blockIdx.x - blocks) * blockDim.x + threadIdx.x, (gridDim.x - blocks) * blockDim.x);
    unsigned* const mailboxes[CARDS] = { {%- for card in range(cards) %}mailbox{{ card }}{{ ", " if not loop.last }}{% endfor -%} };
    const auto part_at = [](unsigned unit, unsigned card) { return (2 * unit * CARDS + card) * UNIT; };
    const auto result_at = [&](unsigned unit, unsigned card) { return part_at(unit, CARDS + card); };
    constexpr unsigned ROW_UNITS = {{ row_units }};
    const unsigned lane = threadIdx.x % WARP, others = ~0u >> (WARP - CARDS) & ~(1u << rank);
    const auto each_unit = [&](auto act) {
#pragma unroll 1
        for (unsigned unit = threadIdx.x / WARP * blocks + blockIdx.x; unit < active_rows * ROW_UNITS; unit += blockDim.x / WARP * blocks) {
            if (!act(unit, unit / ROW_UNITS, unit % ROW_UNITS * UNIT + 4 * lane, next_tag(counters + unit))) return false;
        }
        return true;
    };
    Watch watch = {alarm, name};
    uint4 words[CARDS] = {};

    each_unit([&](unsigned unit, unsigned row, unsigned column, unsigned tag) {
#pragma unroll
        for (unsigned card = 0; card < CARDS; card++) words[card] = load_part(part.row(row), card * share + column, width);
#pragma unroll
        for (unsigned card = 0; card < CARDS; card++) {
            if (card != rank && column < share) store16_system(mailboxes[card] + part_at(unit, rank) + 4 * lane, tagged(words[card], tag));
        }
        return true;
    });

    const bool has_added = each_unit([&](unsigned unit, unsigned row, unsigned column, unsigned tag) {
        const uint4 own = load_part(part.row(row), rank * share + column, width);
#pragma unroll
        for (unsigned card = 0; card < CARDS; card++) words[card] = own;
        if (!receive(words, [&](unsigned card) { return own_mailbox + part_at(unit, card); }, others, column < share, tag, watch)) return false;
        if (column >= share) return true;
        const uint4 sums = add_in_order(words);
#pragma unroll
        for (unsigned card = 0; card < CARDS; card++) {
            if (PUSHES ? card != rank : card == rank) store16_system(mailboxes[card] + result_at(unit, rank) + 4 * lane, tagged(sums, tag));
        }
        store_sums(store, row, rank * share + column, width, sums);
        return true;
    });
    if (!has_added) return;

    each_unit([&](unsigned unit, unsigned row, unsigned column, unsigned tag) {
        const auto box = [&](unsigned card) { return (PUSHES ? own_mailbox : mailboxes[card]) + result_at(unit, card); };
        if (!receive(words, box, others, column < share, tag, watch)) return false;
#pragma unroll
        for (unsigned card = 0; card < CARDS; card++) {
            if (card != rank && column < share) store_sums(store, row, card * share + column, width, cleared(words[card]));
        }
        advance(counters + unit, tag);
        return true;
    });
}
