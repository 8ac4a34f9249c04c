//! The parameters of attention, and of the kernel that merges its splits.

use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{
    Access, Attention, BufferId, CacheHalf, Family, Map, Sink, Spans, View,
};
use laguna_compiler::step::PAGE;
use serde_json::{Value, json};

use super::parameters::{Geometry, Parameters, Specialised};
use super::span::{self, Sizes};
use super::{WARP, prefetch};

/// The warps that hold so many fill an SM's registers.
pub(super) const BLOCK_QUERIES: u32 = 128;
/// Splits that a warp merges with all their loads under way at once: those of a window of 512.
const MERGE_RUN: u32 = 17;
/// A merge has two levels.
pub(super) const MOST_SPLITS: u32 = MERGE_RUN * MERGE_RUN;
/// Three stages of this size let two blocks share an SM of sm_86.
const STAGE_BYTES: u32 = 16 << 10;
/// Counters of a launch that merges. A power of two from here, so that most plans share a kernel.
const FEWEST_ARRIVALS: u32 = 1 << 13;

pub(super) fn attention(attention: &Attention) -> Specialised {
    let cache = &attention.cache;
    let mut parameters = Parameters::new(attention.rows);
    parameters.buffer("page_table", "const unsigned", BufferId::PageTable(cache.pool));
    let access = if attention.spans.is_some() { Access::Write } else { Access::Read };
    parameters.cache("cache", cache, access);
    match &attention.spans {
        Some(spans) => declare_spans(&mut parameters, spans),
        None => parameters.view("queries", "const float", attention.queries),
    }
    parameters.view("partials", "float", attention.partials);
    parameters.float("score_scale", (cache.head_dim as f32).sqrt().recip());
    let warps = Warps::of(attention);
    parameters.words([
        ("first_head", cache.heads.start),
        ("block_queries", warps.block_queries),
        ("window", attention.window.unwrap_or(u32::MAX)),
        ("splits", attention.splits),
        ("first_key", attention.keys.start),
        ("end_key", attention.keys.end),
        ("never", 0),
    ]);

    let parts = (attention.tile_rows * attention.group).div_ceil(warps.block_queries);
    let grid = [attention.splits * parts, cache.heads.len() as u32, attention.tiles];
    let (mut values, shared_bytes) = ring(attention);
    values["resumes"] = (attention.keys.start != 0).into();
    values["most_threads"] = (warps.most * WARP).into();
    let geometry = Geometry { grid, threads: warps.count * WARP, shared_bytes };
    if attention.family == Family::Prefill {
        parameters.word("group", attention.group);
        return parameters.finish("attention_prefill", geometry, values);
    }

    // Divisions by an argument would delay the first copy.
    parameters.local(format!("constexpr unsigned group = {};", attention.group));
    let arrivals = attention.merge.as_ref().map(|epilogue| {
        parameters.epilogue("", epilogue);
        let counters = parts * grid[1] * grid[2] * (merge_runs(attention.splits) + 1);
        counters.next_power_of_two().max(FEWEST_ARRIVALS)
    });
    prefetch::declare(&mut parameters, &attention.prefetch);
    values["arrivals"] = json!(arrivals);
    values["merge_run"] = MERGE_RUN.into();
    values["spans"] = attention.spans.is_some().into();
    values["int8_scales"] = json!(span::INT8_SCALES);
    values["prefetches"] = (!attention.prefetch.is_empty()).into();
    parameters.finish("attention_decode", geometry, values)
}

fn declare_spans(parameters: &mut Parameters, spans: &Spans) {
    for job in &spans.jobs {
        let name = match job.sink {
            Sink::View(_) => "queries",
            Sink::Cache(_, CacheHalf::Keys) => "keys",
            Sink::Cache(_, CacheHalf::Values) => "values",
        };
        span::declare(parameters, name, job, "cache", Sizes::Constants);
    }
}

/// The warps of a block, and the queries that they hold.
struct Warps {
    count: u32,
    /// In any launch of the kernel, which sets the registers of each.
    most: u32,
    block_queries: u32,
}

impl Warps {
    fn of(attention: &Attention) -> Self {
        let Attention { ref cache, group, tile_rows, workgroup_rows, .. } = *attention;
        let (each, most, rows) = match attention.family {
            Family::Prefill => (16, BLOCK_QUERIES / 16, tile_rows),
            // These two need more than 128 registers a thread.
            Family::Decode if cache.head_dim > 128 => (8, 8, workgroup_rows),
            Family::Decode if cache.element == CacheElement::F32 => (8, 12, workgroup_rows),
            Family::Decode => (8, BLOCK_QUERIES / 8, workgroup_rows),
        };
        let block_queries = (rows * group).min(each * most);
        // Warps without queries still copy keys and values, and each merges a query at a time. Two
        // blocks of half the most warps share an SM.
        let helping = if attention.merge.is_some() { block_queries.clamp(4, most / 2) } else { 4 };
        Self { count: block_queries.div_ceil(each).max(helping), most, block_queries }
    }
}

/// The values that both kernels' templates need, and their bytes of shared memory.
fn ring(attention: &Attention) -> (Value, u32) {
    let cache = &attention.cache;
    let int8 = cache.element == CacheElement::Int8;
    let word_bytes = 8 * if int8 { CacheElement::F16 } else { cache.element }.bytes();
    let key_bytes = 2 * cache.head_dim / 8 * word_bytes;
    let page_bytes = cache.element.head_page_bytes(cache.head_dim);
    let rounded = attention.rounded && cache.element != CacheElement::F32;

    // The stage sets the order of a row's sums, so it does not depend on the rows. Without low parts,
    // prefill has the registers for more keys.
    let longest = if rounded && attention.family == Family::Prefill { 64 } else { 32 };
    let stage_keys = if 32 * key_bytes <= STAGE_BYTES { longest } else { longest / 2 };
    let stages = if stage_keys * key_bytes <= STAGE_BYTES { 3 } else { 2 };
    assert_eq!(attention.key_block % stage_keys, 0, "a block of keys is whole stages");
    let values = json!({
        "head_dim": cache.head_dim,
        "keys_are_rows": attention.family == Family::Decode,
        "rounded": rounded,
        "word_bytes": word_bytes,
        "int8": int8,
        "page_bytes": page_bytes,
        "key_block": attention.key_block,
        "stage_keys": stage_keys,
        "stages": stages,
    });
    // For int8, one more stage as f16.
    (values, stages * stage_keys / PAGE * page_bytes + u32::from(int8) * stage_keys * key_bytes)
}

fn merge_runs(splits: u32) -> u32 {
    assert!(splits <= MOST_SPLITS, "the card's blocking bounds the splits");
    splits.div_ceil(MERGE_RUN)
}

pub(super) fn merge(map: &Map, partials: View, splits: u32, head_dim: u32) -> Specialised {
    let mut parameters = Parameters::new(map.rows);
    parameters.view("partials", "const float", partials);
    parameters.word("splits", splits);
    parameters.epilogue("", &map.epilogue);
    let runs = merge_runs(splits);
    let geometry = Geometry {
        grid: [map.epilogue.out.width / head_dim, map.rows.total(), 1],
        threads: runs * WARP,
        shared_bytes: 4 * runs * (head_dim + 4),
    };
    parameters.finish("merge", geometry, json!({ "head_dim": head_dim, "merge_run": MERGE_RUN }))
}
