//! The steps, in chunks that each start with the totals so far.

use std::collections::VecDeque;
use std::ops::Range;

use laguna_runtime::trace;

use super::step::{Grid, Part, RecordedStep};
use super::totals::Totals;

/// The totals at a step are found by adding up its chunk, which these two keep short.
const CHUNK_STEPS: usize = 256;
const CHUNK_BYTES: usize = 2 << 20;

struct Chunk {
    /// Of all earlier steps, including those that were dropped.
    before: Totals,
    /// At least one.
    steps: Vec<RecordedStep>,
    bytes: usize,
    /// Whether it has given up its routing.
    is_thin: bool,
}

pub(super) struct Steps {
    pub(super) grid: Grid,
    pub(super) bytes: usize,
    chunks: VecDeque<Chunk>,
    totals: Totals,
}

impl Steps {
    pub(super) fn new(grid: Grid) -> Self {
        Self { grid, bytes: 0, chunks: VecDeque::new(), totals: Totals::new(grid) }
    }

    pub(super) fn numbers(&self) -> Range<usize> {
        self.chunks.front().map_or(0, |chunk| chunk.before.steps)..self.totals.steps
    }

    pub(super) fn get(&self, number: usize) -> Option<&RecordedStep> {
        let chunk = self.chunk(number)?;
        chunk.steps.get(number - chunk.before.steps)
    }

    pub(super) fn last(&self) -> Option<&RecordedStep> {
        self.chunks.back()?.steps.last()
    }

    pub(super) fn at(&self, time: f64) -> usize {
        let later = self.chunks.partition_point(|chunk| chunk.steps[0].time.end <= time);
        self.chunks.get(later.saturating_sub(1)).map_or(0, |chunk| {
            chunk.before.steps + chunk.steps.partition_point(|step| step.time.end <= time)
        })
    }

    fn chunk(&self, number: usize) -> Option<&Chunk> {
        let later = self.chunks.partition_point(|chunk| chunk.before.steps <= number);
        self.chunks.get(later.checked_sub(1)?)
    }

    pub(super) fn bring(&self, totals: &mut Totals, number: usize) {
        let Some(chunk) = self.chunk(number) else { return };
        if !(chunk.before.steps + 1..=number + 1).contains(&totals.steps) {
            totals.clone_from(&chunk.before);
        }
        let missing = totals.steps - chunk.before.steps..=number - chunk.before.steps;
        chunk.steps[missing].iter().for_each(|step| totals.add(step));
    }

    pub(super) fn push(&mut self, event: trace::Step, parts: Vec<Part>, follows_gap: bool) {
        let step = RecordedStep::new(self.last(), event, parts, follows_gap, self.grid);
        let is_full = |chunk: &Chunk| chunk.steps.len() == CHUNK_STEPS || chunk.bytes > CHUNK_BYTES;
        let mut added = step.bytes();
        if self.chunks.back().is_none_or(is_full) {
            added += self.totals.bytes();
            let before = self.totals.clone();
            self.chunks.push_back(Chunk { before, steps: Vec::new(), bytes: 0, is_thin: false });
        }
        self.totals.add(&step);
        let chunk = self.chunks.back_mut().expect("one was added if there was none");
        chunk.steps.push(step);
        chunk.bytes += added;
        self.bytes += added;
    }

    /// Drops the oldest routing, which is most of a step's bytes; or the oldest steps, once those
    /// without routing take `thin_bytes`. False if only the newest are left.
    pub(super) fn shrink(&mut self, thin_bytes: usize) -> bool {
        let thin = self.chunks.partition_point(|chunk| chunk.is_thin);
        let has_room = self.chunks.range(..thin).map(|it| it.bytes).sum::<usize>() < thin_bytes;
        if has_room && thin + 1 < self.chunks.len() {
            let chunk = &mut self.chunks[thin];
            let parts = chunk.steps.iter_mut().flat_map(|step| &mut step.parts);
            parts.for_each(|part| part.routing = Default::default());
            (chunk.before.experts, chunk.is_thin) = (Vec::new(), true);
            let bytes =
                chunk.before.bytes() + chunk.steps.iter().map(RecordedStep::bytes).sum::<usize>();
            self.bytes -= std::mem::replace(&mut chunk.bytes, bytes) - bytes;
        } else if self.chunks.len() > 1 {
            self.bytes -= self.chunks.pop_front().map_or(0, |chunk| chunk.bytes);
        } else {
            return false;
        }
        true
    }
}
