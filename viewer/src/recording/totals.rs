//! Statistics over a run of steps.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use super::{Grid, Kind, Part, Step};

/// Counts over decode steps. The difference of two gives those of the steps between them.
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
    /// Steps whose routing is known.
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
    pub(super) fn of(part: &Part) -> Self {
        Self {
            turns: f64::from(part.event.emitted > 0),
            verifies: f64::from(part.verified() > 0),
            drafts: part.verified() as f64,
            accepted: part.event.accepted.into(),
            emitted: part.event.emitted.into(),
            ..Self::default()
        }
    }

    /// Tokens gained by a verify: its accepted drafts, and the target's own.
    pub(crate) fn acceptance_length(self) -> Option<f64> {
        ratio(self.accepted + self.verifies, self.verifies)
    }

    pub(crate) fn acceptance_rate(self) -> Option<f64> {
        ratio(self.accepted, self.drafts)
    }

    pub(crate) fn width(self) -> Option<f64> {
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

/// The drafts at one position of the block.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) verified: u64,
    pub(crate) accepted: u64,
}

/// Everything that is counted from the recording's first step on.
#[derive(Clone, Default)]
pub(crate) struct Totals {
    /// How many steps are counted.
    pub(crate) steps: usize,
    pub(crate) sums: Sums,
    /// In the order of [`Kind::ALL`].
    pub(crate) kinds: [Sums; Kind::ALL.len()],
    pub(crate) positions: Vec<Tally>,
    /// The rows that each cell of the grid was given.
    pub(crate) experts: Vec<u64>,
    /// For each plan, the last step that timed its launches.
    pub(crate) timed: BTreeMap<usize, usize>,
}

impl Totals {
    pub(super) fn new(grid: Grid) -> Self {
        Self { experts: vec![0; grid.cells()], ..Self::default() }
    }

    pub(super) fn add(&mut self, step: &Step) {
        self.steps += 1;
        self.sums = self.sums + step.sums;
        self.timed.extend(step.timed_passes().map(|pass| (pass.plan, step.number)));
        for part in &step.parts {
            let kind = &mut self.kinds[part.kind as usize];
            *kind = *kind + Sums::of(part);
            self.positions.resize(self.positions.len().max(part.verified()), Tally::default());
            for (position, tally) in self.positions[..part.verified()].iter_mut().enumerate() {
                tally.verified += 1;
                tally.accepted += u64::from(position < part.event.accepted as usize);
            }
            part.routing.visit(0..part.routing.rows, |cell| self.experts[cell] += 1);
        }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.experts) + size_of_val(&*self.positions)
    }
}
