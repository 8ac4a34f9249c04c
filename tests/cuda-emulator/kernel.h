// Comes before a kernel's source when g++ compiles it: CUDA's built-ins, and a twin of each wrapper
// in cuda-backend/src/kernels/cu/ptx.cu. It includes no system header, which would slow every compilation.
#pragma once

#include "runtime.h"

#define LAGUNA_EMULATED

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __constant__ const
// One block runs at a time, and the emulator keeps a copy for one that naps.
#define __shared__ static
// Not among the zero-initialised data, which is shared memory and is poisoned for each block.
#define MODULE_VARIABLE static __attribute__((section("module_variables")))

// Vector types.

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// Barriers and atomics. A thread is only ever interrupted at a barrier, a warp-wide instruction or a nap.

inline void __syncthreads() { emulated::sync_block(false); }
inline int __syncthreads_or(int predicate) { return emulated::sync_block(predicate) != 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulated::ballot(mask, false); }
inline void __threadfence() {}
inline unsigned __ballot_sync(unsigned mask, int predicate) { return emulated::ballot(mask, predicate); }
inline int __any_sync(unsigned mask, int predicate) { return emulated::ballot(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return emulated::ballot(mask, !predicate) == 0; }
inline unsigned __match_any_sync(unsigned mask, unsigned value) { return emulated::match_any(mask, value); }

inline unsigned atomicExch(unsigned* at, unsigned value) {
    unsigned old = *at;
    return *at = value, old;
}
inline unsigned atomicAdd(unsigned* at, unsigned value) { return atomicExch(at, *at + value); }
inline unsigned atomicOr(unsigned* at, unsigned value) { return atomicExch(at, *at | value); }
inline unsigned atomicMax(unsigned* at, unsigned value) { return atomicExch(at, *at > value ? *at : value); }
inline unsigned atomicMin(unsigned* at, unsigned value) { return atomicExch(at, *at < value ? *at : value); }

// Bits and mathematics.

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

template <class A, class B> inline auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> inline auto max(A a, B b) { return a > b ? a : b; }

#pragma GCC visibility push(default)
extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), tanhf(float);
float sqrtf(float), fabsf(float), floorf(float), rintf(float), copysignf(float, float);
float fmaf(float, float, float);
}
#pragma GCC visibility pop

inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
inline bool isnan(float value) { return value != value; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
#define __expf expf
#define __logf logf

// The twins of ptx.cu.

inline void mma_bf16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulated::multiply_fragments(emulated::Operands::Bf16, d, a, b0, b1);
}

inline void mma_f16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    emulated::multiply_fragments(emulated::Operands::F16, d, a, b0, b1);
}

inline void load_matrices(unsigned (&out)[4], const void* row) { emulated::load_matrices(out, 4, row, false); }

inline void load_matrices_transposed(unsigned (&out)[4], const void* row) {
    emulated::load_matrices(out, 4, row, true);
}

inline unsigned transpose_matrix(unsigned pair) {
    unsigned row = threadIdx.x % 32 / 4, source = threadIdx.x % 4 * 8 + row / 2, shift = row % 2 * 16;
    unsigned first = emulated::shuffle(~0u, pair, source), second = emulated::shuffle(~0u, pair, source + 4);
    return (first >> shift & 0xffff) | second >> shift << 16;
}

inline void copy_async16(void* shared, const void* global, bool present) {
    emulated::copy_async(shared, global, 16, present ? 16 : 0);
}

inline void copy_async4(void* shared, const void* global) { emulated::copy_async(shared, global, 4, 4); }
inline void copy_streamed16(void* shared, const void* global) { copy_async16(shared, global, true); }
inline unsigned load_streamed4(const void* global) { return *(const unsigned*)global; }
inline void prefetch(const void* global) { emulated::prefetch(global); }
inline unsigned load_in_turn4(const void* global) { return *(const unsigned*)global; }
inline void copy_commit() { emulated::commit_copies(); }
template <int PENDING> inline void copy_wait() { emulated::wait_for_copies(PENDING); }

inline unsigned shuffle(unsigned value, unsigned lane) { return emulated::shuffle(~0u, value, lane); }
inline unsigned shuffle_xor(unsigned value, unsigned mask) { return shuffle(value, threadIdx.x ^ mask); }
inline unsigned warp_max(unsigned value) { return emulated::reduce_max(~0u, value); }
inline bool warp_any(bool predicate) { return emulated::ballot(~0u, predicate) != 0; }

