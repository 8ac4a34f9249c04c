//! How attention's rows and keys are divided among workgroups.

use std::iter::successors;

use super::{Context, Lowering};
use crate::format::CacheElement;
use crate::ir::{CacheId, Graph, Node, Op};
use crate::plan::*;
use crate::step::{DECODE_ROWS, PAGE};
use crate::{Blocking, Capabilities, CompileError, QueryRuns};

/// A token and seven drafts.
const USUAL_VERIFY_ROWS: u32 = 8;

/// Each card's block, and the most rows in a tile of the step.
pub(super) fn tiling(
    graph: &Graph,
    shape: StepShape,
    context: Context,
) -> Result<(Vec<AttentionBlock>, u32), CompileError> {
    let shape = context.options.model_shape(shape);
    let layers = graph.nodes.iter().filter_map(|node| match node.op {
        Op::Attention(cache) => Some((node, &context.resources.caches[cache.0])),
        _ => None,
    });
    let group = |(node, layer)| group_size(node, layer);
    let widest_group = layers.clone().map(group).max().unwrap_or(1);
    let head_dim = layers.clone().map(|(_, layer)| layer.head_dim).max().unwrap_or(0);
    let full_layers = layers.filter(|(_, layer)| layer.window.is_none());
    let widest_full_group = full_layers.map(group).max().unwrap_or(widest_group);
    let element = context.options.cache_element;
    let blocks =
        context.cards.iter().map(|card| AttentionBlock::on(card, widest_group, head_dim, element));
    let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
    // All cards read the same tiles from the step's buffer.
    let queries = blocks.iter().map(|block| block.queries).min().expect("there is a card");
    if context.cards.iter().any(|card| card.blocking.query_runs.is_some()) {
        // In prefill a tile's queries then fill whole workgroups, whatever the group.
        let rows = if shape.family == Family::Decode { DECODE_ROWS } else { queries };
        return Ok((blocks, rows.min(shape.rows)));
    }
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
    staged: bool,
}

impl AttentionBlock {
    /// With room for at least `group` queries.
    fn on(
        card: &Capabilities,
        group: u32,
        head_dim: u32,
        element: CacheElement,
    ) -> Result<Self, CompileError> {
        let block = |keys: u32, staged: bool| {
            let [block, each] = Attention::block_bytes(keys, head_dim * u32::from(staged), element);
            let fitting = card.workgroup_bytes.checked_sub(block)? / each;
            let fitting = fitting - fitting % Attention::QUERY_UNIT;
            let queries = card.blocking.queries.min(fitting);
            (fitting >= group).then_some(Self { keys, queries, staged })
        };
        let sizes =
            successors(Some(card.blocking.key_block), |&keys| (keys > PAGE).then_some(keys / 2));
        let largest = |staged| sizes.clone().find_map(|keys| block(keys, staged));
        largest(card.stages_keys)
            .or_else(|| largest(false))
            .ok_or(CompileError::GroupTooWide(group))
    }
}

/// One layer's attention on one card, before it is divided.
struct Work<'a> {
    layer: &'a CacheLayer,
    group: u32,
    shape: StepShape,
    tile_rows: u32,
    /// The most tiles in a step.
    tiles: u32,
    max_model_len: u32,
    blocking: &'a Blocking,
    block: AttentionBlock,
}

/// As in [`Attention`]. In decode the first two must not depend on the step's shape: they set the
/// order of a row's sums.
struct Division {
    key_block: u32,
    splits: u32,
    workgroup_rows: u32,
}

impl Work<'_> {
    /// The splits that fill the card, as far as `keys` go round.
    fn splits(&self, key_block: u32, keys: Option<u32>) -> u32 {
        let Blocking { splits, attention_workgroups, .. } = *self.blocking;
        let blocks = self.max_model_len.div_ceil(key_block);
        let splits = splits.max(blocks.min(attention_workgroups / self.layer.kv_heads));
        keys.map_or(splits, |keys| splits.min(keys.div_ceil(key_block)))
    }

    /// The fewest parts of a tile whose rows a workgroup can hold.
    fn fewest_parts(&self) -> u32 {
        self.tile_rows.div_ceil((self.block.queries / self.group).max(1))
    }

    fn by_rows(&self) -> Division {
        let key_block = self.block.keys;
        let mut splits = self.splits(key_block, self.layer.window);
        if self.shape.family == Family::Prefill {
            let workgroups = self.tiles * self.layer.kv_heads;
            splits = splits.min(self.blocking.prefill_workgroups.div_ceil(workgroups));
        }
        Division { key_block, splits, workgroup_rows: self.tile_rows.div_ceil(self.fewest_parts()) }
    }

    fn by_queries(&self, runs: QueryRuns) -> Division {
        let Self { layer, tile_rows, .. } = *self;
        let Blocking { attention_workgroups, prefill_workgroups, .. } = *self.blocking;
        let heads_of_tiles = self.shape.rows.div_ceil(tile_rows) * layer.kv_heads;
        let (key_block, splits, parts) = match (self.shape.family, layer.window) {
            (Family::Decode, None) => {
                (self.block.keys, self.splits(self.block.keys, None), self.fewest_parts())
            }
            (Family::Decode, Some(window)) => {
                // A window seldom starts with a block, and then it reaches into one more.
                let key_block = runs.window_key_block;
                let splits = self.splits(key_block, Some(window.saturating_add(key_block - 1)));
                // Each part merges its own splits, and its keys come from the card's cache.
                let idle = attention_workgroups / (heads_of_tiles * splits);
                (key_block, splits, idle.max(self.fewest_parts()))
            }
            (Family::Prefill, window) => {
                let parts = (tile_rows * self.group).div_ceil(self.block.queries);
                // A window's splits are short, and each more writes all its results again.
                let wanted =
                    if window.is_some() { attention_workgroups } else { prefill_workgroups };
                let most = (wanted / (heads_of_tiles * parts)).max(1);
                (self.block.keys, self.splits(self.block.keys, window).min(most), parts)
            }
        };
        Division { key_block, splits, workgroup_rows: tile_rows.div_ceil(parts) }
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
        let Capabilities { blocking, fast, .. } = &self.context.cards[self.card];
        let (shape, tile_rows) = (self.shape, self.schedule.attention_rows);
        // At worst, every segment leaves a tile with one row.
        let tiles_of = |StepShape { rows, segments, .. }| {
            rows.min((rows + segments * (tile_rows - 1)) / tile_rows)
        };
        let shape = self.context.options.model_shape(shape);
        let tiles = tiles_of(shape);
        let (heads, group) = (queries.width / layer.head_dim, group_size(node, layer));
        let (max_model_len, block) = (self.context.options.max_model_len, self.blocks[self.card]);
        let work = Work { layer, group, shape, tile_rows, tiles, max_model_len, blocking, block };
        let Division { key_block, splits, workgroup_rows } =
            blocking.query_runs.map_or_else(|| work.by_rows(), |runs| work.by_queries(runs));
        Attention {
            family: shape.family,
            rounded: self.context.options.round_inputs && fast.rounds_attention,
            rows,
            queries,
            group,
            window: layer.window,
            tiles: tiles_of(self.shape),
            tile_rows,
            workgroup_rows,
            key_block,
            splits,
            staged: block.staged,
            keys: 0..max_model_len,
            partials: self.value(rows.total(), heads * splits * (layer.head_dim + 4)),
            cache: self.cache(cache),
            spans: None,
            merge: None,
            prefetch: Vec::new(),
        }
    }
}
