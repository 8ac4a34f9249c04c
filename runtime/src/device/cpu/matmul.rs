//! The kernels that read weights.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use fearless_simd::dispatch;
use laguna_compiler::plan::{Embed, Matmul, Part, TileSource};
use rayon::prelude::*;

use super::epilogue::{RUN, Run, evaluate};
use super::products::{Workspace, multiply};
use super::simd::{LANES, Line};
use super::weights::{BUNDLE, Decoder, UNIT};
use super::{Buffers, Inputs, grain, normalise};

/// A task has about so many weights, which as f32 stay in the second-level cache.
const TASK_WEIGHTS: usize = 64 << 10;

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// From the start of an expert's rows to the end of their buffer.
fn matrix<'a>(inputs: &Inputs<'a>, part: &Part, expert: u32) -> &'a [u8] {
    let start = part.offset + u64::from(expert - part.experts.start) * part.expert_stride;
    &inputs.buffers.get(part.buffer)[start as usize..]
}

pub(super) fn embed(embed: &Embed, inputs: &Inputs, out: &mut Buffers) {
    for (index, row) in inputs.step.rows.iter().enumerate() {
        if let Some(part) = embed.weights.parts.iter().find(|part| part.rows.contains(&row.token)) {
            let layout = part.format.row_layout(embed.weights.columns);
            let stored = layout.row(matrix(inputs, part, 0), row.token - part.rows.start);
            part.format.decode(stored, out.row_mut(embed.out, index));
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

/// Each input row, normed, in lines that are padded with zeros to whole units.
fn prologue(matmul: &Matmul, inputs: &Inputs, rows: usize, lines: usize) -> Vec<Line> {
    let mut all = vec![Line::ZERO; rows * lines];
    let fill = |(row, lines): (usize, &mut [Line])| {
        let input = inputs.buffers.row(matmul.input, inputs.source_row(row, matmul.select_outputs));
        let x = &mut cast_slice_mut(lines)[..input.len()];
        x.copy_from_slice(input);
        if let Some(norm) = matmul.norm {
            normalise(x, inputs.buffers.get(norm.weight), norm.eps);
        }
    };
    all.par_chunks_mut(lines).enumerate().with_min_len(grain(4 * LANES * lines)).for_each(fill);
    all
}

/// Whole bundles. Where a matrix makes several tasks, the threads get equal shares of them.
fn rows_of_a_task(rows: usize, columns: usize) -> usize {
    let most = (TASK_WEIGHTS / columns).next_multiple_of(BUNDLE).clamp(BUNDLE, RUN);
    let tasks = match rows.div_ceil(most) {
        ..=1 => return most,
        several => several.next_multiple_of(rayon::current_num_threads()),
    };
    rows.div_ceil(tasks).next_multiple_of(BUNDLE)
}

/// Some rows of one expert's weights, for all the rows of the result that are that expert's.
struct Task<'a> {
    decoder: &'a Decoder,
    matrix: &'a [u8],
    /// Within `matrix`.
    weight_rows: Range<u32>,
    first_column: usize,
    rows: &'a [usize],
    inputs: &'a [&'a [Line]],
    /// For each of `rows`, its columns of the result.
    outs: Vec<&'a mut [f32]>,
}

pub(super) fn matmul(matmul: &Matmul, inputs: &Inputs, out: &mut Buffers) {
    let Matmul { weights, epilogue, .. } = matmul;
    let input_is_pairs = matmul.experts.is_some_and(|experts| experts.input_is_pairs);
    let pairs_per_input = if input_is_pairs { 1 } else { matmul.rows.slots as usize };
    let columns = (weights.columns as usize).next_multiple_of(UNIT);
    let (active, lines) = (inputs.active(matmul.rows), columns / LANES);
    let x = prologue(matmul, inputs, active / pairs_per_input, lines);

    let per_column = if matmul.paired { 2 } else { 1 };
    let stored = out.get_mut::<f32>(epilogue.out.buffer).chunks_mut(epilogue.out.stride as usize);
    // What no task has of each row yet, and its first column. Parts come in the order of their rows.
    let mut unclaimed: Vec<(&mut [f32], usize)> =
        stored.take(active).map(|row| (&mut row[epilogue.out.row(0)], 0)).collect();
    let by_expert: BTreeMap<u32, (Vec<&[Line]>, Vec<usize>)> = (rows_by_expert(matmul, inputs)
        .into_iter())
    .map(|(expert, rows)| {
        let input = |row: &usize| &x[row / pairs_per_input * lines..][..lines];
        (expert, (rows.iter().map(input).collect(), rows))
    })
    .collect();
    let mut parts: Vec<(&Part, Decoder)> = weights
        .parts
        .iter()
        .map(|part| (part, Decoder::new(part.format, weights.columns)))
        .collect();
    parts.sort_by_key(|(part, _)| part.rows.start);

    let (mut tasks, mut work) = (Vec::new(), 0);
    for (part, decoder) in &parts {
        let block = rows_of_a_task(part.rows.len(), columns);
        for (&expert, (task_inputs, rows)) in by_expert.range(part.experts.clone()) {
            let matrix = matrix(inputs, part, expert);
            for start in (0..part.rows.len()).step_by(block) {
                let end = part.rows.len().min(start + block);
                let first_column = (part.rows.start as usize + start) / per_column;
                let claim = |&row: &usize| {
                    let (rest, first) = &mut unclaimed[row];
                    let own = &mut std::mem::take(rest)[first_column - *first..];
                    let (own, after) = own.split_at_mut((end - start) / per_column);
                    (*rest, *first) = (after, first_column + own.len());
                    own
                };
                let outs = rows.iter().map(claim).collect();
                let weight_rows = start as u32..end as u32;
                tasks.push(Task {
                    decoder,
                    matrix,
                    weight_rows,
                    first_column,
                    rows,
                    inputs: task_inputs,
                    outs,
                });
                work += (end - start) * columns * rows.len();
            }
        }
    }

    let run = |task: Task| {
        WORKSPACE.with_borrow_mut(|workspace| {
            let weights = (task.decoder, task.matrix, task.weight_rows);
            let results =
                dispatch!(inputs.level, simd => multiply(simd, weights, task.inputs, workspace));
            let results = results.chunks(results.len() / task.rows.len());
            for ((&row, results), out) in task.rows.iter().zip(results).zip(task.outs) {
                let run = Run { row, first_column: task.first_column, results, per_column };
                evaluate(&epilogue.expr, inputs, run, out);
            }
        })
    };
    let each = work / tasks.len().max(1);
    tasks.into_par_iter().with_min_len(grain(each)).for_each(run);
}
