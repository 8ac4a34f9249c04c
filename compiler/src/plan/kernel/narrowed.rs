//! A matmul's input in 16 bits.

use super::{Matmul, Rows};
use crate::format::{COLUMN_ALIGNMENT, Float, Format};

/// A row of [`Matmul::narrowed`]: the input's row in each type that the weights want, times the
/// norm's gains and a power of two, and then the f32 by which its dot products are multiplied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NarrowedRow {
    pub planes: Vec<Float>,
    /// A plane is padded with zeros, as a row of weights is.
    pub plane_words: u32,
}

impl NarrowedRow {
    pub fn new(columns: u32, formats: impl IntoIterator<Item = Format>) -> Self {
        let wanted: Vec<Float> = formats.into_iter().map(Self::operand_type).collect();
        let planes = [Float::Bf16, Float::F16].into_iter().filter(|plane| wanted.contains(plane));
        let plane_words = columns.next_multiple_of(COLUMN_ALIGNMENT) / 2;
        Self { planes: planes.collect(), plane_words }
    }

    /// f16 keeps three more bits, but bf16 and f32 weights may lie outside its range.
    pub fn operand_type(weights: Format) -> Float {
        if matches!(weights, Format::Float(Float::Bf16 | Float::F32)) {
            Float::Bf16
        } else {
            Float::F16
        }
    }

    pub fn scale_at(&self) -> u32 {
        self.planes.len() as u32 * self.plane_words
    }

    /// So that each 32 columns of each row are whole sectors of one cache line.
    pub fn words(&self) -> u32 {
        self.scale_at() + COLUMN_ALIGNMENT / 2
    }
}

impl Matmul {
    /// The rows of the input, unless it [selects](Self::select_outputs) among them.
    pub fn input_rows(&self) -> Rows {
        let is_pairs = self.experts.is_some_and(|experts| experts.input_is_pairs);
        if is_pairs { self.rows } else { Rows { slots: 1, ..self.rows } }
    }
}
