//! Which windows of sliding pages are worth keeping.
//!
//! A prefix can be used again only if its last window is there, and the sliding pool is too small
//! for all windows. A landmark is a length at which a later request is likely to branch off.

use std::ops::Range;

use super::PAGE;

/// A long prompt keeps a window this often, for when its history is edited.
const INTERVAL: usize = 8192;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Worth {
    /// No request is expected to start here.
    #[default]
    Ordinary,
    /// Only an edit or a fork would: the end of an earlier turn, or a periodic window.
    Earlier,
    /// Where a conversation's latest turn started, and the end of its reply. Without these, its next
    /// turn computes only that reply again.
    Spare,
    /// The end of a conversation's latest prompt. Without it, its next turn may compute everything.
    Latest,
    /// Conversations part here, as after a system message, so it stays when one of them goes on.
    Branch,
}

impl Worth {
    /// Among pages of one tier, the least recently used is evicted first.
    pub(super) fn tier(self) -> usize {
        self.min(Self::Latest) as usize
    }
}

/// The positions that a sequence keeps in the sliding pool.
#[derive(Clone, Copy)]
pub(super) struct Window(pub usize);

impl Window {
    /// The sliding pages that a request needs to start after so many pages.
    pub(super) fn before(self, pages: usize) -> Range<usize> {
        (pages * PAGE).saturating_sub(self.0) / PAGE..pages
    }

    /// Whether a request needs the page `index` to start at `landmark`, or at the page before, as
    /// it does if it differs in the last few tokens.
    fn serves(self, landmark: usize, index: usize) -> bool {
        let end = landmark / PAGE;
        (self.before(end.saturating_sub(1)).start..end).contains(&index)
    }
}

/// Those of one sequence.
#[derive(Debug, Default)]
pub(super) struct Landmarks(Vec<(usize, Worth)>);

impl Landmarks {
    pub(super) fn add(&mut self, length: usize, worth: Worth) {
        if !self.0.contains(&(length, worth)) {
            self.0.push((length, worth));
        }
    }

    /// Of the sequence's sliding page `index`.
    pub(super) fn worth(&self, index: usize, window: Window) -> Worth {
        let periodic = ((index * PAGE + 1).next_multiple_of(INTERVAL), Worth::Earlier);
        let served = self.0.iter().chain([&periodic]).filter(|(at, _)| window.serves(*at, index));
        served.map(|&(_, worth)| worth).max().unwrap_or_default()
    }
}
