//! A trace in memory: compact, bounded, and summed up so that any place in it is quick to show.

mod step;
mod sums;
mod text;
mod totals;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use laguna_runtime::trace::{self, Header};
pub(crate) use step::{Grid, Mark, Part, RecordedStep, Use};
pub(crate) use sums::Sums;
pub(crate) use text::{Request, token_label};
pub(crate) use totals::{Tally, Totals};

/// The oldest steps make room beyond this. It holds 10,000 steps of Laguna S with all drafts.
const BUDGET_BYTES: usize = 256 << 20;
/// The totals at a step are found by adding up its chunk, which these two keep short.
const CHUNK_STEPS: usize = 256;
const CHUNK_BYTES: usize = 2 << 20;

struct Chunk {
    /// Of all earlier steps, including those that were dropped.
    before: Totals,
    /// At least one.
    steps: Vec<RecordedStep>,
    bytes: usize,
}

pub(crate) struct Recording {
    pub(crate) header: Header,
    pub(crate) grid: Grid,
    /// Steps that the engine ran between two that arrived.
    pub(crate) missed: u64,
    chunks: VecDeque<Chunk>,
    requests: BTreeMap<u64, Request>,
    totals: Totals,
    next_index: Option<u64>,
    bytes: usize,
    budget: usize,
}

impl Recording {
    pub(crate) fn new(header: Header) -> Self {
        let grid = Grid::of(&header.target);
        Self {
            header,
            grid,
            missed: 0,
            chunks: VecDeque::new(),
            requests: BTreeMap::new(),
            totals: Totals::new(grid),
            next_index: None,
            bytes: 0,
            budget: BUDGET_BYTES,
        }
    }

    pub(crate) fn max_drafts(&self) -> Option<u32> {
        self.header.drafter.as_ref().map(|drafter| drafter.max_drafts)
    }

    /// The steps that are kept. They are numbered from 0 in the order in which they came.
    pub(crate) fn numbers(&self) -> Range<usize> {
        self.chunks.front().map_or(0, |chunk| chunk.before.steps)..self.totals.steps
    }

    pub(crate) fn step(&self, number: usize) -> Option<&RecordedStep> {
        let chunk = self.chunk(number)?;
        chunk.steps.get(number - chunk.before.steps)
    }

    pub(crate) fn request(&self, id: u64) -> Option<&Request> {
        self.requests.get(&id)
    }

    /// Oldest first.
    pub(crate) fn requests(&self) -> impl DoubleEndedIterator<Item = &Request> {
        self.requests.values()
    }

    /// Makes `totals` those of the steps up to and including `number`, reusing what it holds.
    pub(crate) fn bring(&self, totals: &mut Totals, number: usize) {
        let Some(chunk) = self.chunk(number) else { return };
        if totals.steps == 0 || !(chunk.before.steps..=number + 1).contains(&totals.steps) {
            totals.clone_from(&chunk.before);
        }
        let missing = totals.steps - chunk.before.steps..=number - chunk.before.steps;
        chunk.steps[missing].iter().for_each(|step| totals.add(step));
    }

    fn chunk(&self, number: usize) -> Option<&Chunk> {
        let later = self.chunks.partition_point(|chunk| chunk.before.steps <= number);
        self.chunks.get(later.checked_sub(1)?)
    }

    pub(crate) fn miss(&mut self, steps: u64) {
        self.missed = self.missed.saturating_add(steps);
        self.next_index = self.next_index.map(|index| index.saturating_add(steps));
    }

