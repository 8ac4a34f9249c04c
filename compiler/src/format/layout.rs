//! Where the parts of a matrix lie.
//!
//! A row holds all that decoding it needs, so rows of different matrices can be stacked and
//! interleaved. It is its codes, in whole 16-byte words, and then its side data, in 4-byte words:
//!
//! ```text
//! | low plane | high plane || scales | extras |
//! ```
//!
//! Codes of 8 bits or more are in the order of their columns. Scales and extras are
//! [fields](Field), packed lowest bit first. The format's [`Order`] places narrower codes, and puts
//! rows together in bundles.

use super::{COLUMN_ALIGNMENT, Codes, Format, Order, Quantised, Scales};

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
    /// A group's scale, with its minimum or its runs' spills above it.
    #[inline]
    pub fn scale_field(self) -> Field {
        let bits = match self.scales {
            Scales::Float(float) => 8 * float.bytes(),
            Scales::F16Pair => 32,
            Scales::E4m3 | Scales::E8m0 => 8,
            Scales::Odd { bits, .. } => self.grid().map_or(bits, |grid| grid.field_bits()),
            Scales::Int { bits, minimums, .. } => bits << u32::from(minimums),
        };
        Field { bits, columns: self.group }
    }

    /// A group's zero point, or the second level of the scales with that of the minimums above it.
    #[inline]
    pub fn extra_field(self) -> Option<Field> {
        const ANY_ROW: u32 = 1 << 30;
        let (bits, columns) = match self.scales {
            Scales::Float(_) if self.codes == Codes::ZeroPoints => (self.bits, self.group),
            Scales::Float(_) | Scales::F16Pair | Scales::E8m0 => return None,
            Scales::Odd { block, .. } => (16, block),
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
    pub order: Order,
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
        let (high_at, order) = (plane_bytes(low), self.order());
        RowLayout { high_at, code_bytes, extras_at, side_bytes, bytes, order }
    }
}

impl Quantised {
    /// Turns one interleaved bundle into the bundled ones that hold the same rows.
    pub fn rebundle(self, columns: u32, interleaved: &[u32], bundled: &mut [u32]) {
        const LANES: usize = Order::Interleaved.bundle_rows() as usize;
        const ROWS: usize = Order::Bundled.bundle_rows() as usize;
        let layout = Format::Quantised(self).row_layout(columns);
        let [high_at, codes, side] =
            [layout.high_at, layout.code_bytes, layout.side_bytes].map(|bytes| bytes as usize / 4);
        // A grid's codes are bytes, however few bits each column has.
        let [low, high] = if self.grid().is_some() { [8; 2] } else { self.planes() };
        let starts: [usize; LANES] = std::array::from_fn(|row| row / ROWS * ROWS * (codes + side));
        for (word, line) in interleaved.as_chunks::<LANES>().0.iter().enumerate() {
            let bits = if word < high_at { low } else { high };
            let is_narrow = word < codes && bits < 8;
            let line = if is_narrow { line.map(|it| Order::bundled_word(it, bits)) } else { *line };
            let (first, stride) =
                if word < codes { (word, codes) } else { (word + (ROWS - 1) * codes, side) };
            for (row, value) in line.into_iter().enumerate() {
                bundled[starts[row] + first + row % ROWS * stride] = value;
            }
        }
    }
}

impl RowLayout {
    pub fn bundle_rows(self) -> u32 {
        if self.side_bytes == 0 { 1 } else { self.order.bundle_rows() }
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
        const LANES: usize = Order::Interleaved.bundle_rows() as usize;
        let [codes, side, bytes] =
            [self.code_bytes, self.side_bytes, self.bytes].map(|bytes| bytes as usize);
        let (count, mut copy) = (self.bundle_rows() as usize, Vec::new());
        for bundle in rows.chunks_mut(count * bytes).filter(|_| side != 0) {
            copy.clear();
            copy.extend_from_slice(bundle);
            if self.order == Order::Interleaved {
                let lines = bundle.as_chunks_mut::<4>().0.as_chunks_mut::<LANES>().0;
                // Four rows at a time make each store 16 bytes.
                for (first, rows) in (0..LANES).step_by(4).zip(copy.chunks(4 * bytes)) {
                    let [a, b, c, d] =
                        [0, 1, 2, 3].map(|row| &rows[row * bytes..].as_chunks().0[..lines.len()]);
                    for (word, line) in lines.iter_mut().enumerate() {
                        line[first..first + 4]
                            .copy_from_slice(&[a[word], b[word], c[word], d[word]]);
                    }
                }
                continue;
            }
            for (index, row) in copy.chunks(bytes).enumerate() {
                bundle[index * codes..][..codes].copy_from_slice(&row[..codes]);
                bundle[count * codes + index * side..][..side].copy_from_slice(&row[codes..]);
            }
        }
    }

    /// One row of a matrix that is in a device's order, as it was before it was bundled.
    pub fn row(self, matrix: &[u8], row: u32) -> Vec<u8> {
        let (codes, side) = (self.code_bytes as usize, self.side_bytes as usize);
        let (count, within) = (self.bundle_rows() as usize, (row % self.bundle_rows()) as usize);
        let bundle = &matrix[(row as usize - within) * (codes + side)..][..count * (codes + side)];
        if self.order == Order::Interleaved {
            let words = bundle.as_chunks::<4>().0.iter().skip(within).step_by(count);
            return words.copied().collect::<Vec<_>>().into_flattened();
        }
        [&bundle[within * codes..][..codes], &bundle[count * codes + within * side..][..side]]
            .concat()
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
    fn a_rebundled_matrix_has_the_same_weights() {
        for (name, format) in Format::NAMED {
            let Format::Quantised(quantised) = format.interleaved() else { continue };
            if quantised.order == Order::Bundled {
                continue;
            }
            let words = format.row_layout(512).matrix_bytes(16) as u32 / 4;
            let interleaved: Vec<u32> =
                (0..words).map(|at| (at ^ at << 13).wrapping_mul(0x9e37_79b9)).collect();
            let mut bundled = vec![0; interleaved.len()];
            quantised.rebundle(512, &interleaved, &mut bundled);
            for row in 0..16 {
                let [before, after] = [(format.interleaved(), &interleaved), (format, &bundled)]
                    .map(|(format, words)| {
                        let stored = format.row_layout(512).row(bytemuck::cast_slice(words), row);
                        let mut weights = [0.0; 512];
                        format.decode_row(&stored, &mut weights);
                        weights.map(f32::to_bits)
                    });
                assert!(before == after, "{name}, row {row}");
            }
        }
    }

    #[test]
    fn a_bundled_row_is_found_again() {
        for format in Format::NAMED.iter().flat_map(|&(_, format)| [format, format.interleaved()]) {
            let layout = format.row_layout(96);
            let rows: Vec<u8> = (0..layout.matrix_bytes(19)).map(|at| (at % 251) as u8).collect();
            let mut matrix = rows.clone();
            layout.bundle(&mut matrix);
            assert_eq!((layout.code_bytes % 16, layout.matrix_bytes(1) % 16), (0, 0), "{format}");
            for (index, row) in (0..).zip(rows.chunks(layout.bytes as usize)) {
                assert_eq!(layout.row(&matrix, index), row, "{format}");
            }
        }
    }
}
