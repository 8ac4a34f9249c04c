// What a compiled kernel and the emulator know of each other.
// It includes nothing, since every kernel's compilation pays for it.
#pragma once

#pragma GCC visibility push(default)

struct uint3 {
    unsigned x, y, z;
};

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulated {

// Each compiled kernel exports one, as `emulated_entry`.
struct Entry {
    const char* name;
    void (*call)(const unsigned long long* arguments);
    int parameters;
    const unsigned char* parameter_bytes;
    const bool* is_pointer;
    // Its `__shared__` variables are the only zero-initialised data that it has.
    char *shared_begin, *shared_end;
    char *variables_begin, *variables_end;
};

// Stops the kernel and fails its card, as a trap does.
[[noreturn]] void fault(const char* format, ...);

extern unsigned char* dynamic_shared;

// Gives the number of threads whose `predicate` holds.
unsigned sync_block(bool predicate);
unsigned shuffle(unsigned mask, unsigned value, unsigned source_lane);
unsigned ballot(unsigned mask, bool predicate);
unsigned reduce_max(unsigned mask, unsigned value);
unsigned match_any(unsigned mask, unsigned value);

// Copies `source_bytes`, then zeros up to `bytes`, when its group is waited for.
void copy_async(void* shared, const void* global, unsigned bytes, unsigned source_bytes);
void commit_copies();
void wait_for_copies(unsigned pending_groups);

void prefetch(const void* global);

// Of one word or of four, which are aligned.
void load_system(unsigned* words, const void* at, unsigned count);
void store_system(void* at, const unsigned* words, unsigned count);
// Lets other warps, blocks, kernels and cards run.
void nap();
unsigned long long nanoseconds();

// ldmatrix of `count` 8x8 matrices of 16-bit elements.
void load_matrices(unsigned* fragments, int count, const void* row, bool transposed);

enum class Operands { Bf16, F16 };
// mma.sync.m16n8k16.row.col, accumulating into `c` in f32.
void multiply_fragments(Operands type, float* c, const unsigned* a, unsigned b0, unsigned b1);

float f16_to_float(unsigned short bits);
unsigned short float_to_f16(float value);
unsigned pack_bf16(float low, float high);
unsigned subtract_bf16x2(unsigned a, unsigned b);
unsigned multiply_bf16x2(unsigned a, unsigned b);
unsigned permute_bytes(unsigned a, unsigned b, unsigned selector);

}  // namespace emulated

#pragma GCC visibility pop
