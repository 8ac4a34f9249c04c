//! A bundle's codes as unsigned bytes, four columns of 16 rows at a time.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u8x64, u32x16};

use super::STEPS;
use super::dots::Dots;
use crate::cpu::simd::Words;

/// Ones in the lowest bit of each byte.
const BYTES: u32 = 0x0101_0101;

/// Narrow sums cannot hold even one pair of products of 8-bit codes, which then go nibble by nibble.
pub(super) const fn passes<D: Dots>(bits: u32) -> usize {
    if D::NARROW_SUMS && bits == 8 { 2 } else { 1 }
}

/// What is taken off codes so that they fit the instruction's bytes.
pub(super) const fn bias<D: Dots>(bits: u32) -> u32 {
    if D::SIGNED && bits == 8 { 128 } else { 0 }
}

/// Some units of a bundle.
pub(super) trait Codes: Copy {
    /// Of each byte, the low ones that may be set.
    const BITS: u32;
    /// The cache lines of weights to ask for with each unit.
    const LINES: usize;

    /// With a known length, the loops need no bounds checks.
    fn first(self, units: usize) -> Self;

    /// Four columns, as the instruction takes them in one of its [`passes`].
    fn operand<D: Dots>(self, dots: D, unit: usize, pass: usize, step: usize) -> u32x16<D::S>;
}

#[inline(always)]
fn to_operand<D: Dots>(bytes: u32x16<D::S>, bits: u32, pass: usize) -> u32x16<D::S> {
    if passes::<D>(bits) == 2 {
        bytes >> (4 * pass as u32) & (15 * BYTES)
    } else {
        bytes ^ (bias::<D>(bits) * BYTES)
    }
}

/// Each unit has as many words in a plane as its codes have bits there.
#[derive(Clone, Copy)]
pub(super) struct Planes<'a, const LOW: usize, const HIGH: usize> {
    low: &'a [[Words; LOW]],
    high: &'a [[Words; HIGH]],
}

impl<'a, const LOW: usize, const HIGH: usize> Planes<'a, LOW, HIGH> {
    pub(super) fn new(low: &'a [Words], high: &'a [Words]) -> Self {
        Self {
            low: low.as_chunks().0,
            high: if const { HIGH == 0 } { &[] } else { high.as_chunks().0 },
        }
    }
}

impl<const LOW: usize, const HIGH: usize> Codes for Planes<'_, LOW, HIGH> {
    const BITS: u32 = (LOW + HIGH) as u32;
    const LINES: usize = LOW + HIGH + 1;

    #[inline(always)]
    fn first(self, units: usize) -> Self {
        Self { low: &self.low[..units], high: if HIGH == 0 { &[] } else { &self.high[..units] } }
    }

    #[inline(always)]
    fn operand<D: Dots>(self, dots: D, unit: usize, pass: usize, step: usize) -> u32x16<D::S> {
        let low = self.low[unit][step * LOW / 8].load(dots.simd()) >> (step * LOW % 8) as u32;
        let low = low & (((1 << LOW) - 1) * BYTES);
        if HIGH == 0 {
            return to_operand::<D>(low, Self::BITS, pass);
        }
        let high = self.high[unit][step * HIGH / 8].load(dots.simd());
        let high = match step * HIGH % 8 {
            at if at < LOW => high << (LOW - at) as u32,
            at => high >> (at - LOW) as u32,
        };
        low | high & ((((1 << HIGH) - 1) << LOW) * BYTES)
    }
}

/// Codes of four bits that point into a table of levels, which count from `2^(BITS - 1)`.
#[derive(Clone, Copy)]
pub(super) struct Table<'a, const BITS: u32> {
    pub plane: Planes<'a, 4, 0>,
    pub levels: [u8; 16],
}

impl<const BITS: u32> Codes for Table<'_, BITS> {
    const BITS: u32 = BITS;
    const LINES: usize = 5;

    #[inline(always)]
    fn first(self, units: usize) -> Self {
        Self { plane: self.plane.first(units), ..self }
    }

    #[inline(always)]
    fn operand<D: Dots>(self, dots: D, unit: usize, pass: usize, step: usize) -> u32x16<D::S> {
        let table = u8x64::block_splat(u8x16::load_array(dots.simd(), self.levels));
        let table = to_operand::<D>(table.bitcast(), BITS, pass).to_bytes();
        table
            .swizzle_dyn_within_blocks(self.plane.operand(dots, unit, 0, step).to_bytes())
            .bitcast()
    }
}

/// Operands that have been unpacked, so that several tiles of inputs can use them.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a, const BITS: u32, const PASSES: usize>(
    pub &'a [[[Words; STEPS]; PASSES]],
);

impl<const BITS: u32, const PASSES: usize> Codes for Panel<'_, BITS, PASSES> {
    const BITS: u32 = BITS;
    const LINES: usize = 2;

    #[inline(always)]
    fn first(self, units: usize) -> Self {
        Self(&self.0[..units])
    }

    #[inline(always)]
    fn operand<D: Dots>(self, dots: D, unit: usize, pass: usize, step: usize) -> u32x16<D::S> {
        self.0[unit][pass][step].load(dots.simd())
    }
}
