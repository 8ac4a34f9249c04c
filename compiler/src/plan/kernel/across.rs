//! The launches that involve several cards.

use super::{Rows, Stretch};
use crate::plan::{BufferId, Epilogue, Family, View};

/// Moves values between cards. Every destination gets the sources' words one after another: an
/// all-gather if the same cards are on both sides, else a gather, a broadcast or a send.
///
/// A device may leave out the rows that are not active.
#[derive(Clone, Debug, PartialEq)]
pub struct Exchange {
    pub rows: Rows,
    pub sources: Vec<Piece>,
    /// Each is a card and its buffer.
    pub destinations: Vec<(usize, BufferId)>,
}

/// The first words of a card's buffer: as many for each of the exchange's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub card: usize,
    pub buffer: BufferId,
    pub words: u32,
}

/// Adds up a part from each of some cards, in their order, and gives each card the same result.
///
/// The two lowest bits of each part and of the result are cleared, so that a transport may use them.
/// Each card owns a share of the columns: it gets the others' parts of those, and they its result.
#[derive(Clone, Debug, PartialEq)]
pub struct Sum {
    pub family: Family,
    pub rows: Rows,
    pub width: u32,
    /// Parts and result travel as 16-bit integers, with an f32 scale for each [`Self::GROUP`].
    pub rounded: bool,
    pub terms: Vec<Term>,
}

/// A card's side of a [`Sum`].
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub card: usize,
    /// All of its buffer.
    pub part: View,
    /// Of [`Sum::workspace_words`].
    pub workspace: BufferId,
    pub epilogue: Epilogue,
    pub prefetch: Vec<Stretch>,
}

impl Sum {
    /// Columns that share a scale.
    pub const GROUP: u32 = 128;

    /// The columns that each card owns. The last ones' may lie past the width.
    pub fn share(&self) -> u32 {
        let unit = if self.rounded { Self::GROUP } else { 4 };
        self.width.div_ceil(self.terms.len() as u32).next_multiple_of(unit)
    }

    /// The words in which one row of a share travels: its values, and then any scales.
    pub fn share_words(&self) -> u32 {
        let share = self.share();
        if self.rounded { (share / 2 + share / Self::GROUP).next_multiple_of(4) } else { share }
    }

    /// What each card is sent for a row: the others' parts of its share, and their results.
    pub fn received_bytes_per_row(&self) -> u32 {
        2 * (self.terms.len() as u32 - 1) * 4 * self.share_words()
    }

    /// In prefill, every share as it is sent and as it is received. In decode, where a second hop
    /// costs more than more bytes do, a transport that copies gathers all parts whole.
    pub fn workspace_words(&self) -> u64 {
        let each = match self.family {
            Family::Decode => self.width.next_multiple_of(4),
            Family::Prefill => 2 * self.share_words(),
        };
        self.terms.len() as u64 * u64::from(self.rows.total()) * u64::from(each)
    }
}
