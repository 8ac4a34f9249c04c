//! How cached keys and values are stored.

use crate::step::PAGE;

/// The type of a cached key's or value's channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheElement {
    F32,
    /// A value beyond its range is stored as NaN, so that its request fails.
    F16,
    /// `(code - 128) * scale`, with an f32 scale for each head's key and value at each position.
    ///
    /// A scale has four significant bits and lies within [`INT8_SCALES`](Self::INT8_SCALES). So every
    /// product is exact in f16, and tensor cores can take it as they would an f16 cache's. Where
    /// the largest scale is too small, the scale is NaN.
    Int8,
}

impl CacheElement {
    /// The least and the largest scale.
    pub const INT8_SCALES: [f32; 2] = [1.0 / (1 << 21) as f32, 512.0];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Int8 => "int8",
        }
    }

    pub fn bytes(self) -> u32 {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
            Self::Int8 => 1,
        }
    }

    /// One head's keys and values in one page, with any scales.
    pub fn head_page_bytes(self, head_dim: u32) -> u32 {
        let scale_bytes = if self == Self::Int8 { 4 } else { 0 };
        2 * PAGE * (head_dim * self.bytes() + scale_bytes)
    }
}
