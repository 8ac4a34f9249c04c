//! How many pages the sliding pool needs beside a full-attention pool of some size.

use laguna_compiler::Options;
use laguna_compiler::plan::Pool;
use laguna_compiler::step::{DECODE_ROWS, PAGE};

use crate::Blueprint;

/// Waiting conversations' windows may take this much, which is 16 of Laguna XS's. A large
/// full-attention pool usually holds longer conversations, not more of them, so beside that they may
/// take a part of its size: for Laguna, a window for about every 20,000 positions.
const AMPLE_BYTES: u64 = 1 << 30;
const LARGE_POOL_DIVISOR: u64 = 12;

#[derive(Clone, Copy)]
pub(in crate::engine) struct SlidingSize {
    /// Enough that running sequences never run out. 0 if no layer slides.
    pub least: u32,
    /// What one sequence holds, and what a prefill step adds.
    each: u32,
    step: u32,
    /// Whether a window is of any use once its sequence has ended.
    keeps_windows: bool,
    /// Of a page of each pool.
    page_bytes: [u64; 2],
}

impl SlidingSize {
    pub(in crate::engine) fn new(
        options: &Options,
        blueprint: &Blueprint,
        keeps_windows: bool,
    ) -> Self {
        let caches = blueprint.model.caches();
        let page_bytes = [Pool::Full, Pool::Sliding].map(|pool| {
            let layers = caches.iter().filter(|layer| layer.pool() == pool);
            layers.map(|layer| layer.page_bytes(options.cache_element)).sum()
        });
        let Some(window) = widest_window(blueprint) else {
            return Self { least: 0, each: 0, step: 0, keeps_windows: false, page_bytes };
        };
        // A sequence's window and its verify, neither aligned to pages.
        let ahead =
            blueprint.drafter.as_ref().map_or(0, |drafter| drafter.block_size).max(DECODE_ROWS);
        let each = options.table_len().min(window.div_ceil(PAGE) + ahead.div_ceil(PAGE) + 1);
        let (step, sequences) = (options.longest_step().div_ceil(PAGE), options.max_sequences);
        let least = (sequences * each + step).min(sequences * options.table_len());
        Self { least, each, step, keeps_windows, page_bytes }
    }

    /// With memory to spare: room for the running sequences, and beside that for the conversations
    /// that so many full-attention pages hold.
    pub(in crate::engine) fn wanted(self, full_pages: u32) -> u32 {
        self.with_kept(full_pages, AMPLE_BYTES, self.least)
    }

    /// Where the two pools compete for memory. The windows then take no more than the full-attention
    /// pool does, and share their room with all running sequences but one.
    pub(in crate::engine) fn share(self, full_pages: u32) -> u32 {
        let full = u64::from(full_pages) * self.page_bytes[0];
        self.with_kept(full_pages, AMPLE_BYTES.min(full), self.each + self.step)
    }

    /// How many conversations have room for a window in so many pages; `None` if none is kept.
    pub(in crate::engine) fn conversations(self, pages: u32) -> Option<u32> {
        self.keeps_windows.then(|| (pages.saturating_sub(self.step) / self.each).max(1))
    }

    fn with_kept(self, full_pages: u32, least_bytes: u64, running: u32) -> u32 {
        if !self.keeps_windows {
            return self.least;
        }
        let [full_page, sliding_page] = self.page_bytes;
        let bytes = least_bytes.max(u64::from(full_pages) * full_page / LARGE_POOL_DIVISOR);
        // A sliding page is of no use without its full-attention page.
        let pages = (bytes / sliding_page + u64::from(running)).min(full_pages.into());
        self.least.max(pages as u32)
    }
}

/// The positions that a sequence keeps in the sliding pool, if any layer uses it.
pub(in crate::engine) fn widest_window(blueprint: &Blueprint) -> Option<u32> {
    blueprint.model.caches().iter().filter_map(|cache| cache.window).max()
}
