//! The place in the recording that a frame draws.

use super::theme::Palette;
use crate::recording::{Part, RecordedStep, Recording, Request, Sums, Totals};

/// What the panels show.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) recording: &'a Recording,
    pub(super) step: &'a RecordedStep,
    pub(super) request: Option<&'a Request>,
    /// The share of the request on show, if it has one in this step.
    pub(super) part: Option<&'a Part>,
    /// The request that the figures are about. Absent if they are about all.
    pub(super) subject: Option<&'a Request>,
    /// Of the subject, and of all requests, up to and including this step.
    pub(super) totals: &'a Totals,
    pub(super) all: &'a Totals,
    pub(super) palette: &'static Palette,
}

impl<'a> View<'a> {
    /// Whom the figures are about.
    pub(super) fn whose(self) -> String {
        self.subject.map_or("all requests".to_owned(), |request| format!("request #{}", request.id))
    }

    /// The subject's in this step.
    pub(super) fn step_sums(self) -> Sums {
        let Some(request) = self.subject else { return self.step.sums };
        let turns = request.turns.until(self.step.number);
        let own = usize::from(self.part.is_some());
        request.turns.stretch(turns.saturating_sub(own)..turns).1
    }

    /// The last step that timed a plan's launches, with their seconds.
    pub(super) fn launch_times(self, plan: usize) -> Option<(&'a RecordedStep, &'a [f32])> {
        let step = self.recording.step(*self.all.timed.get(&plan)?)?;
        Some((step, &step.timed_passes().find(|pass| pass.plan == plan)?.launch_seconds))
    }
}
