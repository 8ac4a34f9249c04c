//! Some rows of bundled weights times some rows of inputs, in f32.
//!
//! Each product is 16 chains of fused multiply-adds, one for each lane, and then a fixed tree of
//! additions. That is the same for one input as for many, so a row's bits do not depend on its step.

mod codes;
mod scales;
mod weights;

use std::ops::Range;

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
pub(super) use weights::Decoder;
use weights::{BUNDLE, Scratch, Sink};

use crate::cpu::simd::{LANES, Line, four_sums};

/// With more inputs than this, all the rows are decoded first, so that a tile of inputs meets them
/// all while it is in the first-level cache. With fewer, that is where each bundle stays.
const FEW_INPUTS: usize = 16;

/// What a thread keeps from one task to the next.
#[derive(Default)]
pub(super) struct Workspace {
    scratch: Scratch,
    /// Decoded bundles, one after another.
    panel: Vec<[Line; BUNDLE]>,
    /// `[input][bundle]`.
    results: Vec<[f32; BUNDLE]>,
}

/// Multiplies by one input as it decodes.
struct Dot<'a, S: Simd> {
    input: &'a [Line],
    sums: [f32x16<S>; BUNDLE],
}

impl<S: Simd> Sink<S> for Dot<'_, S> {
    #[inline(always)]
    fn take(&mut self, line: usize, weights: [f32x16<S>; BUNDLE]) {
        let input = self.input[line].load(weights[0].simd);
        for (sum, weights) in self.sums.iter_mut().zip(weights) {
            *sum = weights.mul_add(input, *sum);
        }
    }
}

impl<S: Simd> Sink<S> for &mut [[Line; BUNDLE]] {
    #[inline(always)]
    fn take(&mut self, line: usize, weights: [f32x16<S>; BUNDLE]) {
        for (stored, weights) in self[line].iter_mut().zip(weights) {
            weights.store_array(&mut stored.0);
        }
    }
}

/// For each input in turn, its products with `rows`, which start a bundle and are padded to whole ones.
#[inline(always)]
pub(super) fn multiply<'a, S: Simd>(
    simd: S,
    (decoder, matrix, rows): (&Decoder, &[u8], Range<u32>),
    inputs: &[&[Line]],
    Workspace { scratch, panel, results }: &'a mut Workspace,
) -> &'a [f32] {
    let (bundles, lines) = (rows.len().div_ceil(BUNDLE), inputs[0].len());
    let place = |bundle: usize| {
        (matrix, rows.start as usize + bundle * BUNDLE, rows.len() - bundle * BUNDLE)
    };
    results.resize(inputs.len() * bundles, [0.0; BUNDLE]);
    if let &[input] = inputs {
        for (bundle, results) in results.iter_mut().enumerate() {
            let mut dot = Dot { input, sums: [f32x16::splat(simd, 0.0); BUNDLE] };
            decoder.read(simd, place(bundle), scratch, &mut dot);
            *results = four_sums(dot.sums);
        }
        return results.as_flattened();
    }

    let at_once = if inputs.len() <= FEW_INPUTS { 1 } else { bundles };
    panel.resize(at_once * lines, [Line::ZERO; BUNDLE]);
    // As many sums as there are registers for: AVX2 has 16, the others that matter 32.
    let tallest = if S::f32s::LEN == 8 { 3 } else { 6 };
    for first in (0..bundles).step_by(at_once) {
        for (bundle, mut decoded) in (first..).zip(panel.chunks_mut(lines)) {
            decoder.read(simd, place(bundle), scratch, &mut decoded);
        }
        let height = inputs.len().div_ceil(inputs.len().div_ceil(tallest));
        for (inputs, results) in inputs.chunks(height).zip(results.chunks_mut(height * bundles)) {
            let results = (&mut results[first..], bundles);
            match inputs.len() {
                6 if tallest > 3 => tiles::<S, 6>(simd, panel, inputs, results),
                5 if tallest > 3 => tiles::<S, 5>(simd, panel, inputs, results),
                4 if tallest > 3 => tiles::<S, 4>(simd, panel, inputs, results),
                3 => tiles::<S, 3>(simd, panel, inputs, results),
                2 => tiles::<S, 2>(simd, panel, inputs, results),
                _ => tiles::<S, 1>(simd, panel, inputs, results),
            }
        }
    }
    results.as_flattened()
}

