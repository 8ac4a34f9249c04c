//! The inner loops: some units of a bundle, times a few inputs.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::STEPS;
use super::codes::{Codes, passes};
use super::dots::Dots;
use super::inputs::Block;
use super::side::Affine;
use crate::cpu::simd::{Line, Words, prefetch};

/// Runs through the weights that come next, a few lines for each unit of work, so that reading them
/// from memory overlaps with that work.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    /// There are two streams, and the second is `apart` bytes on.
    pub at: *const u8,
    pub apart: usize,
    /// Bytes of each stream for each unit.
    pub stride: usize,
}

impl Ahead {
    #[inline(always)]
    pub(super) fn touch<S: Simd>(&mut self, simd: S, lines: usize) {
        for line in 0..lines.div_ceil(2) {
            prefetch(simd, self.at.wrapping_add(64 * line));
            prefetch(simd, self.at.wrapping_add(64 * line).wrapping_add(self.apart));
        }
        self.at = self.at.wrapping_add(self.stride);
    }
}

/// Writes the operands of as many units as `panel` has room for.
#[inline(always)]
pub(super) fn unpack<D: Dots, C: Codes>(
    dots: D,
    codes: C,
    panel: &mut [[Words; STEPS]],
    mut ahead: Ahead,
) -> Ahead {
    let units = panel.len() / passes::<D>(C::BITS);
    let codes = codes.first(units);
    for (unit, panel) in (0..units).zip(panel.chunks_exact_mut(passes::<D>(C::BITS))) {
        ahead.touch(dots.simd(), C::LINES);
        for (pass, lines) in panel.iter_mut().enumerate() {
            each_of_eight!(|step| {
                lines[step].0 = codes.operand(dots, unit, pass, step).to_array()
            });
        }
    }
    ahead
}

/// Adds to each input's line of `results`, which are `stride` apart. A unit has `GROUPS` groups.
#[inline(always)]
pub(super) fn multiply<D: Dots, C: Codes, const GROUPS: usize, const HEIGHT: usize>(
    dots: D,
    (codes, affines): (C, &[Affine]),
    (inputs, first_unit): (&[&[Block]], usize),
    (results, stride): (&mut [Line], usize),
    mut ahead: Ahead,
) -> Ahead {
    let (simd, affines) = (dots.simd(), affines.as_chunks::<GROUPS>().0);
    let (codes, zero) = (codes.first(affines.len()), i32x16::splat(simd, 0));
    let (mut rows, mut sums) = ([inputs[0]; HEIGHT], [f32x16::splat(simd, 0.0); HEIGHT]);
    for input in 0..HEIGHT {
        rows[input] = &inputs[input][first_unit..][..affines.len()];
        sums[input] = results[input * stride].load(simd);
    }
    // The steps whose products fit 16 bits: two of up to 127 times the largest code in each.
    let fitting = if D::NARROW_SUMS && C::BITS < 8 { 128 >> C::BITS } else { STEPS };
    let group_steps = STEPS / GROUPS;

    for (unit, affines) in affines.iter().enumerate() {
        ahead.touch(simd, C::LINES);
        let (mut partial, mut totals) = ([zero; HEIGHT], [zero; HEIGHT]);
        macro_rules! pass {
            ($pass:expr) => {
                each_of_eight!(|step| {
                    let weights = codes.operand(dots, unit, $pass, step);
                    for input in 0..HEIGHT {
                        partial[input] =
                            dots.add(partial[input], weights, rows[input][unit].codes[step]);
                    }
                    if (step + 1) % fitting.min(group_steps) == 0 {
                        for input in 0..HEIGHT {
                            totals[input] += dots.widen(partial[input], 1 << (4 * $pass));
                            if fitting == 1 {
                                totals[input] = dots.in_order(totals[input]);
                            }
                        }
                        partial.fill(zero);
                    }
                    if $pass == 0 && (step + 1) % group_steps == 0 {
                        let group = step / group_steps;
                        let [scales, offsets] = &affines[group];
                        for input in 0..HEIGHT {
                            let block = &rows[input][unit];
                            let sum = block.sums[if GROUPS == 1 { 2 } else { group }];
                            let total: f32x16<D::S> = totals[input].to_float();
                            let more = offsets.load(simd).mul_add(sum, sums[input]);
                            sums[input] = total.mul_add(scales.load(simd) * block.scale, more);
                        }
                        totals.fill(zero);
                    }
                })
            };
        }
        if const { passes::<D>(C::BITS) == 2 } {
            pass!(1);
        }
        pass!(0);
    }
    for (input, sums) in sums.into_iter().enumerate() {
        results[input * stride].0 = sums.to_array();
    }
    ahead
}
