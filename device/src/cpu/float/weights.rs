//! Reading weights as vectors, straight from their stored layout, four rows at a time.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use laguna_compiler::format::{
    COLUMN_ALIGNMENT, Codes, Float, Format, Grid, Order, RUN, RowLayout, read_bits,
};

use super::codes::{Bf16, E4m3, F16, F32, Planes, Table, U8, Values};
use super::scales::SideReader;
use crate::cpu::simd::{LANES, Line, prefetch};

pub(super) const BUNDLE: usize = Order::Bundled.bundle_rows() as usize;
/// Columns that are decoded together: two vectors.
const UNIT: usize = COLUMN_ALIGNMENT as usize;
/// Four rows that are read side by side look too irregular to the processor's own prefetcher.
const PREFETCH_BYTES: usize = 4096;
/// The floats that [`Scratch::affines`] has for each 16 groups.
const AFFINE_FLOATS: usize = 2 * BUNDLE * LANES;

/// Takes the weights of a bundle, 16 columns at a time and in order.
pub(super) trait Sink<S: Simd> {
    fn take(&mut self, line: usize, weights: [f32x16<S>; BUNDLE]);
}

/// Decodes matrices of one format and width.
pub(in crate::cpu) struct Decoder {
    format: Format,
    layout: RowLayout,
    units: usize,
    side: Option<SideReader>,
    /// For each vector of each unit, where the first row's scale lies among the [`Scratch::affines`].
    scales_at: Vec<[u32; 2]>,
}

/// What is made of a bundle before its weights are.
#[derive(Default)]
pub(super) struct Scratch {
    /// What [`SideReader::read`] gives.
    affines: Vec<[[Line; 2]; BUNDLE]>,
    /// For a grid, each row as a plane of table codes.
    expanded: [Vec<[u8; 4]>; BUNDLE],
}

impl Decoder {
    pub(in crate::cpu) fn new(format: Format, columns: u32) -> Self {
        let (layout, units) = (format.row_layout(columns), columns.div_ceil(COLUMN_ALIGNMENT));
        let mut decoder =
            Self { format, layout, units: units as usize, side: None, scales_at: Vec::new() };
        if let Format::Quantised(format) = format {
            let place = |column: u32| {
                let group = (column / format.group) as usize;
                (group / LANES * AFFINE_FLOATS + group % LANES) as u32
            };
            let starts = (0..columns).step_by(UNIT);
            decoder.scales_at = starts.map(|column| [column, column + 16].map(place)).collect();
            let groups = (units * COLUMN_ALIGNMENT).div_ceil(format.group);
            decoder.side = Some(SideReader::new(format, layout, groups));
        }
        decoder
    }

    /// Passes a bundle of `matrix` to `sink`, with its columns padded to whole units. If the matrix
    /// has fewer than four `rows` left there, the last is repeated.
    #[inline(always)]
    pub(super) fn read<S: Simd>(
        &self,
        simd: S,
        (matrix, first_row, rows): (&[u8], usize, usize),
        Scratch { affines, expanded }: &mut Scratch,
        sink: &mut impl Sink<S>,
    ) {
        let [code_bytes, side_bytes] =
            [self.layout.code_bytes as usize, self.layout.side_bytes as usize];
        let bundle = &matrix[first_row * (code_bytes + side_bytes)..];
        let (mut codes, mut sides) = ([bundle; BUNDLE], [bundle; BUNDLE]);
        for (row, codes) in codes.iter_mut().enumerate() {
            *codes = &bundle[row.min(rows - 1) * code_bytes..][..code_bytes];
        }
        if let Some(reader) = &self.side {
            for (row, side) in sides.iter_mut().enumerate() {
                *side = &bundle[BUNDLE * code_bytes + row * side_bytes..];
            }
            affines.resize(reader.lines(), [[Line::ZERO; 2]; BUNDLE]);
            reader.read(simd, sides, affines);
        }
        let affines = bytemuck::cast_slice(affines);
        match self.format {
            Format::Float(Float::F32) => self.floats(simd, codes, F32, sink),
            Format::Float(Float::F16) => self.floats(simd, codes, F16, sink),
            Format::Float(Float::Bf16) => self.floats(simd, codes, Bf16, sink),
            Format::Quantised(format) => match (format.codes, format.bits) {
                (Codes::E4m3, _) => self.quantised(simd, codes, affines, E4m3, sink),
                (Codes::Table(codebook), _) => {
                    self.quantised(simd, codes, affines, Table(codebook.levels()), sink)
                }
                (Codes::Grid(grid), _) => {
                    for (row, plane) in expanded.iter_mut().enumerate() {
                        self.expand(grid, codes[row], sides[row], plane);
                    }
                    let codes = expanded.each_ref().map(|plane| plane.as_flattened());
                    self.quantised(simd, codes, affines, Table(grid.codebook().levels()), sink)
                }
                (_, 2) => self.quantised(simd, codes, affines, Planes::<2, 0>, sink),
                (_, 3) => self.quantised(simd, codes, affines, Planes::<2, 1>, sink),
                (_, 4) => self.quantised(simd, codes, affines, Planes::<4, 0>, sink),
                (_, 5) => self.quantised(simd, codes, affines, Planes::<4, 1>, sink),
                (_, 6) => self.quantised(simd, codes, affines, Planes::<4, 2>, sink),
                _ => self.quantised(simd, codes, affines, U8, sink),
            },
        }
    }

