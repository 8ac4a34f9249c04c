//! Sends pages down the tiers, and takes the reports of copies.
//!
//! A page is lent to a copy, which runs on another thread while steps go on. The card evicts a little
//! ahead of need, so that a step finds free pages and waits for no copy.

use std::time::{Duration, SystemTime};

use laguna_compiler::plan::Pool;

use super::landmarks::Worth;
use super::pool::PagePool;
use super::prefix::Key;
use super::tiers::{Report, Save, Source, Tier};
use super::{Cache, POOLS, Pages, Prefix, Refusal, SLIDING};
use crate::DeviceError;
use crate::engine::TierLoad;

/// The card keeps so much of each pool free, and at most one part in so many.
const RESERVE_BYTES: usize = 64 << 20;
const RESERVE_DIVISOR: usize = 8;

/// What room is made for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// The reserve is filled.
    Start,
    /// It is filled only when little is left of it, so that copies are few and large.
    Step,
}

impl Cache {
    /// Succeeds if so many of each pool can be taken now. They must be available.
    pub(super) fn make_room(
        &mut self,
        needed: [usize; 2],
        occasion: Occasion,
    ) -> Result<(), Refusal> {
        let mut is_ready = true;
        for (pool, needed) in POOLS.into_iter().zip(needed) {
            let own = &self.pools[pool as usize];
            let Some(page_bytes) = self.tiers.host_page_bytes(pool) else {
                is_ready &= needed <= own.takeable();
                continue;
            };
            let reserve =
                (own.size() / RESERVE_DIVISOR).min(RESERVE_BYTES.div_ceil(page_bytes.max(1)));
            let coming = own.free() + own.leaving();
            if coming < needed + if occasion == Occasion::Start { reserve } else { reserve / 4 } {
                self.evict(pool, needed + reserve - coming);
            }
            is_ready &= needed <= self.pools[pool as usize].free();
        }
        is_ready.then_some(()).ok_or(Refusal::Leaving)
    }

    /// As far as there are idle pages.
    fn evict(&mut self, pool: Pool, count: usize) {
        let own = &mut self.pools[pool as usize];
        let spent: Vec<_> = std::iter::from_fn(|| own.spend()).take(count).collect();
        let worth_keeping = spent.into_iter().filter_map(|(page, hash)| {
            let worth = if pool == Pool::Full { Worth::Latest } else { own.worth(page) };
            (worth > Worth::Ordinary).then_some(((pool, hash), page, worth))
        });
        self.tiers.evict(worth_keeping.collect()).into_iter().for_each(|page| own.lend(page));
    }

    /// Closes a sequence that will not go on, and writes what its next turn needs to the disk.
    pub(in crate::engine) fn retire(&mut self, pages: Pages, prefix: &Prefix) {
        if self.tiers.has_disk() {
            let save = self.plan_save(&pages, prefix);
            self.tiers.save(save);
        }
        self.close(pages);
    }

    fn plan_save(&mut self, pages: &Pages, prefix: &Prefix) -> Save {
        let (mut save, now) = (Save::default(), SystemTime::now());
        for (index, &hash) in prefix.hashes[..pages.published].iter().enumerate() {
            // The last pages go first, as those before them serve more prefixes.
            let used = now - Duration::from_micros(index as u64);
            for pool in POOLS {
                let key = (pool, hash);
                if self.pools[pool as usize].size() == 0 {
                    continue;
                }
                let is_needed = pool == Pool::Full
                    || index >= pages.released[SLIDING]
                    || pages.landmarks.worth(index, self.window) > Worth::Ordinary
                    || self.worth(key) == Worth::Branch;
                // The windows of its earlier turns are the first to make way.
                let used = if is_needed { used } else { SystemTime::UNIX_EPOCH };
                if self.tiers.touch(key, used, &mut save) || !is_needed {
                    continue;
                }
                let own = &mut self.pools[pool as usize];
                let on_card = own.find(hash).inspect(|&page| own.lend(page)).map(Source::Card);
                match on_card.or_else(|| self.tiers.in_host(key).map(Source::Host)) {
                    Some(source) => save.fresh.push((key, used, source)),
                    None if pool == Pool::Full => return save,
                    None => {}
                }
            }
        }
        save
    }

    /// Whether copies wait for [`Self::start_copies`].
    pub(in crate::engine) fn has_orders(&self) -> bool {
        self.tiers.has_orders()
    }

    /// No job may be in flight: it could be using pages that their sequence has let go.
    pub(in crate::engine) fn start_copies(&mut self) {
        self.tiers.send_orders();
    }

    /// Whether copies have been asked for and not reported.
    pub(in crate::engine) fn is_copying(&self) -> bool {
        self.tiers.is_busy()
    }

    /// Takes the reports that have come, or else waits so long for one. Gives whether there was any.
    pub(in crate::engine) fn take_reports(
        &mut self,
        mut patience: Duration,
    ) -> Result<bool, DeviceError> {
        let mut has_news = false;
        while let Some(report) = self.tiers.report(std::mem::take(&mut patience))? {
            has_news = true;
            let lent = match report {
                Report::Evicted(pages) => {
                    let keep = |(key, page, bytes): (Key, _, _)| {
                        self.tiers.keep_in_host(key, bytes);
                        (key.0, page)
                    };
                    pages.into_iter().map(keep).collect()
                }
                Report::Saved(lent) => lent,
                Report::Restored(delivery) => self.receive(delivery),
            };
            lent.into_iter().for_each(|(pool, page)| self.pools[pool as usize].end_loan(page));
        }
        Ok(has_news)
    }

    /// After the device has failed, when a copy may never end.
    pub(in crate::engine) fn abandon_copies(&mut self) {
        self.tiers.abandon();
    }

    /// Of the host tier and the disk tier.
    pub(in crate::engine) fn tier_loads(&self) -> [TierLoad; 2] {
        let mut loads = self.restores.totals;
        for (load, (bytes, limit)) in loads.iter_mut().zip(self.tiers.usage()) {
            (load.bytes, load.limit_bytes) = (bytes, limit);
        }
        loads
    }

    /// Evicts all that the card has and nobody holds. It is for benchmarks, as is the next.
    pub(in crate::engine) fn evict_all(&mut self) {
        POOLS.into_iter().for_each(|pool| self.evict(pool, usize::MAX));
    }

    pub(in crate::engine) fn forget_above(&mut self, tier: Tier) {
        self.pools.iter_mut().for_each(PagePool::forget_all);
        if tier == Tier::Disk {
            self.tiers.empty_host();
        }
    }

    /// Checks that an idle cache has lost track of nothing. It is for tests.
    pub(in crate::engine) fn audit(&self) {
        assert!(self.pools.iter().all(|pool| pool.takeable() == pool.size()), "a page is not free");
        assert!(self.restores.is_empty(), "a restore has not ended");
        self.tiers.audit();
    }
}
