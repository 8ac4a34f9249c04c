//! The place in a recording that is on show, and how it moves.

use crate::recording::{RecordedStep, Recording};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pace {
    /// Each step for as long as it took, which keeps up with a live server.
    RealTime,
    StepsPerSecond(u32),
}

impl Pace {
    pub(crate) const READABLE: Self = Self::StepsPerSecond(3);

    fn seconds(self, step: &RecordedStep) -> f64 {
        match self {
            Self::RealTime => step.seconds.total().into(),
            Self::StepsPerSecond(steps) => 1.0 / f64::from(steps),
        }
    }
}

pub(crate) struct Playback {
    /// The number of the step on show.
    pub(crate) cursor: usize,
    /// The furthest step that has been shown. Later text is not drawn yet.
    pub(crate) horizon: usize,
    /// The request on show.
    pub(crate) request: Option<u64>,
    /// The selected token, as an index into the target's choices of that step and request.
    pub(crate) column: usize,
    pub(crate) pace: Pace,
    /// Whether the user has picked the request, which then stays on show at every step.
    is_picked: bool,
    is_playing: bool,
    /// When the next step is due, by the window's clock. Absent while there is nothing to wait for.
    due: Option<f64>,
    /// The earliest time for the step after the one on show. Absent before the first step.
    shown_until: Option<f64>,
}

impl Playback {
    pub(crate) fn new(pace: Pace) -> Self {
        let (cursor, horizon, column, shown_until) = (0, 0, 0, None);
        let (request, is_playing, due) = (None, true, None);
        Self {
            cursor,
            horizon,
            request,
            column,
            pace,
            is_picked: false,
            is_playing,
            due,
            shown_until,
        }
    }

    pub(crate) fn is_playing(&self) -> bool {
        self.is_playing
    }

    pub(crate) fn set_playing(&mut self, is_playing: bool) {
        (self.is_playing, self.due) = (is_playing, None);
    }

    /// Moves on to the step that is due. Returns the seconds until the next one, if there is one.
    pub(crate) fn advance(&mut self, recording: &Recording, now: f64) -> Option<f64> {
        // The step on show may have been dropped for room.
        if self.shown_until.is_none() || !recording.numbers().contains(&self.cursor) {
            self.go_to(recording, self.cursor);
            self.shown_until = Some(now + self.pace.seconds(recording.step(self.cursor)?));
        }
        if !self.is_playing {
            return None;
        }
        let mut due = self.due.take().unwrap_or(self.shown_until?.max(now));
        while let Some(next) = recording.step(self.cursor + 1) {
            if now < due {
                self.due = Some(due);
                return Some(due - now);
            }
            self.go_to(recording, next.number);
            due += self.pace.seconds(next);
            self.shown_until = Some(due);
        }
        None
    }

    /// Pauses at a step, or at the nearest one that the recording has.
    pub(crate) fn seek(&mut self, recording: &Recording, number: usize) {
        self.set_playing(false);
        self.go_to(recording, number);
    }

    /// Keeps the request on show, since the steps before its first tell what it waited for.
    pub(crate) fn step_back(&mut self, recording: &Recording) {
        let shown = self.request.filter(|&id| recording.request(id).is_some());
        self.seek(recording, self.cursor.saturating_sub(1));
        self.request = shown.or(self.request);
    }

    /// Plays on from the newest step, with whichever request is running.
    pub(crate) fn catch_up(&mut self, recording: &Recording) {
        self.is_picked = false;
        self.go_to(recording, usize::MAX);
        self.set_playing(true);
    }

    /// Shows a request where it is running, or else where it ended.
    pub(crate) fn pick(&mut self, recording: &Recording, id: u64) {
        (self.request, self.column, self.is_picked) = (Some(id), 0, true);
        if let Some(request) = recording.request(id).filter(|it| !it.runs_at(self.cursor)) {
            self.seek(recording, request.last_step);
        }
    }

    fn go_to(&mut self, recording: &Recording, number: usize) {
        let numbers = recording.numbers();
        let number = number.min(numbers.end.saturating_sub(1)).max(numbers.start);
        let Some(step) = recording.step(number) else { return };
        (self.cursor, self.horizon, self.column) = (number, self.horizon.max(number), 0);
        let shown = self.request.and_then(|id| recording.request(id));
        if !shown.is_some_and(|request| self.is_picked || request.runs_at(number)) {
            self.is_picked = false;
            self.request = step.parts.first().map(|part| part.event.request);
        }
    }
}
