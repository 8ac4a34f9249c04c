//! Which pages of the KV cache belong to which sequence, and which prefixes can be used again.
//!
//! Rolling a sequence back is only a matter of its length: later writes replace what lies beyond it.
//! A page is published once all its positions are accepted, and stays findable after its release
//! until its room is needed. It may then still be found in a lower [tier](tiers).

mod admission;
mod landmarks;
mod moves;
mod pool;
mod prefix;
mod restoring;
mod size;
mod tiers;

use std::collections::VecDeque;

use laguna_compiler::Options;
use laguna_compiler::plan::Pool;
use landmarks::{Landmarks, Window, Worth};
use moves::Occasion;
use pool::PagePool;
use prefix::PrefixHash;
pub(super) use prefix::{Prefix, Root};
use restoring::Restores;
pub(super) use size::{SlidingSize, widest_window};
pub(super) use tiers::{Identity, Tiers};
pub use tiers::{Tier, TierSizes};

const PAGE: usize = laguna_compiler::step::PAGE as usize;
const POOLS: [Pool; 2] = [Pool::Full, Pool::Sliding];
const FULL: usize = Pool::Full as usize;
const SLIDING: usize = Pool::Sliding as usize;

pub(super) struct Cache {
    pools: [PagePool; 2],
    /// The starts of the page tables that no sequence has.
    free_tables: Vec<u32>,
    window: Window,
    /// `None` turns reuse off.
    root: Option<Root>,
    unsent: Vec<TableUpdate>,
    tiers: Tiers,
    restores: Restores,
}

/// Why a sequence cannot have pages now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// Others hold them.
    Lacking,
    /// It can once some have been copied to a lower tier.
    Leaving,
    /// Its prefix is being copied back for another.
    Arriving,
}

/// Entries of a pool's page table that the device has yet to see.
pub(super) struct TableUpdate {
    pub pool: Pool,
    pub at: usize,
    pub pages: Vec<u32>,
}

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
    landmarks: Landmarks,
    /// The tokens that it started with.
    prompt_len: usize,
    /// Until the pages that it found in lower tiers are there.
    restore: Option<u64>,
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

    /// If so, it must not run.
    pub(super) fn is_restoring(&self) -> bool {
        self.restore.is_some()
    }

    /// Another request will start after so many of its positions.
    pub(super) fn expect_branch(&mut self, length: usize) {
        self.landmarks.add(length, Worth::Branch);
    }
}

impl Cache {
    /// `sequences` may be fewer than the options have tables for.
    pub(super) fn new(
        options: &Options,
        sequences: u32,
        window: u32,
        root: Option<Root>,
        tiers: Tiers,
    ) -> Self {
        Self {
            pools: options.pages.map(PagePool::new),
            free_tables: (0..sequences).rev().map(|index| index * options.table_len()).collect(),
            window: Window(window as usize),
            root,
            unsent: Vec::new(),
            tiers,
            restores: Restores::default(),
        }
    }

    /// Starts a sequence that has no pages and shares none.
    pub(super) fn open_empty(&mut self) -> Option<Pages> {
        Some(Pages { table_at: self.free_tables.pop()?, ..Pages::default() })
    }

    pub(super) fn has_free_table(&self) -> bool {
        !self.free_tables.is_empty()
    }

    /// Brings a sequence's `prefix` up to the end of `tokens`.
    pub(super) fn hash(&self, tokens: &[u32], prefix: &mut Prefix) {
        self.hashes(tokens, prefix);
    }

    pub(super) fn close(&mut self, pages: Pages) {
        self.restores.give_up(pages.restore);
        let Pages { table_at, released, held: [full, sliding], landmarks, .. } = pages;
        // One that is stopped in the middle of its prompt will go on from here.
        let is_answered = pages.published >= pages.prompt_len / PAGE;
        let least = if is_answered { Worth::Spare } else { Worth::Latest };
        // The last pages go first, as those before them serve more prefixes.
        full.into_iter().rev().for_each(|page| self.pools[FULL].release(page, Worth::Ordinary));
        for (offset, page) in sliding.into_iter().enumerate().rev() {
            let worth = landmarks.worth(released[SLIDING] + offset, self.window);
            self.pools[SLIDING].release(page, worth.max(least));
        }
        self.free_tables.push(table_at);
    }

