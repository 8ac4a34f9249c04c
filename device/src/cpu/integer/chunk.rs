//! Choosing the inner loops for a format and a number of inputs.

use fearless_simd::Simd;

use super::codes::{Codes, Panel, Planes, Table, bias, passes};
use super::dots::Dots;
use super::side::{self, Affine};
use super::tile::{self, Ahead};
use super::{Block, Matrix, STEPS, grids};
use crate::cpu::simd::{Line, Words};

/// What is made of a chunk before it is multiplied.
#[derive(Default)]
pub(super) struct Scratch {
    affines: Vec<Affine>,
    /// For a grid, a plane of table codes.
    expanded: Vec<Words>,
    panel: Vec<[Words; STEPS]>,
}

/// Some units of one bundle, and the inputs that they meet.
pub(super) struct Chunk<'a, D> {
    pub dots: D,
    pub matrix: &'a Matrix,
    pub first_unit: usize,
    pub units: usize,
    pub inputs: &'a [&'a [Block]],
    /// The first input's sums, and how far on the next one's are.
    pub results: (&'a mut [Line], usize),
    pub ahead: Ahead,
}

impl<D: Dots> Chunk<'_, D> {
    pub(super) fn multiply(
        mut self,
        bundle: &[Words],
        Scratch { affines, expanded, panel }: &mut Scratch,
    ) {
        let Self { matrix, first_unit, units, .. } = self;
        let (simd, [low_bits, high_bits]) = (self.dots.simd(), matrix.format.planes());
        let mut low = &bundle[first_unit * low_bits as usize..];
        let high = &bundle[matrix.layout.high_at as usize / 4 + first_unit * high_bits as usize..];
        let side = &bundle[matrix.layout.code_bytes as usize / 4..];
        let affines = first(affines, units * matrix.groups(), [Line::ZERO; 2]);
        if matrix.has_usual_blocks {
            simd.vectorize(
                #[inline(always)]
                || side::read_blocks(simd, matrix, side, first_unit, affines, &mut self.ahead),
            );
        } else {
            let zero = matrix.zero as f32 - bias::<D>(matrix.bits) as f32;
            simd.vectorize(
                #[inline(always)]
                || side::read(simd, matrix, (side, zero), first_unit, affines),
            );
        }
        if let Some(grid) = matrix.format.grid() {
            let expanded = first(expanded, 4 * units, Words::ZERO);
            grids::expand(simd, grid, [low, high, side], first_unit, expanded);
            low = expanded;
        }
        let (plane, shape) = (Planes::new(low, &[]), (matrix.bits, matrix.groups()));
        let Some(levels) = matrix.levels else {
            return match shape {
                (2, 2) => self.by::<_, 2>(Planes::<2, 0>::new(low, high), affines, panel),
                (3, 2) => self.by::<_, 2>(Planes::<2, 1>::new(low, high), affines, panel),
                (4, 1) => self.by::<_, 1>(plane, affines, panel),
                (5, 1) => self.by::<_, 1>(Planes::<4, 1>::new(low, high), affines, panel),
                (6, 2) => self.by::<_, 2>(Planes::<4, 2>::new(low, high), affines, panel),
                (8, 1) => self.by::<_, 1>(Planes::<8, 0>::new(low, high), affines, panel),
                _ => unreachable!("no format has the bits and groups {shape:?}"),
            };
        };
        match shape {
            (5, 1) => self.by::<_, 1>(Table::<5> { plane, levels }, affines, panel),
            (5, 2) => self.by::<_, 2>(Table::<5> { plane, levels }, affines, panel),
            (7, 1) => self.by::<_, 1>(Table::<7> { plane, levels }, affines, panel),
            (7, 2) => self.by::<_, 2>(Table::<7> { plane, levels }, affines, panel),
            (8, 1) => self.by::<_, 1>(Table::<8> { plane, levels }, affines, panel),
            _ => unreachable!("no table has the bits and groups {shape:?}"),
        }
    }

    /// A tile or two of inputs take the codes as they are unpacked, and more take them from a panel.
    fn by<C: Codes, const GROUPS: usize>(
        mut self,
        codes: C,
        affines: &[Affine],
        panel: &mut Vec<[Words; STEPS]>,
    ) {
        if self.inputs.len() <= 2 * D::TALLEST {
            self.ahead.stride /= self.inputs.len().div_ceil(D::TALLEST);
            return self.tiles::<C, GROUPS>(codes, affines);
        }
        // The tiles ask for as much of what comes next as they can, and unpacking for the rest.
        let (dots, tiles) = (self.dots, self.inputs.len().div_ceil(D::TALLEST));
        let stride = (self.ahead.stride / tiles).min(64 * Panel::<4, 1>::LINES / 2);
        let ahead = Ahead { stride: self.ahead.stride - tiles * stride, ..self.ahead };
        let panel = first(panel, self.units * passes::<D>(C::BITS), [Words::ZERO; STEPS]);
        let ahead = dots.simd().vectorize(
            #[inline(always)]
            || tile::unpack(dots, codes, panel, ahead),
        );
        self.ahead = Ahead { stride, ..ahead };

        // The bits matter only where sums would overflow, so formats share these kernels.
        let whole = panel.as_chunks().0;
        if const { !D::NARROW_SUMS || C::BITS < 4 + GROUPS as u32 } {
            self.tiles::<_, GROUPS>(Panel::<4, 1>(whole), affines);
        } else if const { C::BITS == 5 } {
            self.tiles::<_, GROUPS>(Panel::<5, 1>(whole), affines);
        } else if const { C::BITS == 6 } {
            self.tiles::<_, GROUPS>(Panel::<6, 1>(whole), affines);
        } else if const { C::BITS == 7 } {
            self.tiles::<_, GROUPS>(Panel::<7, 1>(whole), affines);
        } else {
            self.tiles::<_, GROUPS>(Panel::<8, 2>(panel.as_chunks().0), affines);
        }
    }

    fn tiles<C: Codes, const GROUPS: usize>(mut self, codes: C, affines: &[Affine]) {
        if const { D::TALLEST == 8 } {
            while self.inputs.len() >= 8 {
                self.tile::<C, GROUPS, 8>(codes, affines);
            }
        }
        while self.inputs.len() >= 4 {
            self.tile::<C, GROUPS, 4>(codes, affines);
        }
        match self.inputs.len() {
            3 => self.tile::<C, GROUPS, 3>(codes, affines),
            2 => self.tile::<C, GROUPS, 2>(codes, affines),
            1 => self.tile::<C, GROUPS, 1>(codes, affines),
            _ => {}
        }
    }

    /// Multiplies the next `HEIGHT` inputs.
    fn tile<C: Codes, const GROUPS: usize, const HEIGHT: usize>(
        &mut self,
        codes: C,
        affines: &[Affine],
    ) {
        let (dots, inputs, ahead) = (self.dots, (self.inputs, self.first_unit), self.ahead);
        let (results, stride) = (std::mem::take(&mut self.results.0), self.results.1);
        self.ahead = dots.simd().vectorize(
            #[inline(always)]
            || {
                tile::multiply::<D, C, GROUPS, HEIGHT>(
                    dots,
                    (codes, affines),
                    inputs,
                    (results, stride),
                    ahead,
                )
            },
        );
        self.inputs = &self.inputs[HEIGHT..];
        self.results.0 = results.get_mut(HEIGHT * stride..).unwrap_or_default();
    }
}

/// The first `count` of a thread's scratch items, which only ever grow.
fn first<T: Copy>(items: &mut Vec<T>, count: usize, zero: T) -> &mut [T] {
    items.resize(count.max(items.len()), zero);
    &mut items[..count]
}
