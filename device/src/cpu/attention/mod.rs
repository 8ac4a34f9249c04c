//! Paged attention, as two small matmuls for each round of keys: all the queries of a tile and a KV
//! head share each key and value that is loaded.
//!
//! A score is one chain of fused multiply-adds over the channels, and a weighted value one over a
//! round's keys, however many queries there are. So a row's bits do not depend on its step.

mod pages;
mod products;
mod softmax;

use std::cell::RefCell;
use std::ops::Range;

use fearless_simd::{Simd, dispatch};
use laguna_compiler::plan::{Attention, BufferId};
use laguna_compiler::step::{PAGE, Tile};
use pages::{Page, Pages};
use rayon::prelude::*;
use softmax::Softmax;

use super::simd::prefetch;
use super::{Buffers, Inputs, grain};

/// The largest score of a split that has seen no key. The shaders use the same.
const NO_SCORE: f32 = -1e30;
/// Pages in one round of the online softmax, if a block of keys has as many.
const MOST_PAGES: usize = 4;

thread_local! {
    static SOFTMAX: RefCell<Softmax> = RefCell::default();
}

/// One split of the keys, for a tile's queries of one KV head.
struct Task<'a> {
    tile: Tile,
    head: u32,
    split: u32,
    /// For each row and query, its part of [`Attention::partials`].
    records: Vec<&'a mut [f32]>,
}

pub(super) fn attention(attention: &Attention, inputs: &Inputs, out: &mut Buffers) {
    let Attention { cache, partials, splits, group, .. } = attention;
    let mut rows = out.get_mut::<f32>(partials.buffer).chunks_mut(partials.stride as usize);
    let (mut tasks, mut work) = (Vec::new(), 0);
    for &tile in inputs.step.tiles {
        let first = tasks.len();
        for head in cache.heads.clone() {
            tasks.extend((0..*splits).map(|split| Task { tile, head, split, records: Vec::new() }));
        }
        for row in rows.by_ref().take(tile.rows as usize) {
            let mut records = row.chunks_mut(cache.head_dim as usize + 4);
            let mut records = records.by_ref().skip((cache.heads.start * group * splits) as usize);
            for of_head in tasks[first..].chunks_mut(*splits as usize) {
                for _ in 0..*group {
                    of_head.iter_mut().for_each(|task| task.records.extend(records.next()));
                }
            }
        }
        let keys = visible(attention, tile.position..tile.position + tile.rows).len();
        work += 4 * keys * cache.heads.len() * (tile.rows * group * cache.head_dim) as usize;
    }
    let each = work / tasks.len().max(1);
    let run = |task| {
        SOFTMAX.with_borrow_mut(|softmax| {
            dispatch!(inputs.level, simd => attend(simd, attention, inputs, task, softmax));
        });
    };
    tasks.into_par_iter().with_min_len(grain(each)).with_max_len(grain(each)).for_each(run);
}

/// The keys of this launch that any of some positions sees.
fn visible(attention: &Attention, positions: Range<u32>) -> Range<u32> {
    let oldest = attention.window.map_or(0, |window| (positions.start + 1).saturating_sub(window));
    oldest.max(attention.keys.start)..positions.end.min(attention.keys.end)
}

#[inline(always)]
fn attend<S: Simd>(
    simd: S,
    attention: &Attention,
    inputs: &Inputs,
    task: Task,
    softmax: &mut Softmax,
) {
    let Task { tile, head, split, mut records } = task;
    let (cache, group) = (&attention.cache, attention.group as usize);
    let channels = cache.head_dim as usize;
    if attention.keys.start == 0 {
        for record in &mut records {
            record[channels..].copy_from_slice(&[NO_SCORE, 0.0, 0.0, 0.0]);
        }
    }
    let keys = visible(attention, tile.position..tile.position + tile.rows);
    let round = if attention.key_block.is_multiple_of(4 * PAGE) { 4 * PAGE } else { PAGE };
    let starts = (keys.start / round * round..keys.end).step_by(round as usize);
    let mut starts =
        starts.filter(|start| start / attention.key_block % attention.splits == split).peekable();
    if keys.is_empty() || starts.peek().is_none() {
        return;
    }

    softmax.queries.clear();
    for row in tile.first_row..tile.first_row + tile.rows {
        let row = inputs.buffers.row::<f32>(attention.queries, row as usize);
        softmax
            .queries
            .extend_from_slice(&row[head as usize * group * channels..][..group * channels]);
    }
    softmax.load(&records, channels);
    let table: &[u32] =
        &inputs.buffers.get(BufferId::PageTable(cache.pool))[tile.table_at as usize..];
    let pages_from = |start: u32| -> Pages {
        std::array::from_fn(|index| {
            let first = start + index as u32 * PAGE;
            (first < keys.end.min(start + round) && first + PAGE > keys.start).then(|| {
                let (shard, bytes) =
                    cache.locate(table[(first / PAGE) as usize], head - cache.heads.start);
                Page { cache, bytes: &inputs.buffers.get(cache.shards[shard])[bytes] }
            })
        })
    };
    // Each round asks for the next one's pages, so only the first's are left.
    for page in starts.peek().into_iter().flat_map(|&start| pages_from(start)).flatten() {
        let (keys, values) = page.halves();
        for (keys, values) in keys.chunks(64).zip(values.chunks(64)) {
            prefetch(simd, keys.as_ptr());
            prefetch(simd, values.as_ptr());
        }
    }
    while let Some(start) = starts.next() {
        softmax.runs.clear();
        for (row, position) in (tile.position..tile.position + tile.rows).enumerate() {
            let own = visible(attention, position..position + 1);
            let [first, end] =
                [own.start, own.end].map(|at| (at.clamp(start, start + round) - start) as usize);
            match softmax.runs.last_mut() {
                Some((queries, keys)) if *keys == (first..end) => queries.end += group,
                _ if first < end => softmax.runs.push((row * group..(row + 1) * group, first..end)),
                _ => {}
            }
        }
        let next = pages_from(*starts.peek().unwrap_or(&start));
        softmax.add(simd, &pages_from(start), &next, channels);
    }
    softmax.store(&mut records, channels);
}
