//! The kernels that read weights.

use std::collections::BTreeMap;

use laguna_compiler::plan::{Embed, Matmul, Part, TileSource};
use rayon::prelude::*;

use super::{Buffers, Inputs, dot, normalise};

/// Rows of weights in one parallel task. They are decoded once, and stay in cache for all inputs.
const BLOCK: u32 = 16;

fn decode(inputs: &Inputs, part: &Part, expert: u32, row: u32, out: &mut [f32]) {
    let start = part.offset + u64::from(expert - part.experts.start) * part.expert_stride;
    let matrix = &inputs.buffers.get(part.buffer)[start as usize..];
    let layout = part.format.row_layout(out.len() as u32);
    part.format.decode(layout.row(matrix, row - part.rows.start), out);
}

pub(super) fn embed(embed: &Embed, inputs: &Inputs, out: &mut Buffers) {
    for (index, row) in inputs.step.rows.iter().enumerate() {
        if let Some(part) = embed.weights.parts.iter().find(|part| part.rows.contains(&row.token)) {
            decode(inputs, part, 0, row.token, out.row_mut(embed.out, index));
        }
    }
}

/// For each expert in use, the rows of the result that are its.
fn rows_by_expert(matmul: &Matmul, inputs: &Inputs) -> BTreeMap<u32, Vec<usize>> {
    let (active, slots) = (inputs.active(matmul.rows), matmul.rows.slots as usize);
    let mut rows: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
    match matmul.experts.map(|experts| experts.source) {
        None => (0..active).for_each(|row| rows.entry(0).or_default().push(row)),
        Some(TileSource::Routing(routing)) => {
            for pair in 0..active {
                rows.entry(inputs.buffers.row(routing, pair / slots)[pair % slots])
                    .or_default()
                    .push(pair);
            }
        }
        Some(TileSource::Groups(groups)) => {
            let words: &[u32] = inputs.buffers.get(groups.buffer);
            let tiles = &words[..4 * groups.tiles as usize];
            for &[expert, first, count, _] in tiles.as_chunks().0.iter().filter(|tile| tile[2] > 0)
            {
                let listed = &words[first as usize..][..count as usize];
                rows.entry(expert).or_default().extend(listed.iter().map(|&pair| pair as usize));
            }
        }
    }
    rows
}

pub(super) fn matmul(matmul: &Matmul, inputs: &Inputs, out: &mut Buffers) {
    let columns = matmul.weights.columns as usize;
    let input_is_pairs = matmul.experts.is_some_and(|experts| experts.input_is_pairs);
    let pairs_per_input = if input_is_pairs { 1 } else { matmul.rows.slots as usize };
    let prologue = |row| {
        let mut x = inputs
            .buffers
            .row(matmul.input, inputs.source_row(row, matmul.select_outputs))
            .to_vec();
        if let Some(norm) = matmul.norm {
            normalise(&mut x, inputs.buffers.get(norm.weight), norm.eps);
        }
        x
    };
    let x: Vec<Vec<f32>> =
        (0..inputs.active(matmul.rows) / pairs_per_input).map(prologue).collect();

    let rows_by_expert = rows_by_expert(matmul, inputs);
    let mut tasks = Vec::new();
    for part in &matmul.weights.parts {
        for (&expert, rows) in rows_by_expert.range(part.experts.clone()) {
            let blocks = part.rows.clone().step_by(BLOCK as usize);
            tasks.extend(
                blocks.map(|start| (part, expert, rows, start..part.rows.end.min(start + BLOCK))),
            );
        }
    }

    let per_column = if matmul.paired { 2 } else { 1 };
    let finished: Vec<Vec<f32>> = (tasks.par_iter())
        .map_init(Vec::new, |weights, (part, expert, rows, block)| {
            weights.resize(block.len() * columns, 0.0);
            for (row, out) in block.clone().zip(weights.chunks_mut(columns)) {
                decode(inputs, part, *expert, row, out);
            }
            let mut values = Vec::with_capacity(rows.len() * block.len() / per_column);
            for &row in *rows {
                let column_weights = weights.chunks(per_column * columns);
                for (column, weights) in (block.start / per_column as u32..).zip(column_weights) {
                    let mut results = [0.0; 2];
                    for (result, weights) in results.iter_mut().zip(weights.chunks(columns)) {
                        *result = dot(weights, &x[row / pairs_per_input]);
                    }
                    values.push(inputs.evaluate(&matmul.epilogue.expr, &results, row, column));
                }
            }
            values
        })
        .collect();

    let (view, stored) = (matmul.epilogue.out, out.get_mut::<f32>(matmul.epilogue.out.buffer));
    for ((_, _, rows, block), values) in tasks.iter().zip(finished) {
        let (first, width) = (block.start as usize / per_column, block.len() / per_column);
        for (&row, values) in rows.iter().zip(values.chunks(width)) {
            stored[view.row(row)][first..first + width].copy_from_slice(values);
        }
    }
}
