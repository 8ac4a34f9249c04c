//! A case's buffers on the CPU: random weights, a random cache and the step.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use fastrand::Rng;
use laguna_compiler::config::ModelConfig;
use laguna_compiler::format::{Format, Grid, Order};
use laguna_compiler::plan::{Attention, BufferId, CacheHalf, Kernel, Plan, Pool};
use laguna_compiler::step::{
    DRAWN, Edit, Edits, Encoder, MOST_RANKED, Output, PAGE, Row, StepInput,
};
use laguna_compiler::tensors::{Matrix, Role, VectorId};
use laguna_compiler::{Layout, Model, Options, Program, Rounded, compile_shapes};

use super::Case;
use crate::cpu::Processor;
use crate::cpu::cache::Entry;
use crate::random_row;
use crate::{Description, DeviceError};

/// NaN as one f32, and as two f16.
pub(super) const POISON: u32 = 0x7fc1_7fc1;
/// Takes the products of SwiGLU, and the residual after them, past the range of f16.
const OUTLIER_GAIN: f32 = 1000.0;
/// A large matrix repeats so many distinct rows in a random order, which is quick to make.
const DISTINCT_ROWS: usize = 61;

pub(super) struct State {
    pub cpu: Processor,
    pub plan: Plan,
    pub sizes: BTreeMap<BufferId, u64>,
    /// The byte ranges of weight buffers that are not zero.
    weights: Vec<(BufferId, Range<usize>)>,
}

impl State {
    pub(super) fn new(case: &Case, device: &Description) -> Result<Self, DeviceError> {
        let failed =
            |error: &dyn std::fmt::Display| DeviceError::new(format!("{}: {error}", case.name));
        let config = ModelConfig::parse(&case.config).map_err(|error| failed(&error))?;
        let model = Model::new(&config, None).map_err(|error| failed(&error))?;
        let formats: Vec<Format> = model.tensors().matrices.iter().map(&case.format).collect();
        let (sequences, max_model_len) = (case.segments.len() as u32, case.context());
        let options = Options {
            fuse: case.fuse,
            layout: Layout::one_card(),
            cache_element: case.cache_element,
            rounded: Rounded::Neither,
            round_inputs: case.rounds,
            max_model_len,
            pages: [sequences * max_model_len.div_ceil(PAGE) + 1; 2],
            max_sequences: sequences,
            decode_rows: case.rows,
            prefill_rows: case.rows,
            overlapped: false,
            usual_drafts: 0,
            inspect: false,
        };
        // A launch binds up to three buffers of weights.
        let affordable = device.memory.usable(0.25).unwrap_or(u64::MAX);
        let mut card = device.capabilities.split_at(affordable.min(case.split_bytes));
        card.longest_submission.flops = card.longest_submission.flops.min(case.submission_flops);
        let shape = options.step_shape(Role::Target, case.family, case.rows);
        let mut program = compile_shapes(&model, &formats, &[card], &options, &[shape])
            .map_err(|error| failed(&error))?;

        let mut cpu = Processor::new(&program.buffers[0])?;
        for &buffer in program.buffers[0]
            .keys()
            .filter(|id| matches!(id, BufferId::Cache(_) | BufferId::Scratch(_)))
        {
            cpu.words(buffer).fill(POISON);
        }
        let (plan, sizes) = (program.plans.remove(0), program.buffers.remove(0));
        let mut state = Self { cpu, plan, sizes, weights: Vec::new() };
        let mut rng = Rng::with_seed(case.seed);
        state.fill_weights(&model, &program, &mut rng);
        state.fill_step(case, &mut program.encoder, &options, config.vocab, &mut rng);
        Ok(state)
    }

    /// The byte ranges that a device needs of a buffer.
    pub(super) fn filled(&self, buffer: BufferId) -> Vec<Range<usize>> {
        let whole =
            (!matches!(buffer, BufferId::Weights(_))).then_some(0..self.sizes[&buffer] as usize);
        let uploads =
            self.weights.iter().filter(|(id, _)| *id == buffer).map(|(_, range)| range.clone());
        uploads.chain(whole).collect()
    }

