//! Single matmuls against f64 with identically rounded inputs.

use std::collections::BTreeMap;
use std::iter::repeat;

use bytemuck::{Zeroable, bytes_of, cast_slice};
use fastrand::Rng;
use laguna_compiler::format::{Float, Format, Grid, Order, Quantised, Scales};
use laguna_compiler::plan::{
    BufferId, Epilogue, Kernel, Launch, Matmul, NarrowedRow, Part, Plan, Rows, View, Weights,
};
use laguna_compiler::step::Header;
use laguna_device::{Device, Job, random_row};
use laguna_tests::{Setup, exhaustive, on_emulator};
use pollster::block_on;

use super::{BF16, W8, real_matmuls};
use crate::cuda_sass::RTX_3090;

const F16: Format = Format::Float(Float::F16);
/// What the tensor cores' own arithmetic may add, as a share of the error of rounding the input.
const TRUNCATION: f64 = 0.05;
const INPUT: BufferId = BufferId::Scratch(0);
const OUT: BufferId = BufferId::Scratch(1);
const NARROWED: BufferId = BufferId::Scratch(2);
pub(super) const GROUPS: BufferId = BufferId::Scratch(3);

/// A stack of random matrices, which all experts share.
pub(super) struct Stack {
    weights: Weights,
    stored: Vec<u8>,
    /// Each row, decoded, with its format.
    rows: Vec<(Format, Vec<f32>)>,
}

