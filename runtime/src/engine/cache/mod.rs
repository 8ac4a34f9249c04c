//! Which pages of the KV cache belong to which sequence, and which prefixes can be used again.
//!
//! The keys and values themselves never leave the device. Rolling a sequence back is only a matter
//! of its length: later writes replace what lies beyond it. A page is published once all its
//! positions are accepted, and stays findable after its release until its room is needed.

mod pool;

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use laguna_compiler::Options;
use laguna_compiler::plan::Pool;
use pool::{PagePool, PrefixHash};

const PAGE: usize = laguna_compiler::step::PAGE as usize;
const FULL: usize = Pool::Full as usize;
const SLIDING: usize = Pool::Sliding as usize;
/// A long prompt keeps a window of sliding pages this often, for when its history is edited.
const LANDMARK_INTERVAL: usize = 8192;

pub(super) struct Cache {
    pools: [PagePool; 2],
    /// The starts of the page tables that no sequence has.
    free_tables: Vec<u32>,
    /// Positions that a sequence keeps in the sliding pool.
    window: usize,
    /// `None` turns reuse off. The keys are random, so that no prompt can be made to collide.
    hashers: Option<[RandomState; 2]>,
    unsent: Vec<TableUpdate>,
}

/// Entries of a pool's page table that the device has yet to see.
pub(super) struct TableUpdate {
    pub pool: Pool,
    pub at: usize,
    pub pages: Vec<u32>,
}

/// The hashes of a sequence's first pages. They outlive its [`Pages`], so none is computed twice.
#[derive(Default)]
pub(super) struct Prefix(Vec<PrefixHash>);

/// The pages of one sequence. They must be given back with [`Cache::close`].
#[derive(Debug, Default)]
pub(super) struct Pages {
    pub table_at: u32,
    /// For each pool: how many of the sequence's first pages it has let go, and the ones after.
    released: [usize; 2],
    held: [VecDeque<u32>; 2],
    /// Of its first pages: how many it found in the cache, and how many it found or has published.
    reused: usize,
    published: usize,
    /// Lengths at which a later request is likely to branch off.
    pub landmarks: Vec<usize>,
}

impl Pages {
    /// The page of `position` in each pool.
    pub(super) fn at(&self, position: u32) -> [u32; 2] {
        let index = position as usize / PAGE;
        [FULL, SLIDING].map(|pool| {
            if self.held[pool].is_empty() {
                0
            } else {
                self.held[pool][index - self.released[pool]]
            }
        })
    }

    /// Positions that were found in the cache.
    pub(super) fn reused(&self) -> usize {
        self.reused * PAGE
    }
}

impl Cache {
    /// `sequences` may be fewer than the options have tables for.
    pub(super) fn new(options: &Options, sequences: u32, window: u32, reuse: bool) -> Self {
        Self {
            pools: options.pages.map(PagePool::new),
            free_tables: (0..sequences).rev().map(|index| index * options.table_len()).collect(),
            window: window as usize,
            hashers: reuse.then(Default::default),
            unsent: Vec::new(),
        }
    }

    /// Starts a sequence that has no pages and shares none.
    pub(super) fn open_empty(&mut self) -> Option<Pages> {
        Some(Pages { table_at: self.free_tables.pop()?, ..Pages::default() })
    }

    /// Starts a sequence on the longest cached prefix of the first `reusable` of `tokens`, with
    /// full-attention pages for the rest, if `spare` more are then still free.
    pub(super) fn open(
        &mut self,
        tokens: &[u32],
        reusable: usize,
        prefix: &mut Prefix,
        spare: usize,
    ) -> Option<Pages> {
        self.free_tables.last()?;
        let hashes = self.hashes(&tokens[..reusable], prefix);
        let (matched, reused) = self.longest_match(hashes);
        let found = |pool: usize, pages: Range<usize>| -> Vec<u32> {
            hashes[pages].iter().filter_map(|&hash| self.pools[pool].find(hash)).collect()
        };
        let first_sliding = self.first_visible_page(reused * PAGE);
        let found = [found(FULL, 0..reused), found(SLIDING, first_sliding..reused)];
        let full = &self.pools[FULL];
        let in_use = found[FULL].iter().filter(|&&page| full.is_held(page)).count();
        if full.size() > 0 && tokens.len().div_ceil(PAGE) - in_use + spare > full.available() {
            return None;
        }

        let landmarks = vec![tokens.len(), matched * PAGE];
        let mut pages = Pages {
            released: [0, first_sliding],
            reused,
            published: reused,
            landmarks,
            ..self.open_empty()?
        };
        for (pool, found) in [Pool::Full, Pool::Sliding].into_iter().zip(found) {
            found.iter().for_each(|&page| self.pools[pool as usize].share(page));
            self.append(&mut pages, pool, found);
        }
        self.grow_pool(&mut pages, Pool::Full, tokens.len());
        Some(pages)
    }

    pub(super) fn close(&mut self, pages: Pages) {
        // The last pages go first, as those before them serve more prefixes. The window at the end
        // of a reply is a landmark.
        for (pool, held) in pages.held.into_iter().enumerate() {
            held.into_iter().rev().for_each(|page| self.pools[pool].release(page, pool == SLIDING));
        }
        self.free_tables.push(pages.table_at);
    }