    fn expand(&self, grid: Grid, codes: &[u8], side: &[u8], plane: &mut Vec<[u8; 4]>) {
        let (entries, high) =
            (Grid::entries(Order::Bundled), &codes[self.layout.high_at as usize..]);
        let group_runs = (grid.group() / RUN) as usize;
        plane.clear();
        for group in 0..self.units * UNIT / grid.group() as usize {
            let field = read_bits(side, group, grid.field_bits());
            plane.extend((group * group_runs..(group + 1) * group_runs).map(|run| {
                let in_planes = match grid.plane_bits() {
                    1 => codes[run].into(),
                    2 => read_bits(codes, run, 16),
                    _ => read_bits(codes, run, 16) | u32::from(high[run]) << 16,
                };
                grid.expand(entries, run as u32, in_planes, field).to_le_bytes()
            }));
        }
    }

    #[inline(always)]
    fn floats<S: Simd, V: Values>(
        &self,
        simd: S,
        codes: [&[u8]; BUNDLE],
        values: V,
        sink: &mut impl Sink<S>,
    ) {
        let rows = Rows::<V>::new(codes, self);
        for unit in 0..self.units {
            rows.prefetch(simd, unit);
            sink.take(2 * unit, rows.values(simd, &values, unit, 0));
            sink.take(2 * unit + 1, rows.values(simd, &values, unit, 1));
        }
    }

    #[inline(always)]
    fn quantised<S: Simd, V: Values>(
        &self,
        simd: S,
        codes: [&[u8]; BUNDLE],
        affines: &[f32],
        values: V,
        sink: &mut impl Sink<S>,
    ) {
        let rows = Rows::<V>::new(codes, self);
        for (unit, &[first, second]) in self.scales_at[..self.units].iter().enumerate() {
            rows.prefetch(simd, unit);
            sink.take(2 * unit, scaled(rows.values(simd, &values, unit, 0), affines, first));
            sink.take(2 * unit + 1, scaled(rows.values(simd, &values, unit, 1), affines, second));
        }
    }
}

#[inline(always)]
fn scaled<S: Simd>(
    mut values: [f32x16<S>; BUNDLE],
    affines: &[f32],
    at: u32,
) -> [f32x16<S>; BUNDLE] {
    let own = &affines[at as usize..at as usize + AFFINE_FLOATS - LANES + 1];
    for (row, value) in values.iter_mut().enumerate() {
        *value = value.mul_add(own[2 * row * LANES], own[(2 * row + 1) * LANES]);
    }
    values
}

/// The codes of a bundle, by units.
struct Rows<'a, V: Values> {
    low: [&'a [V::Low]; BUNDLE],
    high: [&'a [V::High]; BUNDLE],
}

impl<'a, V: Values> Rows<'a, V> {
    /// With one known length, the loops need no bounds checks.
    #[inline(always)]
    fn new(codes: [&'a [u8]; BUNDLE], &Decoder { layout, units, .. }: &Decoder) -> Self {
        let high_at = if V::HAS_HIGH { layout.high_at as usize } else { 0 };
        let mut rows = Self { low: [&[]; BUNDLE], high: [&[]; BUNDLE] };
        for (row, codes) in codes.into_iter().enumerate() {
            rows.low[row] = &bytemuck::cast_slice(&codes[..units * size_of::<V::Low>()])[..units];
            let high = &codes[high_at..][..units * size_of::<V::High>()];
            rows.high[row] = &bytemuck::cast_slice(high)[..units];
        }
        rows
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, unit: usize) {
        // A little more than the codes take, for the side data between bundles.
        let step =
            BUNDLE * (size_of::<V::Low>() + size_of::<V::High>() * usize::from(V::HAS_HIGH)) + 16;
        let ahead = self.low[0].as_ptr().cast::<u8>().wrapping_add(unit.wrapping_mul(step));
        for line in 0..step.div_ceil(64) {
            prefetch(simd, ahead.wrapping_add(PREFETCH_BYTES + 64 * line));
        }
    }

    #[inline(always)]
    fn values<S: Simd>(
        &self,
        simd: S,
        values: &V,
        unit: usize,
        half: usize,
    ) -> [f32x16<S>; BUNDLE] {
        let mut found = [f32x16::splat(simd, 0.0); BUNDLE];
        for (row, found) in found.iter_mut().enumerate() {
            *found = values.half(simd, &self.low[row][unit], &self.high[row][unit], half);
        }
        found
    }
}
