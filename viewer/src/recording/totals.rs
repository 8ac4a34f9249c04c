//! Statistics over a run of steps.

use std::collections::BTreeMap;

use laguna_chat::Section;
use laguna_runtime::trace::Reason;

use super::step::{Grid, Part, RecordedStep};
use super::sums::Sums;

/// Drafts of one kind.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) verified: u64,
    pub(crate) accepted: u64,
}

impl Tally {
    fn add(&mut self, is_accepted: bool) {
        self.verified += 1;
        self.accepted += u64::from(is_accepted);
    }

    /// The rates of acceptance that could well have given this tally: Wilson's 95% interval.
    pub(crate) fn likely_rates(self) -> [f64; 2] {
        const Z: f64 = 1.96;
        let (all, accepted) = (self.verified as f64, self.accepted as f64);
        let spread = Z * (accepted * (all - accepted) / all.max(1.0) + Z * Z / 4.0).sqrt();
        [-spread, spread]
            .map(|side| ((accepted + Z * Z / 2.0 + side) / (all + Z * Z)).clamp(0.0, 1.0))
    }
}

/// Which drafts were right.
#[derive(Clone, Default)]
pub(crate) struct Acceptance {
    /// In the order of [`Section::ALL`].
    pub(crate) sections: [Sums; Section::ALL.len()],
    pub(crate) positions: Vec<Tally>,
    pub(crate) drafter: Tally,
    pub(crate) look_up: Tally,
    /// Turns in which a format forbade a draft.
    pub(crate) cut_turns: u64,
}

impl Acceptance {
    pub(super) fn add(&mut self, part: &Part) {
        let section = &mut self.sections[part.section as usize];
        *section = *section + part.sums;
        self.cut_turns += u64::from(part.reason() == Some(Reason::Forbidden));
        self.positions.resize(self.positions.len().max(part.verified()), Tally::default());
        for (position, draft) in part.event.drafts[..part.verified()].iter().enumerate() {
            let is_accepted = position < part.event.accepted as usize;
            let source =
                if draft.matched.is_some() { &mut self.look_up } else { &mut self.drafter };
            source.add(is_accepted);
            self.positions[position].add(is_accepted);
        }
    }
}

/// Everything that is counted from the recording's first step on, of all requests or of one.
#[derive(Clone, Default)]
pub(crate) struct Totals {
    /// How many steps are counted.
    pub(crate) steps: usize,
    pub(crate) sums: Sums,
    pub(crate) acceptance: Acceptance,
    /// The rows that each cell of the grid was given. Empty where routing has made room.
    pub(crate) experts: Vec<u32>,
    /// For each plan, the last step that timed its launches. Only of all requests.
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
        step.parts.iter().for_each(|part| self.add_part(part));
    }

    pub(super) fn add_part(&mut self, part: &Part) {
        self.acceptance.add(part);
        let experts = &mut self.experts;
        part.routing
            .visit(0..part.routing.rows, |cell| experts[cell] = experts[cell].saturating_add(1));
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.experts) + size_of_val(&*self.acceptance.positions)
    }
}
