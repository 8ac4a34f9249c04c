//! A trace in memory: compact, bounded, and summed up so that any place in it is quick to show.

mod request;
mod step;
mod steps;
mod story;
mod sums;
mod text;
mod totals;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use laguna_runtime::trace::{self, Change, Header, State};
pub(crate) use request::Request;
pub(crate) use step::{Grid, Mark, Part, RecordedStep, Use};
use steps::Steps;
pub(crate) use story::{Activity, Span};
pub(crate) use sums::Sums;
pub(crate) use text::token_label;
pub(crate) use totals::{Tally, Totals};

/// The oldest steps make room beyond this. It holds 30,000 steps of Laguna S with four requests
/// and all drafts, and the routing of the last 800 or so.
const BUDGET_BYTES: usize = 256 << 20;

pub(crate) struct Recording {
    pub(crate) header: Header,
    pub(crate) grid: Grid,
    /// Steps that the engine ran between two that arrived.
    pub(crate) missed: u64,
    steps: Steps,
    requests: BTreeMap<u64, Request>,
    /// The requests that are known to be in the engine. Others are accounted for if they turn up.
    open: BTreeSet<u64>,
    next_index: Option<u64>,
    /// Whether the engine may have run steps since the last that arrived.
    has_gap: bool,
    request_bytes: usize,
    budget: usize,
}

impl Recording {
    pub(crate) fn new(header: Header) -> Self {
        Self::within(BUDGET_BYTES, header)
    }

    pub(crate) fn within(budget: usize, header: Header) -> Self {
        let grid = Grid::of(&header.target);
        Self {
            header,
            grid,
            missed: 0,
            steps: Steps::new(grid),
            requests: BTreeMap::new(),
            open: BTreeSet::new(),
            next_index: None,
            has_gap: false,
            request_bytes: 0,
            budget,
        }
    }

    pub(crate) fn max_drafts(&self) -> Option<u32> {
        self.header.drafter.as_ref().map(|drafter| drafter.max_drafts)
    }

    /// The steps that are kept. They are numbered from 0 in the order in which they came.
    pub(crate) fn numbers(&self) -> Range<usize> {
        self.steps.numbers()
    }

    pub(crate) fn step(&self, number: usize) -> Option<&RecordedStep> {
        self.steps.get(number)
    }

    /// The number of the first step that ends after `time`.
    pub(crate) fn step_at(&self, time: f64) -> usize {
        self.steps.at(time)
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
        self.steps.bring(totals, number);
    }

    /// The same for one request. What `totals` holds must be that request's.
    pub(crate) fn bring_own(&self, totals: &mut Totals, request: &Request, number: usize) {
        request.turns.bring(totals, request.id, number, &self.steps);
    }

    pub(crate) fn miss(&mut self, steps: u64) {
        self.missed = self.missed.saturating_add(steps);
        self.next_index = self.next_index.map(|index| index.saturating_add(steps));
        if steps > 0 {
            self.has_gap = true;
            self.open.clear();
        }
    }

    pub(crate) fn push(&mut self, mut event: trace::Step) {
        self.has_gap |= self.next_index.is_none() && event.index > 0;
        self.miss(event.index.saturating_sub(self.next_index.unwrap_or(event.index)));
        self.next_index = Some(event.index.saturating_add(1));

        let number = self.numbers().end;
        std::mem::take(&mut event.changes).into_iter().for_each(|change| self.change(change));
        let mut parts = Vec::with_capacity(event.sequences.len());
        for mut sequence in std::mem::take(&mut event.sequences) {
            let id = sequence.request;
            let request = self.requests.entry(id).or_insert_with(|| Request::new(id, number));
            if let Some(history) = sequence.history.take() {
                request.recall(&history, number, &self.header.vocabulary);
            }
            let part = Part::new(sequence, request.text.section(), self.grid);
            request.text.extend(&part, number, &self.header.vocabulary);
            parts.push(part);
        }
        let working: Vec<u64> = parts.iter().map(|part| part.event.request).collect();
        self.steps.push(event, parts, std::mem::take(&mut self.has_gap));

        self.open.union(&working.into_iter().collect()).for_each(|id| {
            if let Some(request) = self.requests.get_mut(id) {
                request.follow(&self.steps);
                self.request_bytes += request.growth();
            }
        });
        self.open.retain(|id| self.requests.get(id).is_some_and(|it| !it.has_ended()));
        self.make_room();
    }

