//! Decoding one row, plainly: the reference for every device's decoder.

use super::float::{widen_e4m3, widen_e8m0};
use super::{
    COLUMN_ALIGNMENT, Codes, Field, Float, Format, Grid, Order, Quantised, RUN, RowLayout, Scales,
};

const UNIT: usize = COLUMN_ALIGNMENT as usize;

/// The `index`th field of `bits` bits (up to 32), lowest bits first.
#[inline]
pub fn read_bits(bytes: &[u8], index: usize, bits: u32) -> u32 {
    let first = index * bits as usize;
    let holding = &bytes[first / 8..(first + bits as usize).div_ceil(8)];
    let word = holding.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    (word >> (first % 8)) as u32 & u32::MAX >> (32 - bits)
}

impl Field {
    fn read(self, bytes: &[u8], column: u32) -> u32 {
        read_bits(bytes, (column / self.columns) as usize, self.bits)
    }
}

/// Adds a plane's bits of one unit to `codes`, `above` their lowest.
fn add_plane(order: Order, (plane, bits): (&[u8], u32), above: u32, codes: &mut [u8; UNIT]) {
    for (column, code) in codes.iter_mut().enumerate() {
        let (word, shift) = order.place(column, bits as usize);
        let word = u32::from_le_bytes(plane.as_chunks().0[word]);
        *code |= ((word >> shift) as u8 & ((1 << bits) - 1)) << above;
    }
}

/// `weight = (value - zero) * scale - minimum`
#[derive(Clone, Copy, Default)]
struct Affine {
    zero: f32,
    scale: f32,
    minimum: f32,
}

impl Quantised {
    /// For a grid, those of its codebook.
    fn unit_codes(self, layout: RowLayout, row: &[u8], unit: usize) -> [u8; UNIT] {
        let ([low_bits, high_bits], mut codes) = (self.planes(), [0; UNIT]);
        let low = &row[4 * unit * low_bits as usize..];
        let high = &row[layout.high_at as usize + 4 * unit * high_bits as usize..];
        if let Some(grid) = self.grid() {
            let words = [0, 1, 2, 3].map(|run: u32| {
                let mut in_planes = read_bits(low, run as usize, RUN * low_bits);
                if high_bits != 0 {
                    in_planes |= read_bits(high, run as usize, RUN * high_bits) << (RUN * low_bits);
                }
                let column = (unit * UNIT) as u32 + run * RUN;
                let field = self.scale_field().read(&row[layout.code_bytes as usize..], column);
                grid.expand(Grid::entries(Order::Bundled), run, in_planes, field).to_le_bytes()
            });
            add_plane(Order::Bundled, (words.as_flattened(), 4), 0, &mut codes);
        } else if low_bits == 8 {
            codes.copy_from_slice(&low[..UNIT]);
        } else {
            add_plane(self.order, (low, low_bits), 0, &mut codes);
            if high_bits != 0 {
                add_plane(self.order, (high, high_bits), low_bits, &mut codes);
            }
        }
        codes
    }

    fn affine(self, layout: RowLayout, side: &[u8], column: u32) -> Affine {
        let stored = self.scale_field().read(side, column);
        let extras = &side[layout.extras_at as usize..];
        let extra = self.extra_field().map_or(0, |field| field.read(extras, column));
        let factor = |bits: u32| Float::F16.widen(bits);
        let (scale, minimum) = match self.scales {
            Scales::Float(float) => (float.widen(stored), 0.0),
            Scales::F16Pair => (factor(stored), -factor(stored >> 16)),
            Scales::E8m0 => (widen_e8m0(stored as u8), 0.0),
            Scales::Odd { bits, .. } => {
                (factor(extra) * (2 * (stored % (1 << bits)) + 1) as f32, 0.0)
            }
            Scales::E4m3 => (widen_e4m3(stored as u8) / f32::from_bits(extra), 0.0),
            Scales::Int { bits, minimums: false, .. } => {
                (factor(extra) * (stored as i32 - (1 << (bits - 1))) as f32, 0.0)
            }
            Scales::Int { bits, minimums: true, .. } => (
                factor(extra) * (stored % (1 << bits)) as f32,
                factor(extra >> 16) * (stored >> bits) as f32,
            ),
        };
        let zero = match self.codes {
            Codes::Int => self.zero(),
            Codes::ZeroPoints => extra,
            Codes::Table(_) | Codes::Grid(_) | Codes::E4m3 => 0,
        };
        Affine { zero: zero as f32, scale, minimum }
    }

    fn decode(self, row: &[u8], out: &mut [f32], value: impl Fn(u8) -> f32) {
        let layout = Format::Quantised(self).row_layout(out.len() as u32);
        let side = &row[layout.code_bytes as usize..];
        let run = UNIT.min(self.group as usize);
        let (mut affine, mut column, mut group_end) = (Affine::default(), 0, 0);
        for (unit, out) in out.chunks_mut(UNIT).enumerate() {
            let codes = self.unit_codes(layout, row, unit);
            for (out, codes) in out.chunks_mut(run).zip(codes.chunks(run)) {
                if column == group_end {
                    (affine, group_end) = (self.affine(layout, side, column), column + self.group);
                }
                column += run as u32;
                for (weight, &code) in out.iter_mut().zip(codes) {
                    *weight = (value(code) - affine.zero) * affine.scale - affine.minimum;
                }
            }
        }
    }
}

impl Format {
    /// Decodes a row that is not in a bundle into `out`, whose length is the number of columns.
    pub fn decode_row(self, row: &[u8], out: &mut [f32]) {
        match self {
            Self::Float(float) => float.decode(row, out),
            Self::Quantised(format) if let Some(codebook) = format.codebook() => {
                let (levels, step) = codebook.levels();
                let values = levels.map(|level| f32::from(level) * step);
                format.decode(row, out, |code| values[usize::from(code & 15)]);
            }
            Self::Quantised(format) if format.codes == Codes::E4m3 => {
                format.decode(row, out, widen_e4m3)
            }
            Self::Quantised(format) => format.decode(row, out, f32::from),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_bit_codes_are_offset_binary_with_the_odd_columns_in_the_high_half() {
        let mut row = [0; 20];
        row[..4].copy_from_slice(&0x7531_6420_u32.to_le_bytes());
        Float::Bf16.encode(0.5, &mut row[16..]);
        let mut weights = [0.0; 7];
        Format::int(4, 32, Float::Bf16, false).decode_row(&row, &mut weights);
        assert_eq!(weights, [-4.0, -3.5, -3.0, -2.5, -2.0, -1.5, -1.0]);
    }

    #[test]
    fn fp8_has_subnormals_and_no_infinity() {
        let bytes = [0x00, 0x01, 0x08, 0x38, 0x7e, 0xb9];
        assert_eq!(bytes.map(widen_e4m3), [0.0, 1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.125]);
    }
}
