// Stands in for NCCL. As there, a call occupies its stream until all its peers have reached theirs.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "memory.h"
#include "streams.h"

using namespace emulated;

namespace {

// Values of ncclResult_t, ncclDataType_t and ncclRedOp_t.
constexpr int CUDA_ERROR = 1, INVALID_USAGE = 5, FLOAT32 = 7, SUM = 0;

enum Kind { ALL_GATHER, ALL_REDUCE, REDUCE, SEND, RECEIVE };

struct Call {
    Kind kind;
    // A reduction's peer is its root.
    int rank, peer;
    const float* from;
    float* to;
    size_t count;
};

// The sending rank, the receiving rank, and which of their transfers in one group it is.
using Channel = std::array<int, 3>;
constexpr int EVERYONE = -1;

struct Clique {
    size_t ranks;
    std::map<Channel, std::vector<std::pair<Call, std::shared_ptr<Task>>>> waiting;
    bool aborted = false;
};

struct Communicator {
    std::shared_ptr<Clique> clique;
    int rank;
    Card* card;
};

struct Grouped {
    Communicator* communicator;
    Stream* stream;
    Call call;
};

thread_local int group_depth;
thread_local std::vector<Grouped> group;

bool is_asked(const char* failure) { return variable_is("LAGUNA_EMULATOR_FAIL_NCCL", failure); }

void fail_if_asked(const char* stage) {
    if (is_asked(stage)) throw LAUNCH_FAILED;
}

void perform(std::vector<Call> calls) {
    size_t count = calls[0].count;
    if (calls[0].kind >= SEND) {
        if (calls[0].kind == RECEIVE) std::swap(calls[0], calls[1]);
        return void(memmove(calls[1].to, calls[0].from, 4 * count));
    }
    bool gather = calls[0].kind == ALL_GATHER;
    std::vector<float> result(gather ? count * calls.size() : count);
    // A sum goes in the order of arrival: NCCL promises none.
    for (const Call& call : calls) {
        if (gather) memcpy(&result[call.rank * count], call.from, 4 * count);
        for (size_t index = 0; !gather && index < count; index++) result[index] += call.from[index];
    }
    for (const Call& call : calls)
        if (call.kind != REDUCE || call.rank == call.peer) memcpy(call.to, result.data(), 4 * result.size());
}

bool arrive(Clique& clique, Channel channel, const Call& call, const std::shared_ptr<Task>& task) {
    task->card->nccl_calls++;
    if (clique.aborted) return true;
    auto& waiting = clique.waiting[channel];
    waiting.emplace_back(call, task);
    if (is_asked("hang") || waiting.size() < (channel[0] == EVERYONE ? clique.ranks : 2)) return false;
    std::vector<Call> calls;
    for (auto& [other, _] : waiting) {
        if (other.count != call.count || (channel[0] == EVERYONE && other.kind != call.kind))
            return task->card->fail(LAUNCH_FAILED, "its NCCL call differs from a peer's"), false;
        calls.push_back(other);
    }
    perform(calls);
    for (auto& [_, open] : waiting) finish(*open);
    waiting.clear();
    return false;
}

void submit_group() {
    std::map<Stream*, std::vector<Work>> works;
    std::map<std::tuple<Communicator*, Kind, int>, int> turns;
    std::map<Clique*, size_t> collective_calls;
    for (auto& [communicator, stream, call] : std::exchange(group, {})) {
        int turn = turns[{communicator, call.kind, call.kind < SEND ? EVERYONE : call.peer}]++;
        Channel channel = call.kind == SEND      ? Channel{call.rank, call.peer, turn}
                          : call.kind == RECEIVE ? Channel{call.peer, call.rank, turn}
                                                 : Channel{EVERYONE, EVERYONE, turn};
        if (call.kind < SEND) collective_calls[communicator->clique.get()]++;
        works[stream].push_back([clique = communicator->clique, channel, call = call](auto& task) {
            return arrive(*clique, channel, call, task);
        });
    }
    for (auto [clique, calls] : collective_calls)
        if (calls % clique->ranks)
            refuse(INVALID_VALUE, "one thread must make all ranks' NCCL calls in one group");
    for (auto& [stream, together] : works) stream->submit_open(TAKES_TIME, together);
}

int to_nccl(int status) { return status == SUCCESS ? 0 : status == INVALID_VALUE ? INVALID_USAGE : CUDA_ERROR; }

int enqueue(Communicator* communicator, Stream* stream, int type, Call call) {
    return to_nccl(api([&] {
        fail_if_asked("call");
        Card& card = *communicator->card;
        size_t ranks = communicator->clique->ranks;
        if (type != FLOAT32 || stream->card != &card || size_t(call.peer) >= ranks)
            refuse(INVALID_VALUE, "an NCCL call with a wrong type, stream or peer");
        size_t bytes = 4 * call.count;
        if (call.kind != RECEIVE) require_on_card(card, call.from, bytes);
        if (call.kind != SEND) require_on_card(card, call.to, call.kind == ALL_GATHER ? bytes * ranks : bytes);
        call.rank = communicator->rank;
        group.push_back({communicator, stream, call});
        if (group_depth == 0) submit_group();
    }));
}

}  // namespace

