//! Where one request's time went, by the wall clock.

use std::collections::BTreeMap;
use std::ops::Range;

use laguna_runtime::trace::Obstacle;

/// What a request was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Queued(Option<Obstacle>),
    Preempted,
    /// It was running, but the step read this other request's prompt.
    BehindPrefill(u64),
    /// The same, where the step wrote others' answers.
    BehindDecode,
    Prefill,
    Decode,
    /// Between steps, and timing launches for the trace.
    Host,
    /// In steps that the recording lacks.
    Unknown,
}

#[derive(Clone)]
pub(crate) struct Span {
    pub(crate) time: Range<f64>,
    pub(crate) activity: Activity,
}

#[derive(Default)]
pub(crate) struct Story {
    /// Each starts where the last ends. The host's moments count as part of the span after them.
    pub(crate) spans: Vec<Span>,
    /// Seconds, with the host's apart.
    pub(crate) spent: BTreeMap<Activity, f64>,
    /// How far it is told.
    until: Option<f64>,
}

impl Story {
    pub(super) fn begin_at(&mut self, time: f64) {
        self.until.get_or_insert(time);
    }

    /// Goes on until `end`. Of that, the last `seconds` went to `activity`, and the rest to the host.
    pub(super) fn extend(&mut self, end: f64, activity: Activity, seconds: f64) {
        let Some(start) = self.until.filter(|&start| start < end) else { return };
        let seconds = seconds.clamp(0.0, end - start);
        *self.spent.entry(activity).or_default() += seconds;
        *self.spent.entry(Activity::Host).or_default() += end - start - seconds;
        match self.spans.last_mut() {
            Some(last) if last.activity == activity => last.time.end = end,
            _ => self.spans.push(Span { time: start..end, activity }),
        }
        self.until = Some(end);
    }

    pub(crate) fn time(&self) -> Option<Range<f64>> {
        Some(self.spans.first()?.time.start..self.spans.last()?.time.end)
    }

    /// The spans that overlap `time`.
    pub(crate) fn during(&self, time: Range<f64>) -> &[Span] {
        let later = &self.spans[self.spans.partition_point(|span| span.time.end <= time.start)..];
        &later[..later.partition_point(|span| span.time.start <= time.end)]
    }

    pub(crate) fn at(&self, time: f64) -> Option<&Span> {
        self.during(time..time).first()
    }

    /// The seconds in which the engine is known to have done nothing for it.
    pub(crate) fn lost(&self) -> f64 {
        let is_lost = |it| !matches!(it, Activity::Prefill | Activity::Decode | Activity::Unknown);
        self.spent
            .iter()
            .filter(|&(&it, _)| is_lost(it))
            .fold(0.0, |all, (_, seconds)| all + seconds)
    }
}