    /// Makes sure that nothing which this sequence computed is used again.
    pub(super) fn discredit(&mut self, pages: &Pages, prefix: &Prefix) {
        for &hash in &prefix.0[pages.reused..pages.published] {
            self.pools.iter_mut().for_each(|pool| pool.forget(hash));
        }
    }

    /// Gives a sequence pages for its first `positions` positions, or nothing if they are lacking.
    #[must_use]
    pub(super) fn grow(&mut self, pages: &mut Pages, positions: usize) -> bool {
        let pools = [Pool::Full, Pool::Sliding];
        let enough = pools.iter().all(|&pool| {
            self.missing(pages, pool, positions) <= self.pools[pool as usize].available()
        });
        if enough {
            pools.into_iter().for_each(|pool| self.grow_pool(pages, pool, positions));
        }
        enough
    }

    /// Publishes the whole pages of `accepted`, the tokens that are in the cache for good.
    pub(super) fn publish(&mut self, pages: &mut Pages, accepted: &[u32], prefix: &mut Prefix) {
        let hashes = self.hashes(accepted, prefix);
        for (index, &hash) in hashes.iter().enumerate().skip(pages.published) {
            let own = pages.at((index * PAGE) as u32);
            for (pool, page) in self.pools.iter_mut().zip(own).filter(|(pool, _)| pool.size() > 0) {
                pool.publish(page, hash);
            }
        }
        pages.published = hashes.len();
    }

    /// Lets go of the sliding pages that no row from position `length` on can see.
    pub(super) fn slide(&mut self, pages: &mut Pages, length: usize) {
        let first_visible = self.first_visible_page(length);
        for index in pages.released[SLIDING]..first_visible {
            let Some(page) = pages.held[SLIDING].pop_front() else { break };
            // A request that branches just before a landmark needs the window of the page before.
            let serves = |landmark: usize| {
                let end = landmark / PAGE;
                (self.first_visible_page(end.saturating_sub(1) * PAGE)..end).contains(&index)
            };
            let periodic = (index * PAGE + 1).next_multiple_of(LANDMARK_INTERVAL);
            let is_landmark = serves(periodic) || pages.landmarks.iter().copied().any(serves);
            self.pools[SLIDING].release(page, is_landmark);
        }
        pages.released[SLIDING] = pages.released[SLIDING].max(first_visible);
    }

    pub(super) fn take_updates(&mut self) -> Vec<TableUpdate> {
        std::mem::take(&mut self.unsent)
    }

    /// The share of pages that sequences hold, in the fuller pool.
    pub(super) fn usage(&self) -> f64 {
        let pools = self.pools.iter().filter(|pool| pool.size() > 0);
        pools.map(|pool| 1.0 - pool.available() as f64 / pool.size() as f64).fold(0.0, f64::max)
    }

    fn first_visible_page(&self, length: usize) -> usize {
        length.saturating_sub(self.window) / PAGE
    }

    /// The hashes of the whole pages of `tokens`; none if reuse is off.
    fn hashes<'a>(&self, tokens: &[u32], Prefix(known): &'a mut Prefix) -> &'a [PrefixHash] {
        let Some(hashers) = &self.hashers else { return &[] };
        for page in tokens.chunks_exact(PAGE).skip(known.len()) {
            let [high, low] =
                hashers.each_ref().map(|hasher| hasher.hash_one((known.last(), page)));
            known.push(PrefixHash::from(high) << 64 | PrefixHash::from(low));
        }
        &known[..tokens.len() / PAGE]
    }

    /// How many first pages are in the full-attention pool, and how many of those can be used:
    /// the last window of a prefix must be in the sliding pool too.
    fn longest_match(&self, hashes: &[PrefixHash]) -> (usize, usize) {
        let has = |pool: usize, hash| {
            self.pools[pool].size() == 0 || self.pools[pool].find(hash).is_some()
        };
        let matched = hashes.iter().take_while(|&&hash| has(FULL, hash)).count();
        let (mut usable, mut unbroken_from) = (0, 0);
        for (index, &hash) in hashes[..matched].iter().enumerate() {
            if !has(SLIDING, hash) {
                unbroken_from = index + 1;
            }
            if unbroken_from <= self.first_visible_page((index + 1) * PAGE) {
                usable = index + 1;
            }
        }
        (matched, usable)
    }

    fn missing(&self, pages: &Pages, pool: Pool, positions: usize) -> usize {
        let covered = pages.released[pool as usize] + pages.held[pool as usize].len();
        if self.pools[pool as usize].size() == 0 {
            0
        } else {
            positions.div_ceil(PAGE).saturating_sub(covered)
        }
    }

    fn grow_pool(&mut self, pages: &mut Pages, pool: Pool, positions: usize) {
        let taken = (0..self.missing(pages, pool, positions))
            .map(|_| self.pools[pool as usize].take())
            .collect();
        self.append(pages, pool, taken);
    }

    fn append(&mut self, pages: &mut Pages, pool: Pool, more: Vec<u32>) {
        if more.is_empty() {
            return;
        }
        let held = &mut pages.held[pool as usize];
        let at = pages.table_at as usize + pages.released[pool as usize] + held.len();
        held.extend(&more);
        // An earlier owner of this table may have left before its entries were sent.
        self.unsent
            .retain(|update| update.pool != pool || !(at..at + more.len()).contains(&update.at));
        self.unsent.push(TableUpdate { pool, at, pages: more });
    }
}

#[cfg(test)]
mod tests;
