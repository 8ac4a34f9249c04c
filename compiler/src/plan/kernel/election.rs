//! Sampling from logits that stay cut across cards. Each card nominates a few tokens of its part of
//! the vocabulary, and the first card elects one of those.

use bytemuck::{Pod, Zeroable};

use super::{Rows, Score, Slices, View};
use crate::step::{MOST_RANKED, NOT_FINITE, Output};

/// Writes a [`Nomination`] for each row of a card's logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Nominate {
    pub slices: Slices,
    pub out: View,
}

/// Gives what [`Sample`](super::Sample) and [`Score`] would give from all the logits, for each row
/// that [can be elected](Nomination::suffices_for). Any other row draws as if its top-k were
/// [`Nomination::CANDIDATES`].
#[derive(Clone, Debug, PartialEq)]
pub struct Elect {
    pub rows: Rows,
    /// All the rows that the plan has room for, of each card in turn.
    pub nominations: View,
    pub cards: u32,
    /// The token, and from [`Self::SCORES_AT`] the scores.
    pub out: View,
}

impl Elect {
    pub const SCORES_AT: u32 = 1;
    pub const WIDTH: u32 = Self::SCORES_AT + Score::WIDTH;
}

/// A token of the whole vocabulary, with the model's own logit: any card can apply the row's edits.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    pub const NONE: Self = Self { token: NOT_FINITE, logit: f32::NEG_INFINITY };
}

/// What a card says of its part of one row's logits.
///
/// No filter keeps a token below the card's own floor, its [k-th](Self::top_k) largest shaped logit.
/// Fewer than k lie above that. Any number may lie on it, but those are kept or dropped together, so
/// their count and the one that the noise favours stand for them all.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Nomination {
    /// The largest of the [`Slices::maxima`].
    pub top: u32,
    /// How many tokens the first candidate stands for.
    pub ties: u32,
    /// The sum of `exp(logit - largest)`, or 0 if all are minus infinity. This, `scored` and
    /// `likeliest` are of the model's own logits, and are written only for a row that asks for scores.
    pub mass: f32,
    /// The logit of the token that the row scores, or minus infinity if the card lacks it.
    pub scored: f32,
    /// The winner on the floor, then those above the floor, best first and the lower id among equals.
    /// If nothing filters, only the winner of all the card's tokens.
    pub candidates: [Candidate; Nomination::CANDIDATES as usize],
    /// As many as the row lists, and at least the one with the largest logit.
    pub likeliest: [Candidate; MOST_RANKED as usize],
}

impl Nomination {
    pub const CANDIDATES: u32 = 64;
    pub const WORDS: u32 = size_of::<Self>() as u32 / 4;

    /// The top-k by which cards nominate for a row, or 0 if nothing filters it.
    pub fn top_k(output: &Output) -> u32 {
        match output.top_k {
            _ if output.temperature == 0.0 => 1,
            0 if output.top_p < 1.0 || output.min_p > 0.0 => Self::CANDIDATES,
            top_k => top_k.min(Self::CANDIDATES),
        }
    }

    /// Whether the row draws from nominations just as it would from all the logits.
    pub fn suffices_for(output: &Output) -> bool {
        output.temperature == 0.0 || Self::top_k(output) == output.top_k
    }
}
