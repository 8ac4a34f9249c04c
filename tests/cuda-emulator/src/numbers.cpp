// The instructions on 16-bit floats and on bytes.

#include "runtime.h"

namespace emulated {
namespace {

// To nearest, ties to even.
unsigned float_to_bf16(float value) {
    unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float bf16_to_float(unsigned bits) { return __builtin_bit_cast(float, bits << 16); }

}  // namespace

// `_Float16` would need g++ 12.
float f16_to_float(unsigned short bits) {
    unsigned sign = (bits & 0x8000u) << 16, shifted = (bits & 0x7fffu) << 13;
    float magnitude = (bits & 0x7c00) == 0x7c00 ? __builtin_bit_cast(float, shifted | 0x7f800000)
                      : bits & 0x7c00 ? __builtin_bit_cast(float, shifted + (112u << 23))
                                      : (bits & 0x3ff) * 0x1p-24f;
    return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, magnitude) | sign);
}

// To nearest, ties to even.
unsigned short float_to_f16(float value) {
    unsigned bits = __builtin_bit_cast(unsigned, value);
    unsigned sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (value != value) return 0x7fff;
    if (__builtin_fabsf(value) >= 65520.0f) return sign | 0x7c00;
    if (__builtin_fabsf(value) < 0x1p-14f)
        return sign | unsigned(__builtin_rintf(__builtin_fabsf(value) * 0x1p24f));
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

unsigned pack_bf16(float low, float high) { return float_to_bf16(low) | float_to_bf16(high) << 16; }

// f32 has more than twice bf16's precision, so rounding twice gives what rounding once does.
unsigned subtract_bf16x2(unsigned a, unsigned b) {
    return pack_bf16(bf16_to_float(a) - bf16_to_float(b), bf16_to_float(a >> 16) - bf16_to_float(b >> 16));
}

unsigned multiply_bf16x2(unsigned a, unsigned b) {
    return pack_bf16(bf16_to_float(a) * bf16_to_float(b), bf16_to_float(a >> 16) * bf16_to_float(b >> 16));
}

unsigned permute_bytes(unsigned a, unsigned b, unsigned selector) {
    unsigned long long bytes = (unsigned long long)b << 32 | a;
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

}  // namespace emulated
