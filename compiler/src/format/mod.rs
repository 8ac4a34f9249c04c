//! How a weight matrix is stored on a device.
//!
//! A quantised format is a description: how wide its codes are, what they stand for, and how groups
//! of them are scaled. [`RowLayout`] says where each of those lies, and one decoder for each backend
//! reads them all. Every field keeps the width that it has in a checkpoint.

mod cache;
mod float;
mod layout;
mod row;

use std::fmt;
use std::ops::Range;

pub use cache::CacheElement;
pub use float::Float;
pub use layout::{BUNDLE_ROWS, Field, RowLayout};
pub use row::{RowWriter, read_bits};

/// Rows are padded to this many columns, and quantised ones can be cut at its multiples.
pub const COLUMN_ALIGNMENT: u32 = 32;

/// The storage format of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Float(Float),
    Quantised(Quantised),
}

/// `weight = value of its code * scale of its group - minimum of its group`
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantised {
    /// Of a code: 2 to 6, or 8.
    pub bits: u32,
    pub codes: Codes,
    /// Columns that share a scale: 16, or a multiple of 32. A scale per channel is one group per row.
    pub group: u32,
    pub scales: Scales,
}

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// Itself, less [`Quantised::zero`].
    Int,
    /// Itself, less a zero point of the same width for each group. The scales must be floats.
    ZeroPoints,
    /// An entry of a table. Such codes have four bits.
    Table(Codebook),
    /// An FP8 number.
    E4m3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codebook {
    /// ggml's non-linear levels.
    Iq4,
    /// FP4.
    E2m1,
}

/// How the groups' scales are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    Float(Float),
    /// FP8 numbers, divided by an f32. Each row has its own copy of that, so that rows of different
    /// matrices can share a launch.
    E4m3,
    /// Integers, times an f16 for each `block` columns (a multiple of 32). Alone, they count from
    /// `2^(bits - 1)`. With `minimums` they count from 0, and a second integer and a second f16
    /// make the group's minimum.
    Int {
        bits: u32,
        block: u32,
        minimums: bool,
    },
}

impl Codebook {
    /// The entries, as multiples of a step. They are all exact in bf16.
    pub fn levels(self) -> ([i8; 16], f32) {
        match self {
            Self::Iq4 => {
                ([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], 1.0)
            }
            Self::E2m1 => ([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], 0.5),
        }
    }
}

impl Quantised {
    /// The bits of a code in the low plane and in the high one. Each is 0 or a power of two.
    pub fn planes(self) -> [u32; 2] {
        let low = 1 << self.bits.ilog2();
        [low, self.bits - low]
    }

    pub fn has_minimums(self) -> bool {
        matches!(self.scales, Scales::Int { minimums: true, .. })
    }

    /// The [integer](Codes::Int) code that stands for 0.
    pub fn zero(self) -> u32 {
        if self.has_minimums() { 0 } else { 1 << (self.bits - 1) }
    }

    /// The format of some columns of a row. A cut inside a group or a block makes those smaller, and
    /// their scales are then repeated, which loses nothing.
    pub fn cut(self, columns: &Range<u32>) -> Self {
        let scales = match self.scales {
            Scales::Int { bits, block, minimums } => {
                Scales::Int { bits, block: regrouped(block, columns), minimums }
            }
            scales => scales,
        };
        Self { group: regrouped(self.group, columns), scales, ..self }
    }
}

/// The largest groups into which `columns` of a row fall without mixing two of the row's own.
fn regrouped(group: u32, columns: &Range<u32>) -> u32 {
    if group <= COLUMN_ALIGNMENT {
        return group;
    }
    if columns.start / group == (columns.end - 1) / group {
        return (columns.len() as u32).next_multiple_of(COLUMN_ALIGNMENT);
    }
    let mut sizes = (1..=group / COLUMN_ALIGNMENT).rev().map(|units| units * COLUMN_ALIGNMENT);
    let size = sizes.find(|&size| group.is_multiple_of(size) && columns.start.is_multiple_of(size));
    size.expect("cuts fall on multiples of the alignment")
}

