// Waiting for words that another card writes. Each word's two lowest bits hold the number of its
// exchange, modulo 4, so it shows by itself whether it has arrived: there is no flag and no fence.

__device__ __forceinline__ bool has_tag(uint4 words, unsigned tag) {
    return (((words.x ^ tag) | (words.y ^ tag) | (words.z ^ tag) | (words.w ^ tag)) & TAG_BITS) == 0;
}

// Ends a warp's wait once the host or any card has raised the alarm, or raises it after too long.
struct Watch {
    unsigned* alarm;
    // What this card writes there.
    unsigned name;
    unsigned pauses = 0;
    unsigned long long started = 0;

    // Gives false if the wait is in vain. The whole warp calls this.
    __device__ __forceinline__ bool pause() {
        // Reading the alarm is a trip across the bus, which most waits never need.
        constexpr unsigned PAUSES_TO_A_LOOK = 16;
        nap();
        if (++pauses % PAUSES_TO_A_LOOK != 0) return true;
        bool is_raised = false;
        if (threadIdx.x % WARP == 0) {
            if (started == 0) started = nanoseconds();
            is_raised = load4_system(alarm) != 0;
            if (!is_raised && nanoseconds() - started > {{ patience_seconds }} * 1000000000ull) store4_system(alarm, name);
        }
        return !warp_any(is_raised);
    }
};

// Reads a unit from each of the boxes whose bit is set in `wanted`; lanes that are not `live` read
// nothing. A lane polls one word of each box, and only then does the warp load the rest.
template <unsigned BOXES, class Box>
__device__ __forceinline__ bool receive(uint4 (&words)[BOXES], Box box, unsigned wanted, bool live, unsigned tag, Watch& watch) {
    const unsigned lane = threadIdx.x % WARP;
    const unsigned* polled = nullptr;
#pragma unroll
    for (unsigned i = 0; i < BOXES; i++) {
        if (lane == i && (wanted >> i & 1)) polled = box(i);
    }
    while (true) {
        if (polled && (load4_system(polled) & TAG_BITS) == tag) polled = nullptr;
        if (!warp_any(polled)) break;
        if (!watch.pause()) return false;
    }
    for (unsigned stale = live ? wanted : 0;;) {
#pragma unroll
        for (unsigned i = 0; i < BOXES; i++) {
            if (stale >> i & 1) words[i] = load16_system(box(i) + 4 * lane);
        }
#pragma unroll
        for (unsigned i = 0; i < BOXES; i++) {
            if ((stale >> i & 1) && has_tag(words[i], tag)) stale &= ~(1u << i);
        }
        if (!warp_any(stale)) return true;
        if (!watch.pause()) return false;
    }
}

// A unit's counter is on the card and advances only when the unit is used, so that a graph replays.
// It starts at 0, as the boxes do.
__device__ __forceinline__ unsigned next_tag(const unsigned* counter) { return (*counter + 1) & TAG_BITS; }

__device__ __forceinline__ void advance(unsigned* counter, unsigned tag) {
    __syncwarp();
    if (threadIdx.x % WARP == 0) *counter = tag;
}
