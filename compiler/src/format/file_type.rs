//! The mixes of formats that GGUF files are named after, for sizing a file that is not at hand.

use super::{Float, Format, Grid};
use crate::tensors::Matrix;

/// An estimate of what llama.cpp's quantiser makes. Real files differ by a few percent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileType {
    pub name: &'static str,
    usual: Format,
    /// For the values and the down projections of one layer in `wide_every`.
    wide: Format,
    wide_every: u32,
}

impl FileType {
    /// The largest first.
    pub const ALL: [Self; 9] = [
        Self::new("q5_k_m", Format::Q5_K, Format::Q6_K, 2),
        Self::new("q5_k_s", Format::Q5_K, Format::Q5_K, 1),
        Self::new("q4_k_m", Format::Q4_K, Format::Q6_K, 2),
        Self::new("q4_k_s", Format::Q4_K, Format::Q5_K, 8),
        Self::new("q3_k_l", Format::Q3_K, Format::Q5_K, 1),
        Self::new("q3_k_m", Format::Q3_K, Format::Q4_K, 1),
        Self::new("iq3_m", Format::of_grid(Grid::Iq3S), Format::Q4_K, 8),
        Self::new("q3_k_s", Format::Q3_K, Format::Q3_K, 1),
        Self::new("iq2_m", Format::of_grid(Grid::Iq2S), Format::of_grid(Grid::Iq3S), 8),
    ];

    const fn new(name: &'static str, usual: Format, wide: Format, wide_every: u32) -> Self {
        Self { name, usual, wide, wide_every }
    }

    pub fn format(self, matrix: &Matrix) -> Format {
        let is_wide =
            matrix.layer().is_some_and(|layer| (layer + 1).is_multiple_of(self.wide_every));
        match matrix.module.rsplit('.').next() {
            Some("gate") => Format::Float(Float::F32),
            Some("lm_head") => Format::Q6_K,
            Some("v_proj" | "down_proj") if is_wide => self.wide,
            _ => self.usual,
        }
    }
}
