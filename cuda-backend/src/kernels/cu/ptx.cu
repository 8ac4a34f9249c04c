// All inline PTX and hardware intrinsics, for sm_80 and later. The emulator of the tests defines
// LAGUNA_EMULATED and has its own version of each function.
#ifndef LAGUNA_EMULATED

// Declares a variable in global memory, which is zero when its module is loaded.
#define MODULE_VARIABLE __device__

// d += a b, for a of 16 x 16 and b of 16 x 8. With g = lane / 4 and t = lane % 4, a lane holds:
//   a[i]: row g + 8 (i % 2), columns 2t + 8 (i / 2) and the next (in the high half)
//   b0, b1: column g, rows 2t and the next; rows 2t + 8 and the next
//   d[i]: row g + 8 (i / 2), column 2t + i % 2
__device__ __forceinline__ void mma_bf16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_f16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}

// Four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8i + r names row r of matrix i
// (16 aligned bytes). out[i] is row g, columns 2t and 2t + 1 of matrix i.
__device__ __forceinline__ void load_matrices(unsigned (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(shared_address(row)) : "memory");
}

// The same, but out[i] is column g, rows 2t and 2t + 1.
__device__ __forceinline__ void load_matrices_transposed(unsigned (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(shared_address(row)) : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit elements, of which a lane has row g, columns 2t and 2t + 1.
__device__ __forceinline__ unsigned transpose_matrix(unsigned pair) {
    unsigned transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
    return transposed;
}

// Starts a copy of 16 aligned bytes, past L1. Unless `present`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async16(void* shared, const void* global, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
        :: "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(present ? 16 : 0) : "memory");
}

// Starts a copy of 4 aligned bytes.
__device__ __forceinline__ void copy_async4(void* shared, const void* global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
        :: "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)) : "memory");
}

// The same two for data that is read once, which L2 is to give up first. The second is a plain load,
// through L1. For sm_90 and later, ptxas before 13.4 can turn this hint into an illegal instruction.
#if __CUDA_ARCH__ < 900
__device__ __forceinline__ unsigned long long evict_first() {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ __forceinline__ void copy_streamed16(void* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;"
        :: "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "l"(evict_first()) : "memory");
}

__device__ __forceinline__ unsigned load_streamed4(const void* global) {
    unsigned word;
    asm volatile("ld.global.nc.L2::cache_hint.L2::128B.b32 %0, [%1], %2;" : "=r"(word) : "l"(__cvta_generic_to_global(global)), "l"(evict_first()));
    return word;
}
#else
__device__ __forceinline__ void copy_streamed16(void* shared, const void* global) { copy_async16(shared, global, true); }
__device__ __forceinline__ unsigned load_streamed4(const void* global) { return *(const unsigned*)global; }
#endif

// A load that stays behind the copies before it, so that they do not wait for it.
__device__ __forceinline__ unsigned load_in_turn4(const void* global) {
    unsigned word;
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(__cvta_generic_to_global(global)) : "memory");
    return word;
}

// Asks for a line to be brought into L2.
__device__ __forceinline__ void prefetch(const void* global) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(global)));
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest PENDING of this thread's groups.
template <int PENDING> __device__ __forceinline__ void copy_wait() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Every lane of the warp must take part in these four.
__device__ __forceinline__ unsigned shuffle(unsigned value, unsigned lane) { return __shfl_sync(~0u, value, lane); }
__device__ __forceinline__ unsigned shuffle_xor(unsigned value, unsigned mask) { return __shfl_xor_sync(~0u, value, mask); }
__device__ __forceinline__ unsigned warp_max(unsigned value) { return __reduce_max_sync(~0u, value); }
__device__ __forceinline__ bool warp_any(bool predicate) { return __any_sync(~0u, predicate); }

// Aligned accesses, to global or to shared memory.
__device__ __forceinline__ uint4 load16(const void* at) { return *(const uint4*)at; }
__device__ __forceinline__ uint2 load8(const void* at) { return *(const uint2*)at; }
__device__ __forceinline__ unsigned load4(const void* at) { return *(const unsigned*)at; }
__device__ __forceinline__ void store16(void* at, uint4 value) { *(uint4*)at = value; }
__device__ __forceinline__ void store8(void* at, uint2 value) { *(uint2*)at = value; }
__device__ __forceinline__ void store4(void* at, unsigned value) { *(unsigned*)at = value; }

// Aligned accesses that the host and other cards see while the kernel runs. Each word is indivisible,
// but words may arrive in any order, even those of one access.
__device__ __forceinline__ uint4 load16_system(const void* at) {
    uint4 value;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w) : "l"(__cvta_generic_to_global(at)) : "memory");
    return value;
}

__device__ __forceinline__ unsigned load4_system(const void* at) {
    unsigned value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(__cvta_generic_to_global(at)) : "memory");
    return value;
}

__device__ __forceinline__ void store16_system(void* at, uint4 value) {
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};"
        :: "l"(__cvta_generic_to_global(at)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
}

__device__ __forceinline__ void store4_system(void* at, unsigned value) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" :: "l"(__cvta_generic_to_global(at)), "r"(value) : "memory");
}

// A pause between two polls, of at most 200 ns.
__device__ __forceinline__ void nap() { __nanosleep(100); }

// The card's clock, which may tick only once a microsecond.
__device__ __forceinline__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Two floats rounded to nearest even, the first in the low half.
__device__ __forceinline__ unsigned pack_bf16(float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

__device__ __forceinline__ unsigned pack_f16(float first, float second) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// The f16 in the low half of `bits`.
__device__ __forceinline__ float widen_f16(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

// a - b, in each half.
__device__ __forceinline__ unsigned subtract_bf16x2(unsigned a, unsigned b) {
    unsigned difference;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(0xbf80bf80u), "r"(a));
    return difference;
}

// a b, in each half. Subnormals are kept.
__device__ __forceinline__ unsigned multiply_bf16x2(unsigned a, unsigned b) {
    unsigned product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
    return product;
}

// a b + c, in each half.
__device__ __forceinline__ unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
    unsigned result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Byte i of the result is the byte that nibble i of `selector` names: 0 to 3 of a, 4 to 7 of b.
__device__ __forceinline__ unsigned permute_bytes(unsigned a, unsigned b, unsigned selector) {
    return __byte_perm(a, b, selector);
}

// (bits & mask) ^ flips in one instruction, where the compiler takes two if both are constants.
__device__ __forceinline__ unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flips) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
    return result;
}

// Hides how a pointer was made, so that the compiler does not add its parts up again at each use.
__device__ __forceinline__ const unsigned char* as_computed(const unsigned char* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

// A product that is never contracted with a sum, so that it rounds alike in every kernel.
__device__ __forceinline__ float mul(float a, float b) { return __fmul_rn(a, b); }

// Within two units in the last place. Exactly 1 for 0, and 0 where the result would be subnormal.
__device__ __forceinline__ float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// Within two units in the last place, for a divisor under 2^126.
__device__ __forceinline__ float divide(float a, float b) { return __fdividef(a, b); }

// The block's dynamic shared memory, aligned to 16 bytes.
__device__ __forceinline__ unsigned char* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

#endif
