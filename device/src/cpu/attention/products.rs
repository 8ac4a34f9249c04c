//! Rows of scalars times a list of vectors.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::cpu::simd::{Line, prefetch};

#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

pub(super) trait Lines: Copy {
    fn count(self) -> usize;

    /// Calls `take` with each in turn, and its index.
    fn each<S: Simd>(self, simd: S, take: impl FnMut(usize, f32x16<S>));
}

impl Lines for &[Line] {
    #[inline(always)]
    fn count(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn each<S: Simd>(self, simd: S, mut take: impl FnMut(usize, f32x16<S>)) {
        for (index, line) in self.iter().enumerate() {
            take(index, line.load(simd));
        }
    }
}

/// For each of `out`, the sum of `lines`, each times a value of the next row. Meanwhile it asks for
/// the bytes `ahead`.
#[inline(always)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    rows: Rows,
    lines: impl Lines,
    out: &mut [Line],
    ahead: &[u8],
) {
    // As many sums as there are registers for.
    let tallest = if S::f32s::LEN == 16 { 8 } else { 6 };
    let height = if out.len() <= tallest {
        tallest
    } else {
        out.len().div_ceil(out.len().div_ceil(tallest))
    };
    for (index, out) in out.chunks_mut(height).enumerate() {
        let rows = Rows { values: &rows.values[index * height * rows.stride..], ..rows };
        match out.len() {
            8 if tallest == 8 => tile::<S, 8>(simd, rows, lines, out, ahead),
            7 if tallest == 8 => tile::<S, 7>(simd, rows, lines, out, ahead),
            6 => tile::<S, 6>(simd, rows, lines, out, ahead),
            5 => tile::<S, 5>(simd, rows, lines, out, ahead),
            4 => tile::<S, 4>(simd, rows, lines, out, ahead),
            3 => tile::<S, 3>(simd, rows, lines, out, ahead),
            2 => tile::<S, 2>(simd, rows, lines, out, ahead),
            _ => tile::<S, 1>(simd, rows, lines, out, ahead),
        }
    }
}

/// Were it inlined, each call would first set up the addresses for every height.
#[inline(never)]
fn tile<S: Simd, const HEIGHT: usize>(
    simd: S,
    rows: Rows,
    lines: impl Lines,
    out: &mut [Line],
    ahead: &[u8],
) {
    simd.vectorize(
        #[inline(always)]
        || sums::<S, HEIGHT>(simd, rows, lines, out, ahead),
    );
}

#[inline(always)]
fn sums<S: Simd, const HEIGHT: usize>(
    simd: S,
    rows: Rows,
    lines: impl Lines,
    out: &mut [Line],
    ahead: &[u8],
) {
    let mut scalars = [rows.values; HEIGHT];
    for (row, scalars) in scalars.iter_mut().enumerate() {
        *scalars = &rows.values[row * rows.stride..][..lines.count()];
    }
    let (mut at, stride) = (ahead.as_ptr(), (ahead.len() as u32 / lines.count() as u32) as usize);
    let mut sums = [f32x16::splat(simd, 0.0); HEIGHT];
    lines.each(
        simd,
        #[inline(always)]
        |index, line| {
            prefetch(simd, at);
            at = at.wrapping_add(stride);
            for (sum, scalars) in sums.iter_mut().zip(scalars) {
                *sum = line.mul_add(scalars[index], *sum);
            }
        },
    );
    for (out, sum) in out[..HEIGHT].iter_mut().zip(sums) {
        out.0 = sum.to_array();
    }
}
