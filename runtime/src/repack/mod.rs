//! Turns the rows of a checkpoint's matrix into a device's: without loss, unless a shard of floats
//! asks for integers.
//!
//! The readers of checkpoints check shapes and lengths. Here they are taken for granted.

mod ggml;
mod rounding;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use ggml::Ggml;
use laguna_compiler::format::{Float, Format, RowWriter, read_bits};
use laguna_compiler::tensors::Shard;

/// A matrix as a checkpoint stores it.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    /// Rows of [`row_bytes`](Self::row_bytes) each.
    pub codes: &'a [u8],
    pub columns: u32,
    pub encoding: Encoding<'a>,
}

/// What a source's codes mean. A `group` is a multiple of 32 columns, and may be the whole row.
#[derive(Clone, Copy)]
pub(crate) enum Encoding<'a> {
    Float(Float),
    Ggml(Ggml),
    /// ggml's NVFP4, times a number that a tensor of its own holds.
    ScaledGgmlNvfp4(f32),
    /// compressed-tensors' `pack-quantized`. Scales are `[rows][groups]`. Zero points are
    /// `[rows / per word][groups]` words: packed down the rows, unlike the codes.
    Int {
        bits: u32,
        group: u32,
        scale: Float,
        scales: &'a [u8],
        zero_points: Option<&'a [u8]>,
    },
    /// Scales are `[rows / block_rows][groups]`.
    Fp8 {
        block_rows: u32,
        group: u32,
        scale: Float,
        scales: &'a [u8],
    },
    /// Scales are `[rows][columns / 16]`, in FP8, and are divided by the global one.
    Nvfp4 {
        scales: &'a [u8],
        global_scale: f32,
    },
}

impl Source<'_> {
    pub(crate) fn format(&self) -> Format {
        match self.encoding {
            Encoding::Float(float) => Format::Float(float),
            Encoding::Ggml(ggml) => ggml.format(),
            Encoding::Int { bits, group, scale, zero_points, .. } => {
                Format::int(bits, group, scale, zero_points.is_some())
            }
            Encoding::Fp8 { group, scale, .. } => Format::fp8(group, scale),
            Encoding::Nvfp4 { .. } | Encoding::ScaledGgmlNvfp4(_) => Format::NVFP4,
        }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        let bits = self.columns as usize * self.format().bits() as usize;
        let blocks = |ggml: Ggml| {
            (self.columns / ggml.block_weights()) as usize * ggml.block_bytes() as usize
        };
        match self.encoding {
            Encoding::Ggml(ggml) => blocks(ggml),
            Encoding::ScaledGgmlNvfp4(_) => blocks(Ggml::Nvfp4),
            Encoding::Int { .. } => 4 * bits.div_ceil(32),
            _ => bits.div_ceil(8),
        }
    }

    /// The FP8 numbers of these rows: their codes, their scales, or none.
    pub(crate) fn fp8_numbers(&self, rows: Range<usize>) -> &[u8] {
        let (numbers, per_row) = match self.encoding {
            Encoding::Fp8 { .. } => (self.codes, self.row_bytes()),
            Encoding::Nvfp4 { scales, .. } => (scales, self.columns.div_ceil(16) as usize),
            _ => return &[],
        };
        &numbers[rows.start * per_row..rows.end * per_row]
    }

    /// Writes a shard's rows, which count from `first_row`, each into the next of `out`. Those are zeroed.
    pub(crate) fn repack<'b>(
        &self,
        first_row: usize,
        shard: &Shard,
        out: impl Iterator<Item = &'b mut [u8]>,
    ) {
        let bytes = self.row_bytes();
        for (row, out) in shard.rows.clone().map(|row| first_row + row as usize).zip(out) {
            self.repack_row(row, &self.codes[row * bytes..][..bytes], shard, out);
        }
    }

    fn repack_row(&self, row: usize, stored: &[u8], shard: &Shard, out: &mut [u8]) {
        let (start, bits) = (shard.columns.start, self.format().bits());
        let packed = || {
            &stored[(start * bits / 8) as usize..(shard.columns.end * bits).div_ceil(8) as usize]
        };
        let Format::Quantised(format) = shard.format else {
            return out[..packed().len()].copy_from_slice(packed());
        };
        let mut writer = RowWriter::new(format, shard.columns.len() as u32, out);
        if let Format::Float(float) = self.format() {
            return rounding::to_int8(float, packed(), &mut writer);
        }
        // Where the group of one of the shard's columns is, in a tensor with a row of groups for `row`.
        let index = |row: usize, group: u32, column: u32| {
            row * self.columns.div_ceil(group) as usize + ((start + column) / group) as usize
        };
        let scale_bits = format.scale_field().bits;
        match self.encoding {
            Encoding::Float(_) => unreachable!("floats are copied or rounded"),
            Encoding::Ggml(ggml) => ggml.repack(stored, start, &mut writer),
            Encoding::ScaledGgmlNvfp4(factor) => {
                Ggml::Nvfp4.repack(stored, start, &mut writer);
                writer.extras(|_| factor.recip().to_bits());
            }
            Encoding::Int { group, scales, zero_points, .. } => {
                writer.packed_codes(packed());
                writer.scales(|column| read_bits(scales, index(row, group, column), scale_bits));
                let (words, per_word) = (zero_points.unwrap_or_default(), 32 / bits as usize);
                writer.extras(|column| {
                    let word = index(row / per_word, group, column);
                    read_bits(words, word * per_word + row % per_word, bits)
                });
            }
            Encoding::Fp8 { block_rows, group, scales, .. } => {
                writer.packed_codes(packed());
                let row = row / block_rows as usize;
                writer.scales(|column| read_bits(scales, index(row, group, column), scale_bits));
            }
            Encoding::Nvfp4 { scales, global_scale } => {
                writer.packed_codes(packed());
                writer.scales(|column| scales[index(row, format.group, column)].into());
                writer.extras(|_| global_scale.to_bits());
            }
        }
    }
}