impl Stack {
    /// Each matrix has a row for each of its gains.
    pub(super) fn new(columns: u32, matrices: &[(Format, Vec<f32>)], rng: &mut Rng) -> Self {
        let (mut parts, mut stored, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        for &(format, ref gains) in matrices {
            let (layout, offset, first) = (format.row_layout(columns), stored.len(), rows.len());
            for &gain in gains {
                let row = random_row(format, columns, gain, rng);
                let mut decoded = vec![0.0; columns as usize];
                format.decode_row(&row, &mut decoded);
                stored.extend(row);
                rows.push((format, decoded));
            }
            stored.resize(offset + layout.matrix_bytes(gains.len() as u32) as usize, 0);
            layout.bundle(&mut stored[offset..]);
            parts.push(Part {
                experts: 0..u32::MAX,
                rows: first as u32..rows.len() as u32,
                format,
                buffer: BufferId::Weights(0),
                offset: offset as u64,
                expert_stride: 0,
            });
        }
        Self { weights: Weights { columns, parts }, stored, rows }
    }

    /// Multiplies the rows of `input`, in the tiles of `like`. Gives a row for each row or pair.
    pub(super) fn multiply(
        &self,
        device: &mut dyn Device,
        like: &Matmul,
        input: &[Vec<f32>],
        groups: &[u32],
    ) -> Vec<Vec<f32>> {
        let out = View::whole(OUT, self.rows.len() as u32);
        let matmul = Matmul {
            input: View::whole(INPUT, self.weights.columns),
            norm: None,
            weights: self.weights.clone(),
            paired: false,
            epilogue: Epilogue::store(out),
            narrowed: Some(NARROWED),
            ..like.clone()
        };
        let header = Header { rows: input.len() as u32, ..Header::zeroed() };
        let (input, results) = (input.concat(), (header.rows * like.rows.slots) as usize);
        let contents = [
            (BufferId::Step, bytes_of(&header)),
            (BufferId::Weights(0), &self.stored),
            (BufferId::Grids, cast_slice(Grid::entries(Order::Bundled))),
            (INPUT, cast_slice(&input)),
            (GROUPS, cast_slice(groups)),
        ];
        let contents = contents.iter().filter(|(_, bytes)| !bytes.is_empty());
        let mut sizes: BTreeMap<BufferId, u64> = contents
            .clone()
            .map(|&(id, bytes)| (id, bytes.len().next_multiple_of(16) as u64))
            .collect();
        let row = NarrowedRow::new(self.weights.columns, self.rows.iter().map(|row| row.0));
        let words = results * out.stride as usize;
        sizes.extend([
            (NARROWED, u64::from(4 * header.rows * row.words())),
            (OUT, 4 * words as u64),
        ]);
        block_on(device.allocate(&[sizes])).expect("the buffers fit");
        for &(buffer, bytes) in contents {
            device.write(0, buffer, 0, bytes).expect("the buffer is there");
        }
        let kernel = Kernel::Matmul(matmul);
        let plan =
            Plan::of(vec![Launch { card: 0, scope: "test".into(), ops: Vec::new(), kernel }]);
        let plan = block_on(device.prepare(&plan)).expect("the kernels compile");
        let job = Job { writes: &[], plan, context: 1, reads: &[(0, OUT, words)] };
        let found = block_on(device.complete(job)).expect("the kernels run").remove(0);
        (0..results).map(|row| cast_slice(&found[out.row(row)]).to_vec()).collect()
    }

    /// For each format, the root mean square of the errors, and the worst. Each is a share of the
    /// root of its product's squared terms, which is the usual size of such a product.
    fn errors(&self, input: &[Vec<f32>], found: &[Vec<f32>]) -> Vec<(Format, f64, f64)> {
        let of_part = |part: &Part| {
            let mut errors = Vec::new();
            let operand = NarrowedRow::operand_type(part.format);
            for (x, found) in input.iter().map(|x| rounded(x, operand)).zip(found) {
                for row in part.rows.clone().map(|row| row as usize) {
                    let terms = self.rows[row].1.iter().zip(&x).map(|(&w, x)| f64::from(w) * x);
                    let size = terms.clone().map(|term| term * term).sum::<f64>().sqrt();
                    let error = (f64::from(found[row]) - terms.sum::<f64>()).abs();
                    errors.push(error / size.max(f64::MIN_POSITIVE));
                }
            }
            let mean = errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64;
            (part.format, mean.sqrt(), errors.into_iter().fold(0.0, f64::max))
        };
        self.weights.parts.iter().map(of_part).collect()
    }
}

/// To the bits of `operand`, at any size.
fn rounded(row: &[f32], operand: Float) -> Vec<f64> {
    let largest = row.iter().fold(1e-30, |most, x| x.abs().max(most));
    let up = (14.0 - largest.log2().floor()).exp2();
    row.iter().map(|x| f64::from(operand.widen(operand.narrow(x * up)) / up)).collect()
}

/// Rounding to the nearest leaves errors whose root mean square is about 0.21 of the last place of 1.
fn rounding_error(operand: Float) -> f64 {
    0.21 * if operand == Float::F16 { 2_f64.powi(-10) } else { 2_f64.powi(-7) }
}

pub(super) fn random_input(columns: u32, sizes: &[f32], rng: &mut Rng) -> Vec<Vec<f32>> {
    let row = |size: &f32| (0..columns).map(|_| size * (2.0 * rng.f32() - 1.0)).collect();
    sizes.iter().map(row).collect()
}

/// Dense matmuls whose blocks take 128 tokens and 128 rows of weights, and 64 of each.
fn largest_and_smallest_blocks() -> [Matmul; 2] {
    let real = real_matmuls(&RTX_3090, ("xs-2.1", 1), 64, None).swap_remove(0);
    let rows = Rows { capacity: 128 * RTX_3090.multiprocessors, ..real.rows };
    [Matmul { rows, tile_rows: 128, ..real.clone() }, real]
}

/// The weights of such a format are rounded too: to bf16, or as a share of their unit's largest scale.
fn rounds_weights(format: Format) -> bool {
    match format {
        Format::Float(float) => float == Float::F32,
        Format::Quantised(quantised) => quantised.has_minimums() || quantised.group < 32,
    }
}

/// With gains of 1e-3 and less, scales that are stored as f16 are subnormal or zero. The other types
/// of scale are also tried far outside f16's range.
#[test]
#[ignore = "needs the CUDA emulator"]
fn each_format_keeps_its_precision_at_any_size_of_weights_and_inputs() {
    let usual = ["bf16", "fp8", "nvfp4", "q6_k", "q5_k", "q5_1", "q2_k", "iq3_s", "iq1_m"];
    let named = Format::NAMED.iter().filter(|(name, _)| exhaustive() || usual.contains(name));
    let others = [F16, Format::Float(Float::F32), Format::int(4, 64, Float::Bf16, true)];
    let with_gains = |format| {
        let is_f16 =
            |scales| !matches!(scales, Scales::Float(Float::Bf16) | Scales::E4m3 | Scales::E8m0);
        let within_f16 = format == F16
            || matches!(format, Format::Quantised(Quantised { scales, .. }) if is_f16(scales));
        let [least, most] = if within_f16 { [1e-6, 1e4] } else { [1e-12, 1e12] };
        (format, [least, 1e-4, 1e-3, 1.0, most].repeat(7))
    };
    let matrices: Vec<_> = named.map(|&(_, format)| format).chain(others).map(with_gains).collect();
    on_emulator(&[], || {
        let (mut device, rng) = (Setup::CUDA.device(), &mut Rng::with_seed(1));
        let blocks = largest_and_smallest_blocks();
        let blocks = &blocks[..if exhaustive() { 2 } else { 1 }];
        // More than the stages of any ring, and a whole number of none.
        let columns = 812;
        let input = random_input(columns, &[1.0, 1e-12, 1e12, 0.0, 4e5].repeat(2), rng);
        for (matrices, like) in matrices.chunks(3).flat_map(|three| repeat(three).zip(blocks)) {
            let stack = Stack::new(columns, matrices, rng);
            let found = stack.multiply(device.as_mut(), like, &input, &[]);
            for (format, mean, worst) in stack.errors(&input, &found) {
                let rounding = rounding_error(NarrowedRow::operand_type(format));
                let (mean, worst) = (mean / rounding, worst / rounding);
                println!("{format}: {mean:.4} of the rounding, and at worst {worst:.3}");
                let allowed = if rounds_weights(format) { 1.5 } else { TRUNCATION };
                assert!(mean <= allowed && worst <= 6.0 * allowed, "{format}");
            }
        }
    });
}

/// The longest rows are those of S's drafter, which takes in six layers' outputs.
#[test]
#[ignore = "needs the CUDA emulator"]
fn truncation_along_the_longest_rows_stays_far_below_the_rounding() {
    on_emulator(&[], || {
        let (columns, rng) = (6 * 3072, &mut Rng::with_seed(2));
        let stack = Stack::new(columns, &[BF16, W8].map(|format| (format, vec![1.0; 16])), rng);
        let input = random_input(columns, &[1.0; 8], rng);
        let [_, like] = largest_and_smallest_blocks();
        let found = stack.multiply(Setup::CUDA.device().as_mut(), &like, &input, &[]);
        for (format, mean, _) in stack.errors(&input, &found) {
            let share = mean / rounding_error(NarrowedRow::operand_type(format));
            println!("{format}: {share:.4} of the rounding");
            assert!(share <= TRUNCATION, "{format}");
        }
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_row_has_the_same_bits_beside_any_others_and_in_any_tile() {
    on_emulator(&[], || {
        let (mut device, rng) = (Setup::CUDA.device(), &mut Rng::with_seed(3));
        let stack = Stack::new(200, &[BF16, W8].map(|format| (format, vec![1.0; 70])), rng);
        let sizes = [1e9, f32::NAN, 1e-9, f32::INFINITY, 1.0].repeat(30);
        let input = random_input(200, &sizes, rng);
        let [large, small] = largest_and_smallest_blocks();
        let together = stack.multiply(device.as_mut(), &large, &input, &[]);
        let picked = [4, 124, 149];
        let alone = picked.map(|row| input[row].clone());
        let alone = stack.multiply(device.as_mut(), &small, &alone, &[]);
        assert_eq!(picked.map(|row| together[row].clone()), alone[..]);
        assert!(together[1].iter().chain(&together[3]).all(|value| !value.is_finite()));
    });
}