    /// Makes sure that no page of this sequence is used again, whoever computed it.
    pub(super) fn discredit(&mut self, pages: &Pages, prefix: &Prefix) {
        let hashes = &prefix.hashes[..pages.published];
        for (pool, held) in self.pools.iter_mut().zip(&pages.held) {
            let found = hashes.iter().filter_map(|&hash| pool.find(hash));
            let suspects: Vec<u32> = found.chain(held.iter().copied()).collect();
            suspects.into_iter().for_each(|page| pool.forget(page));
        }
        self.tiers.forget(hashes.iter().flat_map(|&hash| POOLS.map(|pool| (pool, hash))).collect());
    }

    /// Makes sure that nothing which has been published is used again. Running sequences keep their
    /// pages.
    pub(super) fn forget_all(&mut self) {
        self.pools.iter_mut().for_each(PagePool::forget_all);
        self.tiers.forget_all();
        self.restores.forget_all();
    }

    /// Gives a sequence pages for its first `positions` positions, or nothing.
    pub(super) fn grow(&mut self, pages: &mut Pages, positions: usize) -> Result<(), Refusal> {
        let missing = POOLS.map(|pool| self.missing(pages, pool, positions));
        if missing == [0; 2] {
            return Ok(());
        }
        if self.pools.iter().zip(missing).any(|(pool, missing)| missing > pool.available()) {
            return Err(Refusal::Lacking);
        }
        self.make_room(missing, Occasion::Step)?;
        POOLS.into_iter().for_each(|pool| self.grow_pool(pages, pool, positions));
        Ok(())
    }

    /// The same for a sequence that serves no request, when no copy is under way. What it evicts
    /// is lost.
    #[must_use]
    pub(super) fn grow_at_once(&mut self, pages: &mut Pages, positions: usize) -> bool {
        let fits =
            |pool| self.missing(pages, pool, positions) <= self.pools[pool as usize].takeable();
        let enough = POOLS.into_iter().all(fits);
        if enough {
            POOLS.into_iter().for_each(|pool| self.grow_pool(pages, pool, positions));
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

    /// Lets go of the sliding pages before the window of the last whole page of `length` positions.
    pub(super) fn slide(&mut self, pages: &mut Pages, length: usize) {
        let first_kept = self.window.before(length / PAGE).start;
        for index in pages.released[SLIDING]..first_kept {
            let Some(page) = pages.held[SLIDING].pop_front() else { break };
            self.pools[SLIDING].release(page, pages.landmarks.worth(index, self.window));
        }
        pages.released[SLIDING] = pages.released[SLIDING].max(first_kept);
    }

    pub(super) fn take_updates(&mut self) -> Vec<TableUpdate> {
        std::mem::take(&mut self.unsent)
    }

    /// The share of pages that sequences hold, in the fuller pool.
    pub(super) fn usage(&self) -> f64 {
        let pools = self.pools.iter().filter(|pool| pool.size() > 0);
        pools.map(|pool| 1.0 - pool.available() as f64 / pool.size() as f64).fold(0.0, f64::max)
    }

    /// The hashes of the whole pages of `tokens`; none if reuse is off.
    fn hashes<'a>(&self, tokens: &[u32], prefix: &'a mut Prefix) -> &'a [PrefixHash] {
        let Some(root) = &self.root else { return &[] };
        prefix.extend(root, tokens);
        &prefix.hashes[..tokens.len() / PAGE]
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
        let taken = (0..self.missing(pages, pool, positions)).map(|_| self.take(pool)).collect();
        self.append(pages, pool, taken);
    }

    fn take(&mut self, pool: Pool) -> u32 {
        let (page, evicted) = self.pools[pool as usize].take();
        // A sliding page is of no use without its full-attention page.
        let sliding = &mut self.pools[SLIDING];
        let lost = evicted.filter(|&hash| pool == Pool::Full && !self.tiers.has((pool, hash)));
        let orphan = lost.and_then(|hash| sliding.find(hash));
        if let Some(orphan) = orphan.filter(|&orphan| !sliding.is_held(orphan)) {
            sliding.forget(orphan);
        }
        page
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
