//! Paged attention. Keys and values are widened once for all the queries of a tile and a KV head.

use std::ops::Range;

use bytemuck::cast_slice;
use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u32x16};
use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{Attention, BufferId, CacheHalf};
use laguna_compiler::step::{PAGE, Tile};
use rayon::prelude::*;

use super::cache::Entry;
use super::simd::{LANES, Line, add_pairs, bytes_at, exp, from_f16, from_f32, from_u8};
use super::{Buffers, Inputs, grain};

/// The largest score of a split that has seen no key. The shaders use the same.
const NO_SCORE: f32 = -1e30;
/// Pages in one round of the online softmax, if a block of keys has as many.
const MOST_PAGES: usize = 4;
/// A page's keys are in words of so many channels, so a vector holds a word of two positions.
const WORD: usize = 8;
/// Values are padded to runs of so many vectors, which are summed side by side.
const STRIP: usize = 4;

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
    let run = |task| dispatch!(inputs.level, simd => attend(simd, attention, inputs, task));
    tasks.into_par_iter().with_min_len(grain(each)).for_each(run);
}

/// The keys of this launch that any of some positions sees.
fn visible(attention: &Attention, positions: Range<u32>) -> Range<u32> {
    let oldest = attention.window.map_or(0, |window| (positions.start + 1).saturating_sub(window));
    oldest.max(attention.keys.start)..positions.end.min(attention.keys.end)
}

/// Some pages as f32.
struct Pages {
    first_position: u32,
    /// `[page][word]`, each of them 16 positions.
    keys: Vec<[Line; WORD]>,
    /// `[strip][position]`.
    values: Vec<[[Line; STRIP]; MOST_PAGES * LANES]>,
}

#[inline(always)]
fn attend<S: Simd>(simd: S, attention: &Attention, inputs: &Inputs, task: Task) {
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

    // Each word of each query, twice over.
    let mut queries = Vec::with_capacity(records.len() * channels / WORD);
    for row in tile.first_row..tile.first_row + tile.rows {
        let row = inputs.buffers.row::<f32>(attention.queries, row as usize);
        let words =
            row[head as usize * group * channels..][..group * channels].as_chunks::<WORD>().0;
        queries.extend(words.iter().map(|&word| Line(bytemuck::cast([word, word]))));
    }
    let table: &[u32] =
        &inputs.buffers.get(BufferId::PageTable(cache.pool))[tile.table_at as usize..];
    let mut pages = Pages {
        first_position: 0,
        keys: vec![[Line::ZERO; WORD]; MOST_PAGES * channels / WORD],
        values: vec![[[Line::ZERO; STRIP]; MOST_PAGES * LANES]; channels.div_ceil(STRIP * LANES)],
    };
    for start in starts {
        pages.first_position = start;
        for page in keys.start.max(start) / PAGE..keys.end.min(start + round).div_ceil(PAGE) {
            let (shard, bytes) = cache.locate(table[page as usize], head - cache.heads.start);
            let stored = &inputs.buffers.get(cache.shards[shard])[bytes];
            pages.widen(simd, attention, stored, (page - start / PAGE) as usize);
        }
        let queries = queries.chunks(channels / WORD).zip(&mut records).enumerate();
        for (index, (query, record)) in queries {
            let position = tile.position + (index / group) as u32;
            let own = visible(attention, position..position + 1);
            let own = own.start.max(start)..own.end.min(start + round);
            if !own.is_empty() {
                pages.add_to(simd, query, own, record);
            }
        }
    }
}

impl Pages {
    /// Positions that were never written may hold anything, and are never used.
    #[inline(always)]
    fn widen<S: Simd>(&mut self, simd: S, attention: &Attention, stored: &[u8], page: usize) {
        let (cache, channels) = (&attention.cache, attention.cache.head_dim as usize);
        let mut scales = [[1.0; LANES]; 2];
        if cache.element == CacheElement::Int8 {
            for half in [CacheHalf::Keys, CacheHalf::Values] {
                for (position, scale) in (0..).zip(&mut scales[half as usize]) {
                    *scale = Entry { cache, half, position }.scale(stored);
                }
            }
        }
        let words = &mut self.keys[page * channels / WORD..][..channels / WORD];
        for (index, line) in words.as_flattened_mut().iter_mut().enumerate() {
            let [first, second] = scales[0].as_chunks().0[index % WORD];
            let scale = f32x16::load_array(simd, bytemuck::cast([[first; WORD], [second; WORD]]));
            line.0 = elements(simd, cache.element, stored, index * LANES, scale).to_array();
        }
        for (slot, scale) in scales[1].into_iter().enumerate() {
            for line in 0..channels.div_ceil(LANES) {
                let first = (LANES + slot) * channels + line * LANES;
                let values =
                    elements(simd, cache.element, stored, first, f32x16::splat(simd, scale));
                self.values[line / STRIP][page * LANES + slot][line % STRIP].0 = values.to_array();
            }
        }
    }

