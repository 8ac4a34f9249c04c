//! A quantised row's side data, as a scale and an offset for each of 16 groups at a time.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x64, u32x16};
use laguna_compiler::format::{Codes, Field, Float, Quantised, RowLayout, Scales};

use super::codes::from_e4m3;
use crate::cpu::simd::{
    LANES, Line, bytes_at, from_bf16, from_e8m0_bits, from_f16, from_f16_bits, from_f32, to_float,
};

/// Picks a packed field for each lane out of 64 bytes.
struct Gather {
    at: usize,
    bytes: [[u8; 4]; LANES],
    shifts: [u32; LANES],
    mask: u32,
}

impl Gather {
    /// For the fields that serve these columns, in a list that starts at byte `list_at`.
    fn new(field: Field, list_at: u32, columns: [u32; LANES]) -> Self {
        let starts = columns.map(|column| column / field.columns * field.bits);
        Self {
            at: (list_at + starts[0] / 8) as usize,
            bytes: starts
                .map(|bit| [0, 1, 2, 3].map(|byte| (bit / 8 - starts[0] / 8 + byte) as u8)),
            shifts: starts.map(|bit| bit % 8),
            mask: u32::MAX >> (32 - field.bits),
        }
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, side: &[u8]) -> u32x16<S> {
        let indices = u8x64::load_array(simd, bytemuck::cast(self.bytes));
        let words = u8x64::load_array(simd, bytes_at(side, self.at)).swizzle_dyn(indices);
        (words.bitcast::<u32x16<S>>() >> u32x16::load_array(simd, self.shifts)) & self.mask
    }
}

/// Reads the side data of rows of one format and width.
pub(super) struct SideReader {
    format: Quantised,
    /// For each 16 groups, their scale fields and their extra fields.
    gathers: Vec<[Gather; 2]>,
}

impl SideReader {
    pub(super) fn new(format: Quantised, layout: RowLayout, groups: u32) -> Self {
        let gathers = |first: u32| {
            let columns =
                std::array::from_fn(|lane| (first + lane as u32).min(groups - 1) * format.group);
            let scale = format.scale_field();
            let (extra, extras_at) =
                format.extra_field().map_or((scale, 0), |extra| (extra, layout.extras_at));
            [Gather::new(scale, 0, columns), Gather::new(extra, extras_at, columns)]
        };
        Self { format, gathers: (0..groups).step_by(LANES).map(gathers).collect() }
    }

    pub(super) fn lines(&self) -> usize {
        self.gathers.len()
    }

    /// For each 16 groups and each row, `[scales, offsets]`, with which
    /// `weight = value of the code * scale + offset`. It helps if `sides` go on past their rows.
    #[inline(always)]
    pub(super) fn read<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        sides: [&[u8]; ROWS],
        out: &mut [[[Line; 2]; ROWS]],
    ) {
        let Quantised { codes, scales, .. } = self.format;
        let none = f32x16::splat(simd, 0.0);
        let zero = if codes == Codes::Int { none + self.format.zero() as f32 } else { none };
        // A loop for each kind keeps the common ones short.
        macro_rules! each {
            (|$side:ident, $stored:ident, $extra:pat_param| $scale_and_minimum:expr) => {
                for ([$stored, extra], out) in self.gathers.iter().zip(out) {
                    for (&$side, [scales, offsets]) in sides.iter().zip(out) {
                        let $extra = extra;
                        let (scale, minimum) = $scale_and_minimum;
                        let zero = if codes == Codes::ZeroPoints {
                            to_float(extra.read(simd, $side))
                        } else {
                            zero
                        };
                        (scales.0, offsets.0) =
                            (scale.to_array(), (-zero).mul_sub(scale, minimum).to_array());
                    }
                }
            };
        }
        match scales {
            Scales::Float(Float::F32) => {
                each!(|side, stored, _| (from_f32(simd, &bytes_at(side, stored.at)), none))
            }
            Scales::Float(Float::F16) => {
                each!(|side, stored, _| (from_f16(simd, &bytes_at(side, stored.at)), none))
            }
            Scales::Float(Float::Bf16) => {
                each!(|side, stored, _| (from_bf16(simd, &bytes_at(side, stored.at)), none))
            }
            Scales::F16Pair => each!(|side, stored, _| {
                let pairs = stored.read(simd, side);
                (from_f16_bits(pairs & 0xffff), -from_f16_bits(pairs >> 16))
            }),
            Scales::E8m0 => {
                each!(|side, stored, _| (from_e8m0_bits(stored.read(simd, side)), none))
            }
            Scales::Odd { bits, .. } => each!(|side, stored, extra| {
                let steps = to_float((stored.read(simd, side) & ((1 << bits) - 1)) << 1 | 1);
                (from_f16_bits(extra.read(simd, side)) * steps, none)
            }),
            Scales::E4m3 => each!(|side, stored, extra| {
                let divisor = f32::from_le_bytes(bytes_at(side, extra.at));
                (from_e4m3(simd, &bytes_at(side, stored.at)) / divisor, none)
            }),
            Scales::Int { bits, minimums: false, .. } => each!(|side, stored, extra| {
                let steps = to_float(stored.read(simd, side) - (1 << (bits - 1)));
                (from_f16_bits(extra.read(simd, side)) * steps, none)
            }),
            Scales::Int { bits, minimums: true, .. } => each!(|side, stored, extra| {
                let (steps, factors) = (stored.read(simd, side), extra.read(simd, side));
                let scale = from_f16_bits(factors & 0xffff) * to_float(steps & ((1 << bits) - 1));
                (scale, from_f16_bits(factors >> 16) * to_float(steps >> bits))
            }),
        }
    }
}
