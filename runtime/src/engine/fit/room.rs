//! How many pages of each pool the cards have room for.

use laguna_compiler::plan::BufferId;
use laguna_compiler::{Footprint, Program};

use crate::engine::cache::SlidingSize;

/// For each card, the bytes that its two pools may take, and those of a page of each.
pub(super) struct Room(Vec<(u64, [u64; 2])>);

impl Room {
    /// The pools of `program` have `pages`. `None` if even the rest of it does not fit.
    pub(super) fn new(
        program: &Program,
        pages: [u32; 2],
        usable: impl Fn(usize) -> u64,
        cache_bytes: Option<u64>,
    ) -> Option<Self> {
        let cards = program.buffers.iter().zip(&program.page_bytes).enumerate();
        let cards = cards.map(|(card, (buffers, &full_page))| {
            let footprint = Footprint::of(buffers);
            let pools = buffers.iter().filter(|(id, _)| matches!(id, BufferId::Cache(_)));
            let pools: u64 = pools.map(|(_, bytes)| bytes).sum();
            let sliding = pools - u64::from(pages[0]) * full_page;
            let spare = usable(card).checked_sub(footprint.total() - footprint.cache)?;
            let cache = spare.min(cache_bytes.unwrap_or(u64::MAX));
            let page_tables = footprint.cache - pools;
            let sliding_page = sliding.div_ceil(pages[1].max(1).into());
            Some((cache.checked_sub(page_tables)?, [full_page, sliding_page]))
        });
        cards.collect::<Option<_>>().map(Self)
    }

    pub(super) fn holds(&self, [full, sliding]: [u32; 2]) -> bool {
        self.0.iter().all(|&(bytes, [full_page, sliding_page])| {
            u64::from(full) * full_page + u64::from(sliding) * sliding_page <= bytes
        })
    }

    /// The most full-attention pages beside the least sliding pool.
    pub(super) fn most_full_pages(&self, sliding: SlidingSize) -> u32 {
        most(|full| self.holds([full, sliding.least]))
    }

    /// The most that leave the sliding pool its share. That gives way to `needed` pages.
    pub(super) fn full_pages(&self, sliding: SlidingSize, needed: u32) -> u32 {
        let with_share = most(|full| self.holds([full, sliding.share(full)]));
        with_share.max(needed.min(self.most_full_pages(sliding)))
    }

    pub(super) fn most_sliding_pages(&self, full: u32) -> u32 {
        most(|sliding| self.holds([full, sliding]))
    }

    /// What so many sliding pages take on each card.
    pub(super) fn sliding_bytes(&self, pages: u32) -> impl Iterator<Item = u64> {
        self.0.iter().map(move |&(_, [_, sliding_page])| u64::from(pages) * sliding_page)
    }
}

/// The largest count that fits, or 0, given that all below one that fits do too.
fn most(fits: impl Fn(u32) -> bool) -> u32 {
    let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
    bits.fold(0, |count, bit| if fits(count | bit) { count | bit } else { count })
}