/// `HEIGHT` inputs against each bundle of a panel. An input's results are `stride` from the next's.
#[inline(always)]
fn tiles<S: Simd, const HEIGHT: usize>(
    simd: S,
    panel: &[[Line; BUNDLE]],
    inputs: &[&[Line]],
    (results, stride): (&mut [[f32; BUNDLE]], usize),
) {
    let lines = inputs[0].len();
    let mut rows = [inputs[0]; HEIGHT];
    for (row, input) in rows.iter_mut().zip(&inputs[..HEIGHT]) {
        *row = &input[..lines];
    }
    for (bundle, weights) in panel.chunks_exact(lines).enumerate() {
        let weights = &weights[..lines];
        let mut all_sums = [[Line::ZERO; BUNDLE]; HEIGHT];
        // Where registers are narrower than a line, each pass does some of its lanes.
        for first in (0..LANES / S::f32s::LEN).map(|pass| pass * S::f32s::LEN) {
            let lanes = first..first + S::f32s::LEN;
            let mut sums = [[S::f32s::splat(simd, 0.0); BUNDLE]; HEIGHT];
            for (line, weights) in weights.iter().enumerate() {
                for (sums, row) in sums.iter_mut().zip(rows) {
                    let input = S::f32s::from_slice(simd, &row[line].0[lanes.clone()]);
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = S::f32s::from_slice(simd, &weights.0[lanes.clone()])
                            .mul_add(input, *sum);
                    }
                }
            }
            for (all, sum) in all_sums.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                sum.store_slice(&mut all.0[lanes.clone()]);
            }
        }
        for (input, [a, b, c, d]) in all_sums.iter().enumerate() {
            let sums = [a.load(simd), b.load(simd), c.load(simd), d.load(simd)];
            results[input * stride + bundle] = four_sums(sums);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut};
    use fearless_simd::dispatch;
    use laguna_compiler::format::{Float, Format};

    use super::*;
    use crate::cpu::simd::levels;
    use crate::random_row;

    /// Against the plain decoder, which the golden data checks.
    #[test]
    fn every_format_at_every_level_gives_a_row_the_same_right_bits_among_any_inputs() {
        let others = [
            Format::Float(Float::F32),
            Format::Float(Float::F16),
            Format::Float(Float::Bf16),
            Format::int(4, 32, Float::Bf16, true),
            Format::int(8, 64, Float::F32, true),
            Format::int(4, 128, Float::F16, false),
        ];
        let mut rng = fastrand::Rng::with_seed(0);
        for format in Format::NAMED.map(|(_, format)| format).into_iter().chain(others) {
            for (columns, rows) in [(32_u32, 1_u32), (200, 7), (1056, 9)] {
                let layout = format.row_layout(columns);
                let stored: Vec<_> =
                    (0..rows).map(|_| random_row(format, columns, 1.0, &mut rng)).collect();
                let mut matrix = stored.concat();
                matrix.resize(layout.matrix_bytes(rows) as usize, 0);
                layout.bundle(&mut matrix);
                let mut inputs = vec![vec![Line::ZERO; 2 * columns.div_ceil(32) as usize]; 19];
                for input in &mut inputs {
                    cast_slice_mut(input)[..columns as usize].fill_with(|| rng.f32() - 0.5);
                }
                let inputs: Vec<&[Line]> = inputs.iter().map(Vec::as_slice).collect();
                let decoder = Decoder::new(format, columns);

                for level in levels() {
                    let run = |inputs: &[&[Line]]| {
                        let (weights, mut workspace) =
                            ((&decoder, &matrix[..], 0..rows), Workspace::default());
                        let padded = dispatch!(level, simd => multiply(simd, weights, inputs, &mut workspace));
                        let of_inputs = padded.chunks(padded.len() / inputs.len());
                        of_inputs.flat_map(|all| &all[..rows as usize]).copied().collect::<Vec<_>>()
                    };
                    let alone: Vec<Vec<f32>> = inputs.chunks(1).map(run).collect();
                    for count in [2, 3, 4, 5, 6, 7, 19] {
                        assert_eq!(run(&inputs[..count]), alone[..count].concat(), "{format}");
                    }
                    let mut weights = vec![0.0; columns as usize];
                    for (row, found) in stored.iter().zip(&alone[0]) {
                        format.decode_row(row, &mut weights);
                        let terms = weights.iter().zip(cast_slice::<_, f32>(inputs[0]));
                        let terms =
                            terms.map(|(&weight, &input)| f64::from(weight) * f64::from(input));
                        let (sum, size) =
                            (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                        assert!(
                            (f64::from(*found) - sum).abs() <= 1e-6 * size,
                            "{format}, {level:?}"
                        );
                    }
                }
            }
        }
    }
}
