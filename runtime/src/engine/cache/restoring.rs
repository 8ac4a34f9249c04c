//! Brings the pages of a prefix back to the card.

use std::collections::HashMap;

use laguna_compiler::plan::Pool;

use super::landmarks::Worth;
use super::prefix::Key;
use super::tiers::{Delivery, Tier};
use super::{Cache, PAGE, Pages};
use crate::engine::{Restored, TierLoad};

#[derive(Default)]
pub(super) struct Restores {
    /// Those that a sequence waits for.
    awaited: HashMap<u64, Restore>,
    started: u64,
    /// Pages that are published when they have come, with their worth.
    arriving: HashMap<Key, Worth>,
    /// For each [`Tier`].
    pub totals: [TierLoad; 2],
}

struct Restore {
    deliveries_left: usize,
    is_whole: bool,
    restored: Restored,
}

impl Restores {
    pub(super) fn brings(&self, key: Key) -> bool {
        self.arriving.contains_key(&key)
    }

    /// Its pages still come, for whoever asks next.
    pub(super) fn give_up(&mut self, id: Option<u64>) {
        id.and_then(|id| self.awaited.remove(&id));
    }

    pub(super) fn forget_all(&mut self) {
        self.arriving.clear();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.awaited.is_empty() && self.arriving.is_empty()
    }
}

impl Cache {
    /// Orders the copies for pages that only lower tiers have. Each is its index in its sequence, its
    /// key, and the page that has been taken for it.
    pub(super) fn restore(&mut self, absent: Vec<(usize, Key, u32)>) -> Option<u64> {
        if absent.is_empty() {
            return None;
        }
        let id = self.restores.started;
        self.restores.started += 1;
        // A position comes from the slower of the tiers that its two pages come from.
        let mut slowest = HashMap::new();
        for &(index, key, page) in &absent {
            self.pools[key.0 as usize].lend(page);
            let worth = if key.0 == Pool::Full { Worth::Ordinary } else { self.tiers.worth(key) };
            self.restores.arriving.insert(key, worth);
            let tier = if self.tiers.in_host(key).is_some() { Tier::Host } else { Tier::Disk };
            slowest.entry(index).and_modify(|it: &mut Tier| *it = tier.max(*it)).or_insert(tier);
        }
        let tokens = |tier| PAGE * slowest.values().filter(|&&it| it == tier).count();
        let restored = Restored {
            host_tokens: tokens(Tier::Host),
            disk_tokens: tokens(Tier::Disk),
            ..Restored::default()
        };
        let deliveries_left =
            self.tiers.fetch(id, absent.into_iter().map(|(_, key, page)| (key, page)));
        self.restores.awaited.insert(id, Restore { deliveries_left, is_whole: true, restored });
        Some(id)
    }

    /// Publishes what has come. Gives the pages that were lent for it.
    pub(super) fn receive(&mut self, delivery: Delivery) -> Vec<(Pool, u32)> {
        let Delivery { id, tier, time, pages } = delivery;
        self.restores.totals[tier as usize].restore_time += time;
        if let Some(restore) = self.restores.awaited.get_mut(&id) {
            restore.deliveries_left -= 1;
            restore.is_whole &= pages.iter().all(|&(.., is_sound)| is_sound);
            restore.restored.time = restore.restored.time.max(time);
        }
        // If nobody holds them, the last are the first to be evicted again.
        for &(key @ (pool, hash), page, is_sound) in pages.iter().rev() {
            if let Some(worth) = self.restores.arriving.remove(&key).filter(|_| is_sound) {
                let own = &mut self.pools[pool as usize];
                own.share(page);
                own.publish(page, hash);
                own.release(page, worth);
                self.tiers.note_on_card(key);
            }
        }
        pages.into_iter().map(|((pool, _), page, _)| (pool, page)).collect()
    }

    /// Once a sequence's copies have ended: what came from where, or `None` if some pages were
    /// damaged, and it must be closed.
    pub(in crate::engine) fn end_restore(&mut self, pages: &mut Pages) -> Option<Option<Restored>> {
        let awaited = &mut self.restores.awaited;
        let id = pages.restore.take_if(|id| awaited[id].deliveries_left == 0)?;
        let Restore { is_whole, restored, .. } = awaited.remove(&id)?;
        if is_whole {
            let [host, disk] = &mut self.restores.totals;
            host.restored_tokens += restored.host_tokens as u64;
            disk.restored_tokens += restored.disk_tokens as u64;
        }
        Some(is_whole.then_some(restored))
    }
}
