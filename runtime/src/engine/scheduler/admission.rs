//! Which requests hold cache pages. They start in the order in which they came, but one that cannot
//! start yet does not hold up those that can. When pages run out, the newest gives way.

use std::time::Duration;

use super::{Running, Scheduler};
use crate::DeviceError;
use crate::engine::cache::{Cache, Refusal};
use crate::engine::sequence::Sequence;
use crate::trace::{Obstacle, State};

/// Each costs a search of the cache.
const MOST_PASSED: usize = 32;

impl Scheduler {
    fn admit(&mut self) {
        self.awaits_room = false;
        let (mut next, mut passed) = (0, 0);
        while self.cache.has_free_table()
            && let Some(sequence) = self.waiting.get_mut(next)
        {
            sequence.awaits_prefix = awaits_prefix(sequence, &mut self.running, &self.cache);
            if sequence.awaits_prefix {
                next += 1;
                continue;
            }
            // With a page to spare for each, a newcomer is not put out again at once.
            let spare = if self.running.is_empty() { 0 } else { self.running.len() + 1 };
            let reusable = sequence.reusable();
            let Sequence { tokens, prefix, landmarks, .. } = sequence;
            let pages = match self.cache.open(tokens, reusable, prefix, landmarks, spare) {
                Ok(pages) => pages,
                Err(Refusal::Arriving) => {
                    (sequence.awaits_prefix, next) = (true, next + 1);
                    continue;
                }
                // One that passed it would take the room that is being made.
                Err(Refusal::Leaving) => {
                    self.awaits_room = true;
                    return;
                }
                Err(Refusal::Lacking) => {
                    // Others pass only until those that came before it have ended, so it cannot starve.
                    // If it was put out for lack of pages, they would soon be too.
                    let has_elder =
                        self.running.iter().any(|other| other.sequence.id < sequence.id);
                    if !has_elder || sequence.cached_tokens.is_some() || passed == MOST_PASSED {
                        return;
                    }
                    (next, passed) = (next + 1, passed + 1);
                    continue;
                }
            };
            let mut sequence = self.waiting.remove(next).expect("it has just been seen there");
            sequence.cached = pages.reused();
            if !pages.is_restoring() {
                sequence.cached_tokens.get_or_insert(sequence.cached);
            }
            self.running.push(Running { sequence, pages, turn: self.prefill_steps });
        }
    }

    /// Takes what the cache's copies have brought, waiting at most so long for any, and starts those
    /// that can.
    pub(in crate::engine) fn catch_up(&mut self, patience: Duration) -> Result<(), DeviceError> {
        if self.cache.take_reports(patience)? {
            self.may_admit = true;
            (0..self.running.len()).rev().for_each(|index| self.end_restore(index));
        }
        if std::mem::take(&mut self.may_admit) {
            self.admit();
        }
        Ok(())
    }

    fn end_restore(&mut self, index: usize) {
        let Running { sequence, pages, .. } = &mut self.running[index];
        match self.cache.end_restore(pages) {
            // It starts again from what is left of its prefix.
            Some(None) => self.requeue(index),
            Some(Some(restored)) if sequence.cached_tokens.is_none() => {
                (sequence.cached_tokens, sequence.restored) = (Some(sequence.cached), restored);
            }
            _ => {}
        }
    }

    /// Whether a request could start, but for copies.
    pub(in crate::engine) fn awaits_copies(&self) -> bool {
        self.cache.is_copying()
            && (self.awaits_room || self.running.iter().any(|running| running.pages.is_restoring()))
    }

    /// Every sequence, with what keeps it in the queue.
    pub(in crate::engine) fn states(
        &mut self,
    ) -> impl Iterator<Item = (&mut Sequence, State, Option<Obstacle>)> {
        let has_slot = self.cache.has_free_table();
        let waiting = self.waiting.iter_mut().map(move |sequence| match sequence.cached_tokens {
            Some(_) => (sequence, State::Preempted, None),
            None if !has_slot => (sequence, State::Queued, Some(Obstacle::Slot)),
            None if sequence.awaits_prefix => (sequence, State::Queued, Some(Obstacle::Prefix)),
            None => (sequence, State::Queued, Some(Obstacle::Cache)),
        });
        let running = self.running.iter_mut().map(|Running { sequence, pages, .. }| {
            match (pages.is_restoring(), sequence.cached_tokens) {
                (false, _) => (sequence, State::Running, None),
                (true, None) => (sequence, State::Queued, Some(Obstacle::Copy)),
                (true, Some(_)) => (sequence, State::Preempted, None),
            }
        });
        running.chain(waiting)
    }

    pub(super) fn preempt_newest(&mut self) {
        assert!(self.running.len() > 1, "the cache holds any one sequence");
        self.requeue(self.running.len() - 1);
        self.preemptions += 1;
    }

    /// Takes a running sequence's pages away, and makes it the next to start.
    pub(in crate::engine) fn requeue(&mut self, index: usize) {
        let Running { sequence, pages, .. } = self.running.remove(index);
        self.cache.close(pages);
        self.waiting.push_front(sequence);
        self.may_admit = true;
    }
}

/// Whether a running sequence has yet to compute pages that `sequence` could then start from. If so,
/// that one is told to keep the window where they part.
fn awaits_prefix(sequence: &mut Sequence, running: &mut [Running], cache: &Cache) -> bool {
    // One that is scored goes through the slow decode kernels.
    let is_ahead = |other: &Sequence| !other.is_generating() && !other.scores_its_prompt();
    let mut ahead = running.iter_mut().filter(|other| is_ahead(&other.sequence)).peekable();
    let reusable = sequence.reusable();
    if ahead.peek().is_none() {
        return false;
    }
    cache.hash(&sequence.tokens[..reusable], &mut sequence.prefix);
    let leaders = ahead.filter_map(|Running { sequence: other, pages, .. }| {
        let shared = sequence.prefix.shared_with(&other.prefix);
        (shared <= reusable && shared > other.cached).then_some((shared, pages))
    });
    let Some((shared, pages)) = leaders.max_by_key(|&(shared, _)| shared) else { return false };
    // The search is slow for a long prompt, and a thousand choices may be waiting.
    if sequence.awaited != shared {
        if cache.cached(&sequence.tokens[..reusable], &mut sequence.prefix) >= shared {
            return false;
        }
        sequence.awaited = shared;
    }
    pages.expect_branch(shared);
    true
}
