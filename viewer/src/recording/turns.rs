//! The steps in which one request had rows, summed up.

use std::ops::Range;

use super::step::{Part, RecordedStep};
use super::steps::Steps;
use super::sums::Sums;
use super::totals::Totals;

/// A request's totals are kept after every so many turns, so that those between are quick to find.
const MARKED_TURNS: usize = 256;

/// When a client had the tokens before a position.
#[derive(Clone, Copy)]
struct Delivery {
    seconds: f64,
    position: usize,
}

struct Turn {
    step: usize,
    /// Of the turns up to this one. Their seconds are the wall clock's, with all the waits between.
    sums: Sums,
    latest: Option<Delivery>,
}

#[derive(Default)]
pub(crate) struct Turns {
    /// When the first began.
    start: f64,
    first: Option<Delivery>,
    list: Vec<Turn>,
    marks: Vec<Totals>,
}

impl Turns {
    pub(super) fn push(&mut self, step: &RecordedStep, part: &Part, steps: &Steps) {
        if self.list.is_empty() {
            self.start = step.time.start;
        }
        let delivery = (part.event.emitted > 0).then(|| Delivery {
            seconds: part.event.elapsed.unwrap_or(step.time.end),
            position: part.first_position() + part.event.emitted as usize,
        });
        self.first = self.first.or(delivery);
        let latest = delivery.or(self.list.last().and_then(|turn| turn.latest));
        let sums = Sums { seconds: step.time.end - self.start, ..self.sums() + part.sums };
        self.list.push(Turn { step: step.number, sums, latest });
        if self.list.len().is_multiple_of(MARKED_TURNS) {
            let mut totals = Totals::default();
            self.bring(&mut totals, part.event.request, step.number, steps);
            self.marks.push(totals);
        }
    }

    pub(crate) fn sums(&self) -> Sums {
        self.before(self.list.len())
    }

    fn before(&self, turn: usize) -> Sums {
        self.list[..turn].last().map_or(Sums::default(), |turn| turn.sums)
    }

    /// How many there were up to and including a step.
    pub(crate) fn until(&self, step: usize) -> usize {
        self.list.partition_point(|turn| turn.step <= step)
    }

    /// The sums of some turns, and the time from the end of the one before them to their own.
    pub(crate) fn stretch(&self, turns: Range<usize>) -> (Range<f64>, Sums) {
        let (from, to) = (self.before(turns.start), self.before(turns.end));
        (self.start + from.seconds..self.start + to.seconds, to - from)
    }

    /// Tokens a second after the first, as the client saw them up to a step.
    pub(crate) fn speed(&self, step: usize) -> Option<f64> {
        let (first, latest) = (self.first?, self.list[..self.until(step)].last()?.latest?);
        let seconds = latest.seconds - first.seconds;
        (seconds > 0.0).then(|| latest.position.saturating_sub(first.position) as f64 / seconds)
    }

    pub(super) fn bring(&self, totals: &mut Totals, request: u64, step: usize, steps: &Steps) {
        let count = self.until(step);
        let marks = &self.marks[..self.marks.len().min(count / MARKED_TURNS)];
        if !(marks.len() * MARKED_TURNS + 1..=count).contains(&totals.steps) {
            *totals = marks.last().map_or_else(|| Totals::new(steps.grid), Totals::clone);
        }
        let missing = self.list[totals.steps..count].iter();
        let parts = missing.filter_map(|turn| steps.get(turn.step)?.part(request));
        parts.for_each(|part| totals.add_part(part));
        (totals.steps, totals.sums) = (count, self.before(count));
    }

    pub(super) fn bytes(&self) -> usize {
        let mark = self.marks.first().map_or(0, Totals::bytes);
        self.list.capacity() * size_of::<Turn>() + self.marks.len() * mark
    }
}
