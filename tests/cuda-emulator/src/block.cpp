#include "block.h"

#include <setjmp.h>
#include <signal.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "memory.h"
#include "random.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the System V callee-saved registers on this stack, and goes on with another.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);
asm(R"(
    .pushsection .text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace emulated {

unsigned char* dynamic_shared;

constexpr unsigned MOST_THREADS = 1024;
// Not a power of two, so that the tops of the stacks fall into different cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 448;
constexpr size_t SHARED_WINDOW = 128 << 10;

struct Copy {
    void* to;
    const void* from;
    unsigned bytes, source_bytes, group;
};

struct Thread {
    // Null until it has been suspended.
    void* stack;
    uint3 index;
    std::vector<Copy> copies;
    unsigned committed_groups;
};

struct Watched {
    const volatile unsigned* word;
    unsigned value;
};

using LaneOrder = std::array<unsigned char, 32>;

// The sets of lanes are bit masks.
struct Warp {
    unsigned live, runnable, converging, napping;
    // The lanes take their turns in this order, round and round.
    const LaneOrder* order;
    unsigned turn;
    unsigned masks[32];
    WarpOperation operations[32];
    void* operands[32];
    // What it has loaded at system scope since it last woke.
    std::vector<Watched> watched;
};

struct Block {
    const Launch* launch;
    uint3 index, shape;
    unsigned warp_count, votes, last_votes;
    unsigned char* stacks = map_guarded(MOST_THREADS * STACK_BYTES, false);
    // While it naps: its dynamic shared memory, then its static.
    std::vector<char> kept_shared;
    bool begun;
    Warp warps[MOST_THREADS / 32];
    Thread threads[MOST_THREADS];
};

namespace {

// The last to be used comes first, so kernels that never nap all run on the same stacks.
auto& spare_blocks = *new std::vector<Block*>;

// Of the block that is running.
Block* running;
Thread* threads;
Warp* warps;
const Entry* kernel;
unsigned current, dynamic_bytes;
void* host_stack;

sigjmp_buf on_fault;
char fault_text[512];
thread_local bool in_kernel;
struct sigaction outer_handler;

// Shuffling anew after each warp-wide instruction would cost more than the instruction.
const auto LANE_ORDERS = [] {
    std::array<LaneOrder, 64> orders;
    for (LaneOrder& order : orders) std::iota(order.begin(), order.end(), 0), shuffle_items(order.data(), 32);
    return orders;
}();

void release_lanes(Warp& warp, unsigned lanes) {
    warp.runnable |= lanes, warp.order = &LANE_ORDERS[random_below(LANE_ORDERS.size())];
}

int next_lane_of(unsigned index) {
    Warp& warp = warps[index];
    for (;;)
        if (unsigned lane = (*warp.order)[warp.turn++ % 32]; warp.runnable >> lane & 1) return index * 32 + lane;
}

// Gives -1 if the block has ended or naps.
int thread_of_any_warp() {
    unsigned ready[MOST_THREADS / 32], count = 0, napping = 0;
    for (unsigned index = 0; index < running->warp_count; index++) {
        if (warps[index].runnable) ready[count++] = index;
        napping |= warps[index].napping;
    }
    if (!count && !napping) {
        // Every thread that is left is at the block's barrier.
        running->last_votes = running->votes, running->votes = 0;
        for (unsigned index = 0; index < running->warp_count; index++)
            if (warps[index].live) release_lanes(warps[index], warps[index].live), ready[count++] = index;
    }
    return count ? next_lane_of(ready[random_below(count)]) : -1;
}

// A warp runs until it can go no further, so that a missing barrier shows.
int next_thread() {
    const Warp& warp = warps[current / 32];
    if (warp.runnable) return next_lane_of(current / 32);
    if (warp.converging && !warp.napping) fault("lanes wait for others of their warp that never come");
    return thread_of_any_warp();
}

void run_threads();

void* new_stack(unsigned thread) {
    // Six registers and a return address, and the stack then aligned as after a call.
    void** top = reinterpret_cast<void**>(running->stacks + (thread + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(run_threads);
    return top - 8;
}

void enter(unsigned thread, void** from) {
    current = thread, threadIdx = threads[thread].index;
    switch_stack(from, threads[thread].stack ? threads[thread].stack : new_stack(thread));
}

void switch_to(int next) {
    void** own = &threads[current].stack;
    if (next < 0) return switch_stack(own, host_stack);
    if (next != int(current)) enter(next, own);
}

void suspend() {
    warps[current / 32].runnable &= ~(1u << current % 32);
    switch_to(next_thread());
}

bool complete_if_all_came(Warp& warp, unsigned lane) {
    unsigned lanes = warp.masks[lane] & warp.live;
    if ((warp.converging & lanes) != lanes) return false;
    unsigned other_masks = 0, other_operations = 0;
    void* operands[32];
    for (unsigned other = 0; other < 32; other++) {
        unsigned present = lanes >> other & 1;
        other_masks |= present & (warp.masks[other] != warp.masks[lane]);
        other_operations |= present & (warp.operations[other] != warp.operations[lane]);
        operands[other] = present ? warp.operands[other] : nullptr;
    }
    if (other_masks) return false;
    if (other_operations) fault("lanes of one warp meet in different instructions");
    warp.operations[lane](operands);
    warp.converging &= ~lanes, release_lanes(warp, lanes);
    return true;
}

// A thread that ends leaves its stack to one that has not begun, which saves two switches.
void run_threads() {
    for (;;) {
        kernel->call(running->launch->arguments.data());
        // A copy that nobody waits for still reads its source.
        if (!threads[current].copies.empty()) commit_copies(), wait_for_copies(0);
        Warp& warp = warps[current / 32];
        warp.live &= ~(1u << current % 32), warp.runnable &= warp.live;
        for (unsigned lane = 0; warp.converging && lane < 32; lane++)
            if (warp.converging >> lane & 1) complete_if_all_came(warp, lane);
        int next = next_thread();
        if (next < 0 || threads[next].stack) return switch_to(next);
        current = next, threadIdx = threads[next].index;
    }
}

void on_segmentation_fault(int, siginfo_t* info, void*) {
    if (in_kernel) fault("an access out of bounds, %s", describe_address(info->si_addr).c_str());
    // The host's own fault happens again, for whoever handled it before.
    sigaction(SIGSEGV, &outer_handler, nullptr);
}

int handle_segmentation_faults() {
    struct sigaction action = {};
    action.sa_sigaction = on_segmentation_fault;
    // The handler jumps out, and restoring the signal mask would take a system call for each block.
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    return sigaction(SIGSEGV, &action, &outer_handler);
}

bool lies_in(const void* pointer, size_t bytes, const void* begin, size_t size) {
    size_t offset = static_cast<const char*>(pointer) - static_cast<const char*>(begin);
    return offset <= size && bytes <= size - offset;
}

size_t static_bytes() { return kernel->shared_end - kernel->shared_begin; }

void restore_shared(const Block& block) {
    if (!block.begun) {
        memset(dynamic_shared, POISON, dynamic_bytes), memset(kernel->shared_begin, POISON, static_bytes());
        return;
    }
    std::copy_n(block.kept_shared.begin(), dynamic_bytes, dynamic_shared);
    std::copy_n(block.kept_shared.begin() + dynamic_bytes, static_bytes(), kernel->shared_begin);
}

void keep_shared(Block& block) {
    block.kept_shared.assign(dynamic_shared, dynamic_shared + dynamic_bytes);
    block.kept_shared.insert(block.kept_shared.end(), kernel->shared_begin, kernel->shared_end);
}

}  // namespace

Block* new_block(const Launch& launch, uint3 index) {
    if (spare_blocks.empty()) spare_blocks.push_back(new Block());
    Block* block = spare_blocks.back();
    spare_blocks.pop_back();
    uint3 shape = launch.block;
    unsigned count = shape.x * shape.y * shape.z;
    if (memcmp(&shape, &block->shape, sizeof shape))
        for (unsigned id = 0; id < count; id++)
            block->threads[id].index = {id % shape.x, id / shape.x % shape.y, id / shape.x / shape.y};
    block->launch = &launch, block->index = index, block->shape = shape;
    block->warp_count = (count + 31) / 32, block->votes = 0, block->begun = false;
    for (unsigned first = 0; first < count; first += 32) {
        Warp& warp = block->warps[first / 32];
        warp.live = count - first >= 32 ? ~0u : (1u << (count - first)) - 1;
        warp.runnable = warp.converging = warp.napping = 0, warp.watched.clear();
        release_lanes(warp, warp.live);
    }
    for (Thread* thread = block->threads; thread < block->threads + count; thread++)
        thread->stack = nullptr, thread->copies.clear(), thread->committed_groups = 0;
    return block;
}

void recycle(Block* block) { spare_blocks.push_back(block); }

bool run_block(Block& block) {
    [[maybe_unused]] static int handling = handle_segmentation_faults();
    static unsigned char* shared_end = map_guarded(SHARED_WINDOW, true) + SHARED_WINDOW;
    const Launch& launch = *block.launch;
    running = &block, threads = block.threads, warps = block.warps, kernel = launch.entry;
    gridDim = launch.grid, blockDim = launch.block, blockIdx = block.index;
    dynamic_bytes = launch.shared_bytes, dynamic_shared = shared_end - (dynamic_bytes + 15) / 16 * 16;
    restore_shared(block), block.begun = true;
    if (sigsetjmp(on_fault, false)) {
        in_kernel = false;
        return running_card().fail(ILLEGAL_ADDRESS, fault_text), true;
    }
    in_kernel = true;
    enter(thread_of_any_warp(), &host_stack);
    in_kernel = false;
    if (std::none_of(warps, warps + block.warp_count, [](const Warp& warp) { return warp.live; })) return true;
    return keep_shared(block), false;
}

bool wake(Block& block, bool all) {
    auto changed = [](const Watched& watched) { return *watched.word != watched.value; };
    bool awake = false;
    for (Warp* warp = block.warps; warp < block.warps + block.warp_count; warp++) {
        if (all || (warp->napping && std::any_of(warp->watched.rbegin(), warp->watched.rend(), changed)))
            release_lanes(*warp, warp->napping), warp->napping = 0, warp->watched.clear();
        awake |= warp->runnable != 0;
    }
    return awake;
}

Card& running_card() { return *running->launch->card; }

void fault(const char* format, ...) {
    int used = snprintf(fault_text, sizeof fault_text, "%.100s, block (%u, %u, %u), thread %u: ",
                        kernel->name, blockIdx.x, blockIdx.y, blockIdx.z, current);
    va_list values;
    va_start(values, format);
    vsnprintf(fault_text + used, sizeof fault_text - used, format, values);
    va_end(values);
    siglongjmp(on_fault, 1);
}

void converge(unsigned mask, WarpOperation operation, void* operands) {
    Warp& warp = warps[current / 32];
    unsigned lane = current % 32;
    if (!(mask >> lane & 1)) fault("a lane is not in its own mask %08x", mask);
    warp.masks[lane] = mask, warp.operations[lane] = operation, warp.operands[lane] = operands;
    warp.converging |= 1u << lane;
    if (mask & warp.live & ~warp.converging || !complete_if_all_came(warp, lane)) suspend();
}

unsigned sync_block(bool predicate) {
    running->votes += predicate;
    suspend();
    return running->last_votes;
}

void nap() {
    warps[current / 32].napping |= 1u << current % 32;
    suspend();
}

void watch(const unsigned* word, unsigned value) { warps[current / 32].watched.push_back({word, value}); }

void require_whole_warp(void* const* lanes, const char* instruction) {
    for (unsigned lane = 0; lane < 32; lane++)
        if (!lanes[lane]) fault("lane %u takes no part in %s", lane, instruction);
}

void require_shared(const void* pointer, unsigned bytes, const char* instruction) {
    if (!lies_in(pointer, bytes, dynamic_shared, dynamic_bytes) &&
        !lies_in(pointer, bytes, kernel->shared_begin, static_bytes()))
        fault("%s is out of bounds of shared memory", instruction);
    if (reinterpret_cast<size_t>(pointer) % bytes)
        fault("a misaligned %u-byte access by %s", bytes, instruction);
}

void copy_async(void* shared, const void* global, unsigned bytes, unsigned source_bytes) {
    require_shared(shared, bytes, "cp.async");
    if (reinterpret_cast<size_t>(global) % bytes) fault("a misaligned %u-byte access by cp.async", bytes);
    if (source_bytes > bytes) fault("cp.async reads more than it writes");
    // Hardware may write at any time from now, so neither the old value nor the new can be relied on.
    memset(shared, POISON, bytes);
    Thread& thread = threads[current];
    thread.copies.push_back({shared, global, bytes, source_bytes, thread.committed_groups});
}

void commit_copies() { threads[current].committed_groups++; }

void wait_for_copies(unsigned pending_groups) {
    Thread& thread = threads[current];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group + pending_groups < thread.committed_groups; ++copy) {
        memcpy(copy->to, copy->from, copy->source_bytes);
        memset(static_cast<char*>(copy->to) + copy->source_bytes, 0, copy->bytes - copy->source_bytes);
    }
    thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace emulated
