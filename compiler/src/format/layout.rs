//! Where the parts of a matrix lie.
//!
//! A row holds all that decoding it needs, so rows of different matrices can be stacked and
//! interleaved. It is its codes, in whole 16-byte words, and then its side data, in 4-byte words:
//!
//! ```text
//! | low plane | high plane || scales | extras |
//! ```
//!
//! Codes of 8 bits or more are in the order of their columns. In a narrower plane, the even columns
//! of a 32-bit word fill its low half and the odd ones its high half, so that a shift and a mask
//! give a pair of 16-bit numbers. Scales and extras are [fields](Field), packed lowest bit first.
//!
//! Padding each row to 16 bytes would cost short rows a tenth of their size. So on a device, rows
//! lie in bundles of four: the codes of each, and then the side data of each.

use super::{COLUMN_ALIGNMENT, Codes, Format, Quantised, Scales};

/// A quantised matrix is padded to a multiple of this many rows, and can be cut at those.
pub const BUNDLE_ROWS: u32 = 4;

/// So many bits for each run of so many columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub bits: u32,
    pub columns: u32,
}

impl Field {
    fn bytes(self, columns: u32) -> u32 {
        (columns.div_ceil(self.columns) * self.bits).div_ceil(8)
    }

    /// Whether the fields of some 32 columns lie in two 32-bit words.
    pub fn straddles(self) -> bool {
        !(self.bits * COLUMN_ALIGNMENT.div_ceil(self.columns)).is_power_of_two()
    }
}

impl Quantised {
    /// A group's scale, with its minimum above it.
    pub fn scale_field(self) -> Field {
        let bits = match self.scales {
            Scales::Float(float) => 8 * float.bytes(),
            Scales::E4m3 => 8,
            Scales::Int { bits, minimums, .. } => bits << u32::from(minimums),
        };
        Field { bits, columns: self.group }
    }

    /// A group's zero point, or the second level of the scales with that of the minimums above it.
    pub fn extra_field(self) -> Option<Field> {
        const ANY_ROW: u32 = 1 << 30;
        let (bits, columns) = match self.scales {
            Scales::Float(_) if self.codes == Codes::ZeroPoints => (self.bits, self.group),
            Scales::Float(_) => return None,
            Scales::E4m3 => (32, ANY_ROW),
            Scales::Int { block, minimums, .. } => (16 << u32::from(minimums), block),
        };
        Some(Field { bits, columns })
    }
}

/// Sizes and offsets in bytes. A row of floats is all codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLayout {
    /// Within the codes.
    pub high_at: u32,
    pub code_bytes: u32,
    /// Within the side data.
    pub extras_at: u32,
    pub side_bytes: u32,
    /// The codes and the side data.
    pub bytes: u32,
}

impl Format {
    pub fn row_layout(self, columns: u32) -> RowLayout {
        let columns = columns.next_multiple_of(COLUMN_ALIGNMENT);
        let plane_bytes = |bits: u32| (columns / 8 * bits).next_multiple_of(16);
        let ([low, high], extras_at, extra_bytes) = match self {
            Self::Float(_) => ([self.bits(), 0], 0, 0),
            Self::Quantised(quantised) => {
                let extra = quantised.extra_field();
                let alignment = extra.map_or(1, |extra| extra.bits.div_ceil(8));
                let extras_at = quantised.scale_field().bytes(columns).next_multiple_of(alignment);
                (quantised.planes(), extras_at, extra.map_or(0, |extra| extra.bytes(columns)))
            }
        };
        let code_bytes = plane_bytes(low) + plane_bytes(high);
        let side_bytes = (extras_at + extra_bytes).next_multiple_of(4);
        let bytes = code_bytes + side_bytes;
        RowLayout { high_at: plane_bytes(low), code_bytes, extras_at, side_bytes, bytes }
    }
}

impl RowLayout {
    fn bundle_rows(self) -> u32 {
        if self.side_bytes == 0 { 1 } else { BUNDLE_ROWS }
    }

    /// The bytes that so many rows take on a device: a multiple of 16.
    pub fn matrix_bytes(self, rows: u32) -> u64 {
        u64::from(rows.next_multiple_of(self.bundle_rows())) * u64::from(self.bytes)
    }

    /// The most rows that fit in `bytes` of a device.
    pub fn rows_within(self, bytes: u64) -> u64 {
        bytes / self.matrix_bytes(1) * u64::from(self.bundle_rows())
    }

    /// Puts whole bundles of consecutive rows into a device's order.
    pub fn bundle(self, rows: &mut [u8]) {
        let [codes, side, bytes] =
            [self.code_bytes, self.side_bytes, self.bytes].map(|bytes| bytes as usize);
        let count = self.bundle_rows() as usize;
        let mut sides = Vec::with_capacity(count * side);
        for bundle in rows.chunks_mut(count * bytes).filter(|_| side != 0) {
            sides.clear();
            bundle.chunks(bytes).for_each(|row| sides.extend_from_slice(&row[codes..]));
            for row in 1..count {
                bundle.copy_within(row * bytes..row * bytes + codes, row * codes);
            }
            bundle[count * codes..].copy_from_slice(&sides);
        }
    }

    /// The codes and the side data of one row of a matrix that is in a device's order.
    pub fn row(self, matrix: &[u8], row: u32) -> (&[u8], &[u8]) {
        let (codes, side) = (self.code_bytes as usize, self.side_bytes as usize);
        let (count, within) = (self.bundle_rows() as usize, (row % self.bundle_rows()) as usize);
        let bundle = &matrix[(row as usize - within) * (codes + side)..];
        (&bundle[within * codes..][..codes], &bundle[count * codes + within * side..][..side])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Float;

    #[test]
    fn real_expert_rows_need_no_padding() {
        assert_eq!(Format::int(8, 32, Float::Bf16, false).row_layout(3072).bytes, 3072 * 17 / 16);
        assert_eq!(Format::int(4, 32, Float::Bf16, true).row_layout(1024).bytes, 512 + 64 + 16);
        assert_eq!(Format::Q4_K.row_layout(512).bytes, 2 * 144);
    }

    #[test]
    fn a_bundled_row_is_found_again_with_its_codes_on_a_word() {
        for (_, format) in Format::NAMED {
            let layout = format.row_layout(96);
            let rows: Vec<u8> = (0..layout.matrix_bytes(7)).map(|at| (at % 251) as u8).collect();
            let mut matrix = rows.clone();
            layout.bundle(&mut matrix);
            for (index, row) in (0..).zip(rows.chunks(layout.bytes as usize)) {
                let (codes, side) = layout.row(&matrix, index);
                assert_eq!([codes, side].concat(), row, "{format}");
                assert_eq!((codes.as_ptr().addr() - matrix.as_ptr().addr()) % 16, 0, "{format}");
            }
        }
    }
}
