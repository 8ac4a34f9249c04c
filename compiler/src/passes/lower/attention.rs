//! How attention's rows and keys are divided among workgroups.

use std::iter::successors;

use super::{Context, Lowering};
use crate::ir::{CacheId, Graph, Node, Op};
use crate::plan::*;
use crate::{Capabilities, CompileError};

/// A token and seven drafts.
const USUAL_VERIFY_ROWS: u32 = 8;

/// Each card's block, and the most rows in a tile of the step.
pub(super) fn tiling(
    graph: &Graph,
    shape: StepShape,
    context: Context,
) -> Result<(Vec<AttentionBlock>, u32), CompileError> {
    let layers = graph.nodes.iter().filter_map(|node| match node.op {
        Op::Attention(cache) => Some((node, &context.resources.caches[cache.0])),
        _ => None,
    });
    let group = |(node, layer)| group_size(node, layer);
    let widest_group = layers.clone().map(group).max().unwrap_or(1);
    let full_layers = layers.filter(|(_, layer)| layer.window.is_none());
    let widest_full_group = full_layers.map(group).max().unwrap_or(widest_group);
    let blocks = context.cards.iter().map(|card| AttentionBlock::on(card, widest_group));
    let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
    // All cards read the same tiles from the step's buffer.
    let queries = blocks.iter().map(|block| block.queries).min().expect("there is a card");
    // Full layers have the most keys, so a verify should read theirs once, even if the other layers
    // must then take a tile in parts.
    let verify_rows = (queries / widest_full_group).min(USUAL_VERIFY_ROWS);
    let attention_rows = (queries / widest_group).max(verify_rows).clamp(1, shape.rows);
    Ok((blocks, attention_rows))
}

fn group_size(attention: &Node, cache: &CacheLayer) -> u32 {
    attention.shape.width / (cache.kv_heads * cache.head_dim)
}

/// The keys and the queries that a workgroup of attention can hold.
#[derive(Clone, Copy)]
pub(super) struct AttentionBlock {
    keys: u32,
    queries: u32,
}

impl AttentionBlock {
    /// With room for at least `group` queries.
    fn on(card: &Capabilities, group: u32) -> Result<Self, CompileError> {
        // Workgroup memory holds a score for each key of a block, and four words, per query.
        let queries_that_fit = |keys: u32| card.workgroup_bytes / (4 * (keys + 4));
        let mut sizes =
            successors(Some(card.blocking.key_block), |&keys| (keys > 32).then_some(keys / 2));
        let keys = sizes.find(|&keys| queries_that_fit(keys) >= group);
        let keys = keys.ok_or(CompileError::GroupTooWide(group))?;
        Ok(Self { keys, queries: card.blocking.queries.min(queries_that_fit(keys)) })
    }
}

impl Lowering<'_> {
    pub(super) fn attention(
        &mut self,
        node: &Node,
        cache: CacheId,
        rows: Rows,
        queries: View,
    ) -> Attention {
        assert_eq!(queries.offset % 4, 0, "attention reads its queries as vec4");
        let layer = &self.context.resources.caches[cache.0];
        let (tile_rows, block) = (self.schedule.attention_rows, self.blocks[self.card]);
        let key_block = block.keys;
        // At worst, every segment leaves a tile with one row.
        let tiles =
            rows.capacity.min((rows.capacity + self.shape.segments * (tile_rows - 1)) / tile_rows);
        // In decode this must not depend on the step's shape: it sets the order of a row's sums.
        let blocking = &self.context.cards[self.card].blocking;
        let blocks = self.context.options.max_model_len.div_ceil(key_block);
        let mut splits =
            blocking.splits.max(blocks.min(blocking.attention_workgroups / layer.kv_heads));
        if let Some(window) = layer.window {
            splits = splits.min(window.div_ceil(key_block));
        }
        if self.shape.family == Family::Prefill {
            splits = splits.min(blocking.prefill_workgroups.div_ceil(tiles * layer.kv_heads));
        }
        let (heads, group) = (queries.width / layer.head_dim, group_size(node, layer));
        let parts = tile_rows.div_ceil((block.queries / group).max(1));
        let fast = self.context.cards[self.card].fast;
        Attention {
            family: self.shape.family,
            rounded: self.context.options.round_inputs && fast.rounds_attention,
            rows,
            queries,
            group,
            window: layer.window,
            tiles,
            tile_rows,
            workgroup_rows: tile_rows.div_ceil(parts),
            key_block,
            splits,
            keys: 0..self.context.options.max_model_len,
            partials: self.value(rows.total(), heads * splits * (layer.head_dim + 4)),
            cache: self.cache(cache),
            spans: None,
            merge: None,
            prefetch: Vec::new(),
        }
    }
}
