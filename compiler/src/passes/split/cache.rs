//! Cuts a layer's cache into buffers.
//!
//! A cut by pages costs no launch, but one launch must bind all its shards: were they separate
//! launches, the order of a row's sums would depend on which pages it was given. When bindings run
//! out the cache is also cut by heads, which are independent and take a launch for each group.

use super::Placement;
use crate::CompileError;
use crate::passes::Context;
use crate::plan::{BufferId, CacheView};

/// The kernel that writes the cache also binds the step, its input, two norms and the queries.
const OTHER_BINDINGS: u32 = 5;
/// Every access switches over the shards.
const MAX_SHARDS: u32 = 8;

impl Placement {
    /// The groups of heads that `whole` is cut into.
    pub(super) fn place_cache(
        &mut self,
        card: usize,
        whole: &CacheView,
        context: Context,
    ) -> Result<Vec<CacheView>, CompileError> {
        if let Some(placed) = self.caches.get(&whole.layer) {
            return Ok(placed.clone());
        }
        let (layer, limits) = (&context.resources.caches[whole.layer], &context.cards[card]);
        let pages = context.options.pages[whole.pool as usize];
        let head_page_bytes = layer.page_bytes(whole.element) / u64::from(layer.kv_heads);
        let fewest_pages = pages.div_ceil((limits.max_bindings - OTHER_BINDINGS).min(MAX_SHARDS));
        let smallest_shard = u64::from(fewest_pages) * head_page_bytes;
        if smallest_shard > limits.max_binding_bytes {
            return Err(CompileError::CacheTooLarge);
        }
        let limit = limits.split_bytes.max(smallest_shard);
        let most_heads = (limit / smallest_shard).min(u64::from(layer.kv_heads)) as u32;
        let heads_per_group = layer.kv_heads.div_ceil(layer.kv_heads.div_ceil(most_heads));
        let most_pages = limit / (u64::from(heads_per_group) * head_page_bytes);
        let pages_per_shard = most_pages.min(u64::from(pages)) as u32;

        let mut placed = Vec::new();
        for first_head in (0..layer.kv_heads).step_by(heads_per_group as usize) {
            let heads = first_head..layer.kv_heads.min(first_head + heads_per_group);
            let shard = |first_page| {
                let held = u64::from(pages_per_shard.min(pages - first_page));
                self.cache_buffers.push(held * heads.len() as u64 * head_page_bytes);
                BufferId::Cache(self.cache_buffers.len() as u32 - 1)
            };
            let shards = (0..pages).step_by(pages_per_shard as usize).map(shard).collect();
            placed.push(CacheView { heads, shards, pages_per_shard, ..whole.clone() });
        }
        self.caches.insert(whole.layer, placed.clone());
        Ok(placed)
    }
}