    /// It holds from the step that is about to be added.
    fn change(&mut self, change: Change) {
        let (id, number) = (change.request, self.numbers().end);
        if change.state == State::Closed && !self.requests.contains_key(&id) {
            return;
        }
        let request = self.requests.entry(id).or_insert_with(|| Request::new(id, number));
        request.change(change, &self.steps);
        if request.has_ended() {
            self.open.remove(&id)
        } else {
            self.open.insert(id)
        };
    }

    fn make_room(&mut self) {
        while self.steps.bytes + self.request_bytes > self.budget
            && self.steps.shrink(self.budget / 2)
        {
            let first = self.numbers().start;
            let gone = self.requests.extract_if(.., |_, request| request.last_step < first);
            self.request_bytes -= gone.map(|(_, request)| request.counted_bytes).sum::<usize>();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Synthetic;

    fn record(steps: usize, budget: usize) -> (Recording, Vec<trace::Step>) {
        let synthetic = Synthetic::new(3, 16, 2);
        let mut recording = Recording::within(budget, synthetic.header());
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
            assert_eq!(
                totals.acceptance.positions.get(2).map_or(0, |tally| tally.accepted),
                third as u64
            );
            let picks = sequences().flat_map(|sequence| &sequence.routes[2].experts);
            let of_expert_5 = picks.filter(|&&expert| expert == 5).count();
            assert_eq!(totals.experts[2 * 16 + 5], of_expert_5 as u32, "{number}");
        }
    }

    #[test]
    fn the_oldest_steps_and_requests_make_room_and_stay_in_the_totals() {
        let (bounded, _) = record(3000, 1 << 20);
        assert!(bounded.steps.bytes + bounded.request_bytes <= 1 << 20);
        let kept = bounded.numbers();
        assert!(kept.start > 0 && kept.end == 3000 && kept.len() > 256, "{kept:?}");
        assert!(bounded.step(kept.start - 1).is_none() && bounded.request(0).is_none());
        assert!(bounded.requests().all(|request| request.last_step >= kept.start));

        let [mut some, mut all] = [Totals::default(), Totals::default()];
        let (whole, _) = record(3000, BUDGET_BYTES);
        for number in [kept.start, kept.end - 1] {
            bounded.bring(&mut some, number);
            whole.bring(&mut all, number);
            assert_eq!(some.sums, all.sums);
        }
        assert_eq!(some.experts, all.experts);
    }

    #[test]
    fn the_oldest_routing_goes_before_any_step_does() {
        let synthetic = Synthetic::new(48, 256, 10);
        let mut recording = Recording::within(6 << 20, synthetic.header());
        synthetic.take(400).for_each(|step| recording.push(step));
        assert_eq!(recording.numbers(), 0..400);
        let mut totals = Totals::default();
        let mut is_routed = |number| {
            recording.bring(&mut totals, number);
            let rows = recording.step(number).unwrap().parts[0].routing.rows;
            assert_eq!(rows == 0, totals.experts.is_empty(), "{number}");
            rows > 0
        };
        let routed = (0..400).filter(|&number| is_routed(number)).count();
        assert!((100..300).contains(&routed), "{routed}");
    }

    #[test]
    fn a_requests_totals_at_any_step_are_those_of_its_own_events() {
        let synthetic = Synthetic::new(3, 16, 2);
        let mut recording = Recording::new(synthetic.header());
        let mut events: Vec<_> = synthetic.take(1400).collect();
        for event in &mut events {
            (event.sequences[0].request, event.sequences[0].finish) = (event.index % 2, None);
            recording.push(event.clone());
        }
        let mut totals = Totals::default();
        for number in [0, 1, 1399, 511, 512, 1100, 3] {
            recording.bring_own(&mut totals, recording.request(1).unwrap(), number);
            let own = || events[..=number].iter().skip(1).step_by(2).map(|it| &it.sequences[0]);
            assert_eq!(totals.sums.accepted, f64::from(own().map(|it| it.accepted).sum::<u32>()));
            let of_expert_5 = own().flat_map(|it| &it.routes[2].experts).filter(|&&it| it == 5);
            assert_eq!(totals.experts[2 * 16 + 5], of_expert_5.count() as u32, "{number}");
        }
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
        let tokens = &recording.request(0).unwrap().text.tokens;
        assert_eq!(tokens.iter().filter(|token| token.mark == Mark::Gap).count(), 2);
    }
}
