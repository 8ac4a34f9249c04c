// Stands in for libcuda: devices, memory, streams, events and graphs.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "grid.h"
#include "memory.h"
#include "streams.h"

using namespace emulated;

namespace {

Card& card_of(int device) {
    if (device < 0 || device >= CARDS) throw INVALID_DEVICE;
    return cards[device];
}

Card& card_of(Stream* stream) {
    if (!stream || stream->card != &current_card())
        refuse(INVALID_HANDLE, "the stream is the default one, or not of the current context");
    return *stream->card;
}

bool are_peers(const Card& card, const Card& other) {
    return &card != &other &&
           (variable_is("LAGUNA_EMULATOR_PEER", "1") || variable_is("LAGUNA_EMULATOR_PEER", "wrong"));
}

void copy_with_host(Stream* stream, void* to, const void* from, size_t bytes, bool to_card) {
    Card& card = card_of(stream);
    auto check = [=, &card] {
        require_on_card(card, to_card ? to : from, bytes);
        return is_pinned(card, to_card ? from : to, bytes);
    };
    if (check())
        return stream->submit(TAKES_TIME, [=, &card] {
            if (!check()) throw ILLEGAL_ADDRESS;
            memcpy(to, from, bytes);
            (to_card ? card.uploaded_bytes : card.downloaded_bytes) += bytes;
        });
    stream->forbid_in_capture("a copy with pageable memory");
    block_on(card, stream->last, "a copy with pageable memory");
    memcpy(to, from, bytes);
}

void free_memory(void* pointer, const char* call) {
    forbid_while_capturing(call);
    block_on_card(current_card(), call);
    // Kernels of other cards may be using it. They must fault, and not the emulator.
    disturb_grids();
    release(pointer);
}

const Tasks& tasks_of(const Event& event, const char* call) {
    forbid_while_capturing(call);
    if (event.capture) refuse(CAPTURED_EVENT, "%s of an event that was recorded in a graph", call);
    return event.after;
}

void query(const Card& card, const Tasks& tasks) {
    bool done = advance(tasks);
    card.check();
    if (!done) throw NOT_READY;
}

}  // namespace

EXPORT int cuInit(unsigned) { return SUCCESS; }

EXPORT int cuDriverGetVersion(int* version) {
    const char* asked = getenv("LAGUNA_EMULATOR_DRIVER");
    return *version = asked ? atoi(asked) : 13000, SUCCESS;
}

EXPORT int cuGetErrorString(int, const char** text) {
    return *text = "an error of the emulator", SUCCESS;
}

EXPORT int cuDeviceGetCount(int* count) { return *count = CARDS, SUCCESS; }

EXPORT int cuDeviceGet(int* device, int ordinal) {
    return api([&] { *device = card_of(ordinal).id(); });
}

EXPORT int cuDeviceGetName(char* name, int bytes, int device) {
    return api([&] { card_of(device), snprintf(name, bytes, "Emulated RTX 3090"); });
}

EXPORT int cuDeviceGetPCIBusId(char* name, int bytes, int device) {
    return api([&] { snprintf(name, bytes, "0000:E%d:00.0", card_of(device).id()); });
}

EXPORT int cuDeviceCanAccessPeer(int* can, int device, int peer) {
    return api([&] { *can = are_peers(card_of(device), card_of(peer)); });
}

EXPORT int cuCtxEnablePeerAccess(Card* peer, unsigned) {
    return api([&] {
        Card& card = current_card();
        if (!are_peers(card, *peer)) throw PEER_ACCESS_UNSUPPORTED;
        if (card.peers >> peer->id() & 1) throw PEER_ACCESS_ALREADY_ENABLED;
        card.peers |= 1u << peer->id();
    });
}

EXPORT int cuDeviceTotalMem_v2(size_t* bytes, int device) {
    return api([&] { card_of(device), *bytes = CARD_BYTES; });
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
    return api([&] {
        enum { MULTIPROCESSOR_COUNT = 16, WATCHDOG = 17, INTEGRATED = 18, MAPS_HOST_MEMORY = 19, L2_BYTES = 38 };
        enum { UNIFIED_ADDRESSING = 41, MAJOR = 75, MINOR = 76, SHARED_OPT_IN = 97 };
        const char* old_cards = getenv("LAGUNA_EMULATOR_OLD_CARDS");
        bool old = strchr(old_cards ? old_cards : "", '0' + card_of(device).id());
        switch (attribute) {
            case MULTIPROCESSOR_COUNT: *value = MULTIPROCESSORS; break;
            case WATCHDOG: *value = 0; break;
            case INTEGRATED: *value = 0; break;
            case MAPS_HOST_MEMORY: *value = 1; break;
            case L2_BYTES: *value = 6 << 20; break;
            case UNIFIED_ADDRESSING: *value = 1; break;
            case MAJOR: *value = old ? 7 : 8; break;
            case MINOR: *value = old ? 5 : 6; break;
            case SHARED_OPT_IN: *value = MOST_SHARED_BYTES; break;
            default: refuse(INVALID_VALUE, "device attribute %d is not emulated", attribute);
        }
    });
}

EXPORT int cuDevicePrimaryCtxRetain(Card** context, int device) {
    return api([&] { *context = &card_of(device); });
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int device) {
    return api([&] { card_of(device); });
}

EXPORT int cuCtxSetCurrent(Card* context) { return current_context = context, SUCCESS; }

