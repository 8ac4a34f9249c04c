// The pretend cards, and how a call is refused.
#pragma once

#include <cstddef>
#include <mutex>
#include <string>

namespace emulated {

// Eight RTX 3090s.
constexpr int CARDS = 8, MULTIPROCESSORS = 82;
constexpr size_t CARD_BYTES = size_t(24) << 30;
constexpr unsigned DEFAULT_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 99 << 10;

// Values of CUresult.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
};

// Also serves as the card's primary context.
struct Card {
    // Once a card has failed, every call on it fails and its work never ends.
    Status failure = SUCCESS;
    // Its work never ends, and no call says so.
    bool stalled = false;
    // The cards whose memory its kernels may use, as a bit mask.
    unsigned peers = 0;
    int napping_blocks = 0;

    // The report, which docs/internals/testing.md explains.
    size_t bytes = 0, pinned_bytes = 0, allocations = 0, kernels = 0, graph_launches = 0, nccl_calls = 0;
    size_t link_bytes_read = 0, link_bytes_written = 0, link_polls = 0;
    size_t uploaded_bytes = 0, downloaded_bytes = 0, prefetches = 0, mma = 0, work = 0, longest_path = 0;

    int id() const;
    void check() const;
    // Counts a kernel that is about to run, and fails the card if that was asked for.
    void count_kernel();
    void fail(Status status, const std::string& cause);
};

extern Card cards[CARDS];
extern thread_local Card* current_context;
extern std::mutex api_lock;

// Says why on stderr, and makes the call in progress return `status`.
[[noreturn]] void refuse(Status status, const char* format, ...) __attribute__((format(printf, 2, 3)));

// The card of this thread's context, which must be sound.
Card& current_card();

void write_report();

bool variable_is(const char* name, const char* value);

// The body of a function of the API.
template <class Body>
int api(Body body) {
    std::lock_guard<std::mutex> held(api_lock);
    try {
        body();
        return SUCCESS;
    } catch (Status status) {
        return status;
    }
}

}  // namespace emulated

#define EXPORT extern "C" __attribute__((visibility("default")))
