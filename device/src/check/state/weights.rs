//! A case's random weights.

use std::collections::BTreeMap;

use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;
use laguna_compiler::format::{Format, Grid, Order};
use laguna_compiler::plan::{BufferId, Kernel};
use laguna_compiler::tensors::{Matrix, Shard, VectorId};
use laguna_compiler::{Model, Upload};

use super::{Case, State};
use crate::random_row;

/// Takes the products of SwiGLU, and the residual after them, past the range of f16.
const OUTLIER_GAIN: f32 = 1000.0;
/// A large matrix repeats so many distinct rows in a random order, which is quick to make.
const DISTINCT_ROWS: usize = 61;
/// One in so many of those is scaled down, by each of these in turn: scales differ in size by format.
const ROWS_FOR_EACH_SMALL: usize = 8;
const SMALL_GAINS: [f32; 3] = [1.0 / 16.0, 1.0 / 128.0, 1.0 / 1024.0];

impl State {
    /// Among many experts only a few get weights, and the bias makes the router pick those. First
    /// come the ones that it always picks: the last of the largest buffer, and the last of all.
    fn favoured_experts(&self, rng: &mut Rng) -> Option<(Vec<u32>, usize)> {
        let matmuls = self.plan.launches.iter().filter_map(|launch| match &launch.kernel {
            Kernel::Matmul(matmul) if launch.card == 0 => {
                Some((matmul.experts?, &matmul.weights.parts))
            }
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

    pub(super) fn fill_weights(
        &mut self,
        case: &Case,
        model: &Model,
        buffers: &[BTreeMap<BufferId, u64>],
        rng: &mut Rng,
    ) {
        let favoured = self.favoured_experts(rng);
        let mut give = |buffer, words: &[u32]| {
            let holders = self.cpus.iter_mut().zip(buffers);
            for (cpu, _) in holders.filter(|(_, sizes)| sizes.contains_key(&buffer)) {
                cpu.words(buffer)[..words.len()].copy_from_slice(words);
            }
        };
        for (index, vector) in (0..).zip(&model.tensors().vectors) {
            let is_bias = vector.name.ends_with("bias");
            let value = |_| if is_bias { 0.1 * rng.f32() } else { 0.5 + rng.f32() };
            let mut values: Vec<f32> = (0..vector.len).map(value).collect();
            if let Some((experts, certain)) = favoured.as_ref().filter(|_| is_bias) {
                for (rank, &expert) in experts.iter().enumerate() {
                    values[expert as usize] += if rank < *certain { 4.0 } else { 2.0 };
                }
            }
            give(BufferId::Vector(VectorId(index)), cast_slice(&values));
        }
        if self.sizes.contains_key(&BufferId::Grids) {
            give(BufferId::Grids, Grid::entries(Order::Bundled));
        }

        let is_wanted = |upload: &&Upload| {
            let expert = expert_of(&model.tensors()[upload.shards[0].matrix]);
            expert.zip(favoured.as_ref()).is_none_or(|(expert, (some, _))| some.contains(&expert))
        };
        for upload in self.uploads.iter().filter(is_wanted) {
            let Shard { matrix, ref rows, ref columns, format } = upload.shards[0];
            let (count, columns) = (rows.len() * upload.shards.len(), columns.len() as u32);
            let has_small = case.subnormal_scales && matches!(format, Format::Quantised(_));
            let gain = |row: usize| match row % ROWS_FOR_EACH_SMALL {
                1 if has_small => SMALL_GAINS[row / ROWS_FOR_EACH_SMALL % SMALL_GAINS.len()],
                _ => gain(&model.tensors()[matrix]),
            };
            let distinct: Vec<Vec<u8>> = (0..count.min(DISTINCT_ROWS))
                .map(|row| random_row(format, columns, gain(row), rng))
                .collect();
            let layout = format.row_layout(columns);
            let range = upload.offset as usize
                ..(upload.offset + layout.matrix_bytes(count as u32)) as usize;
            let bytes: &mut [u8] = cast_slice_mut(self.cpus[upload.card].words(upload.buffer));
            for (index, row) in bytes[range.clone()].chunks_mut(distinct[0].len()).enumerate() {
                row.copy_from_slice(
                    distinct.get(index).unwrap_or_else(|| &distinct[rng.usize(..distinct.len())]),
                );
            }
            layout.bundle(&mut bytes[range.clone()]);
            if upload.card == 0 {
                self.weights.push((upload.buffer, range));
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
