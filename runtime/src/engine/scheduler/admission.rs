//! Which requests hold cache pages: they start in the order in which they came, and the newest gives
//! way.

use super::{Running, Scheduler};
use crate::engine::sequence::Sequence;

impl Scheduler {
    pub(super) fn admit(&mut self) {
        // Those before `next` wait for a prefix, and each keeps a page table free for itself.
        let mut next = 0;
        while next < self.cache.free_tables()
            && let Some(mut sequence) = self.waiting.remove(next)
        {
            if self.awaits_prefix(&mut sequence) {
                self.waiting.insert(next, sequence);
                next += 1;
                continue;
            }
            // With a page to spare for each, a newcomer is not put out again at once.
            let spare = if self.running.is_empty() { 0 } else { self.running.len() + 1 };
            let reusable = sequence.reusable();
            let Sequence { tokens, prefix, landmarks, .. } = &mut sequence;
            let Some(pages) = self.cache.open(tokens, reusable, prefix, landmarks, spare) else {
                return self.waiting.insert(next, sequence);
            };
            sequence.cached = pages.reused();
            sequence.cached_tokens.get_or_insert(sequence.cached);
            self.running.push(Running { sequence, pages, turn: self.prefill_steps });
        }
    }

    /// Whether a running sequence has yet to compute pages that `sequence` could then start from.
    /// If so, that one is told to keep the window where they part.
    fn awaits_prefix(&mut self, sequence: &mut Sequence) -> bool {
        // One that is scored goes through the slow decode kernels.
        let is_ahead = |other: &Sequence| !other.is_generating() && !other.scores_its_prompt();
        if !self.running.iter().any(|running| is_ahead(&running.sequence)) {
            return false;
        }
        let reusable = sequence.reusable();
        let cached = self.cache.cached(&sequence.tokens[..reusable], &mut sequence.prefix);
        let leaders = self.running.iter_mut().filter(|running| is_ahead(&running.sequence));
        let leaders = leaders.filter_map(|Running { sequence: other, pages, .. }| {
            let shared = sequence.prefix.shared_with(&other.prefix);
            (shared <= reusable && shared > cached.max(other.cached)).then_some((shared, pages))
        });
        let leader = leaders.max_by_key(|&(shared, _)| shared);
        leader.map(|(shared, pages)| pages.expect_branch(shared)).is_some()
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
    }
}