    /// Among many experts only a few get weights, and the bias makes the router pick those. First
    /// come the ones that it always picks: the last of the largest buffer, and the last of all.
    fn favoured_experts(&self, rng: &mut Rng) -> Option<(Vec<u32>, usize)> {
        let matmuls = self.plan.launches.iter().filter_map(|launch| match &launch.kernel {
            Kernel::Matmul(matmul) => Some((matmul.experts?, &matmul.weights.parts)),
            _ => None,
        });
        let (experts, _) = matmuls.clone().next().filter(|(experts, _)| experts.routed > 64)?;
        let routed =
            matmuls.flat_map(|(_, parts)| parts).filter(|part| part.experts.start < experts.routed);
        let largest = routed.max_by_key(|part| (self.sizes[&part.buffer], part.offset))?;
        let mut favoured = vec![largest.experts.end.min(experts.routed) - 1, experts.routed - 1];
        favoured.dedup();
        let certain = favoured.len();
        let others = (0..experts.routed).filter(|expert| !favoured.contains(expert));
        favoured.extend(rng.choose_multiple(others, experts.top_k as usize + 2));
        Some((favoured, certain))
    }

    fn fill_weights(&mut self, model: &Model, program: &Program, rng: &mut Rng) {
        let favoured = self.favoured_experts(rng);
        for (index, vector) in (0..).zip(&model.tensors().vectors) {
            let values: &mut [f32] =
                cast_slice_mut(self.cpu.words(BufferId::Vector(VectorId(index))));
            let is_bias = vector.name.ends_with("bias");
            values[..vector.len as usize]
                .fill_with(|| if is_bias { 0.1 * rng.f32() } else { 0.5 + rng.f32() });
            if let Some((experts, certain)) = favoured.as_ref().filter(|_| is_bias) {
                for (rank, &expert) in experts.iter().enumerate() {
                    values[expert as usize] += if rank < *certain { 4.0 } else { 2.0 };
                }
            }
        }

        if self.sizes.contains_key(&BufferId::Grids) {
            self.cpu.words(BufferId::Grids).copy_from_slice(Grid::entries(Order::Bundled));
        }

        for upload in &program.uploads {
            let (matrix, format) =
                (&model.tensors()[upload.shards[0].matrix], upload.shards[0].format);
            if let (Some(expert), Some((favoured, _))) = (expert_of(matrix), &favoured)
                && !favoured.contains(&expert)
            {
                continue;
            }
            let count = upload.shards[0].rows.len() * upload.shards.len();
            let distinct: Vec<Vec<u8>> = (0..count.min(DISTINCT_ROWS))
                .map(|_| random_row(format, matrix.columns, gain(matrix), rng))
                .collect();
            let layout = format.row_layout(matrix.columns);
            let range = upload.offset as usize
                ..(upload.offset + layout.matrix_bytes(count as u32)) as usize;
            let bytes: &mut [u8] = cast_slice_mut(self.cpu.words(upload.buffer));
            for (index, row) in bytes[range.clone()].chunks_mut(distinct[0].len()).enumerate() {
                row.copy_from_slice(
                    distinct.get(index).unwrap_or_else(|| &distinct[rng.usize(..distinct.len())]),
                );
            }
            layout.bundle(&mut bytes[range.clone()]);
            self.weights.push((upload.buffer, range));
        }
    }

    fn fill_step(
        &mut self,
        case: &Case,
        encoder: &mut Encoder,
        options: &Options,
        vocab: u32,
        rng: &mut Rng,
    ) {
        let tables = [Pool::Full, Pool::Sliding].map(|pool| {
            let mut pages: Vec<u32> = (0..options.pages[pool as usize]).collect();
            rng.shuffle(&mut pages);
            pages.pop();
            self.cpu.words(BufferId::PageTable(pool))[..pages.len()].copy_from_slice(&pages);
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
                    fill_history(&mut self.cpu, attention, positions.start, pages, rng);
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
            self.cpu.words(BufferId::Step)[at..][..words.len()].copy_from_slice(words);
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

fn expert_of(matrix: &Matrix) -> Option<u32> {
    matrix.module.split_once(".experts.")?.1.split('.').next()?.parse().ok()
}

fn gain(matrix: &Matrix) -> f32 {
    let feeds_swiglu = matrix.module.ends_with("gate_proj") || matrix.module.ends_with("up_proj");
    if feeds_swiglu { OUTLIER_GAIN } else { 1.0 }
}
