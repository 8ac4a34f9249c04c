//! A case's random step, and the cache that it finds.

use bytemuck::cast_slice_mut;
use fastrand::Rng;
use laguna_compiler::plan::{Attention, BufferId, CacheHalf, Kernel, Pool};
use laguna_compiler::step::{
    DRAWN, Edit, Edits, Encoder, MOST_RANKED, Output, PAGE, Row, StepInput,
};

use super::{Case, State, options};
use crate::cpu::Processor;
use crate::cpu::cache::Entry;

impl State {
    pub(super) fn fill_step(&mut self, case: &Case, encoder: &mut Encoder, rng: &mut Rng) {
        let (options, vocab) = (options(case), case.config.vocab);
        let tables = [Pool::Full, Pool::Sliding].map(|pool| {
            let mut pages: Vec<u32> = (0..options.pages[pool as usize]).collect();
            rng.shuffle(&mut pages);
            pages.pop();
            for cpu in &mut self.cpus {
                cpu.words(BufferId::PageTable(pool))[..pages.len()].copy_from_slice(&pages);
            }
            pages
        });

        let mut step = StepInput::default();
        for (table_at, positions) in (0..).step_by(options.table_len() as usize).zip(&case.segments)
        {
            let pages = |position: u32| {
                tables.each_ref().map(|table| table[(table_at + position / PAGE) as usize])
            };
            for launch in &self.plan.launches {
                if let Kernel::Attention(attention) = &launch.kernel
                    && attention.keys.start == 0
                {
                    fill_history(
                        &mut self.cpus[launch.card],
                        attention,
                        positions.start,
                        pages,
                        rng,
                    );
                }
            }
            // The last id is the one most likely to lie in a part of its own.
            let mut token = || if rng.u8(..4) == 0 { vocab - 1 } else { rng.u32(..vocab) };
            let rows = positions.clone().map(|position| Row {
                token: token(),
                position,
                pages: pages(position),
            });
            step.push_segment(rows, table_at, self.plan.attention_rows);
        }
        let mut rows =
            rng.choose_multiple(0..step.rows.len() as u32, self.plan.shape.outputs as usize);
        rng.shuffle(&mut rows);
        random_outputs(&mut step, &rows, vocab, rng);
        for (at, words) in encoder.encode(&step) {
            for cpu in &mut self.cpus {
                cpu.words(BufferId::Step)[at..][..words.len()].copy_from_slice(words);
            }
        }
    }
}

/// Outputs with every mixture of filters, masks, edits and scores.
fn random_outputs(step: &mut StepInput, rows: &[u32], vocab: u32, rng: &mut Rng) {
    let edits = |step: &mut StepInput, count: usize, rng: &mut Rng| {
        let mut tokens = rng.choose_multiple(0..vocab, count);
        tokens.sort_unstable();
        let edit = |token| Edit::new(token, rng.bool(), 8.0 * rng.f32() - 4.0);
        step.push_edits(&tokens.into_iter().map(edit).collect::<Vec<_>>())
    };
    let shared = edits(step, vocab as usize / 2, rng);
    for &row in rows {
        let mask: Vec<u32> = (0..vocab.div_ceil(32)).map(|_| rng.u32(..) | 1).collect();
        let output = Output {
            row,
            temperature: [0.0, 0.3, 1.0, 2.0][rng.usize(..4)],
            top_k: [0, 1, 2, 20, 500][rng.usize(..5)],
            top_p: [1.0, 0.9, 0.3][rng.usize(..3)],
            min_p: [0.0, 0.1][rng.usize(..2)],
            noise_key: [rng.u32(..), rng.u32(..)],
            mask_at: if rng.u8(..3) == 0 { step.push_mask(&mask) } else { 0 },
            edits: if rng.u8(..3) == 0 { shared } else { Edits::default() },
            own_edits: edits(step, [0, 0, 15][rng.usize(..3)], rng),
            // Exact products, so that it does not matter whether a device fuses the addition.
            repetition: [2.0, 0.5],
            scores: [0, 1, 4, MOST_RANKED.min(vocab) + 1][rng.usize(..4)],
            scored: if rng.bool() { DRAWN } else { rng.u32(..vocab) },
        };
        step.outputs.push(output);
    }
}

/// Random keys and values at the positions before `end` that the row there can see.
fn fill_history(
    cpu: &mut Processor,
    attention: &Attention,
    end: u32,
    pages: impl Fn(u32) -> [u32; 2],
    rng: &mut Rng,
) {
    let cache = &attention.cache;
    let mut channels = vec![0.0; cache.head_dim as usize];
    for position in attention.window.map_or(0, |window| (end + 1).saturating_sub(window))..end {
        let page = pages(position)[cache.pool as usize];
        for head in 0..cache.heads.len() as u32 {
            let (shard, bytes) = cache.locate(page, head);
            let stored = &mut cast_slice_mut(cpu.words(cache.shards[shard]))[bytes];
            for half in [CacheHalf::Keys, CacheHalf::Values] {
                // Sizes differ, so that one entry's scale would not do for another.
                let size = 1.0 + rng.f32();
                channels.fill_with(|| size * (2.0 * rng.f32() - 1.0));
                Entry { cache, half, position }.store(stored, &channels);
            }
        }
    }
}
