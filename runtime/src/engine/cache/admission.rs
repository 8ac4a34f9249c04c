//! Starts a sequence on the longest prefix that the tiers have among them.

use laguna_compiler::plan::Pool;

use super::landmarks::{Landmarks, Worth};
use super::moves::Occasion;
use super::prefix::{Key, PrefixHash};
use super::{Cache, FULL, PAGE, POOLS, Pages, Prefix, Refusal, SLIDING};

impl Cache {
    /// How many of `tokens` a sequence would find, were it to start now.
    pub(in crate::engine) fn cached(&self, tokens: &[u32], prefix: &mut Prefix) -> usize {
        self.longest_match(self.hashes(tokens, prefix)).1 * PAGE
    }

    /// Starts a sequence on the longest cached prefix of the first `reusable` of `tokens`, with
    /// full-attention pages for the rest, if `spare` more are then still free. Other requests are
    /// expected to part from it at the lengths `branches`.
    pub(in crate::engine) fn open(
        &mut self,
        tokens: &[u32],
        reusable: usize,
        prefix: &mut Prefix,
        branches: &[usize],
        spare: usize,
    ) -> Result<Pages, Refusal> {
        let table_at = *self.free_tables.last().ok_or(Refusal::Lacking)?;
        let hashes = self.hashes(&tokens[..reusable], prefix);
        let (matched, reused) = self.longest_match(hashes);
        let window = self.window.before(reused);
        // For each pool, the pages that it starts from, and where the card has them.
        let found =
            [(Pool::Full, 0..reused), (Pool::Sliding, window.clone())].map(|(pool, range)| {
                let own = &self.pools[pool as usize];
                let hashes = if own.size() > 0 { &hashes[range] } else { &[] };
                hashes.iter().map(|&hash| ((pool, hash), own.find(hash))).collect::<Vec<_>>()
            });
        let full_pages = if self.pools[FULL].size() > 0 { tokens.len().div_ceil(PAGE) } else { 0 };
        self.hold(&found, full_pages, spare)?;

        self.free_tables.pop();
        let mut pages = Pages {
            table_at,
            released: [0, window.start],
            reused,
            published: reused,
            prompt_len: tokens.len(),
            ..Pages::default()
        };
        branches.iter().for_each(|&length| pages.expect_branch(length));
        pages.landmarks.add(tokens.len(), Worth::Latest);
        // Anywhere but at the end of a conversation's last turn, two prompts were seen to part.
        let goes_on = match found[SLIDING].last().map(|&(key, _)| self.worth(key)) {
            // The match may go on through a reply whose window has been evicted.
            Some(Worth::Latest) => true,
            worth => matched == reused && worth >= Some(Worth::Spare),
        };
        pages.landmarks.add(matched * PAGE, if goes_on { Worth::Spare } else { Worth::Branch });
        self.supersede(&hashes[..reused], &pages.landmarks);

        let mut absent = Vec::new();
        for (pool, found) in POOLS.into_iter().zip(found) {
            let mut own = Vec::with_capacity(found.len());
            for (index, (key, page)) in (pages.released[pool as usize]..).zip(found) {
                own.push(page.unwrap_or_else(|| self.take(pool)));
                match page {
                    Some(_) => self.tiers.note_on_card(key),
                    None => absent.push((index, key, own[own.len() - 1])),
                }
            }
            self.append(&mut pages, pool, own);
        }
        pages.restore = self.restore(absent);
        self.grow_pool(&mut pages, Pool::Full, tokens.len());
        Ok(pages)
    }

    /// Holds the pages that were found on the card, if there is then room for the others and for
    /// `full_pages` in all.
    fn hold(
        &mut self,
        found: &[Vec<(Key, Option<u32>)>; 2],
        full_pages: usize,
        spare: usize,
    ) -> Result<(), Refusal> {
        let on_card = |pool: usize| found[pool].iter().filter_map(|&(_, page)| page);
        let absent = found.iter().flatten().filter(|(_, page)| page.is_none()).map(|&(key, _)| key);
        if absent.clone().any(|key| self.restores.brings(key)) {
            return Err(Refusal::Arriving);
        }
        let full = &self.pools[FULL];
        let in_use = on_card(FULL).filter(|&page| full.is_held(page)).count();
        if full.size() > 0 && full_pages - in_use + spare > full.available() {
            return Err(Refusal::Lacking);
        }
        for pool in [FULL, SLIDING] {
            on_card(pool).for_each(|page| self.pools[pool].share(page));
        }
        // What the card evicts for it must not push its own pages out of the host.
        let _pinned = self.tiers.pin(absent.rev());
        let needed =
            [full_pages - on_card(FULL).count(), found[SLIDING].len() - on_card(SLIDING).count()];
        self.make_room(needed, Occasion::Start).inspect_err(|_| {
            for pool in [FULL, SLIDING] {
                on_card(pool)
                    .rev()
                    .for_each(|page| self.pools[pool].release(page, Worth::Ordinary));
            }
        })
    }

    /// Of a page that some tier has.
    pub(super) fn worth(&self, (pool, hash): Key) -> Worth {
        let own = &self.pools[pool as usize];
        own.find(hash).map_or_else(|| self.tiers.worth((pool, hash)), |page| own.worth(page))
    }

    /// A conversation has gone on after the pages `passed`. The ends of its earlier turns make
    /// way, so that a busy agent does not push out the last window of one that waits.
    fn supersede(&mut self, passed: &[PrefixHash], landmarks: &Landmarks) {
        let sliding = &mut self.pools[SLIDING];
        for (index, &hash) in passed.iter().enumerate() {
            let renewed = |before: Worth| match (before, landmarks.worth(index, self.window)) {
                (Worth::Spare | Worth::Latest, own) => Some(own.max(Worth::Earlier)),
                (_, own) => (own >= before.max(Worth::Earlier)).then_some(own),
            };
            if let Some(page) = sliding.find(hash)
                && let Some(worth) = renewed(sliding.worth(page))
            {
                sliding.renew(page, worth);
            }
            self.tiers.revalue((Pool::Sliding, hash), renewed);
        }
    }

    /// How many first full-attention pages are cached, and how many of those can be used: the last
    /// window of a prefix must be cached too.
    pub(super) fn longest_match(&self, hashes: &[PrefixHash]) -> (usize, usize) {
        let has = |pool: Pool, hash| {
            let own = &self.pools[pool as usize];
            own.size() == 0 || own.find(hash).is_some() || self.tiers.has((pool, hash))
        };
        let matched = hashes.iter().take_while(|&&hash| has(Pool::Full, hash)).count();
        let (mut usable, mut unbroken_from) = (0, 0);
        for (index, &hash) in hashes[..matched].iter().enumerate() {
            if !has(Pool::Sliding, hash) {
                unbroken_from = index + 1;
            }
            if unbroken_from <= self.window.before(index + 1).start {
                usable = index + 1;
            }
        }
        (matched, usable)
    }
}
