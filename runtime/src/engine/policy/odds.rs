//! How likely a draft is to be accepted, from its evidence and what came of such evidence lately.
//!
//! The target's tokens do not depend on what is verified. So a draft that was never verified is
//! still proved right or wrong by the tokens that follow, and learning costs the target nothing.

use crate::engine::PerRow;

/// The upper ends of the ranges of confidence that are told apart.
const BINS: [f32; 8] = [0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99];
/// The same for the tokens that match before a look-up draft.
const MATCH_BINS: [usize; 8] = [4, 5, 7, 11, 15, 23, 39, 63];
/// Until outcomes are known, a match of `n` tokens is taken to end with a chance of this over `n`.
const MATCH_ENDING: f64 = 2.5;
/// Outcomes fade by this with each new one of their bin.
const MEMORY: f64 = 0.98;
/// What the evidence says by itself counts as so many outcomes.
const PRIOR: f64 = 1.0;
/// A drafter looks mismatched if fewer than this share of so many first drafts in a row were right.
const HOPELESS: f64 = 0.05;
const VERDICT_AFTER: u32 = 48;

/// A token that was proposed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) struct Draft {
    pub token: u32,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) enum Evidence {
    /// The drafter's probability of the token.
    Confidence(f32),
    /// It was looked up where so many tokens before it match, the drafts before it included.
    Match(usize),
}

impl Draft {
    pub(in crate::engine) fn confidence(&self) -> Option<f32> {
        match self.evidence {
            Evidence::Confidence(confidence) => Some(confidence),
            Evidence::Match(_) => None,
        }
    }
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
    /// For the drafter's first draft, for a later one, and for one that was looked up; each given
    /// that those before it were right.
    records: [[Record; BINS.len() + 1]; 3],
    /// First drafts since the last verdict, and how many were right.
    trial: (u32, u32),
    has_warned: bool,
}

fn place(index: usize, evidence: Evidence) -> (usize, usize) {
    match evidence {
        Evidence::Confidence(it) => (usize::from(index > 0), BINS.partition_point(|&end| end < it)),
        Evidence::Match(length) => (2, MATCH_BINS.partition_point(|&end| end < length)),
    }
}

impl Odds {
    /// That draft `index` of a block is right if those before it are.
    pub(in crate::engine) fn chance(&self, index: usize, evidence: Evidence) -> f64 {
        let (kind, bin) = place(index, evidence);
        let Record { right, all } = self.records[kind][bin];
        let prior = match evidence {
            Evidence::Confidence(confidence) => f64::from(confidence),
            Evidence::Match(length) => 1.0 - MATCH_ENDING / length as f64,
        };
        (right + PRIOR * prior) / (all + PRIOR)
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
                self.record(*index, block[*index].evidence, is_right);
                *index += 1;
                is_right && *index < block.len()
            });
        }
    }

    /// The next step looks up the same text again, so these count only as far as this one's `tokens`.
    pub(in crate::engine) fn settle_look_up(&mut self, drafts: &[Draft], tokens: &[u32]) {
        self.settle(&mut Bets::default(), drafts, tokens);
    }

    fn record(&mut self, index: usize, evidence: Evidence, is_right: bool) {
        let (kind, bin) = place(index, evidence);
        let Record { right, all } = &mut self.records[kind][bin];
        (*right, *all) = (MEMORY * *right + f64::from(is_right), MEMORY * *all + 1.0);
        if kind > 0 {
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
