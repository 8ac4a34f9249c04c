//! The online softmax of some queries, a round of keys at a time.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::pages::{Pages, StoredValues};
use super::products::{Rows, multiply};
use super::{MOST_PAGES, NO_SCORE};
use crate::cpu::simd::{LANES, Line, exp};

const MOST_KEYS: usize = MOST_PAGES * LANES;
/// Up to so many queries, values are widened again for each tile of them, and not stored.
const FEW_QUERIES: usize = 16;

/// A thread keeps it from one task to the next, for its memory.
#[derive(Default)]
pub(super) struct Softmax {
    /// `[query][channel]`.
    pub queries: Vec<f32>,
    /// Runs of queries that see the same keys of the round, and those keys.
    pub runs: Vec<(Range<usize>, Range<usize>)>,
    /// For each query, its largest score and the sum of its weights.
    states: Vec<[f32; 2]>,
    /// `[line of channels][query]`: the weighted values.
    sums: Vec<Line>,
    /// A page's keys as `[channel]`, or a line of the values' channels as `[key]`.
    widened: Vec<Line>,
    /// A round's scores as `[page][query]`, or a line of its weighted values as `[query]`.
    products: Vec<Line>,
    weights: Vec<[Line; MOST_PAGES]>,
    /// For each query, what its sums before the round are multiplied by.
    rescales: Vec<f32>,
}

impl Softmax {
    /// Goes on from each query's record.
    pub(super) fn load(&mut self, records: &[&mut [f32]], channels: usize) {
        let count = records.len();
        self.states.clear();
        self.states.extend(records.iter().map(|record| [record[channels], record[channels + 1]]));
        self.sums.clear();
        self.sums.resize(channels.div_ceil(LANES) * count, Line::ZERO);
        // The values of a split that has seen no key are undefined.
        for (query, record) in
            records.iter().enumerate().filter(|(_, own)| own[channels + 1] != 0.0)
        {
            for (line, values) in record[..channels].chunks(LANES).enumerate() {
                self.sums[line * count + query].0[..values.len()].copy_from_slice(values);
            }
        }
        self.widened.resize(channels.max(MOST_KEYS), Line::ZERO);
        self.products.resize(MOST_PAGES * count, Line::ZERO);
        self.weights.resize(count, [Line::ZERO; MOST_PAGES]);
        self.rescales.resize(count, 0.0);
    }

    #[inline(always)]
    pub(super) fn store(&self, records: &mut [&mut [f32]], channels: usize) {
        let count = records.len();
        let has_seen = |&(query, _): &(usize, _)| self.states[query][1] != 0.0;
        for (query, record) in records.iter_mut().enumerate().filter(has_seen) {
            let (lines, rest) = record[..channels].as_chunks_mut();
            for (line, values) in lines.iter_mut().enumerate() {
                *values = self.sums[line * count + query].0;
            }
            if !rest.is_empty() {
                rest.copy_from_slice(&self.sums[lines.len() * count + query].0[..rest.len()]);
            }
            record[channels..][..2].copy_from_slice(&self.states[query]);
        }
    }

    /// Takes a round, and meanwhile asks for the `next`.
    #[inline(always)]
    pub(super) fn add<S: Simd>(&mut self, simd: S, pages: &Pages, next: &Pages, channels: usize) {
        self.score(simd, pages, next, channels);
        self.weigh(simd, channels);
        self.add_values(simd, pages, next);
    }

    /// Positions that were never written may hold anything, and so may their scores.
    #[inline(always)]
    fn score<S: Simd>(&mut self, simd: S, pages: &Pages, next: &Pages, channels: usize) {
        let rows = Rows { values: &self.queries, stride: channels };
        let scores = self.products.chunks_mut(self.states.len());
        for ((page, next), scores) in pages.iter().zip(next).zip(scores) {
            let Some(page) = page else { continue };
            let keys = &mut self.widened[..channels];
            page.widen_keys(simd, keys);
            multiply(simd, rows, &*keys, scores, next.unwrap_or(*page).halves().0);
        }
    }

    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, channels: usize) {
        let (scale, count) = ((channels as f32).sqrt().recip(), self.states.len());
        let lanes = u32x16::from_fn(simd, |lane| lane as u32);
        for (queries, keys) in &self.runs {
            let pages = keys.start / LANES..keys.end.div_ceil(LANES);
            for query in queries.clone() {
                let ([before, total], weights) = (self.states[query], &mut self.weights[query]);
                let mut largest = f32x16::splat(simd, before);
                for page in pages.clone() {
                    let mut scores = self.products[page * count + query].load(simd) * scale;
                    if keys.len() < MOST_KEYS {
                        let slots = lanes + (page * LANES) as u32;
                        let is_seen =
                            slots.simd_ge(keys.start as u32) & slots.simd_lt(keys.end as u32);
                        scores = is_seen.select(scores, f32x16::splat(simd, NO_SCORE));
                    }
                    (weights[page].0, largest) = (scores.to_array(), largest.max(scores));
                }
                let (largest, mut more) = (largest.reduce_max(), f32x16::splat(simd, 0.0));
                for weights in &mut weights[pages.clone()] {
                    let found = exp(weights.load(simd) - largest);
                    (weights.0, more) = (found.to_array(), more + found);
                }
                let rescale = exp(f32x16::splat(simd, before - largest))[0];
                self.states[query] = [largest, total * rescale + more.reduce_sum()];
                self.rescales[query] = rescale;
            }
        }
    }

    /// A query takes only the values that it sees: a weight of 0 would not hide a NaN.
    #[inline(always)]
    fn add_values<S: Simd>(&mut self, simd: S, pages: &Pages, next: &Pages) {
        let lines = self.sums.len() / self.states.len();
        let is_few_and_whole = self.states.len() <= FEW_QUERIES
            && self.runs.iter().all(|(_, keys)| keys.len() == MOST_KEYS);
        let weights: &[f32] = cast_slice(self.weights.as_flattened());
        for (line, sums) in self.sums.chunks_mut(self.states.len()).enumerate() {
            let widened: &mut [[Line; LANES]] = cast_slice_mut(&mut self.widened[..MOST_KEYS]);
            let stored = StoredValues::new(pages, line).filter(|_| is_few_and_whole);
            for (page, values) in pages.iter().zip(widened) {
                if let Some(page) = page.filter(|_| stored.is_none()) {
                    page.widen_values(simd, line, values);
                }
            }
            // Each line asks for its share of the next round's values.
            let (page, sharers) = (line * MOST_PAGES / lines, lines.div_ceil(MOST_PAGES));
            let ahead = next[page].map_or(&[][..], |page| page.halves().1);
            let ahead = &ahead[line % sharers * ahead.len() / sharers..][..ahead.len() / sharers];
            for (queries, keys) in &self.runs {
                let values = &weights[queries.start * MOST_KEYS + keys.start..];
                let (rows, more) =
                    (Rows { values, stride: MOST_KEYS }, &mut self.products[queries.clone()]);
                match stored {
                    Some(values) => multiply(simd, rows, values, more, ahead),
                    None => multiply(simd, rows, &self.widened[keys.clone()], more, ahead),
                }
                let earlier = sums[queries.clone()].iter_mut().zip(&self.rescales[queries.clone()]);
                for ((sum, &rescale), more) in earlier.zip(more) {
                    sum.0 = sum.load(simd).mul_add(rescale, more.load(simd)).to_array();
                }
            }
        }
    }
}
