//! How many pages the sliding pool needs beside a full-attention pool of some size.

use laguna_compiler::Options;
use laguna_compiler::plan::Pool;
use laguna_compiler::step::{DECODE_ROWS, PAGE};

use crate::Blueprint;

/// Waiting conversations' windows get as much memory as the full-attention pool up to here, which
/// is 14 of Laguna XS's. A larger pool usually holds longer conversations, not more of them, so
/// from there on they get a part of it: for Laguna, a window for about every 20,000 positions.
const AMPLE_BYTES: u64 = 1 << 30;
const LARGE_POOL_DIVISOR: u64 = 12;

#[derive(Clone, Copy)]
pub(in crate::engine) struct SlidingSize {
    /// Enough that running sequences never run out. 0 if no layer slides.
    pub least: u32,
    /// What one sequence holds during a prefill step.
    in_prefill: u32,
    /// Of a page of each pool.
    page_bytes: [u64; 2],
}

impl SlidingSize {
    pub(in crate::engine) fn new(options: &Options, blueprint: &Blueprint) -> Self {
        let caches = blueprint.model.caches();
        let page_bytes = [Pool::Full, Pool::Sliding].map(|pool| {
            let layers = caches.iter().filter(|layer| layer.pool() == pool);
            layers.map(|layer| layer.page_bytes(options.cache_element)).sum()
        });
        let Some(window) = widest_window(blueprint) else {
            return Self { least: 0, in_prefill: 0, page_bytes };
        };
        // A sequence's window and its verify, neither aligned to pages.
        let ahead =
            blueprint.drafter.as_ref().map_or(0, |drafter| drafter.block_size).max(DECODE_ROWS);
        let each = options.table_len().min(window.div_ceil(PAGE) + ahead.div_ceil(PAGE) + 1);
        let (step, sequences) = (options.prefill_rows.div_ceil(PAGE), options.max_sequences);
        let least = (sequences * each + step).min(sequences * options.table_len());
        Self { least, in_prefill: each + step, page_bytes }
    }

    /// With room for the windows of the conversations that so many full-attention pages hold.
    pub(in crate::engine) fn beside(self, full_pages: u32) -> u32 {
        let [full_page, sliding_page] = self.page_bytes;
        let full = u64::from(full_pages) * full_page;
        let bytes = full.min(AMPLE_BYTES).max(full / LARGE_POOL_DIVISOR);
        let Some(kept) = bytes.checked_div(sliding_page) else { return 0 };
        // A sliding page is of no use without its full-attention page.
        let pages = (kept + u64::from(self.in_prefill)).min(full_pages.into());
        self.least.max(pages as u32)
    }
}

/// The positions that a sequence keeps in the sliding pool, if any layer uses it.
pub(in crate::engine) fn widest_window(blueprint: &Blueprint) -> Option<u32> {
    blueprint.model.caches().iter().filter_map(|cache| cache.window).max()
}