inline uint4 load16(const void* at) { return *(const uint4*)at; }
inline uint2 load8(const void* at) { return *(const uint2*)at; }
inline unsigned load4(const void* at) { return *(const unsigned*)at; }
inline void store16(void* at, uint4 value) { *(uint4*)at = value; }
inline void store8(void* at, uint2 value) { *(uint2*)at = value; }
inline void store4(void* at, unsigned value) { *(unsigned*)at = value; }

inline uint4 load16_system(const void* at) {
    uint4 value;
    return emulated::load_system(&value.x, at, 4), value;
}

inline unsigned load4_system(const void* at) {
    unsigned value;
    return emulated::load_system(&value, at, 1), value;
}

inline void store16_system(void* at, uint4 value) { emulated::store_system(at, &value.x, 4); }
inline void store4_system(void* at, unsigned value) { emulated::store_system(at, &value, 1); }
inline void nap() { emulated::nap(); }
inline unsigned long long nanoseconds() { return emulated::nanoseconds(); }

inline unsigned pack_bf16(float first, float second) { return emulated::pack_bf16(first, second); }

inline unsigned pack_f16(float first, float second) {
    return emulated::float_to_f16(first) | unsigned(emulated::float_to_f16(second)) << 16;
}

inline float widen_f16(unsigned bits) { return emulated::f16_to_float(bits); }
inline unsigned subtract_bf16x2(unsigned a, unsigned b) { return emulated::subtract_bf16x2(a, b); }
inline unsigned multiply_bf16x2(unsigned a, unsigned b) { return emulated::multiply_bf16x2(a, b); }

inline unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
    return pack_f16(fmaf(widen_f16(a), widen_f16(b), widen_f16(c)), fmaf(widen_f16(a >> 16), widen_f16(b >> 16), widen_f16(c >> 16)));
}

inline unsigned permute_bytes(unsigned a, unsigned b, unsigned selector) {
    return emulated::permute_bytes(a, b, selector);
}

inline unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flips) { return (bits & mask) ^ flips; }
inline const unsigned char* as_computed(const unsigned char* pointer) { return pointer; }
inline float mul(float a, float b) { return a * b; }
inline float power_of_two(float exponent) { return exponent < -126.0f ? 0.0f : exp2f(exponent); }
inline float divide(float a, float b) { return a * (1.0f / b); }
inline unsigned char* dynamic_shared() { return emulated::dynamic_shared; }

// How the emulator calls the kernel.

extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
extern "C" __attribute__((visibility("hidden"))) char __start_module_variables[], __stop_module_variables[];

namespace emulated {

// The linker marks the ends of a section only if it exists.
MODULE_VARIABLE __attribute__((used)) unsigned first_variable;

template <class T> constexpr bool IS_POINTER = false;
template <class T> constexpr bool IS_POINTER<T*> = true;

template <class T> inline T parameter(const unsigned long long* argument) {
    static_assert(sizeof(T) <= sizeof *argument);
    return *(const T*)argument;
}

template <auto KERNEL> struct Signature;
template <class... Parameters, void (*KERNEL)(Parameters...)> struct Signature<KERNEL> {
    static constexpr int COUNT = sizeof...(Parameters);
    static constexpr unsigned char BYTES[] = {sizeof(Parameters)..., 0};
    static constexpr bool POINTERS[] = {IS_POINTER<Parameters>..., false};

    template <int... INDEX> struct Indexed {
        static void call(const unsigned long long* arguments) { KERNEL(parameter<Parameters>(arguments + INDEX)...); }
    };
    template <int N> using UpTo = Indexed<__integer_pack(N)...>;

    static constexpr Entry entry(const char* name) {
        return {name, UpTo<COUNT>::call, COUNT, BYTES, POINTERS, __bss_start, _end,
                __start_module_variables, __stop_module_variables};
    }
};

}  // namespace emulated

#define EMULATED_ENTRY(kernel)                                                              \
    extern "C" __attribute__((visibility("default"))) const emulated::Entry emulated_entry = \
        emulated::Signature<kernel>::entry(#kernel);
