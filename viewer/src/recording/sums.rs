//! The counts that every figure of speed and acceptance is made from.

use std::ops::{Add, Sub};

/// Counts over steps. The difference of two gives those of the steps between them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sums {
    /// Times that a request gained tokens.
    pub(crate) turns: f64,
    /// Those turns that checked at least one draft.
    pub(crate) verifies: f64,
    pub(crate) drafts: f64,
    pub(crate) accepted: f64,
    pub(crate) emitted: f64,
    pub(crate) seconds: f64,
    /// Decode steps whose routing is known.
    pub(crate) routed_steps: f64,
    /// For each of those, the distinct experts in an average layer.
    pub(crate) experts: f64,
    /// Likewise, without the rows after a refused draft.
    pub(crate) needed_experts: f64,
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole).filter(|ratio| ratio.is_finite())
}

impl Sums {
    /// Tokens gained by a verify: its accepted drafts, and the target's own.
    pub(crate) fn acceptance_length(self) -> Option<f64> {
        ratio(self.accepted + self.verifies, self.verifies)
    }

    pub(crate) fn acceptance_rate(self) -> Option<f64> {
        ratio(self.accepted, self.drafts)
    }

    pub(crate) fn draft_count(self) -> Option<f64> {
        ratio(self.drafts, self.turns)
    }

    pub(crate) fn tokens_per_second(self) -> Option<f64> {
        ratio(self.emitted, self.seconds)
    }

    pub(crate) fn experts_per_layer(self) -> Option<f64> {
        ratio(self.experts, self.routed_steps)
    }

    pub(crate) fn needed_experts_per_layer(self) -> Option<f64> {
        ratio(self.needed_experts, self.routed_steps)
    }

    fn combine(self, other: Self, op: fn(f64, f64) -> f64) -> Self {
        Self {
            turns: op(self.turns, other.turns),
            verifies: op(self.verifies, other.verifies),
            drafts: op(self.drafts, other.drafts),
            accepted: op(self.accepted, other.accepted),
            emitted: op(self.emitted, other.emitted),
            seconds: op(self.seconds, other.seconds),
            routed_steps: op(self.routed_steps, other.routed_steps),
            experts: op(self.experts, other.experts),
            needed_experts: op(self.needed_experts, other.needed_experts),
        }
    }
}

impl Add for Sums {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, f64::add)
    }
}

impl Sub for Sums {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, f64::sub)
    }
}
