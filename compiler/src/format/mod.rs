//! How a weight matrix is stored on a device.
//!
//! A quantised format is a description: how wide its codes are, what they stand for, and how groups
//! of them are scaled. [`RowLayout`] says where each of those lies, and one decoder for each backend
//! reads them all. Every field keeps the width that it has in a checkpoint.

mod cache;
mod codebook;
mod file_type;
mod float;
mod grid;
mod layout;
mod order;
mod row;
mod writer;

use std::fmt;
use std::ops::Range;

pub use cache::CacheElement;
pub use codebook::Codebook;
pub use file_type::FileType;
pub use float::Float;
pub use grid::{Grid, RUN, Signs};
pub use layout::{Field, RowLayout};
pub use order::Order;
pub use row::read_bits;
pub use writer::RowWriter;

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
    /// That the planes have for each column: 1 to 6, or 8.
    pub bits: u32,
    pub codes: Codes,
    /// Columns that share a scale: 16, or a multiple of 32. A scale per channel is one group per row.
    pub group: u32,
    pub scales: Scales,
    pub order: Order,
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
    /// An entry of a grid, with signs, for each eight columns. The scales must be [`Scales::Odd`].
    Grid(Grid),
    /// An FP8 number.
    E4m3,
}

/// How the groups' scales are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    Float(Float),
    /// An f16, with another above it that is the negative of the minimum.
    F16Pair,
    /// Powers of two, as the exponent of an f32.
    E8m0,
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
    /// Odd integers, stored without their lowest bit, times an f16 for each `block` columns.
    Odd {
        bits: u32,
        block: u32,
    },
}

impl Quantised {
    /// The bits of a code in the low plane and in the high one. Each is 0 or a power of two.
    pub fn planes(self) -> [u32; 2] {
        let low = 1 << self.bits.ilog2();
        [low, self.bits - low]
    }

    pub fn has_minimums(self) -> bool {
        matches!(self.scales, Scales::Int { minimums: true, .. } | Scales::F16Pair)
    }

    pub fn grid(self) -> Option<Grid> {
        if let Codes::Grid(grid) = self.codes { Some(grid) } else { None }
    }

