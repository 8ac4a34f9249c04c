#include "cards.h"

#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace emulated {

Card cards[CARDS];
thread_local Card* current_context;
std::mutex api_lock;

int Card::id() const { return this - cards; }

void Card::check() const {
    if (failure) throw failure;
}

void Card::count_kernel() {
    static const char* wanted = getenv("LAGUNA_EMULATOR_FAIL");
    static const char* trigger = getenv("LAGUNA_EMULATOR_FAIL_TRIGGER");
    static size_t counted = 0;
    static const char* stalling = getenv("LAGUNA_EMULATOR_STALL");
    kernels++;
    if (stalling && atoi(stalling) == id() && (!trigger || access(trigger, F_OK) == 0)) stalled = true;
    if (!wanted) return;
    int card;
    size_t launches;
    if (sscanf(wanted, "%d:%zu", &card, &launches) != 2)
        return fail(LAUNCH_FAILED, "LAGUNA_EMULATOR_FAIL is not CARD:LAUNCHES");
    if (card == id() && (!trigger || access(trigger, F_OK) == 0) && counted++ == launches)
        fail(LAUNCH_FAILED, "LAGUNA_EMULATOR_FAIL asked for it");
}

void Card::fail(Status status, const std::string& cause) {
    fprintf(stderr, "emulated CUDA: card %d has failed: %s\n", id(), cause.c_str());
    failure = status;
}

void refuse(Status status, const char* format, ...) {
    char text[512];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    fprintf(stderr, "emulated CUDA: refused: %s\n", text);
    throw status;
}

Card& current_card() {
    if (!current_context) refuse(INVALID_CONTEXT, "this thread has no context");
    current_context->check();
    return *current_context;
}

bool variable_is(const char* name, const char* value) {
    const char* set = getenv(name);
    return set && !strcmp(set, value);
}

void write_report() {
    static const char* path = getenv("LAGUNA_EMULATOR_REPORT");
    FILE* file = path ? fopen(path, "w") : nullptr;
    if (!file) return;
    for (const Card& card : cards) {
        fputc(card.id() ? ',' : '[', file);
        char before = '{';
#define REPORT(count) fprintf(file, "%c\"" #count "\": %zu", std::exchange(before, ','), card.count)
        REPORT(bytes), REPORT(pinned_bytes), REPORT(allocations), REPORT(kernels), REPORT(graph_launches), REPORT(nccl_calls);
        REPORT(link_bytes_read), REPORT(link_bytes_written), REPORT(link_polls);
        REPORT(uploaded_bytes), REPORT(downloaded_bytes), REPORT(prefetches), REPORT(mma);
        REPORT(work), REPORT(longest_path);
#undef REPORT
        fputs("}\n", file);
    }
    fputs("]\n", file);
    fclose(file);
}

}  // namespace emulated
