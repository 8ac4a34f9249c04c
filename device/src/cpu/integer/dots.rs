//! The one operation that differs between instruction sets: in each of 16 lanes, the dot product of
//! four bytes of weights and four signed bytes of an input.

use fearless_simd::prelude::*;
use fearless_simd::{i32x16, u32x16};

pub(super) trait Dots: Copy {
    type S: Simd;
    /// The most inputs whose sums there are registers for: 4 or 8.
    const TALLEST: usize;
    /// A lane of sums is two of 16 bits, which must be [widened](Self::widen) before they overflow.
    const NARROW_SUMS: bool = false;
    /// The weights' bytes are taken as signed.
    const SIGNED: bool = false;

    fn simd(self) -> Self::S;

    fn add(self, sums: i32x16<Self::S>, weights: u32x16<Self::S>, input: u32) -> i32x16<Self::S>;

    /// The sums in 32 bits. Only narrow ones are given a factor other than 1.
    #[inline(always)]
    fn widen(self, sums: i32x16<Self::S>, _factor: i16) -> i32x16<Self::S> {
        sums
    }

    /// Keeps the additions that made these sums in the order written, as `add` does its own. With
    /// few registers, the compiler would take one input after another and spill what they share.
    #[inline(always)]
    fn in_order(self, sums: i32x16<Self::S>) -> i32x16<Self::S> {
        sums
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use fearless_simd::{Avx2, Avx512, i32x8, u32x8};

    use super::*;

    fearless_simd::kernel!(
        #[inline(always)]
        #[expect(unsafe_code)]
        fn opaque(token: Avx2, sums: i32x8<Avx2>) -> i32x8<Avx2> {
            let mut sums: __m256i = sums.into();
            // SAFETY: it is only a comment.
            unsafe {
                asm!("/* {0} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags))
            };
            i32x8::simd_from(token, sums)
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        fn add_pairs(
            token: Avx2,
            sums: i32x8<Avx2>,
            weights: u32x8<Avx2>,
            input: u32,
        ) -> i32x8<Avx2> {
            let input = _mm256_set1_epi32(input.cast_signed());
            let products = _mm256_maddubs_epi16(weights.into(), input);
            opaque(token, i32x8::simd_from(token, _mm256_add_epi16(sums.into(), products)))
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        fn widen_pairs(token: Avx2, sums: i32x8<Avx2>, factor: i16) -> i32x8<Avx2> {
            i32x8::simd_from(token, _mm256_madd_epi16(sums.into(), _mm256_set1_epi16(factor)))
        }
    );

    impl Dots for Avx2 {
        type S = Self;
        const TALLEST: usize = 4;
        const NARROW_SUMS: bool = true;

        #[inline(always)]
        fn simd(self) -> Self {
            self
        }

        #[inline(always)]
        fn add(self, sums: i32x16<Self>, weights: u32x16<Self>, input: u32) -> i32x16<Self> {
            let (sums, weights) = (sums.split(), weights.split());
            add_pairs(self, sums.0, weights.0, input)
                .combine(add_pairs(self, sums.1, weights.1, input))
        }

        #[inline(always)]
        fn widen(self, sums: i32x16<Self>, factor: i16) -> i32x16<Self> {
            let (low, high) = sums.split();
            widen_pairs(self, low, factor).combine(widen_pairs(self, high, factor))
        }

        #[inline(always)]
        fn in_order(self, sums: i32x16<Self>) -> i32x16<Self> {
            let (low, high) = sums.split();
            opaque(self, low).combine(opaque(self, high))
        }
    }

    fearless_simd::kernel!(
        #[inline(always)]
        fn add_fours(
            token: Avx512,
            sums: i32x16<Avx512>,
            weights: u32x16<Avx512>,
            input: u32,
        ) -> i32x16<Avx512> {
            let input = _mm512_set1_epi32(input.cast_signed());
            i32x16::simd_from(token, _mm512_dpbusd_epi32(sums.into(), weights.into(), input))
        }
    );

    impl Dots for Avx512 {
        type S = Self;
        const TALLEST: usize = 8;

        #[inline(always)]
        fn simd(self) -> Self {
            self
        }

        #[inline(always)]
        fn add(self, sums: i32x16<Self>, weights: u32x16<Self>, input: u32) -> i32x16<Self> {
            add_fours(self, sums, weights, input)
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod arm {
    use std::arch::aarch64::{int32x4_t, uint32x4_t};

    use fearless_simd::{Neon, i32x4, i32x8, u32x4, u32x8};

    use super::*;

    /// Proof that the processor has the dot-product extension.
    #[derive(Clone, Copy)]
    pub(in crate::cpu) struct Dotprod(Neon);

    impl Dotprod {
        pub(in crate::cpu) fn new(neon: Neon) -> Option<Self> {
            std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(neon))
        }

        #[inline(always)]
        fn add_half(self, sums: i32x8<Neon>, weights: u32x8<Neon>, input: u32) -> i32x8<Neon> {
            let (sums, weights) = (sums.split(), weights.split());
            let low = self.add_quarter(sums.0, weights.0, input);
            low.combine(self.add_quarter(sums.1, weights.1, input))
        }

        /// The intrinsic for this instruction is not stable.
        #[inline(always)]
        #[expect(unsafe_code)]
        fn add_quarter(self, sums: i32x4<Neon>, weights: u32x4<Neon>, input: u32) -> i32x4<Neon> {
            let mut sums: int32x4_t = sums.into();
            let [weights, input] = [weights, u32x4::splat(self.0, input)].map(uint32x4_t::from);
            // SAFETY: `new` found the instruction, and it touches only these registers.
            unsafe {
                std::arch::asm!(
                    ".arch_extension dotprod",
                    "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) sums,
                    in(vreg) weights,
                    in(vreg) input,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            i32x4::simd_from(self.0, sums)
        }
    }

    impl Dots for Dotprod {
        type S = Neon;
        const TALLEST: usize = 4;
        const SIGNED: bool = true;

        #[inline(always)]
        fn simd(self) -> Neon {
            self.0
        }

        #[inline(always)]
        fn add(self, sums: i32x16<Neon>, weights: u32x16<Neon>, input: u32) -> i32x16<Neon> {
            let (sums, weights) = (sums.split(), weights.split());
            self.add_half(sums.0, weights.0, input).combine(self.add_half(sums.1, weights.1, input))
        }
    }
}