EXPORT int ncclGetVersion(int* version) { return *version = 22700, 0; }

EXPORT const char* ncclGetErrorString(int) { return "an error of the emulator"; }

EXPORT int ncclCommInitAll(Communicator** communicators, int count, const int* devices) {
    while (is_asked("hang-init")) pause();
    return to_nccl(api([&] {
        forbid_while_capturing("ncclCommInitAll");
        fail_if_asked("init");
        for (int rank = 0; rank < count; rank++)
            if (unsigned(devices[rank]) >= CARDS || std::count(devices, devices + count, devices[rank]) > 1)
                refuse(INVALID_VALUE, "NCCL needs a card of its own for each rank");
        auto clique = std::make_shared<Clique>(Clique{size_t(count), {}});
        for (int rank = 0; rank < count; rank++)
            communicators[rank] = new Communicator{clique, rank, &cards[devices[rank]]};
    }));
}

EXPORT int ncclCommDestroy(Communicator* communicator) {
    return to_nccl(api([&] {
        block_on_card(*communicator->card, "ncclCommDestroy");
        delete communicator;
    }));
}

EXPORT int ncclCommAbort(Communicator* communicator) {
    return to_nccl(api([&] {
        communicator->clique->aborted = true;
        for (auto& [_, waiting] : std::exchange(communicator->clique->waiting, {}))
            for (auto& [call, task] : waiting) finish(*task);
        delete communicator;
    }));
}

EXPORT int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

EXPORT int ncclGroupStart() { return group_depth++, 0; }

EXPORT int ncclGroupEnd() { return --group_depth ? 0 : to_nccl(api(submit_group)); }

EXPORT int ncclAllGather(const float* from, float* to, size_t count, int type,
                         Communicator* communicator, Stream* stream) {
    return enqueue(communicator, stream, type, {ALL_GATHER, 0, 0, from, to, count});
}

EXPORT int ncclAllReduce(const float* from, float* to, size_t count, int type, int operation,
                         Communicator* communicator, Stream* stream) {
    if (operation != SUM) return INVALID_USAGE;
    return enqueue(communicator, stream, type, {ALL_REDUCE, 0, 0, from, to, count});
}

EXPORT int ncclReduce(const float* from, float* to, size_t count, int type, int operation, int root,
                      Communicator* communicator, Stream* stream) {
    if (operation != SUM) return INVALID_USAGE;
    return enqueue(communicator, stream, type, {REDUCE, 0, root, from, to, count});
}

EXPORT int ncclSend(const float* from, size_t count, int type, int peer, Communicator* communicator,
                    Stream* stream) {
    return enqueue(communicator, stream, type, {SEND, 0, peer, from, nullptr, count});
}

EXPORT int ncclRecv(float* to, size_t count, int type, int peer, Communicator* communicator,
                    Stream* stream) {
    return enqueue(communicator, stream, type, {RECEIVE, 0, peer, nullptr, to, count});
}
