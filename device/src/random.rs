//! Random weights, for checks and benchmarks.

use fastrand::Rng;
use laguna_compiler::format::{Codes, Float, Format, RowWriter, Scales};

/// Random bytes, read as FP8, are about as large as numbers drawn evenly up to this.
const E4M3_BOUND: f32 = 190.0;

/// A row, not yet in a bundle, whose product with a normed input has a size near `gain`.
pub fn random_row(format: Format, columns: u32, gain: f32, rng: &mut Rng) -> Vec<u8> {
    let bound = gain * (3.0 / columns as f32).sqrt();
    let layout = format.row_layout(columns);
    let mut row = vec![0; layout.bytes as usize];
    let quantised = match format {
        Format::Quantised(quantised) => quantised,
        Format::Float(float) => {
            for element in row.chunks_mut(float.bytes() as usize).take(columns as usize) {
                float.encode(bound * (2.0 * rng.f32() - 1.0), element);
            }
            return row;
        }
    };
    rng.fill(&mut row[..layout.code_bytes as usize]);
    let code_bound = match quantised.codes {
        Codes::Int | Codes::ZeroPoints => (1 << (quantised.bits - 1)) as f32,
        Codes::Table(_) | Codes::Grid(_) => {
            let (levels, step) = quantised.codebook().expect("both have one").levels();
            levels.iter().map(|&level| f32::from(level) * step).fold(0.0, f32::max)
        }
        Codes::E4m3 => E4M3_BOUND,
    };
    // Random codes are not centred on the zero point. With scales of one sign, that would push all
    // of a row's products the same way.
    let scale = |rng: &mut Rng| {
        let sign = if rng.bool() { 1.0 } else { -1.0 };
        sign * bound * (0.5 + rng.f32()) / code_bound
    };
    let mut writer = RowWriter::new(quantised, columns, &mut row);
    writer.scales(|_| match quantised.scales {
        Scales::Float(float) => float.narrow(scale(rng)),
        Scales::F16Pair => {
            let scale = scale(rng);
            Float::F16.narrow(scale) | Float::F16.narrow(-scale * code_bound) << 16
        }
        Scales::E8m0 => scale(rng).abs().to_bits() >> 23,
        Scales::E4m3 | Scales::Int { .. } | Scales::Odd { .. } => rng.u32(..),
    });
    writer.extras(|_| match quantised.scales {
        Scales::Float(_) | Scales::F16Pair | Scales::E8m0 => rng.u32(..),
        Scales::Odd { bits, .. } => Float::F16.narrow(scale(rng) / (1 << bits) as f32),
        Scales::E4m3 => (E4M3_BOUND / scale(rng).abs()).to_bits(),
        Scales::Int { bits, .. } => {
            let factor = scale(rng) / (1 << (bits - 1)) as f32;
            Float::F16.narrow(factor) | Float::F16.narrow(factor * code_bound) << 16
        }
    });
    row
}
