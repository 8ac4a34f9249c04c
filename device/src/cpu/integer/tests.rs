use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;
use fearless_simd::dispatch;
use laguna_compiler::format::Float;

use super::*;
use crate::cpu::Instructions;
use crate::random_row;

const ROWS: usize = 3 * LANES;

fn levels() -> Vec<Level> {
    let with_dots = Instructions::available().filter(|&set| set != Instructions::Baseline);
    let levels: Vec<Level> = with_dots.filter_map(Instructions::level).collect();
    assert!(!levels.is_empty(), "this processor has no integer dot products");
    levels
}

fn formats() -> impl Iterator<Item = Quantised> {
    let others = [
        Format::int(4, 32, Float::Bf16, true),
        Format::int(8, 96, Float::F32, true),
        Format::int(4, 128, Float::F16, false),
    ];
    let all = Format::NAMED.into_iter().map(|(_, format)| format).chain(others);
    all.filter_map(|format| match format.interleaved() {
        Format::Quantised(format) => {
            Some(format).filter(|format| format.order == Order::Interleaved)
        }
        Format::Float(_) => None,
    })
}

fn blocks(level: Level, values: &[f32]) -> Vec<Block> {
    let mut lines = vec![Line::ZERO; 2 * values.len().div_ceil(UNIT)];
    cast_slice_mut(&mut lines)[..values.len()].copy_from_slice(values);
    let mut blocks = bytemuck::zeroed_vec(lines.len() / 2);
    dispatch!(level, simd => round(simd, &lines, &mut blocks));
    blocks
}

/// For each input, its product with each of `ROWS` rows.
fn products(level: Level, format: Quantised, rows: &[u8], inputs: &[Vec<f32>]) -> Vec<f32> {
    let matrix = Matrix::new(format, inputs[0].len() as u32);
    let mut words: Vec<Words> = bytemuck::pod_collect_to_vec(rows);
    matrix.layout.bundle(cast_slice_mut(&mut words));
    let blocks: Vec<Vec<Block>> = inputs.iter().map(|input| blocks(level, input)).collect();
    let blocks: Vec<&[Block]> = blocks.iter().map(Vec::as_slice).collect();
    let bundles = Bundles { matrix: &matrix, words: &words, next: std::ptr::null() };
    multiply(level, bundles, &blocks, &mut Workspace::default()).to_vec()
}

/// Against the plain decoder, which the golden data checks, and inputs that are rounded here.
fn assert_right(format: Quantised, rows: &[u8], input: &[f32], found: &[f32]) {
    let rounded = input.chunks(UNIT).flat_map(|unit| {
        let scale = unit.iter().fold(1e-30, |most, value| value.abs().max(most)) / 127.0;
        unit.iter()
            .map(move |value| f64::from((value / scale).round_ties_even()) * f64::from(scale))
    });
    let (format, mut weights) = (Format::Quantised(format), vec![0.0; input.len()]);
    for (row, &found) in rows.chunks(rows.len() / ROWS).zip(found) {
        format.decode_row(row, &mut weights);
        let sum: f64 =
            weights.iter().zip(rounded.clone()).map(|(&weight, x)| f64::from(weight) * x).sum();
        // Codes count from the lowest weight, so f32's error goes with the largest, even for a 0.
        let largest = weights.iter().fold(0.0, |most, weight| weight.abs().max(most));
        let size = f64::from(largest) * rounded.clone().map(f64::abs).sum::<f64>();
        assert!((f64::from(found) - sum).abs() <= 2e-6 * size, "{format}: {found}, not {sum}");
    }
}

#[test]
fn every_format_gives_a_row_the_same_right_bits_among_any_inputs() {
    let mut rng = Rng::with_seed(0);
    for format in formats() {
        // The last two are several chunks wide, and one's inputs do not all fit the cache at once.
        for (columns, count) in [(32, 3), (200, 16), (2304, 19), (4400, 43)] {
            let row = |_| random_row(Format::Quantised(format), columns, 1.0, &mut rng);
            let rows: Vec<u8> = (0..ROWS).flat_map(row).collect();
            let mut inputs = vec![vec![0.0; columns as usize]; count];
            inputs.iter_mut().for_each(|input| input.fill_with(|| rng.f32() - 0.5));
            inputs[1][7] = 3e6;
            for level in levels() {
                let run = |inputs: &[Vec<f32>]| products(level, format, &rows, inputs);
                let alone: Vec<Vec<f32>> = inputs.chunks(1).map(run).collect();
                for together in (2..count.min(16)).chain([count]) {
                    assert_eq!(run(&inputs[..together]), alone[..together].concat(), "{format:?}");
                }
                (0..2).for_each(|input| assert_right(format, &rows, &inputs[input], &alone[input]));
            }
        }
    }
}

#[test]
fn the_largest_codes_and_inputs_overflow_no_sum() {
    let mut rng = Rng::with_seed(1);
    for (format, codes) in formats().flat_map(|format| [(format, 0xff), (format, 0x77)]) {
        let layout = Format::Quantised(format).row_layout(256);
        let mut row = random_row(Format::Quantised(format), 256, 1.0, &mut rng);
        row[..layout.code_bytes as usize].fill(codes);
        let (rows, inputs) = (row.repeat(ROWS), [vec![1.0; 256], vec![-1.0; 256]]);
        for level in levels() {
            let found = products(level, format, &rows, &inputs);
            assert_eq!(products(level, format, &rows, &inputs[..1]), found[..ROWS]);
            (0..2).for_each(|at| assert_right(format, &rows, &inputs[at], &found[at * ROWS..]));
        }
    }
}

#[test]
fn rounding_keeps_small_units_beside_huge_ones_and_hides_nothing_broken() {
    for level in levels() {
        for size in [0.0, 1e-42, 1e-30, 1e-3, 7e4, 1e30] {
            let values: Vec<f32> = (0..UNIT).map(|at| size * (at as f32 - 20.0)).collect();
            let block = blocks(level, &[vec![1e30; UNIT], values.clone()].concat())[1];
            for (&code, value) in cast_slice::<_, i8>(&block.codes).iter().zip(values) {
                let error = (f32::from(code) * block.scale - value).abs();
                assert!(error <= (20.0 * size / 253.0).max(f32::MIN_POSITIVE), "{value}");
            }
        }
        for broken in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!blocks(level, &[1.0, broken, 2.0])[0].scale.is_finite());
        }
    }
}
