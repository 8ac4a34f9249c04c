//! Some rows of [interleaved](Order::Interleaved) weights times some rows of inputs that have been
//! rounded to 8 bits.
//!
//! A lane holds a row of weights. Within a group, the products are integers and their sum is exact.
//! Groups are then scaled and added in f32, in the order of their columns. That is the same for one
//! input as for many, so a row's bits do not depend on its step.
#![cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(unused, reason = "no other processor has `Dots`")
)]

/// Shifts are constants only if loops of eight are unrolled, which the compiler finds too long to do.
macro_rules! each_of_eight {
    (|$step:ident| $body:block) => {
        each_of_eight!($step $body 0 1 2 3 4 5 6 7)
    };
    ($step:ident $body:block $($value:literal)*) => {{
        $({
            let $step: usize = $value;
            $body
        })*
    }};
}

mod chunk;
mod codes;
mod dots;
mod grids;
mod inputs;
mod side;
#[cfg(test)]
mod tests;
mod tile;

use chunk::{Chunk, Scratch};
use codes::passes;
use dots::Dots;
use fearless_simd::Level;
pub(super) use inputs::{Block, round, round_as_floats};
use laguna_compiler::format::{COLUMN_ALIGNMENT, Format, Order, Quantised, RowLayout};
use tile::Ahead;

use super::simd::{LANES, Line, Words};

/// Columns that share an input's scale.
const UNIT: usize = COLUMN_ALIGNMENT as usize;
/// An instruction takes four columns, so a unit has this many.
const STEPS: usize = UNIT / 4;
const _: () = assert!(Order::Interleaved.bundle_rows() as usize == LANES);

/// The units whose operands and scales are unpacked at a time, for the first-level cache.
const CHUNK_UNITS: usize = 32;
/// The inputs that meet each bundle in turn, for the second-level cache.
const BLOCK_BYTES: usize = 256 << 10;

/// What the kernels need to know of matrices of one format and width.
pub(super) struct Matrix {
    format: Quantised,
    layout: RowLayout,
    units: usize,
    has_usual_blocks: bool,
    /// Of the bytes that its codes become, and the one of those that stands for 0.
    bits: u32,
    zero: u32,
    /// Any table, as such bytes, and what a step between them is worth.
    levels: Option<[u8; 16]>,
    step: f32,
}

impl Matrix {
    pub(super) fn new(format: Quantised, columns: u32) -> Self {
        let layout = Format::Quantised(format).row_layout(columns);
        let (units, bits) = ((columns as usize).div_ceil(UNIT), format.bits);
        let has_usual_blocks = side::has_usual_blocks(format, units);
        let Some(codebook) = format.codebook() else {
            let zero = if Format::Quantised(format).has_zero_points() { 0 } else { format.zero() };
            return Self {
                format,
                layout,
                units,
                has_usual_blocks,
                bits,
                zero,
                levels: None,
                step: 1.0,
            };
        };
        let (levels, step) = codebook.levels();
        let bits = match levels.iter().map(|level| level.unsigned_abs()).max() {
            Some(..16) => 5,
            Some(..64) => 7,
            _ => 8,
        };
        let zero = 1 << (bits - 1);
        let levels = Some(levels.map(|level| level.cast_unsigned().wrapping_add(zero as u8)));
        Self { format, layout, units, has_usual_blocks, bits, zero, levels, step }
    }

    /// Of the bundles that so many rows take.
    pub(super) fn bytes(&self, rows: usize) -> usize {
        rows.next_multiple_of(LANES) * self.layout.bytes as usize
    }

    /// In a unit.
    fn groups(&self) -> usize {
        if self.format.group < COLUMN_ALIGNMENT { 2 } else { 1 }
    }
}

/// What a thread keeps from one task to the next.
#[derive(Default)]
pub(super) struct Workspace {
    scratch: Scratch,
    /// `[input][bundle]`.
    results: Vec<Line>,
}

/// Whole bundles of a matrix.
#[derive(Clone, Copy)]
pub(super) struct Bundles<'a> {
    pub matrix: &'a Matrix,
    pub words: &'a [Words],
    /// The weights that this thread will most likely read after these, and as many of them.
    pub next: *const u8,
}

/// For each input in turn, its products with the bundles' rows.
///
/// # Panics
/// If `level` has no integer dot products, for which no plan has interleaved weights.
pub(super) fn multiply<'a>(
    level: Level,
    bundles: Bundles,
    inputs: &[&[Block]],
    workspace: &'a mut Workspace,
) -> &'a [f32] {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = level.as_avx512() {
        return multiply_with(avx512, bundles, inputs, workspace);
    } else if let Some(avx2) = level.as_avx2() {
        return multiply_with(avx2, bundles, inputs, workspace);
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(dotprod) = level.as_neon().and_then(dots::arm::Dotprod::new) {
        return multiply_with(dotprod, bundles, inputs, workspace);
    }
    unreachable!("{level:?} has no integer dot products");
}

fn multiply_with<'a, D: Dots>(
    dots: D,
    Bundles { matrix, words, next }: Bundles,
    inputs: &[&[Block]],
    Workspace { scratch, results }: &'a mut Workspace,
) -> &'a [f32] {
    let (length, bytes) = (matrix.layout.bytes as usize / 4, matrix.bytes(LANES));
    let count = words.len() / length;
    results.clear();
    results.resize(inputs.len() * count, Line::ZERO);
    let blocks = (inputs.len() * size_of_val(inputs[0])).div_ceil(BLOCK_BYTES);
    let at_once = inputs.len().div_ceil(blocks).next_multiple_of(D::TALLEST);
    let chunk_units = CHUNK_UNITS / passes::<D>(matrix.bits);
    let chunk_units = matrix
        .units
        .div_ceil(matrix.units.div_ceil(chunk_units))
        .next_multiple_of(side::BLOCK_UNITS);
    // A core reads memory a sixth faster as two streams than as one. So bundles are taken from each
    // half in turn, and each pair asks for the next.
    let (half, stride) = (count.div_ceil(2), bytes.div_ceil(2 * matrix.units));
    for (inputs, results) in inputs.chunks(at_once).zip(results.chunks_mut(at_once * count)) {
        for turn in 0..count {
            let (pair, side) = (turn / 2, turn % 2);
            let index = side * half + pair;
            let next =
                if pair + 1 == half { next } else { words[(pair + 1) * length..].as_ptr().cast() };
            let (bundle, next) =
                (&words[index * length..][..length], next.wrapping_add(side * bytes / 2));
            for first_unit in (0..matrix.units).step_by(chunk_units) {
                let units = chunk_units.min(matrix.units - first_unit);
                let results = (&mut results[index..], count);
                let ahead = Ahead {
                    at: next.wrapping_add(first_unit * stride),
                    apart: half * bytes,
                    stride,
                };
                Chunk { dots, matrix, first_unit, units, inputs, results, ahead }
                    .multiply(bundle, scratch);
            }
        }
    }
    bytemuck::cast_slice(results)
}
