//! Writing one row. Loading spends most of its time here, so the loops that call back are inlined.

use super::{COLUMN_ALIGNMENT, Field, Format, Order, Quantised, RUN, RowLayout, Signs};

const UNIT: usize = COLUMN_ALIGNMENT as usize;

impl Field {
    /// Sets the fields of a row, given the value for each one's first column.
    #[inline(always)]
    fn write(self, bytes: &mut [u8], columns: u32, mut value: impl FnMut(u32) -> u32) {
        let (mut pending, mut pending_bits, mut at) = (0_u64, 0, 0);
        for column in (0..columns).step_by(self.columns as usize) {
            pending |= u64::from(value(column) & u32::MAX >> (32 - self.bits)) << pending_bits;
            pending_bits += self.bits;
            if pending_bits >= 32 {
                bytes[at..at + 4].copy_from_slice(&(pending as u32).to_le_bytes());
                (pending, pending_bits, at) = (pending >> 32, pending_bits - 32, at + 4);
            }
        }
        let last = bytes[at..].iter_mut().take(pending_bits.div_ceil(8) as usize);
        last.zip(pending.to_le_bytes()).for_each(|(byte, new)| *byte = new);
    }
}

/// Writes the bits of some units' codes that lie `above` their lowest.
fn write_plane<const BITS: usize>(
    order: Order,
    plane: &mut [u8],
    above: u32,
    units: &[[u8; UNIT]],
) {
    let plane = plane.as_chunks_mut::<4>().0.as_chunks_mut::<BITS>().0;
    let mut write = |order: Order| {
        for (stored, codes) in plane.iter_mut().zip(units) {
            let mut words = [0; BITS];
            for (run, &codes) in codes.as_chunks().0.iter().enumerate() {
                let (word, shift) = order.place(run * RUN as usize, BITS);
                words[word] |= order.pack_run::<BITS>(u64::from_le_bytes(codes) >> above) << shift;
            }
            *stored = words.map(u32::to_le_bytes);
        }
    };
    // Each call is compiled for its constant.
    match order {
        Order::Bundled => write(Order::Bundled),
        Order::Interleaved => write(Order::Interleaved),
    }
}

/// Fills in a zeroed row: its codes, and then its side data.
pub struct RowWriter<'a> {
    format: Quantised,
    layout: RowLayout,
    columns: u32,
    row: &'a mut [u8],
}

impl<'a> RowWriter<'a> {
    #[inline]
    pub fn new(format: Quantised, columns: u32, row: &'a mut [u8]) -> Self {
        Self { format, layout: Format::Quantised(format).row_layout(columns), columns, row }
    }

    /// Takes the codes of each 32 columns, given the first of them.
    #[inline(always)]
    pub fn codes(&mut self, mut codes_from: impl FnMut(u32) -> [u8; UNIT]) {
        const AT_ONCE: usize = 16;
        let (units, mut batch) = ((self.columns as usize).div_ceil(UNIT), [[0; UNIT]; AT_ONCE]);
        for first in (0..units).step_by(AT_ONCE) {
            let batch = &mut batch[..AT_ONCE.min(units - first)];
            for (unit, codes) in (first..).zip(&mut *batch) {
                *codes = codes_from((unit * UNIT) as u32);
            }
            self.write_units(first, batch);
        }
    }

    fn write_units(&mut self, first: usize, units: &[[u8; UNIT]]) {
        let ([low_bits, high_bits], order) = (self.format.planes(), self.format.order);
        let (low, high) = self.row.split_at_mut(self.layout.high_at as usize);
        let [low, high] = [(low, low_bits), (high, high_bits)]
            .map(|(plane, bits)| &mut plane[first * 4 * bits as usize..]);
        match low_bits {
            2 => write_plane::<2>(order, low, 0, units),
            4 => write_plane::<4>(order, low, 0, units),
            _ => low[..units.len() * UNIT].copy_from_slice(units.as_flattened()),
        }
        match high_bits {
            0 => {}
            1 => write_plane::<1>(order, high, low_bits, units),
            _ => write_plane::<2>(order, high, low_bits, units),
        }
    }

    /// Takes codes of 4 or 8 bits that are packed in the order of their columns, lowest bits first.
    pub fn packed_codes(&mut self, codes: &[u8]) {
        let plane = &mut self.row[..self.layout.high_at as usize];
        plane[..codes.len()].copy_from_slice(codes);
        if self.format.bits == 8 {
            return;
        }
        for word in plane.as_chunks_mut().0 {
            *word = self.format.order.arrange_nibbles(u32::from_le_bytes(*word)).to_le_bytes();
        }
    }

    /// For a [`Grid`](super::Grid), in place of codes and scales: takes the code of each run and the
    /// scale of each group, given their first columns. A group's sign comes with each run's code.
    #[inline(always)]
    pub fn runs(&mut self, code_at: impl Fn(u32) -> u32, scale_at: impl Fn(u32) -> u32) {
        let grid = self.format.grid().expect("the format has a grid");
        let [low_bytes, high_bytes] = self.format.planes().map(|bits| bits as usize);
        let (planes, side) = self.row.split_at_mut(self.layout.code_bytes as usize);
        let (low, high) = planes.split_at_mut(self.layout.high_at as usize);
        self.format.scale_field().write(side, self.columns, |first| {
            let mut field = scale_at(first);
            for run in first / RUN..(first + grid.group()) / RUN {
                let (code, at) = (code_at(run * RUN), run as usize);
                low[at * low_bytes] = code as u8;
                if low_bytes == 2 {
                    low[at * low_bytes + 1] = (code >> 8) as u8;
                }
                if high_bytes == 1 {
                    high[at] = (code >> 16) as u8;
                }
                let rest = code >> (RUN * grid.plane_bits());
                let spill = rest & ((1 << grid.spill_bits()) - 1);
                field |= spill << grid.spill_at(run);
                if grid.signs() == Signs::Group {
                    field |= rest >> grid.spill_bits() << (grid.field_bits() - 1);
                }
            }
            field
        });
    }

    /// Takes the bits of each [scale](Quantised::scale_field), given the first column that it serves.
    #[inline(always)]
    pub fn scales(&mut self, scale_at: impl FnMut(u32) -> u32) {
        let side = &mut self.row[self.layout.code_bytes as usize..];
        self.format.scale_field().write(side, self.columns, scale_at);
    }

    /// The same for each [extra](Quantised::extra_field), if the format has them.
    #[inline(always)]
    pub fn extras(&mut self, extra_at: impl FnMut(u32) -> u32) {
        let extras = &mut self.row[(self.layout.code_bytes + self.layout.extras_at) as usize..];
        if let Some(field) = self.format.extra_field() {
            field.write(extras, self.columns, extra_at);
        }
    }
}
