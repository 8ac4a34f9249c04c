//! A matmul's input in the order in which threads read it.
//!
//! A thread that holds 32 narrow codes needs 32 inputs, which are a cache line of their own. In an
//! arranged row, neighbouring threads find their inputs side by side.

use crate::format::{COLUMN_ALIGNMENT, Format};

/// A row of [`Matmul::arranged`](super::Matmul::arranged): the input's row times the norm's gains,
/// as floats, as integers or as both, and then the norm's scale. All is counted in 16-byte words.
///
/// A *unit* is 32 columns. A run of [`Self::RUN`] units has the first word of each, then the second,
/// and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArrangedRow {
    pub has_floats: bool,
    pub has_integers: bool,
    /// Padded to whole runs.
    units: u32,
}

impl ArrangedRow {
    /// So many words are a cache line.
    pub const RUN: u32 = 8;
    const FLOAT_WORDS: u32 = 8;
    /// Two of codes, and one with their scale and the sum of each half.
    const INTEGER_WORDS: u32 = 3;

    pub fn new(columns: u32, integers: bool, formats: impl IntoIterator<Item = Format>) -> Self {
        let rounds: Vec<bool> =
            formats.into_iter().map(|format| integers && format.takes_integers()).collect();
        Self {
            has_floats: rounds.contains(&false),
            has_integers: rounds.contains(&true),
            units: columns.div_ceil(COLUMN_ALIGNMENT).next_multiple_of(Self::RUN),
        }
    }

    pub fn integers_at(self) -> u32 {
        u32::from(self.has_floats) * self.units * Self::FLOAT_WORDS
    }

    pub fn scale_at(self) -> u32 {
        self.integers_at() + u32::from(self.has_integers) * self.units * Self::INTEGER_WORDS
    }

    /// Whole cache lines.
    pub fn words(self) -> u32 {
        self.scale_at() + Self::RUN
    }
}
