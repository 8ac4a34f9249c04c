//! The parameters of attention, and of the kernel that merges its splits.

use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{Access, Attention, BufferId, Map, View};
use laguna_compiler::step::PAGE;
use serde_json::json;

use super::WARP;
use super::parameters::{Geometry, Parameters, Specialised};

/// A warp takes 16 queries and over 200 registers a thread, so eight warps fill an SM's registers.
const MOST_WARPS: u32 = 8;
pub(super) const BLOCK_QUERIES: u32 = 16 * MOST_WARPS;
/// Warps without queries still copy keys and values.
const FEWEST_WARPS: u32 = 4;
/// Three stages of this size let two blocks share an SM of sm_86.
const STAGE_BYTES: u32 = 16 << 10;

pub(super) fn attention(attention: &Attention) -> Specialised {
    let cache = &attention.cache;
    let mut parameters = Parameters::new(attention.rows);
    parameters.buffer("page_table", "const unsigned", BufferId::PageTable(cache.pool));
    parameters.cache("cache", cache, Access::Read);
    parameters.view("queries", "const float", attention.queries);
    parameters.view("partials", "float", attention.partials);
    parameters.float("score_scale", (cache.head_dim as f32).sqrt().recip());
    parameters.words([
        ("first_head", cache.heads.start),
        ("group", attention.group),
        ("window", attention.window.unwrap_or(u32::MAX)),
        ("splits", attention.splits),
        ("first_key", attention.keys.start),
        ("end_key", attention.keys.end),
    ]);

    // The stage sets the order of a row's sums, so it depends on the cache alone.
    let int8 = cache.element == CacheElement::Int8;
    let word_bytes = 8 * if int8 { CacheElement::F16 } else { cache.element }.bytes();
    let key_bytes = 2 * cache.head_dim / 8 * word_bytes;
    let page_bytes = cache.element.head_page_bytes(cache.head_dim);
    let stage_keys = if 32 * key_bytes <= STAGE_BYTES { 32 } else { 16 };
    let stages = if stage_keys * key_bytes <= STAGE_BYTES { 3 } else { 2 };
    assert_eq!(attention.key_block % stage_keys, 0, "a block of keys is whole stages");
    let values = json!({
        "head_dim": cache.head_dim,
        "word_bytes": word_bytes,
    "int8": int8,
    "page_bytes": page_bytes,
        "key_block": attention.key_block,
        "stage_keys": stage_keys,
        "stages": stages,
        "most_threads": MOST_WARPS * WARP,
    });
    let queries = attention.tile_rows * attention.group;
    let blocks = attention.splits * queries.div_ceil(BLOCK_QUERIES);
    let geometry = Geometry {
        grid: [blocks, attention.tiles, cache.heads.len() as u32],
        threads: WARP * queries.div_ceil(16).clamp(FEWEST_WARPS, MOST_WARPS),
        // The ring; and for int8, one stage as f16.
        shared_bytes: stages * stage_keys / PAGE * page_bytes
            + u32::from(int8) * stage_keys * key_bytes,
    };
    parameters.finish("attention", geometry, values)
}

pub(super) fn merge(map: &Map, partials: View, splits: u32, head_dim: u32) -> Specialised {
    let mut parameters = Parameters::new(map.rows);
    parameters.view("partials", "const float", partials);
    parameters.word("splits", splits);
    parameters.epilogue("", &map.epilogue);
    // A warp has eight loads under way at a time.
    let warps = splits.div_ceil(16).min(8);
    let geometry = Geometry {
        grid: [map.epilogue.out.width / head_dim, map.rows.total(), 1],
        threads: warps * WARP,
        shared_bytes: 4 * (warps * head_dim + splits),
    };
    parameters.finish("merge", geometry, json!({ "head_dim": head_dim }))
}