impl Format {
    pub const Q8_0: Self = Self::int(8, 32, Float::F16, false);
    pub const Q4_0: Self = Self::int(4, 32, Float::F16, false);
    pub const Q2_K: Self = Self::new(2, Codes::Int, 16, k_scales(4, true));
    pub const Q3_K: Self = Self::new(3, Codes::Int, 16, k_scales(6, false));
    pub const Q4_K: Self = Self::new(4, Codes::Int, 32, k_scales(6, true));
    pub const Q5_K: Self = Self::new(5, Codes::Int, 32, k_scales(6, true));
    pub const Q6_K: Self = Self::new(6, Codes::Int, 16, k_scales(8, false));
    pub const IQ4_NL: Self =
        Self::new(4, Codes::Table(Codebook::Iq4), 32, Scales::Float(Float::F16));
    pub const IQ4_XS: Self = Self::new(4, Codes::Table(Codebook::Iq4), 32, k_scales(6, false));
    pub const NVFP4: Self = Self::new(4, Codes::Table(Codebook::E2m1), 16, Scales::E4m3);

    /// One format of each kind that checkpoints come in, by the name that users know it by.
    pub const NAMED: [(&str, Self); 14] = [
        ("bf16", Self::Float(Float::Bf16)),
        ("w8a16", Self::int(8, 32, Float::Bf16, false)),
        ("w4a16", Self::int(4, 32, Float::Bf16, false)),
        ("fp8", Self::fp8(128, Float::Bf16)),
        ("nvfp4", Self::NVFP4),
        ("q8_0", Self::Q8_0),
        ("q6_k", Self::Q6_K),
        ("q5_k", Self::Q5_K),
        ("q4_k", Self::Q4_K),
        ("q4_0", Self::Q4_0),
        ("iq4_nl", Self::IQ4_NL),
        ("iq4_xs", Self::IQ4_XS),
        ("q3_k", Self::Q3_K),
        ("q2_k", Self::Q2_K),
    ];

    const fn new(bits: u32, codes: Codes, group: u32, scales: Scales) -> Self {
        Self::Quantised(Quantised { bits, codes, group, scales })
    }

    /// Integers of 4 or 8 bits with a float for each `group` columns, a multiple of 32.
    pub const fn int(bits: u32, group: u32, scale: Float, zero_points: bool) -> Self {
        let codes = if zero_points { Codes::ZeroPoints } else { Codes::Int };
        Self::new(bits, codes, group, Scales::Float(scale))
    }

    /// FP8 with a float for each `group` columns, a multiple of 32.
    pub const fn fp8(group: u32, scale: Float) -> Self {
        Self::new(8, Codes::E4m3, group, Scales::Float(scale))
    }

    /// Bits in the code of one weight.
    pub fn bits(self) -> u32 {
        match self {
            Self::Float(float) => 8 * float.bytes(),
            Self::Quantised(quantised) => quantised.bits,
        }
    }

    pub fn has_zero_points(self) -> bool {
        matches!(self, Self::Quantised(Quantised { codes: Codes::ZeroPoints, .. }))
    }
}

const fn k_scales(bits: u32, minimums: bool) -> Scales {
    Scales::Int { bits, block: 256, minimums }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Quantised { bits, codes, group, scales } = match *self {
            Self::Float(float) => return float.fmt(f),
            Self::Quantised(quantised) => quantised,
        };
        match (codes, scales) {
            (Codes::Int, Scales::Int { .. }) => write!(f, "q{bits}_k"),
            (Codes::Int, Scales::Float(Float::F16)) if group == 32 => write!(f, "q{bits}_0"),
            (Codes::Int, _) => write!(f, "int{bits}-g{group}"),
            (Codes::ZeroPoints, _) => write!(f, "int{bits}-g{group}-asym"),
            (Codes::Table(Codebook::Iq4), Scales::Int { .. }) => f.write_str("iq4_xs"),
            (Codes::Table(Codebook::Iq4), _) => f.write_str("iq4_nl"),
            (Codes::Table(Codebook::E2m1), _) => f.write_str("nvfp4"),
            (Codes::E4m3, _) => write!(f, "fp8-g{group}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_inside_a_group_makes_smaller_groups() {
        assert_eq!(regrouped(128, &(128..384)), 128);
        assert_eq!(regrouped(128, &(64..128)), 64);
        assert_eq!(regrouped(128, &(96..192)), 32);
        assert_eq!(regrouped(1024, &(320..670)), 352);
        assert_eq!(regrouped(16, &(32..48)), 16);
    }
}
