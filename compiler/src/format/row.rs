//! Writing and decoding one row.

use super::float::widen_e4m3;
use super::{COLUMN_ALIGNMENT, Codes, Field, Float, Format, Quantised, RowLayout, Scales};

const UNIT: usize = COLUMN_ALIGNMENT as usize;

/// The `index`th field of `bits` bits (up to 32), lowest bits first.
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

    /// Sets the zeroed fields of a row, given the value for each one's first column.
    fn write(self, bytes: &mut [u8], columns: u32, mut value: impl FnMut(u32) -> u32) {
        let (bits, starts) = (self.bits as usize, (0..columns).step_by(self.columns as usize));
        for (first, column) in (0..).step_by(bits).zip(starts) {
            let word = u64::from(value(column) & u32::MAX >> (32 - bits)) << (first % 8);
            let holding = &mut bytes[first / 8..(first + bits).div_ceil(8)];
            holding.iter_mut().zip(word.to_le_bytes()).for_each(|(byte, new)| *byte |= new);
        }
    }
}

/// Where a column of a unit lies in a plane of fewer than 8 bits: its word, and its shift.
const fn place(column: usize, bits: usize) -> (usize, usize) {
    (column * bits / 32, column * bits % 32 / (2 * bits) * bits + column % 2 * 16)
}

/// Adds a plane's bits of one unit to `codes`, `above` their lowest.
fn read_plane<const BITS: usize>(plane: &[u8], unit: usize, above: u32, codes: &mut [u8; UNIT]) {
    let words: [u32; BITS] =
        std::array::from_fn(|word| u32::from_le_bytes(plane.as_chunks().0[unit * BITS + word]));
    for (column, code) in codes.iter_mut().enumerate() {
        let (word, shift) = place(column, BITS);
        *code |= ((words[word] >> shift) as u8 & ((1 << BITS) - 1)) << above;
    }
}

fn write_plane<const BITS: usize>(plane: &mut [u8], unit: usize, above: u32, codes: &[u8; UNIT]) {
    let mut words = [0; BITS];
    for (column, code) in codes.iter().enumerate() {
        let (word, shift) = place(column, BITS);
        words[word] |= u32::from(code >> above & ((1 << BITS) - 1)) << shift;
    }
    plane.as_chunks_mut().0[unit * BITS..][..BITS].copy_from_slice(&words.map(u32::to_le_bytes));
}

/// Fills in a zeroed row: its codes, and then its side data.
pub struct RowWriter<'a> {
    format: Quantised,
    layout: RowLayout,
    columns: u32,
    row: &'a mut [u8],
}

impl<'a> RowWriter<'a> {
    pub fn new(format: Quantised, columns: u32, row: &'a mut [u8]) -> Self {
        Self { format, layout: Format::Quantised(format).row_layout(columns), columns, row }
    }

    /// Takes the codes of each 32 columns, given the first of them.
    pub fn codes(&mut self, mut codes_from: impl FnMut(u32) -> [u8; UNIT]) {
        let [low_bits, high_bits] = self.format.planes();
        let (low, high) = self.row.split_at_mut(self.layout.high_at as usize);
        for (unit, column) in (0..self.columns).step_by(UNIT).enumerate() {
            let codes = codes_from(column);
            match low_bits {
                2 => write_plane::<2>(low, unit, 0, &codes),
                4 => write_plane::<4>(low, unit, 0, &codes),
                _ => low.as_chunks_mut().0[unit] = codes,
            }
            match high_bits {
                0 => {}
                1 => write_plane::<1>(high, unit, low_bits, &codes),
                _ => write_plane::<2>(high, unit, low_bits, &codes),
            }
        }
    }

    /// Takes codes of 4 or 8 bits that are packed in the order of their columns, lowest bits first.
    pub fn packed_codes(&mut self, codes: &[u8]) {
        let plane = &mut self.row[..self.layout.high_at as usize];
        plane[..codes.len()].copy_from_slice(codes);
        if self.format.bits == 8 {
            return;
        }
        let swap = |word: u32, mask: u32, distance: u32| {
            let differing = (word ^ word >> distance) & mask;
            word ^ differing ^ differing << distance
        };
        // Swapping the middle nibbles of each half, and then the middle bytes, parts even from odd.
        for word in plane.as_chunks_mut().0 {
            *word = swap(swap(u32::from_le_bytes(*word), 0x00f0_00f0, 4), 0xff00, 8).to_le_bytes();
        }
    }

    /// Takes the bits of each [scale](Quantised::scale_field), given the first column that it serves.
    pub fn scales(&mut self, scale_at: impl FnMut(u32) -> u32) {
        let side = &mut self.row[self.layout.code_bytes as usize..];
        self.format.scale_field().write(side, self.columns, scale_at);
    }

    /// The same for each [extra](Quantised::extra_field), if the format has them.
    pub fn extras(&mut self, extra_at: impl FnMut(u32) -> u32) {
        let extras = &mut self.row[(self.layout.code_bytes + self.layout.extras_at) as usize..];
        if let Some(field) = self.format.extra_field() {
            field.write(extras, self.columns, extra_at);
        }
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
    fn unit_codes(self, layout: RowLayout, stored: &[u8], unit: usize) -> [u8; UNIT] {
        let ([low_bits, high_bits], mut codes) = (self.planes(), [0; UNIT]);
        match low_bits {
            2 => read_plane::<2>(stored, unit, 0, &mut codes),
            4 => read_plane::<4>(stored, unit, 0, &mut codes),
            _ => codes = stored.as_chunks().0[unit],
        }
        let high = &stored[layout.high_at as usize..];
        match high_bits {
            0 => {}
            1 => read_plane::<1>(high, unit, low_bits, &mut codes),
            _ => read_plane::<2>(high, unit, low_bits, &mut codes),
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
            Codes::Table(_) | Codes::E4m3 => 0,
        };
        Affine { zero: zero as f32, scale, minimum }
    }

    fn decode(self, codes: &[u8], side: &[u8], out: &mut [f32], value: impl Fn(u8) -> f32) {
        let layout = Format::Quantised(self).row_layout(out.len() as u32);
        let run = UNIT.min(self.group as usize);
        let (mut affine, mut column, mut group_end) = (Affine::default(), 0, 0);
        for (unit, out) in out.chunks_mut(UNIT).enumerate() {
            let codes = self.unit_codes(layout, codes, unit);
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
    /// Decodes a row's codes and side data into `out`, whose length is the number of columns.
    pub fn decode(self, (codes, side): (&[u8], &[u8]), out: &mut [f32]) {
        let quantised = match self {
            Self::Float(float) => return float.decode(codes, out),
            Self::Quantised(quantised) => quantised,
        };
        match quantised.codes {
            Codes::Int | Codes::ZeroPoints => quantised.decode(codes, side, out, f32::from),
            Codes::E4m3 => quantised.decode(codes, side, out, widen_e4m3),
            Codes::Table(codebook) => {
                let (levels, step) = codebook.levels();
                let values = levels.map(|level| f32::from(level) * step);
                quantised.decode(codes, side, out, |code| values[usize::from(code & 15)]);
            }
        }
    }

    /// The same for a row that is not in a bundle.
    pub fn decode_row(self, row: &[u8], out: &mut [f32]) {
        self.decode(row.split_at(self.row_layout(out.len() as u32).code_bytes as usize), out);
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
