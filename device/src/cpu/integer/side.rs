//! A bundle's side data, as a scale and an offset for each group of each of 16 rows.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};
use laguna_compiler::format::{Float, Format, Quantised, Scales};

use super::tile::Ahead;
use super::{Matrix, UNIT};
use crate::cpu::simd::{Line, Words, from_e4m3_bits, from_e8m0_bits, from_low_f16, to_float};

/// In a block of a K-quant.
pub(super) const BLOCK_UNITS: usize = 8;

/// `weight = byte * scale + offset`, as `[scales, offsets]`.
pub(super) type Affine = [Line; 2];

/// The `index`th field of each row's words.
#[inline(always)]
pub(super) fn field<S: Simd>(simd: S, words: &[Words], index: usize, bits: u32) -> u32x16<S> {
    bits_at(simd, words, index * bits as usize, bits)
}

#[inline(always)]
fn bits_at<S: Simd>(simd: S, words: &[Words], at: usize, bits: u32) -> u32x16<S> {
    let (word, shift) = (at / 32, at as u32 % 32);
    let mut found = words[word].load(simd) >> shift;
    if shift + bits > 32 {
        found |= words[word + 1].load(simd) << (32 - shift);
    }
    found & u32::MAX >> (32 - bits)
}

/// Whether a matrix has whole blocks of Q4_K, Q5_K or Q6_K, which are most of most files.
pub(super) fn has_usual_blocks(format: Quantised, units: usize) -> bool {
    let usual = [Format::Q4_K, Format::Q5_K, Format::Q6_K].map(Format::interleaved);
    usual.contains(&Format::Quantised(format)) && units.is_multiple_of(BLOCK_UNITS)
}

/// As [`read`], for such a matrix, in half the time. It also asks for a line of each stream of
/// weights for every other unit, so that memory is not idle meanwhile.
#[inline(always)]
pub(super) fn read_blocks<S: Simd>(
    simd: S,
    matrix: &Matrix,
    side: &[Words],
    first_unit: usize,
    out: &mut [Affine],
    ahead: &mut Ahead,
) {
    let (extras, first) = (&side[matrix.layout.extras_at as usize / 4..], first_unit / BLOCK_UNITS);
    let mut own = Ahead { stride: 64, ..*ahead };
    if matrix.groups() == 1 {
        for (block, out) in (first..).zip(out.as_chunks_mut::<BLOCK_UNITS>().0) {
            let (words, factors) = (&side[3 * block..][..3], extras[block].load(simd));
            let (scale, offset) = (from_low_f16(factors), -from_low_f16(factors >> 16));
            each_of_eight!(|unit| {
                if unit.is_multiple_of(2) {
                    own.touch(simd, 2);
                }
                out[unit][0].0 = (scale * to_float(field(simd, words, 2 * unit, 6))).to_array();
                out[unit][1].0 =
                    (offset * to_float(field(simd, words, 2 * unit + 1, 6))).to_array();
            });
        }
    } else {
        for (block, out) in (first..).zip(out.as_chunks_mut::<{ 2 * BLOCK_UNITS }>().0) {
            let (words, factor) =
                (&side[4 * block..][..4], from_low_f16(field(simd, extras, block, 16)));
            each_of_eight!(|unit| {
                if unit.is_multiple_of(2) {
                    own.touch(simd, 2);
                }
                for group in [2 * unit, 2 * unit + 1] {
                    let scale = factor * to_float(field(simd, words, group, 8) - 128);
                    (out[group][0].0, out[group][1].0) =
                        (scale.to_array(), (scale * -32.0).to_array());
                }
            });
        }
    }
    (ahead.at, ahead.stride) = (own.at, ahead.stride - 32);
}

/// Fills `out` for each unit from `first_unit` on, or for each half of one if groups are halves.
/// `zero` is the byte that stands for 0, besides any zero point.
#[inline(always)]
pub(super) fn read<S: Simd>(
    simd: S,
    &Matrix { format, layout, step, .. }: &Matrix,
    (side, zero): (&[Words], f32),
    first_unit: usize,
    out: &mut [Affine],
) {
    let (first, columns) = ((first_unit * UNIT) as u32, format.group.min(UNIT as u32));
    let (scale_bits, extra) = (format.scale_field().bits, format.extra_field());
    let (extra_bits, extra_columns) =
        extra.map_or((0, u32::MAX), |extra| (extra.bits, extra.columns));
    // A loop for each kind keeps the common ones short. `$made` is made once for each extra field.
    macro_rules! each {
        ($bits:expr, |$extra:pat_param| $made:expr, |$stored:ident, $shared:pat_param| $affine:expr) => {{
            let (mut group, mut group_left) =
                (first / format.group, format.group - first % format.group);
            let (mut index, mut left) =
                (first / extra_columns, extra_columns - first % extra_columns);
            let mut rest = out;
            while !rest.is_empty() {
                let (served, after) =
                    rest.split_at_mut(rest.len().min((left >> columns.ilog2()) as usize));
                let $extra = match extra {
                    Some(_) => bits_at(
                        simd,
                        side,
                        (8 * layout.extras_at + index * extra_bits) as usize,
                        extra_bits,
                    ),
                    None => u32x16::splat(simd, 0),
                };
                let $shared = $made;
                for [scales, offsets] in served {
                    let $stored = field(simd, side, group as usize, $bits);
                    let (scale, offset): (f32x16<S>, f32x16<S>) = $affine;
                    (scales.0, offsets.0) = (scale.to_array(), offset.to_array());
                    group_left -= columns;
                    if group_left == 0 {
                        (group, group_left) = (group + 1, format.group);
                    }
                }
                (rest, index, left) = (after, index + 1, extra_columns);
            }
        }};
    }
    macro_rules! floats {
        ($bits:expr, |$stored:ident| $scale:expr) => {
            each!($bits, |zero_point| -(to_float(zero_point) + zero), |$stored, lowest| {
                let scale: f32x16<S> = $scale;
                (scale * step, scale * step * lowest)
            })
        };
    }
    match format.scales {
        Scales::Float(Float::F32) => floats!(32, |stored| stored.bitcast()),
        Scales::Float(Float::F16) => floats!(16, |stored| from_low_f16(stored)),
        Scales::Float(Float::Bf16) => floats!(16, |stored| (stored << 16).bitcast()),
        Scales::E8m0 => floats!(8, |stored| from_e8m0_bits(stored)),
        Scales::F16Pair => {
            each!(32, |_| (), |stored, _| (from_low_f16(stored), from_low_f16(stored >> 16)))
        }
        Scales::E4m3 => each!(8, |divisor| divisor.bitcast::<f32x16<S>>(), |stored, divisor| {
            let scale = from_e4m3_bits(stored) / divisor * step;
            (scale, scale * -zero)
        }),
        Scales::Odd { bits, .. } => {
            each!(scale_bits, |factor| from_low_f16(factor) * step, |stored, factor| {
                let scale = factor * to_float((stored & ((1 << bits) - 1)) << 1 | 1);
                (scale, scale * -zero)
            })
        }
        Scales::Int { bits, minimums: false, .. } => {
            each!(bits, |factor| from_low_f16(factor) * step, |stored, factor| {
                let scale = factor * to_float(stored - (1 << (bits - 1)));
                (scale, scale * -zero)
            })
        }
        Scales::Int { bits, minimums: true, .. } => each!(
            scale_bits,
            |factors| (from_low_f16(factors), -from_low_f16(factors >> 16)),
            |stored, (scale, offset)| {
                (scale * to_float(stored & ((1 << bits) - 1)), offset * to_float(stored >> bits))
            }
        ),
    }
}