    pub(crate) fn push(&mut self, mut event: trace::Step) {
        self.miss(event.index.saturating_sub(self.next_index.unwrap_or(event.index)));
        self.next_index = Some(event.index.saturating_add(1));

        let number = self.totals.steps;
        let mut parts = Vec::with_capacity(event.sequences.len());
        for mut sequence in std::mem::take(&mut event.sequences) {
            let id = sequence.request;
            let known_bytes = self.requests.get(&id).map_or(0, Request::bytes);
            let request = self.requests.entry(id).or_insert_with(|| Request::new(id, number));
            if let Some(history) = sequence.history.take() {
                request.recall(&history, number, &self.header.vocabulary);
            }
            let part = Part::new(sequence, request.section(), self.grid);
            request.extend(&part, number, &self.header.vocabulary);
            self.bytes += request.bytes() - known_bytes;
            parts.push(part);
        }
        let step = RecordedStep::new(number, event, parts, self.grid, self.totals.sums);

        let is_full = |chunk: &Chunk| chunk.steps.len() == CHUNK_STEPS || chunk.bytes > CHUNK_BYTES;
        let mut added = step.bytes();
        if self.chunks.back().is_none_or(is_full) {
            added += self.totals.bytes();
            let before = self.totals.clone();
            self.chunks.push_back(Chunk { before, steps: Vec::new(), bytes: 0 });
        }
        self.totals.add(&step);
        let chunk = self.chunks.back_mut().expect("one was added if there was none");
        chunk.steps.push(step);
        chunk.bytes += added;
        self.bytes += added;
        self.make_room();
    }

    fn make_room(&mut self) {
        while self.bytes > self.budget && self.chunks.len() > 1 {
            self.bytes -= self.chunks.pop_front().map_or(0, |chunk| chunk.bytes);
            let first = self.numbers().start;
            let gone = self.requests.extract_if(.., |_, request| request.last_step < first);
            self.bytes -= gone.map(|(_, request)| request.bytes()).sum::<usize>();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Synthetic;

    fn record(steps: usize, budget: usize) -> (Recording, Vec<trace::Step>) {
        let synthetic = Synthetic::new(3, 16, 2);
        let mut recording = Recording { budget, ..Recording::new(synthetic.header()) };
        let events: Vec<_> = synthetic.take(steps).collect();
        events.iter().for_each(|event| recording.push(event.clone()));
        (recording, events)
    }

    #[test]
    fn totals_at_any_step_are_those_of_the_events_up_to_it() {
        let (recording, events) = record(700, BUDGET_BYTES);
        let mut totals = Totals::default();
        for number in [0, 1, 1, 300, 255, 256, 699, 520, 10] {
            recording.bring(&mut totals, number);
            let sequences = || events[..=number].iter().flat_map(|step| &step.sequences);
            let accepted: u32 = sequences().map(|sequence| sequence.accepted).sum();
            assert_eq!(totals.sums.accepted, f64::from(accepted), "{number}");
            let third = sequences().filter(|sequence| sequence.accepted >= 3).count();
            assert_eq!(totals.positions.get(2).map_or(0, |tally| tally.accepted), third as u64);
            let picks = sequences().flat_map(|sequence| &sequence.routes[2].experts);
            let of_expert_5 = picks.filter(|&&expert| expert == 5).count();
            assert_eq!(totals.experts[2 * 16 + 5], of_expert_5 as u64, "{number}");
        }
    }

    #[test]
    fn the_oldest_steps_and_requests_make_room_and_stay_in_the_totals() {
        let (bounded, _) = record(3000, 1 << 20);
        assert!(bounded.bytes <= 1 << 20);
        let kept = bounded.numbers();
        assert!(kept.start > 0 && kept.end == 3000 && kept.len() > CHUNK_STEPS, "{kept:?}");
        assert!(bounded.step(kept.start - 1).is_none() && bounded.request(0).is_none());
        assert!(bounded.requests().all(|request| request.last_step >= kept.start));

        let [mut some, mut all] = [Totals::default(), Totals::default()];
        bounded.bring(&mut some, kept.start);
        record(3000, BUDGET_BYTES).0.bring(&mut all, kept.start);
        assert_eq!((some.sums, some.experts), (all.sums, all.experts));
    }

    #[test]
    fn missed_steps_are_counted_once_and_leave_a_gap_in_the_text() {
        let synthetic = Synthetic::new(3, 16, 2);
        let mut recording = Recording::new(synthetic.header());
        for (number, event) in synthetic.take(8).enumerate() {
            match number {
                2 => recording.miss(1),
                3 | 6 => {}
                _ => recording.push(event),
            }
        }
        assert_eq!(recording.missed, 3);
        let tokens = &recording.request(0).unwrap().tokens;
        assert_eq!(tokens.iter().filter(|token| token.mark == Mark::Gap).count(), 2);
    }
}
