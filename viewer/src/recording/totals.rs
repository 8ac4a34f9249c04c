//! Statistics over a run of steps.

use std::collections::BTreeMap;

use laguna_chat::Section;

use super::step::{Grid, RecordedStep};
use super::sums::Sums;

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
    /// In the order of [`Section::ALL`].
    pub(crate) sections: [Sums; Section::ALL.len()],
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

    pub(super) fn add(&mut self, step: &RecordedStep) {
        self.steps += 1;
        self.sums = self.sums + step.sums;
        self.timed.extend(step.timed_passes().map(|pass| (pass.plan, step.number)));
        for part in &step.parts {
            let section = &mut self.sections[part.section as usize];
            *section = *section + part.sums();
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
