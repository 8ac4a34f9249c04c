// mma.sync.m16n8k16 with the arithmetic of sm_80 to sm_89, as Microsoft's MMA-Sim describes it.
//
// The accumulator takes in eight products at a time. A product's exponent is the sum of its factors'.
// Each of the nine terms is cut 24 bits below the largest exponent, and their exact sum toward zero.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "block.h"

namespace emulated {
namespace {

// g++ takes comparisons of vectors apart unless the processor has their width.
#if defined(__AVX512F__)
constexpr unsigned WIDTH = 16;
#elif defined(__AVX2__)
constexpr unsigned WIDTH = 8;
#else
constexpr unsigned WIDTH = 4;
#endif
using Floats = float __attribute__((vector_size(4 * WIDTH), may_alias));
using Ints = int __attribute__((vector_size(4 * WIDTH), may_alias));

constexpr int KEPT_BITS = 24, QUIET_NAN = 0x7fffffff;
// These make the largest exponent of a sum say what kind of sum it is.
constexpr int ZERO_EXPONENT = -400, INFINITE_EXPONENT = 2000, NAN_EXPONENT = 100000;
// Below these it has only zeros, and above them a NaN.
constexpr int LEAST_OF_A_NUMBER = -252, MOST_OF_A_NUMBER = 2 * INFINITE_EXPONENT;
// Between these, f32 holds every term that counts and the factors that scale them.
constexpr int LEAST_USUAL = -100, MOST_USUAL = 120;

struct Product {
    float* c;
    const unsigned* a;
    unsigned b[2];
};

// By k, then by row of A or column of B.
template <unsigned N>
struct Factors {
    alignas(64) float values[16][N];
    alignas(64) int exponents[16][N];
};

Floats& floats_at(float* at) { return *reinterpret_cast<Floats*>(at); }
Ints& ints_at(int* at) { return *reinterpret_cast<Ints*>(at); }
Ints larger(Ints a, Ints b) { return a > b ? a : b; }
Ints all(int value) { return Ints{} + value; }
Ints magnitude(Ints a) { return a < 0 ? -a : a; }
Floats power_of_two(Ints exponent) { return Floats((exponent + 127) << 23); }

// A subnormal has the `least` exponent of its type.
Ints exponents_of(Floats values, int least) {
    Ints bits = Ints(values) & 0x7fffffff;
    Ints exponents = bits == 0 ? all(ZERO_EXPONENT) : larger((bits >> 23) - 127, all(least));
    exponents = bits == 0x7f800000 ? all(INFINITE_EXPONENT) : exponents;
    return bits > 0x7f800000 ? all(NAN_EXPONENT) : exponents;
}

template <Operands TYPE, unsigned N>
void widen(const unsigned (&pairs)[8][N], Factors<N>& factors) {
    constexpr bool HALF = TYPE == Operands::F16;
    for (unsigned k = 0; k < 8; k++)
        for (unsigned i = 0; i < N; i++) {
            unsigned pair = pairs[k][i];
            factors.values[2 * k][i] = HALF ? f16_to_float(pair) : __builtin_bit_cast(float, pair << 16);
            factors.values[2 * k + 1][i] = HALF ? f16_to_float(pair >> 16) : __builtin_bit_cast(float, pair & 0xffff0000);
        }
    for (unsigned at = 0; at < 16 * N; at += WIDTH)
        ints_at(&factors.exponents[at / N][at % N]) =
            exponents_of(floats_at(&factors.values[at / N][at % N]), HALF ? -14 : -126);
}

// One sum that has an infinity, or terms at the ends of f32's range.
float unusual_sum(const Factors<16>& a, const Factors<8>& b, unsigned first_k, unsigned row, unsigned column,
                  float accumulator, int largest) {
    bool finite = largest < INFINITE_EXPONENT + ZERO_EXPONENT;
    auto cut = [&](double term) {
        return finite ? std::ldexp(std::trunc(std::ldexp(term, KEPT_BITS - largest)), largest - KEPT_BITS) : term;
    };
    double sum = cut(accumulator);
    for (unsigned k = first_k; k < first_k + 8; k++) sum += cut(double(a.values[k][row]) * b.values[k][column]);
    if (sum != sum) return __builtin_bit_cast(float, QUIET_NAN);
    if (std::fabs(sum) >= 0x1p128) return std::copysign(INFINITY, sum);
    float nearest = sum;
    return std::fabs(nearest) > std::fabs(sum) ? std::nextafter(nearest, 0.0f) : nearest;
}

// For WIDTH rows from `row` on.
Floats add_eight(Factors<16>& a, const Factors<8>& b, unsigned first_k, unsigned row, unsigned column,
                 Floats accumulators) {
    Ints largest = exponents_of(accumulators, -126);
#pragma GCC unroll 8
    for (unsigned k = first_k; k < first_k + 8; k++)
        largest = larger(largest, ints_at(&a.exponents[k][row]) + b.exponents[k][column]);
    Ints usual = larger(largest < MOST_USUAL ? largest : all(MOST_USUAL), all(LEAST_USUAL));
    Floats scale = power_of_two(KEPT_BITS - usual);
    Ints sums = __builtin_convertvector(accumulators * scale, Ints);
#pragma GCC unroll 8
    for (unsigned k = first_k; k < first_k + 8; k++)
        sums += __builtin_convertvector(floats_at(&a.values[k][row]) * b.values[k][column] * scale, Ints);
    Ints bits = Ints(__builtin_convertvector(sums, Floats));
    bits = magnitude(__builtin_convertvector(Floats(bits), Ints)) > magnitude(sums) ? bits - 1 : bits;
    bits = Ints(Floats(bits) * power_of_two(usual - KEPT_BITS));
    Floats results = Floats(largest > MOST_OF_A_NUMBER ? all(QUIET_NAN) : bits);

    Ints unusual = largest < LEAST_OF_A_NUMBER ? Ints{} : largest - usual;
    unusual = largest > MOST_OF_A_NUMBER ? Ints{} : unusual;
    int any = 0;
    for (unsigned i = 0; i < WIDTH; i++) any |= unusual[i];
    if (__builtin_expect(any, 0))
        for (unsigned i = 0; i < WIDTH; i++)
            if (unusual[i]) results[i] = unusual_sum(a, b, first_k, row + i, column, accumulators[i], largest[i]);
    return results;
}

// With g = lane / 4 and t = 2 (lane % 4), a lane's registers hold two elements each, from:
// A (row, k): (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8); B (k, column): (t, g), (t + 8, g).
// Its four of C are (g, t), (g, t + 1), (g + 8, t) and (g + 8, t + 1).
template <Operands TYPE>
void multiply_warp(void* const* lanes) {
    require_whole_warp(lanes, "mma.sync");
    running_card().mma++;
    // By pair of k, then by row or column.
    unsigned a_pairs[8][16], b_pairs[8][8];
    // By column, then by row.
    alignas(64) float c[8][16];
#pragma GCC unroll 32
    for (unsigned lane = 0; lane < 32; lane++) {
        const Product& own = *static_cast<Product*>(lanes[lane]);
        for (unsigned i = 0; i < 4; i++) a_pairs[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = own.a[i];
        for (unsigned i = 0; i < 2; i++) b_pairs[lane % 4 + i * 4][lane / 4] = own.b[i];
        for (unsigned i = 0; i < 4; i++) c[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = own.c[i];
    }
    Factors<16> a;
    Factors<8> b;
    widen<TYPE>(a_pairs, a), widen<TYPE>(b_pairs, b);
    for (unsigned first_k : {0, 8})
        for (unsigned row = 0; row < 16; row += WIDTH)
            for (unsigned column = 0; column < 8; column++)
                floats_at(&c[column][row]) = add_eight(a, b, first_k, row, column, floats_at(&c[column][row]));
#pragma GCC unroll 32
    for (unsigned lane = 0; lane < 32; lane++) {
        float* own = static_cast<Product*>(lanes[lane])->c;
        for (unsigned i = 0; i < 4; i++) own[i] = c[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
    }
}

}  // namespace

void multiply_fragments(Operands type, float* c, const unsigned* a, unsigned b0, unsigned b1) {
    Product product = {c, a, {b0, b1}};
    bool half = type == Operands::F16;
    converge(WHOLE_WARP, half ? multiply_warp<Operands::F16> : multiply_warp<Operands::Bf16>, &product);
}

}  // namespace emulated