EXPORT int cuMemGetInfo_v2(size_t* free, size_t* total) {
    return api([&] { *free = CARD_BYTES - current_card().bytes, *total = CARD_BYTES; });
}

EXPORT int cuMemAlloc_v2(void** pointer, size_t bytes) {
    return api([&] {
        forbid_while_capturing("cuMemAlloc");
        *pointer = allocate(current_card(), Place::Card, bytes);
    });
}

EXPORT int cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
    return api([&] {
        constexpr unsigned PORTABLE = 1, DEVICE_MAP = 2;
        forbid_while_capturing("cuMemHostAlloc");
        Place place = flags & PORTABLE ? Place::PinnedForAllCards : Place::Pinned;
        *pointer = allocate(current_card(), place, bytes, flags & DEVICE_MAP);
    });
}

EXPORT int cuMemHostGetDevicePointer_v2(void** on_card, void* on_host, unsigned) {
    return api([&] {
        const Allocation* allocation = allocation_at(on_host);
        if (!allocation || !allocation->mapped || !allocation->is_reached_by_kernels_of(current_card()))
            refuse(INVALID_VALUE, "%p is not mapped for this card", on_host);
        *on_card = on_host;
    });
}

EXPORT int cuMemFree_v2(void* pointer) {
    return api([&] { free_memory(pointer, "cuMemFree"); });
}

EXPORT int cuMemFreeHost(void* pointer) {
    return api([&] { free_memory(pointer, "cuMemFreeHost"); });
}

EXPORT int cuMemsetD8Async(void* pointer, unsigned char value, size_t bytes, Stream* stream) {
    return api([&] {
        require_on_card(card_of(stream), pointer, bytes);
        stream->submit(INSTANT, [=] { fill(pointer, value, bytes); });
    });
}

EXPORT int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return api([&] { copy_with_host(stream, to, from, bytes, true); });
}

EXPORT int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return api([&] { copy_with_host(stream, to, from, bytes, false); });
}

EXPORT int cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    return api([&] {
        Card& card = card_of(stream);
        auto check = [=, &card] { require_on_card(card, to, bytes), require_on_card(card, from, bytes); };
        check();
        if (to < from + bytes && from < to + bytes) refuse(INVALID_VALUE, "a copy overlaps itself");
        stream->submit(INSTANT, [=] { check(), memcpy(to, from, bytes); });
    });
}

EXPORT int cuStreamCreate(Stream** stream, unsigned) {
    return api([&] { *stream = new Stream{.card = &current_card()}; });
}

EXPORT int cuStreamDestroy_v2(Stream* stream) {
    return api([&] {
        stream->forbid_in_capture("cuStreamDestroy");
        delete stream;
    });
}

EXPORT int cuStreamQuery(Stream* stream) {
    return api([&] {
        stream->forbid_in_capture("cuStreamQuery");
        query(*stream->card, stream->last);
    });
}

EXPORT int cuStreamSynchronize(Stream* stream) {
    return api([&] {
        stream->forbid_in_capture("cuStreamSynchronize");
        forbid_while_capturing("cuStreamSynchronize");
        block_on(*stream->card, stream->last, "cuStreamSynchronize");
    });
}

EXPORT int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    return api([&] { event->hold_back(*stream); });
}

EXPORT int cuEventCreate(Event** event, unsigned flags) {
    constexpr unsigned DISABLE_TIMING = 2;
    return api([&] { *event = new Event{.card = &current_card(), .timed = !(flags & DISABLE_TIMING)}; });
}

EXPORT int cuEventDestroy_v2(Event* event) {
    return api([&] { delete event; });
}

EXPORT int cuEventRecord(Event* event, Stream* stream) {
    return api([&] { card_of(stream), event->record(*stream); });
}

EXPORT int cuEventQuery(Event* event) {
    return api([&] {
        const Tasks& tasks = tasks_of(*event, "cuEventQuery");
        event->card->check();
        // Work is done while the host asks for it. A real card is seldom done at the first asking.
        bool first = !std::exchange(event->queried, true);
        if (first && !tasks.empty() && !tasks.back()->done) throw NOT_READY;
        query(*event->card, tasks);
    });
}

EXPORT int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    return api([&] {
        for (Event* event : {start, end}) {
            if (!event->timed || !event->milliseconds || event->card != start->card)
                refuse(INVALID_HANDLE, "the events are untimed, unrecorded or of two cards");
            if (!tasks_of(*event, "cuEventElapsedTime")[0]->done) throw NOT_READY;
        }
        *milliseconds = *end->milliseconds - *start->milliseconds;
    });
}

EXPORT int cuStreamBeginCapture_v2(Stream* stream, int mode) {
    constexpr int RELAXED = 2;
    return api([&] { card_of(stream), stream->begin_capture(mode == RELAXED); });
}

EXPORT int cuStreamEndCapture(Stream* stream, Graph** graph) {
    return api([&] { *graph = nullptr, *graph = new Graph(stream->end_capture()); });
}

EXPORT int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
    return api([&] { current_card(), *executable = new Graph(*graph); });
}

EXPORT int cuGraphLaunch(Graph* executable, Stream* stream) {
    return api([&] { card_of(stream), stream->launch(*executable); });
}

EXPORT int cuGraphDestroy(Graph* graph) {
    return api([&] { delete graph; });
}

EXPORT int cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }
