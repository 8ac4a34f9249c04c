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
    /// Copies that are reading or writing it. Until they end, it is given to nobody else.
    loans: u32,
    /// Once set, the page is never written. Held pages may have the same one, but only one of
    /// them is found by it.
    hash: Option<PrefixHash>,
    worth: Worth,
    /// The pool's clock when it was last wanted. No other page has the same time.
    wanted: u64,
    /// It has been evicted ahead of need. It is still found, until its room is taken.
    is_spent: bool,
}

pub(super) struct PagePool {
    pages: Vec<Page>,
    empty: Vec<u32>,
    /// Pages with a hash and neither holder nor loan, by [`Worth::tier`] and then oldest first.
    idle: [BTreeMap<u64, u32>; 4],
    /// The same for those that are spent.
    spent: BTreeMap<(usize, u64), u32>,
    /// How many have a loan and no holder: those that are not spent, and those that are.
    lent: [usize; 2],
    by_hash: HashMap<PrefixHash, u32>,
    clock: u64,
}

impl PagePool {
    pub(super) fn new(size: u32) -> Self {
        Self {
            pages: vec![Page::default(); size as usize],
            empty: (0..size).rev().collect(),
            idle: Default::default(),
            spent: BTreeMap::new(),
            lent: [0; 2],
            by_hash: HashMap::new(),
            clock: 0,
        }
    }

    /// 0 for a pool that no layer uses.
    pub(super) fn size(&self) -> usize {
        self.pages.len()
    }

    /// Pages that nobody holds.
    pub(super) fn available(&self) -> usize {
        self.takeable() + self.lent[0] + self.lent[1]
    }

    /// Those of them that no copy is using.
    pub(super) fn takeable(&self) -> usize {
        self.free() + self.idle.iter().map(BTreeMap::len).sum::<usize>()
    }

    /// Those of these that can be taken without evicting anything.
    pub(super) fn free(&self) -> usize {
        self.empty.len() + self.spent.len()
    }

    /// Pages that will be free once they have been copied.
    pub(super) fn leaving(&self) -> usize {
        self.lent[1]
    }

    /// A page to write, and the hash that it had. One must be [takeable](Self::takeable).
    pub(super) fn take(&mut self) -> (u32, Option<PrefixHash>) {
        let page = self.empty.pop().unwrap_or_else(|| {
            let spent = self.spent.values().next().copied();
            let page = spent.or_else(|| self.next_to_evict()).expect("a page can be taken");
            self.unlist(page);
            page
        });
        let taken = Page { holders: 1, ..Page::default() };
        let evicted = std::mem::replace(&mut self.pages[page as usize], taken).hash;
        if let Some(hash) = evicted {
            self.by_hash.remove(&hash);
        }
        (page, evicted)
    }

    /// Marks the next page to evict as spent, and gives it with its hash.
    pub(super) fn spend(&mut self) -> Option<(u32, PrefixHash)> {
        let page = self.next_to_evict()?;
        self.change(page, |state| state.is_spent = true);
        Some((page, self.pages[page as usize].hash.expect("an idle page has one")))
    }

    fn next_to_evict(&self) -> Option<u32> {
        let share = self.pages.len() / LEAST_SHARE;
        let has_surplus = |&tier: &usize| self.idle[tier].len() > [0, share, share, 0][tier];
        let has_any = |&tier: &usize| !self.idle[tier].is_empty();
        let tiers = 0..self.idle.len();
        let tier = tiers.clone().find(has_surplus).or_else(|| tiers.clone().find(has_any))?;
        self.idle[tier].values().next().copied()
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

    /// Holds a page that was found, or is lent.
    pub(super) fn share(&mut self, page: u32) {
        self.change(page, |state| state.holders += 1);
    }

    /// For a page that is held, or was found.
    pub(super) fn lend(&mut self, page: u32) {
        self.change(page, |state| state.loans += 1);
    }

    pub(super) fn end_loan(&mut self, page: u32) {
        self.change(page, |state| state.loans -= 1);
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
        self.change(page, |state| state.hash = None);
    }

    pub(super) fn forget_all(&mut self) {
        (0..self.size() as u32).for_each(|page| self.forget(page));
    }

    /// Sets the worth of a page that was found, and makes it the last of that worth to be evicted.
    pub(super) fn renew(&mut self, page: u32, worth: Worth) {
        self.clock += 1;
        let wanted = self.clock;
        self.change(page, |state| *state = Page { worth, wanted, is_spent: false, ..*state });
    }

    /// Lets go of a page, which is then worth at least `worth`.
    pub(super) fn release(&mut self, page: u32, worth: Worth) {
        // Of two pages with one hash, the one that is found stands in for both.
        let hash = self.pages[page as usize].hash;
        let found = hash.map(|hash| *self.by_hash.entry(hash).or_insert(page));
        if let Some(found) = found {
            self.renew(found, worth.max(self.worth(found)));
        }
        self.change(page, |state| {
            state.holders -= 1;
            state.hash.take_if(|_| state.holders == 0 && found != Some(page));
        });
    }

    /// Changes a page that is not empty, and lists it where it then belongs.
    fn change(&mut self, page: u32, change: impl FnOnce(&mut Page)) {
        self.unlist(page);
        change(&mut self.pages[page as usize]);
        let state @ Page { worth, wanted, .. } = self.pages[page as usize];
        match state {
            Page { holders: 1.., .. } => {}
            Page { loans: 1.., is_spent, .. } => self.lent[usize::from(is_spent)] += 1,
            Page { hash: None, .. } => self.empty.push(page),
            Page { is_spent: true, .. } => _ = self.spent.insert((worth.tier(), wanted), page),
            _ => _ = self.idle[worth.tier()].insert(wanted, page),
        }
    }

    fn unlist(&mut self, page: u32) {
        let state @ Page { worth, wanted, .. } = self.pages[page as usize];
        match state {
            Page { holders: 1.., .. } => {}
            Page { loans: 1.., is_spent, .. } => self.lent[usize::from(is_spent)] -= 1,
            Page { is_spent: true, .. } => _ = self.spent.remove(&(worth.tier(), wanted)),
            _ => _ = self.idle[worth.tier()].remove(&wanted),
        }
    }
}
