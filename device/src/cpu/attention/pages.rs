//! One head's page of the cache, widened to f32.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x16, u16x8};
use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{CacheHalf, CacheView};

use super::MOST_PAGES;
use super::products::Lines;
use crate::cpu::cache::Entry;
use crate::cpu::simd::{LANES, Line, bytes_at, from_f16, from_f32, from_u8};

/// A page's keys are in words of so many channels.
const WORD: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    pub cache: &'a CacheView,
    pub bytes: &'a [u8],
}

/// Those of a round that any query sees.
pub(super) type Pages<'a> = [Option<Page<'a>>; MOST_PAGES];

impl<'a> Page<'a> {
    /// The bytes of its keys, and the rest.
    #[inline(always)]
    pub(super) fn halves(self) -> (&'a [u8], &'a [u8]) {
        self.bytes.split_at(LANES * (self.cache.head_dim * self.cache.element.bytes()) as usize)
    }

    /// For each channel, that of the 16 keys.
    #[inline(always)]
    pub(super) fn widen_keys<S: Simd>(self, simd: S, out: &mut [Line]) {
        let words = out.as_chunks_mut::<WORD>().0;
        if self.cache.element == CacheElement::F16 {
            // Turning them before they are widened moves half the bytes.
            for (out, stored) in
                words.iter_mut().zip(self.bytes.as_chunks().0.as_chunks::<LANES>().0)
            {
                let (early, late) =
                    (turn_halves(simd, &stored[..WORD]), turn_halves(simd, &stored[WORD..]));
                for channel in 0..WORD {
                    let halves = [early[channel].to_array(), late[channel].to_array()];
                    out[channel].0 = from_f16(simd, &bytemuck::cast(halves)).to_array();
                }
            }
            return;
        }
        let scales = f32x16::load_array(simd, self.scales(CacheHalf::Keys));
        for (word, out) in words.iter_mut().enumerate() {
            let mut lines = [scales; WORD];
            for (index, line) in lines.iter_mut().enumerate() {
                *line = self.elements(simd, (word * WORD + index) * LANES);
            }
            // Each round takes the lowest bit of the channel out of the lanes.
            for _ in 0..WORD.ilog2() {
                let before = lines;
                for (pair, &[a, b]) in before.as_chunks().0.iter().enumerate() {
                    (lines[pair], lines[pair + WORD / 2]) = (a.unzip_low(b), a.unzip_high(b));
                }
            }
            for (out, line) in out.iter_mut().zip(lines) {
                out.0 = (line * scales).to_array();
            }
        }
    }

    /// For each of the 16 values, its `line`th 16 channels. Those past a head's last are junk.
    #[inline(always)]
    pub(super) fn widen_values<S: Simd>(self, simd: S, line: usize, out: &mut [Line; LANES]) {
        let channels = self.cache.head_dim as usize;
        let first = LANES * channels + line * LANES;
        if self.cache.element == CacheElement::F16 && (line + 1) * LANES <= channels {
            let stored = &self.bytes[2 * first..];
            for (slot, out) in out.iter_mut().enumerate() {
                let halves =
                    stored[2 * slot * channels..].first_chunk().expect("the line is whole");
                out.0 = from_f16(simd, halves).to_array();
            }
            return;
        }
        for (slot, (out, scale)) in out.iter_mut().zip(self.scales(CacheHalf::Values)).enumerate() {
            out.0 = (self.elements(simd, first + slot * channels) * scale).to_array();
        }
    }

    /// Sixteen elements, from the `first` on, not yet scaled.
    #[inline(always)]
    fn elements<S: Simd>(self, simd: S, first: usize) -> f32x16<S> {
        match self.cache.element {
            CacheElement::Int8 => from_u8(simd, &bytes_at(self.bytes, first)) - 128.0,
            CacheElement::F16 => from_f16(simd, &bytes_at(self.bytes, 2 * first)),
            CacheElement::F32 => from_f32(simd, &bytes_at(self.bytes, 4 * first)),
        }
    }

    #[inline(always)]
    fn scales(self, half: CacheHalf) -> [f32; LANES] {
        let mut scales = [1.0; LANES];
        if self.cache.element == CacheElement::Int8 {
            for (position, scale) in (0..).zip(&mut scales) {
                *scale = Entry { cache: self.cache, half, position }.scale(self.bytes);
            }
        }
        scales
    }
}

/// A line of channels of a whole round's f16 values, widened as they are used.
#[derive(Clone, Copy)]
pub(super) struct StoredValues<'a> {
    /// Each from that line of its first value.
    pages: [&'a [u8]; MOST_PAGES],
    stride: usize,
}

impl<'a> StoredValues<'a> {
    #[inline(always)]
    pub(super) fn new(pages: &Pages<'a>, line: usize) -> Option<Self> {
        let cache = pages[0]?.cache;
        let (stride, mut found) = (2 * cache.head_dim as usize, [&[][..]; MOST_PAGES]);
        if cache.element != CacheElement::F16 || 2 * (line + 1) * LANES > stride {
            return None;
        }
        for (found, &page) in found.iter_mut().zip(pages) {
            *found = &page?.bytes[LANES * stride + 2 * line * LANES..];
        }
        Some(Self { pages: found, stride })
    }
}

impl Lines for StoredValues<'_> {
    #[inline(always)]
    fn count(self) -> usize {
        MOST_PAGES * LANES
    }

    #[inline(always)]
    fn each<S: Simd>(self, simd: S, mut take: impl FnMut(usize, f32x16<S>)) {
        for page in 0..MOST_PAGES {
            for slot in 0..LANES {
                let halves = self.pages[page][slot * self.stride..].first_chunk();
                take(page * LANES + slot, from_f16(simd, halves.expect("the line is whole")));
            }
        }
    }
}

/// From a word of each of eight keys to each channel of those keys.
#[inline(always)]
fn turn_halves<S: Simd>(simd: S, words: &[[u8; 2 * WORD]]) -> [u16x8<S>; WORD] {
    let mut rows = [u16x8::splat(simd, 0); WORD];
    for (row, word) in rows.iter_mut().zip(&words[..WORD]) {
        *row = u8x16::load_array_ref(simd, word).bitcast();
    }
    for _ in 0..WORD.ilog2() {
        let before = rows;
        for pair in 0..WORD / 2 {
            let (a, b) = (before[pair], before[pair + WORD / 2]);
            (rows[2 * pair], rows[2 * pair + 1]) = (a.zip_low(b), a.zip_high(b));
        }
    }
    rows
}
