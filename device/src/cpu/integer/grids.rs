//! The formats that have a code for each eight weights.

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::u32x16;
use laguna_compiler::format::{Grid, Order, RUN, Signs};

use super::side::field;
use crate::cpu::simd::Words;

/// Turns a grid's runs into a plane of table codes, as [`Grid::expand`] does for one row. The planes
/// start at `first_unit`, and `side` at the row's first.
pub(super) fn expand<S: Simd>(
    simd: S,
    grid: Grid,
    stored: [&[Words]; 3],
    first_unit: usize,
    out: &mut [Words],
) {
    // Each is compiled for its grid, whose shifts and masks are then constants.
    macro_rules! each {
        ($($grid:ident)*) => {
            match grid {
                $(Grid::$grid => simd.vectorize(#[inline(always)] || runs(simd, Grid::$grid, stored, first_unit, out))),*
            }
        };
    }
    each!(Iq1S Iq1M Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S);
}

#[inline(always)]
fn runs<S: Simd>(
    simd: S,
    grid: Grid,
    [low, high, side]: [&[Words]; 3],
    first_unit: usize,
    out: &mut [Words],
) {
    let index_mask = (1 << grid.index_bits()) - 1;
    let entries = &Grid::entries(Order::Interleaved)[grid.first_entry()..][..=index_mask as usize];
    let (low_bits, group_runs) = (RUN * grid.plane_bits().min(2), (grid.group() / RUN) as usize);
    // Vectors make the indices and the signs, and then a plain loop looks the indices up. Taking a
    // vector apart as soon as it is made is several times slower.
    const AT_ONCE: usize = 16;
    let mut indices = [Words::ZERO; AT_ONCE];
    for (first, out) in (0..).step_by(AT_ONCE).zip(out.chunks_mut(AT_ONCE)) {
        for ((run, out), indices) in (first..).zip(&mut *out).zip(&mut indices) {
            let fields = field(simd, side, (4 * first_unit + run) / group_runs, grid.field_bits());
            let spill = fields >> grid.spill_at(run as u32) & ((1 << grid.spill_bits()) - 1);
            let mut code = field(simd, low, run, low_bits) | spill << (RUN * grid.plane_bits());
            if grid.plane_bits() == 3 {
                code |= field(simd, high, run, RUN) << 16;
            }
            let stored = code >> (grid.indices() * grid.index_bits());
            let signs = match grid.signs() {
                Signs::Group => (fields >> (grid.field_bits() - 1)) * 0x1111_1111,
                Signs::Run => stored * 0x1111_1111,
                Signs::Each => spread(stored),
                Signs::Even => spread(stored | (stored.count_ones() & 1) << 7),
            };
            (indices.0, out.0) = (code.to_array(), (signs << 3).to_array());
        }
        let (out, indices): (&mut [u32], &[u32]) = (cast_slice_mut(out), cast_slice(&indices));
        for (out, &code) in out.iter_mut().zip(indices) {
            let entry =
                |index: u32| entries[(code >> (index * grid.index_bits()) & index_mask) as usize];
            *out |= if grid.indices() == 2 { entry(0) | entry(1) << 4 } else { entry(0) };
        }
    }
}

/// A bit for each of eight columns, moved to the foot of that column's nibble.
#[inline(always)]
fn spread<S: Simd>(bits: u32x16<S>) -> u32x16<S> {
    let pairs = (bits | bits << 14) & 0x0033_0033;
    (pairs | pairs << 7) & 0x1111_1111
}
