//! Rounding a row of inputs to 8 bits.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u32x16};

use super::{STEPS, UNIT};
use crate::cpu::simd::{Line, ROUNDER};

const LARGEST_CODE: f32 = 127.0;

/// A unit of one input: `value = code * scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::cpu) struct Block {
    /// Signed bytes, four to a word.
    pub(super) codes: [u32; STEPS],
    /// An f32, since real Laguna has activations beyond f16. It is NaN if any value is.
    pub(super) scale: f32,
    /// The sums of the rounded values of each half, and of the whole, for the weights' offsets.
    pub(super) sums: [f32; 3],
}

#[inline(always)]
pub(in crate::cpu) fn round<S: Simd>(simd: S, row: &[Line], blocks: &mut [Block]) {
    for (block, [first, second]) in blocks.iter_mut().zip(row.as_chunks::<2>().0) {
        let (first, second) = (first.load(simd), second.load(simd));
        // As integers, NaN sorts above everything.
        let sizes: [u32x16<S>; 2] = [first.abs().bitcast(), second.abs().bitcast()];
        let scale = f32::from_bits(sizes[0].max(sizes[1]).reduce_max()) / LARGEST_CODE;
        let scale = if scale < f32::MIN_POSITIVE { f32::MIN_POSITIVE } else { scale };
        let (first, second) = (nearest(first / scale), nearest(second / scale));
        let (low, high) = first.saturating_narrow(second).split();
        let codes: [i8; UNIT] = low.saturating_narrow(high).to_array();
        let (first, second) = (first.reduce_sum(), second.reduce_sum());
        let sums = [first, second, first.wrapping_add(second)].map(|sum| sum as f32 * scale);
        *block = Block { codes: bytemuck::cast(codes), scale, sums };
    }
}

#[inline(always)]
pub(in crate::cpu) fn round_as_floats<S: Simd>(simd: S, row: &[Line], out: &mut [Line]) {
    for (unit, out) in row.chunks(2).zip(bytemuck::cast_slice_mut::<_, [f32; UNIT]>(out)) {
        let mut blocks = [Block::zeroed()];
        round(simd, unit, &mut blocks);
        let [Block { codes, scale, .. }] = blocks;
        *out = bytemuck::cast::<_, [i8; UNIT]>(codes).map(|code| f32::from(code) * scale);
    }
}

#[inline(always)]
fn nearest<S: Simd>(values: f32x16<S>) -> i32x16<S> {
    (values + ROUNDER).bitcast::<i32x16<S>>() - ROUNDER.to_bits().cast_signed()
}
