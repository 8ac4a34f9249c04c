//! What a pass is given, and what it gives back.

use laguna_compiler::plan::View;

use crate::engine::cache::Pages;
use crate::engine::shaping::Shaping;
use crate::engine::{Logprobs, PerRow, Sampling};

/// Consecutive rows of one sequence.
pub(in crate::engine) struct Segment<'a> {
    pub pages: &'a Pages,
    /// The position of the first token.
    pub position: usize,
    pub tokens: PerRow<u32>,
    /// How many of the last rows get logits and a sample.
    pub outputs: usize,
    pub sampling: Sampling,
    /// Tokens that the first outputs score, in place of what they draw.
    pub given: &'a [u32],
    /// For the outputs after those.
    pub shaping: Option<&'a Shaping>,
    /// Asks for log-probabilities, each with so many of the likeliest tokens.
    pub ranked: Option<usize>,
}

impl<'a> Segment<'a> {
    pub(in crate::engine) fn new(
        pages: &'a Pages,
        position: usize,
        tokens: PerRow<u32>,
        outputs: usize,
        sampling: Sampling,
    ) -> Self {
        Self { pages, position, tokens, outputs, sampling, given: &[], shaping: None, ranked: None }
    }
}

/// What a pass gave.
pub(in crate::engine) struct Pass {
    /// For each segment, its outputs.
    pub drawn: Vec<Vec<Drawn>>,
    /// For each sparse layer, if asked for.
    pub routes: Vec<Readback>,
}

pub(in crate::engine) struct Drawn {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

impl Drawn {
    /// 0 if the row was not scored.
    pub(in crate::engine) fn probability(&self) -> f32 {
        self.logprobs.as_ref().map_or(0.0, |logprobs| logprobs.logprob.exp())
    }
}

/// The rows of an output that a pass has read back.
pub(in crate::engine) struct Readback {
    pub(super) view: View,
    pub(super) rows: usize,
    pub(super) words: Vec<u32>,
}

impl Readback {
    pub(in crate::engine) fn rows(&self) -> impl Iterator<Item = &[u32]> {
        (0..self.rows).map(|row| self.row(row))
    }

    pub(in crate::engine) fn row(&self, row: usize) -> &[u32] {
        &self.words[self.view.row(row)]
    }
}