    /// One round of the online softmax, over the keys at `positions`.
    #[inline(always)]
    fn add_to<S: Simd>(&self, simd: S, query: &[Line], positions: Range<u32>, record: &mut [f32]) {
        let (sums, state) = record.split_at_mut(query.len() * WORD);
        let (first, end) =
            (positions.start - self.first_position, positions.end - self.first_position);
        let pages = (first / PAGE) as usize..end.div_ceil(PAGE) as usize;
        let zero = f32x16::splat(simd, 0.0);

        let (mut weights, mut largest) = ([Line::ZERO; MOST_PAGES], f32x16::splat(simd, state[0]));
        let scale = (sums.len() as f32).sqrt().recip();
        for page in pages.clone() {
            let mut pairs = [zero; WORD];
            for (word, keys) in query.iter().zip(&self.keys[page * query.len()..]) {
                for (sum, keys) in pairs.iter_mut().zip(keys) {
                    *sum = keys.load(simd).mul_add(word.load(simd), *sum);
                }
            }
            let [a, b, c, d, e, f, g, h] = pairs;
            let halves = [
                add_pairs(add_pairs(a, b), add_pairs(c, d)),
                add_pairs(add_pairs(e, f), add_pairs(g, h)),
            ];
            let slots = u32x16::from_fn(simd, |lane| lane as u32) + page as u32 * PAGE;
            let is_seen = slots.simd_ge(first) & slots.simd_lt(end);
            let scores = is_seen
                .select(add_pairs(halves[0], halves[1]) * scale, f32x16::splat(simd, NO_SCORE));
            (weights[page].0, largest) = (scores.to_array(), largest.max(scores));
        }
        let (largest, mut total) = (largest.reduce_max(), zero);
        for weights in &mut weights[pages] {
            let found = exp(weights.load(simd) - largest);
            (weights.0, total) = (found.to_array(), total + found);
        }
        let rescale = exp(f32x16::splat(simd, state[0] - largest))[0];
        let is_first = state[1] == 0.0;
        (state[0], state[1]) = (largest, state[1] * rescale + total.reduce_sum());

        let slots = first as usize..end as usize;
        let weights = &cast_slice::<Line, f32>(&weights)[slots.clone()];
        for (sums, values) in sums.chunks_mut(STRIP * LANES).zip(&self.values) {
            let mut strip = [zero; STRIP];
            for (&weight, values) in weights.iter().zip(&values[slots.clone()]) {
                for (sum, values) in strip.iter_mut().zip(values) {
                    *sum = values.load(simd).mul_add(weight, *sum);
                }
            }
            let strip = [
                strip[0].to_array(),
                strip[1].to_array(),
                strip[2].to_array(),
                strip[3].to_array(),
            ];
            for (sum, more) in sums.iter_mut().zip(strip.as_flattened()) {
                *sum = if is_first { *more } else { *sum * rescale + more };
            }
        }
    }
}

/// Sixteen elements of a page, from the `first` on. Only int8 has a `scale`.
#[inline(always)]
fn elements<S: Simd>(
    simd: S,
    element: CacheElement,
    page: &[u8],
    first: usize,
    scale: f32x16<S>,
) -> f32x16<S> {
    match element {
        CacheElement::F32 => from_f32(simd, &bytes_at(page, 4 * first)),
        CacheElement::F16 => from_f16(simd, &bytes_at(page, 2 * first)),
        CacheElement::Int8 => (from_u8(simd, &bytes_at(page, first)) - 128.0) * scale,
    }
}
