//! The place in the recording that a frame draws.

use super::theme::Palette;
use crate::recording::{Part, RecordedStep, Recording, Totals};

/// What the panels show.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) recording: &'a Recording,
    pub(super) step: &'a RecordedStep,
    /// The share of the request on show, if it has one in this step.
    pub(super) part: Option<&'a Part>,
    /// Up to and including this step.
    pub(super) totals: &'a Totals,
    pub(super) palette: &'static Palette,
}

impl<'a> View<'a> {
    /// The last step that timed a plan's launches, with their seconds.
    pub(super) fn launch_times(self, plan: usize) -> Option<(&'a RecordedStep, &'a [f32])> {
        let step = self.recording.step(*self.totals.timed.get(&plan)?)?;
        Some((step, &step.timed_passes().find(|pass| pass.plan == plan)?.launch_seconds))
    }
}
