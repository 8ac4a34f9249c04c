//! How likely a draft is to be accepted, from the drafter's confidence and what came of it lately.
//!
//! The target's tokens do not depend on what is verified. So a draft that was never verified is
//! still proved right or wrong by the tokens that follow, and learning costs the target nothing.

use crate::engine::PerRow;

/// The upper ends of the ranges of confidence that are told apart.
const BINS: [f32; 8] = [0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99];
/// Outcomes fade by this with each new one of their bin.
const MEMORY: f64 = 0.98;
/// The drafter's own confidence counts as so many outcomes.
const PRIOR: f64 = 1.0;
/// A drafter looks mismatched if fewer than this share of so many first drafts in a row were right.
const HOPELESS: f64 = 0.05;
const VERDICT_AFTER: u32 = 48;

/// A token that the drafter proposed, and the probability that it gave it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) struct Draft {
    pub token: u32,
    pub confidence: f32,
}

/// A sequence's drafts that the text has yet to reach: for each block, how many of its drafts have
/// come true, and the block.
#[derive(Default)]
pub(in crate::engine) struct Bets(Vec<(usize, PerRow<Draft>)>);

#[derive(Clone, Copy, Default)]
struct Record {
    right: f64,
    all: f64,
}

#[derive(Default)]
pub(in crate::engine) struct Odds {
    /// For a block's first draft, and for a later one given that those before were right.
    records: [[Record; BINS.len() + 1]; 2],
    /// First drafts since the last verdict, and how many were right.
    trial: (u32, u32),
    has_warned: bool,
}

fn place(index: usize, confidence: f32) -> (usize, usize) {
    (usize::from(index > 0), BINS.partition_point(|&end| end < confidence))
}

impl Odds {
    /// That draft `index` of a block is right if those before it are.
    pub(super) fn chance(&self, index: usize, confidence: f32) -> f64 {
        let (kind, bin) = place(index, confidence);
        let Record { right, all } = self.records[kind][bin];
        (right + PRIOR * f64::from(confidence)) / (all + PRIOR)
    }

    /// Adds a step's `block` to a sequence's bets, and settles them by the `tokens` that it gained.
    pub(in crate::engine) fn settle(
        &mut self,
        Bets(bets): &mut Bets,
        block: &[Draft],
        tokens: &[u32],
    ) {
        bets.extend((!block.is_empty()).then(|| (0, PerRow::from_slice(block))));
        for &token in tokens {
            bets.retain_mut(|(index, block)| {
                let is_right = block[*index].token == token;
                self.record(*index, block[*index].confidence, is_right);
                *index += 1;
                is_right && *index < block.len()
            });
        }
    }

    fn record(&mut self, index: usize, confidence: f32, is_right: bool) {
        let (kind, bin) = place(index, confidence);
        let Record { right, all } = &mut self.records[kind][bin];
        (*right, *all) = (MEMORY * *right + f64::from(is_right), MEMORY * *all + 1.0);
        if index > 0 {
            return;
        }
        let (all, right) = (self.trial.0 + 1, self.trial.1 + u32::from(is_right));
        self.trial = if all < VERDICT_AFTER { (all, right) } else { (0, 0) };
        if all == VERDICT_AFTER && f64::from(right) < HOPELESS * f64::from(all) && !self.has_warned
        {
            self.has_warned = true;
            tracing::warn!(
                "the drafter's first token was right {right} times of {all}: it may be mismatched. \
                 A drafter fits one release and one quantisation of its target. The output is unharmed"
            );
        }
    }

    #[cfg(test)]
    pub(super) fn has_warned(&self) -> bool {
        self.has_warned
    }
}
