//! Vectors of 16 floats, in whichever instructions the processor has: AVX-512, AVX2, SSE or NEON.
//!
//! A function that takes a `simd` token is compiled for each of those by being inlined into a
//! `dispatch!`, so it must be `#[inline(always)]`, and so must its closures be if they are large.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x16, u8x32, u16x16, u32x16};

pub(super) const LANES: usize = 16;
/// Adding this leaves a float's nearest integer in its lowest bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// A vector in memory, where it fills a cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line(pub [f32; LANES]);

impl Line {
    pub(super) const ZERO: Self = Self([0.0; LANES]);

    #[inline(always)]
    pub(super) fn load<S: Simd>(&self, simd: S) -> f32x16<S> {
        f32x16::load_array_ref(simd, &self.0)
    }
}

/// The same for integers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Words(pub [u32; LANES]);

impl Words {
    pub(super) const ZERO: Self = Self([0; LANES]);

    #[inline(always)]
    pub(super) fn load<S: Simd>(&self, simd: S) -> u32x16<S> {
        u32x16::load_array_ref(simd, &self.0)
    }
}

/// The `N` bytes from `at` on, with zeros for any past the end.
#[inline(always)]
pub(super) fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    #[cold]
    fn padded<const N: usize>(rest: &[u8]) -> [u8; N] {
        std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0))
    }
    match bytes[at..].first_chunk() {
        Some(whole) => *whole,
        None => padded(&bytes[at..]),
    }
}

#[inline(always)]
pub(super) fn to_float<S: Simd>(integers: u32x16<S>) -> f32x16<S> {
    integers.bitcast::<i32x16<S>>().to_float()
}

#[inline(always)]
pub(super) fn from_f32<S: Simd>(simd: S, bytes: &[u8; 64]) -> f32x16<S> {
    f32x16::load_array(simd, bytemuck::cast(*bytes))
}

#[inline(always)]
pub(super) fn widen_bytes<S: Simd>(simd: S, bytes: &[u8; LANES]) -> u32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return u32x16::load_array(simd, x86::bytes_at_once(avx512, bytes));
    } else if let Some(avx2) = simd.level().as_avx2() {
        return u32x16::load_array(simd, x86::bytes_in_halves(avx2, bytes));
    }
    let (low, high) = u8x16::load_array_ref(simd, bytes).widen();
    let (low, high) = low.combine(high).widen();
    low.combine(high)
}

#[inline(always)]
pub(super) fn from_u8<S: Simd>(simd: S, bytes: &[u8; LANES]) -> f32x16<S> {
    to_float(widen_bytes(simd, bytes))
}

#[inline(always)]
fn from_u16<S: Simd>(simd: S, bytes: &[u8; 32]) -> u32x16<S> {
    let (low, high) = u8x32::load_array_ref(simd, bytes).bitcast::<u16x16<S>>().widen();
    low.combine(high)
}

#[inline(always)]
pub(super) fn from_bf16<S: Simd>(simd: S, bytes: &[u8; 32]) -> f32x16<S> {
    (from_u16(simd, bytes) << 16).bitcast()
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use fearless_simd::prelude::*;
    use fearless_simd::{f32x16, u32x16};

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn bytes_at_once(token: Avx512, bytes: &[u8; 16]) -> [u32; 16] {
            u32x16::simd_from(token, _mm512_cvtepu8_epi32(cast(*bytes))).to_array()
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn bytes_in_halves(token: Avx2, bytes: &[u8; 16]) -> [u32; 16] {
            let (_, [low, high]): (_, [i64; 2]) = (token, cast(*bytes));
            cast([
                _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(low)),
                _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(high)),
            ])
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn from_f16_at_once(token: Avx512, bytes: &[u8; 32]) -> [f32; 16] {
            f32x16::simd_from(token, _mm512_cvtph_ps(cast(*bytes))).to_array()
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn from_f16_in_halves(token: Avx2, bytes: &[u8; 32]) -> [f32; 16] {
            let (_, [low, high]): (_, [__m128i; 2]) = (token, cast(*bytes));
            cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn prefetch(token: Sse2, at: *const u8) {
            let _ = token;
            _mm_prefetch::<_MM_HINT_T0>(at.cast());
        }
    );
}

#[inline(always)]
pub(super) fn from_f16<S: Simd>(simd: S, bytes: &[u8; 32]) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return f32x16::load_array(simd, x86::from_f16_at_once(avx512, bytes));
    } else if let Some(avx2) = simd.level().as_avx2() {
        return f32x16::load_array(simd, x86::from_f16_in_halves(avx2, bytes));
    }
    from_f16_bits(from_u16(simd, bytes))
}

