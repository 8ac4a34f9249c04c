{% include "sum_common" %}

{% include "mailbox" %}

// A decode step's exchange through mailboxes: a card sends its own pieces, and then reads the others'.
// All bits count here, so a lane sends three words as four, the last with the bits that tags displace.
//
// One slot is enough, as a step uses a box once, and begins only when the last has ended on every card.

constexpr unsigned CARRIED = 3 * WARP;

struct Piece {
    // Null unless this card sends it, and unless it receives it.
    const unsigned* from;
    unsigned* to;
    // Null if no other card receives it.
    unsigned* box;
    unsigned words, row_words, first_counter;
};

extern "C" __global__ void __launch_bounds__({{ threads }}) exchange({{ parameters }}) {
{{ locals }}
    const unsigned lane = threadIdx.x % WARP, warps = blockDim.x / WARP * gridDim.x;
    // The pieces' active units are dealt out in turn, so that a warp seldom waits for two cards.
    unsigned turn = threadIdx.x / WARP * gridDim.x + blockIdx.x;
    Watch watch = {alarm, name};
    const auto carry = [&](const Piece& piece) {
        const unsigned units = (active_rows * piece.row_words + CARRIED - 1) / CARRIED;
#pragma unroll 1
        for (; turn < units; turn += warps) {
            unsigned* const counter = counters + piece.first_counter + turn;
            const unsigned tag = next_tag(counter), first = turn * CARRIED + lane;
            unsigned own[3];
            if (piece.from) {
#pragma unroll
                for (unsigned i = 0; i < 3; i++) own[i] = first + i * WARP < piece.words ? piece.from[first + i * WARP] : 0;
                const unsigned displaced = (own[0] & TAG_BITS) << 2 | (own[1] & TAG_BITS) << 4 | (own[2] & TAG_BITS) << 6;
                if (piece.box) store16_system(piece.box + turn * UNIT + 4 * lane, tagged(uint4{own[0], own[1], own[2], displaced}, tag));
            } else {
                uint4 words[1];
                if (!receive(words, [&](unsigned) { return piece.box + turn * UNIT; }, 1, true, tag, watch)) return false;
                const uint4 high = cleared(words[0]);
                own[0] = high.x | (high.w >> 2 & TAG_BITS);
                own[1] = high.y | (high.w >> 4 & TAG_BITS);
                own[2] = high.z | (high.w >> 6 & TAG_BITS);
            }
#pragma unroll
            for (unsigned i = 0; i < 3; i++) {
                if (piece.to && first + i * WARP < piece.words) piece.to[first + i * WARP] = own[i];
            }
            advance(counter, tag);
        }
        turn -= units;
        return true;
    };
{% for piece in pieces %}
    if (!carry({{ piece }})) return;
{% endfor %}
}
