//! One pool of pages: which are held, which are empty, and which still hold a known prefix.

use std::collections::{BTreeMap, HashMap};

use super::landmarks::Worth;
use super::prefix::PrefixHash;

/// Earlier windows and spare ones each keep one part in so many of a pool. Conversations that will
/// never go on cannot be told from those that wait, and would otherwise take all of it in time.
const LEAST_SHARE: usize = 16;

#[derive(Clone, Copy, Default)]
struct Page {
    holders: u32,
    /// Once set, the page is never written. Held pages may have the same one, but only one of
    /// them is found by it.
    hash: Option<PrefixHash>,
    worth: Worth,
    /// The pool's clock when it was last wanted.
    wanted: u64,
}

pub(super) struct PagePool {
    pages: Vec<Page>,
    empty: Vec<u32>,
    /// Pages with a hash and no holder, by [`Worth::tier`] and then oldest first.
    idle: [BTreeMap<u64, u32>; 4],
    by_hash: HashMap<PrefixHash, u32>,
    clock: u64,
}

impl PagePool {
    pub(super) fn new(size: u32) -> Self {
        let (pages, empty) = (vec![Page::default(); size as usize], (0..size).rev().collect());
        Self { pages, empty, idle: Default::default(), by_hash: HashMap::new(), clock: 0 }
    }

    /// 0 for a pool that no layer uses.
    pub(super) fn size(&self) -> usize {
        self.pages.len()
    }

    /// Pages that nobody holds.
    pub(super) fn available(&self) -> usize {
        self.empty.len() + self.idle.iter().map(BTreeMap::len).sum::<usize>()
    }

    /// A page to write, and the hash that was evicted for it. One must be available.
    pub(super) fn take(&mut self) -> (u32, Option<PrefixHash>) {
        let page = self.empty.pop().unwrap_or_else(|| {
            let share = self.pages.len() / LEAST_SHARE;
            let has_surplus = |&tier: &usize| self.idle[tier].len() > [0, share, share, 0][tier];
            let has_any = |&tier: &usize| !self.idle[tier].is_empty();
            let tiers = 0..self.idle.len();
            let tier = tiers.clone().find(has_surplus).or_else(|| tiers.clone().find(has_any));
            tier.and_then(|tier| self.idle[tier].pop_first()).expect("a page is available").1
        });
        let taken = Page { holders: 1, ..Page::default() };
        let evicted = std::mem::replace(&mut self.pages[page as usize], taken).hash;
        if let Some(hash) = evicted {
            self.by_hash.remove(&hash);
        }
        (page, evicted)
    }

    pub(super) fn find(&self, hash: PrefixHash) -> Option<u32> {
        self.by_hash.get(&hash).copied()
    }

    pub(super) fn is_held(&self, page: u32) -> bool {
        self.pages[page as usize].holders > 0
    }

    pub(super) fn worth(&self, page: u32) -> Worth {
        self.pages[page as usize].worth
    }

    /// Holds a page that was found.
    pub(super) fn share(&mut self, page: u32) {
        self.leave_idle(page);
        self.pages[page as usize].holders += 1;
    }

    /// Makes a held page the one that `hash` finds, unless another with that hash is held.
    pub(super) fn publish(&mut self, page: u32, hash: PrefixHash) {
        self.pages[page as usize].hash = Some(hash);
        if let Some(twin) = self.find(hash).filter(|&twin| !self.is_held(twin)) {
            self.pages[page as usize].worth = self.worth(twin);
            self.forget(twin);
        }
        self.by_hash.entry(hash).or_insert(page);
    }

    /// Makes sure that a page is not found again.
    pub(super) fn forget(&mut self, page: u32) {
        let Some(hash) = self.pages[page as usize].hash else { return };
        if self.find(hash) == Some(page) {
            self.by_hash.remove(&hash);
        }
        if !self.is_held(page) {
            self.leave_idle(page);
            self.empty.push(page);
        }
        self.pages[page as usize].hash = None;
    }

    pub(super) fn forget_all(&mut self) {
        (0..self.size() as u32).for_each(|page| self.forget(page));
    }

    /// Sets the worth of a page that was found, and makes it the last of that worth to be evicted.
    pub(super) fn renew(&mut self, page: u32, worth: Worth) {
        self.leave_idle(page);
        self.clock += 1;
        let state = &mut self.pages[page as usize];
        (state.worth, state.wanted) = (worth, self.clock);
        if state.holders == 0 {
            self.idle[worth.tier()].insert(self.clock, page);
        }
    }

    /// Lets go of a page, which is then worth at least `worth`.
    pub(super) fn release(&mut self, page: u32, worth: Worth) {
        let state = &mut self.pages[page as usize];
        state.holders -= 1;
        let Page { holders, hash, .. } = *state;
        // Of two pages with one hash, the one that is found stands in for both.
        let found = hash.map(|hash| *self.by_hash.entry(hash).or_insert(page));
        if let Some(found) = found {
            self.renew(found, worth.max(self.worth(found)));
        }
        if holders == 0 && found != Some(page) {
            self.pages[page as usize] = Page::default();
            self.empty.push(page);
        }
    }

    fn leave_idle(&mut self, page: u32) {
        let Page { worth, wanted, .. } = self.pages[page as usize];
        // No other page has the same time.
        self.idle[worth.tier()].remove(&wanted);
    }
}