/// From lanes whose upper halves are zero.
#[inline(always)]
pub(super) fn from_f16_bits<S: Simd>(bits: u32x16<S>) -> f32x16<S> {
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + (112 << 23);
    let subnormal = (to_float(magnitude) * (1.0 / 16_777_216.0)).bitcast();
    let finite = magnitude.simd_lt(0x400).select(subnormal, normal);
    (magnitude.simd_lt(0x7c00).select(finite, normal | 0x7f80_0000) | (bits >> 15 << 31)).bitcast()
}

/// From the low half of each lane, whatever its upper half holds.
#[inline(always)]
pub(super) fn from_low_f16<S: Simd>(words: u32x16<S>) -> f32x16<S> {
    let (low, high) = words.split();
    from_f16(words.simd, &bytemuck::cast(low.narrow(high).to_array()))
}

/// From lanes that hold a byte each.
#[inline(always)]
pub(super) fn from_e4m3_bits<S: Simd>(bits: u32x16<S>) -> f32x16<S> {
    let magnitude = bits & 0x7f;
    let subnormal = (to_float(magnitude) * (1.0 / 512.0)).bitcast();
    let normal = (magnitude + (120 << 3)) << 20;
    (magnitude.simd_lt(8).select(subnormal, normal) | (bits >> 7 << 31)).bitcast()
}

/// The same.
#[inline(always)]
pub(super) fn from_e8m0_bits<S: Simd>(bits: u32x16<S>) -> f32x16<S> {
    (bits << 23).max(1 << 22).bitcast()
}

/// Asks for a cache line, at any address. Other processors are left to their own prefetchers.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn prefetch<S: Simd>(simd: S, at: *const u8) {
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = simd.level().as_sse2() {
        x86::prefetch(sse2, at);
    }
}

/// The sums of neighbouring lanes: first `a`'s, then `b`'s.
#[inline(always)]
fn add_pairs<S: Simd>(a: f32x16<S>, b: f32x16<S>) -> f32x16<S> {
    a.unzip_low(b) + a.unzip_high(b)
}

/// The sum of each one's lanes, as a tree of neighbours.
#[inline(always)]
pub(super) fn four_sums<S: Simd>([a, b, c, d]: [f32x16<S>; 4]) -> [f32; 4] {
    let quarters = add_pairs(add_pairs(a, b), add_pairs(c, d));
    let halves = add_pairs(quarters, quarters);
    let [a, b, c, d, ..] = add_pairs(halves, halves).to_array();
    [a, b, c, d]
}

/// Within 3e-7 of the true value. It is 0 below -87, stops growing at 88, and keeps a NaN.
#[inline(always)]
pub(super) fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    /// ln 2, as a part with few bits and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let splat = |value| f32x16::splat(x.simd, value);
    let bounded = x.simd_gt(88.0).select(splat(88.0), x);
    let rounded = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let doublings = rounded - ROUNDER;
    let rest = doublings.mul_add(-LN_2[1], doublings.mul_add(-LN_2[0], bounded));
    let mut series = splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let power: f32x16<S> = ((rounded.bitcast::<u32x16<S>>() + 127) << 23).bitcast();
    x.simd_lt(-87.0).select(splat(0.0), series * power)
}

/// Every level that this processor can run.
#[cfg(test)]
pub(super) fn levels() -> impl Iterator<Item = fearless_simd::Level> {
    super::Instructions::ALL.into_iter().filter_map(super::Instructions::level)
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;
    use half::f16;

    use super::*;

    #[test]
    fn every_f16_is_widened_exactly() {
        let all: Vec<u16> = (0..=u16::MAX).collect();
        for level in levels() {
            for halves in all.as_chunks::<LANES>().0 {
                let bytes = bytemuck::cast(*halves);
                let found = dispatch!(level, simd => from_f16(simd, &bytes).to_array());
                for (found, expected) in found.into_iter().zip(halves.map(f16::from_bits)) {
                    let is_same = found.to_bits() == expected.to_f32().to_bits();
                    assert!(is_same || (found.is_nan() && expected.is_nan()), "{expected}");
                }
            }
        }
    }

    #[test]
    fn exp_is_accurate_over_its_range_and_tame_beyond() {
        for level in levels() {
            let exp = |x| dispatch!(level, simd => exp(f32x16::splat(simd, x))[0]);
            for x in (-8699..8800).map(|hundredths| hundredths as f32 / 100.0) {
                assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
            }
            assert_eq!([0.0, -1e30, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan() && exp(1e30) == exp(88.0));
        }
    }
}