    /// The table that its codes point into, or those that they expand to.
    pub fn codebook(self) -> Option<Codebook> {
        match self.codes {
            Codes::Table(codebook) => Some(codebook),
            _ => self.grid().map(Grid::codebook),
        }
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
            Scales::Odd { bits, block } => Scales::Odd { bits, block: regrouped(block, columns) },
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
    pub const Q4_1: Self = Self::new(4, Codes::Int, 32, Scales::F16Pair);
    pub const Q5_0: Self = Self::int(5, 32, Float::F16, false);
    pub const Q5_1: Self = Self::new(5, Codes::Int, 32, Scales::F16Pair);
    pub const Q2_K: Self = Self::new(2, Codes::Int, 16, k_scales(4, true));
    pub const Q3_K: Self = Self::new(3, Codes::Int, 16, k_scales(6, false));
    pub const Q4_K: Self = Self::new(4, Codes::Int, 32, k_scales(6, true));
    pub const Q5_K: Self = Self::new(5, Codes::Int, 32, k_scales(6, true));
    pub const Q6_K: Self = Self::new(6, Codes::Int, 16, k_scales(8, false));
    pub const IQ4_NL: Self =
        Self::new(4, Codes::Table(Codebook::Iq4), 32, Scales::Float(Float::F16));
    pub const IQ4_XS: Self = Self::new(4, Codes::Table(Codebook::Iq4), 32, k_scales(6, false));
    pub const NVFP4: Self = Self::new(4, Codes::Table(Codebook::E2m1), 16, Scales::E4m3);
    pub const MXFP4: Self = Self::new(4, Codes::Table(Codebook::E2m1), 32, Scales::E8m0);

    /// One format of each kind that checkpoints come in, by the name that users know it by.
    pub const NAMED: [(&str, Self); 25] = [
        ("bf16", Self::Float(Float::Bf16)),
        ("w8a16", Self::int(8, 32, Float::Bf16, false)),
        ("w4a16", Self::int(4, 32, Float::Bf16, false)),
        ("fp8", Self::fp8(128, Float::Bf16)),
        ("nvfp4", Self::NVFP4),
        ("mxfp4", Self::MXFP4),
        ("q8_0", Self::Q8_0),
        ("q6_k", Self::Q6_K),
        ("q5_k", Self::Q5_K),
        ("q5_1", Self::Q5_1),
        ("q5_0", Self::Q5_0),
        ("q4_k", Self::Q4_K),
        ("q4_1", Self::Q4_1),
        ("q4_0", Self::Q4_0),
        ("iq4_nl", Self::IQ4_NL),
        ("iq4_xs", Self::IQ4_XS),
        ("q3_k", Self::Q3_K),
        ("q2_k", Self::Q2_K),
        ("iq3_s", Self::of_grid(Grid::Iq3S)),
        ("iq3_xxs", Self::of_grid(Grid::Iq3Xxs)),
        ("iq2_s", Self::of_grid(Grid::Iq2S)),
        ("iq2_xs", Self::of_grid(Grid::Iq2Xs)),
        ("iq2_xxs", Self::of_grid(Grid::Iq2Xxs)),
        ("iq1_m", Self::of_grid(Grid::Iq1M)),
        ("iq1_s", Self::of_grid(Grid::Iq1S)),
    ];

    const fn new(bits: u32, codes: Codes, group: u32, scales: Scales) -> Self {
        Self::Quantised(Quantised { bits, codes, group, scales, order: Order::Bundled })
    }

    pub const fn of_grid(grid: Grid) -> Self {
        let scales = Scales::Odd { bits: grid.scale_bits(), block: 256 };
        Self::new(grid.plane_bits(), Codes::Grid(grid), grid.group(), scales)
    }

    /// Integers of 4, 5 or 8 bits with a float for each `group` columns, a multiple of 32.
    pub const fn int(bits: u32, group: u32, scale: Float, zero_points: bool) -> Self {
        let codes = if zero_points { Codes::ZeroPoints } else { Codes::Int };
        Self::new(bits, codes, group, Scales::Float(scale))
    }

    /// FP8 with a float for each `group` columns, a multiple of 32.
    pub const fn fp8(group: u32, scale: Float) -> Self {
        Self::new(8, Codes::E4m3, group, Scales::Float(scale))
    }

    /// The bits that a row's codes take for each weight.
    pub fn bits(self) -> u32 {
        match self {
            Self::Float(float) => 8 * float.bytes(),
            Self::Quantised(quantised) => quantised.bits,
        }
    }

    pub fn order(self) -> Order {
        if let Self::Quantised(quantised) = self { quantised.order } else { Order::Bundled }
    }

    /// Whether its codes stand for small integers, as all but floats and FP8 do.
    pub fn takes_integers(self) -> bool {
        matches!(self, Self::Quantised(quantised) if quantised.codes != Codes::E4m3)
    }

    /// The same weights, laid out for the CPU's integer dot products if they can take those.
    pub fn interleaved(self) -> Self {
        match self {
            Self::Quantised(quantised) if self.takes_integers() => {
                Self::Quantised(Quantised { order: Order::Interleaved, ..quantised })
            }
            floats => floats,
        }
    }

    /// Whether a GPU needs [`Grid::entries`] to decode it.
    pub fn has_grid(self) -> bool {
        matches!(self, Self::Quantised(Quantised { codes: Codes::Grid(_), .. }))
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
        let Quantised { bits, codes, group, scales, .. } = match *self {
            Self::Float(float) => return float.fmt(f),
            Self::Quantised(quantised) => quantised,
        };
        match (codes, scales) {
            (Codes::Int, Scales::Int { .. }) => write!(f, "q{bits}_k"),
            (Codes::Int, Scales::Float(Float::F16)) if group == 32 => write!(f, "q{bits}_0"),
            (Codes::Int, Scales::F16Pair) => write!(f, "q{bits}_1"),
            (Codes::Int, _) => write!(f, "int{bits}-g{group}"),
            (Codes::ZeroPoints, _) => write!(f, "int{bits}-g{group}-asym"),
            (Codes::Table(Codebook::Iq4), Scales::Int { .. }) => f.write_str("iq4_xs"),
            (Codes::Table(Codebook::Iq4), _) => f.write_str("iq4_nl"),
            (Codes::Table(_), Scales::E8m0) => f.write_str("mxfp4"),
            (Codes::Table(_), _) => f.write_str("nvfp4"),
            (Codes::Grid(grid), _) => f.write_str(grid.name()),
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
