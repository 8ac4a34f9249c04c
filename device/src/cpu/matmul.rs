//! The kernels that read weights: sharing their work out among threads.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::dispatch;
use laguna_compiler::format::{COLUMN_ALIGNMENT, Format, Order};
use laguna_compiler::plan::{Embed, Matmul, Part, TileSource};
use rayon::prelude::*;

use super::epilogue::{RUN, Run, evaluate};
use super::integer::{Block, Bundles};
use super::simd::{LANES, Line};
use super::{Buffers, Inputs, float, grain, integer, normalise};

/// The most weights in a task that multiplies floats: as f32, they stay in the second-level cache.
const FLOAT_TASK: usize = 64 << 10;
/// The most for each input in one that multiplies integers. Longer runs are read faster, but the
/// threads end further apart.
const INTEGER_TASK: usize = 256 << 10;
/// A small launch has smaller tasks, so that each thread gets about so many.
const TASKS_PER_THREAD: usize = 6;

thread_local! {
    static WORKSPACES: RefCell<(float::Workspace, integer::Workspace)> = RefCell::default();
}

/// How one part of a matmul's weights is multiplied. It is made once for a plan.
pub(super) enum Reader {
    Floats(float::Decoder),
    Integers(integer::Matrix),
}

impl Reader {
    pub(super) fn new(format: Format, columns: u32) -> Self {
        match format {
            Format::Quantised(quantised) if quantised.order == Order::Interleaved => {
                Self::Integers(integer::Matrix::new(quantised, columns))
            }
            _ => Self::Floats(float::Decoder::new(format, columns)),
        }
    }
}

/// From the start of an expert's rows to the end of their buffer.
fn matrix<'a>(inputs: &Inputs<'a>, part: &Part, expert: u32) -> &'a [u8] {
    let start = part.offset + u64::from(expert - part.experts.start) * part.expert_stride;
    &inputs.buffers.get(part.buffer)[start as usize..]
}

pub(super) fn embed(embed: &Embed, inputs: &Inputs, out: &mut Buffers) {
    let Embed { weights, out: view, .. } = embed;
    let rows = out.get_mut::<f32>(view.buffer).par_chunks_mut(view.stride as usize);
    rows.zip(inputs.step.rows).with_min_len(grain(64 * view.width as usize)).for_each(
        |(out, row)| {
            if let Some(part) = weights.parts.iter().find(|part| part.rows.contains(&row.token)) {
                let layout = part.format.row_layout(weights.columns);
                let stored = layout.row(matrix(inputs, part, 0), row.token - part.rows.start);
                part.format.decode_row(&stored, &mut out[view.row(0)]);
            }
        },
    );
}

/// Each active row of the result once, after its expert and in the order of those.
fn rows_by_expert(matmul: &Matmul, inputs: &Inputs) -> Vec<(u32, usize)> {
    let (active, slots) = (inputs.active(matmul.rows), matmul.rows.slots as usize);
    let mut experts = vec![0; active];
    match matmul.experts.map(|experts| experts.source) {
        None => {}
        Some(TileSource::Routing(routing)) => {
            for (row, experts) in experts.chunks_mut(slots).enumerate() {
                experts.copy_from_slice(&inputs.buffers.row(routing, row)[..slots]);
            }
        }
        Some(TileSource::Groups(groups)) => {
            let words: &[u32] = inputs.buffers.get(groups.buffer);
            for &[expert, first, count, _] in words[..4 * groups.tiles as usize].as_chunks().0 {
                let listed = &words[first as usize..][..count as usize];
                listed.iter().for_each(|&pair| experts[pair as usize] = expert);
            }
        }
    }
    if let Some(places) = matmul.experts.and_then(|experts| experts.places) {
        let table: &[u32] = inputs.buffers.get(places.table);
        experts.iter_mut().for_each(|expert| *expert = table[*expert as usize]);
    }
    let mut rows: Vec<(u32, usize)> = experts.into_iter().zip(0..).collect();
    rows.sort_unstable();
    rows
}

/// Each input row, normed and padded with zeros to whole units, as `convert` leaves it in `each` items.
fn prologue<T: bytemuck::Pod + Send>(
    (matmul, inputs): (&Matmul, &Inputs),
    (rows, each): (usize, usize),
    convert: impl Fn(&[Line], &mut [T]) + Sync,
) -> Vec<T> {
    if rows == 0 {
        return Vec::new();
    }
    let lines = matmul.weights.columns.next_multiple_of(COLUMN_ALIGNMENT) as usize / LANES;
    let fill = |padded: &mut Vec<Line>, (row, out): (usize, &mut [T])| {
        let input = inputs.buffers.row(matmul.input, inputs.source_row(row, matmul.select_outputs));
        let x = &mut cast_slice_mut(padded)[..input.len()];
        x.copy_from_slice(input);
        if let Some(norm) = matmul.norm {
            normalise(x, inputs.buffers.get(norm.weight), norm.eps);
        }
        convert(padded, out);
    };
    let mut all = bytemuck::zeroed_vec(rows * each);
    let rows = all.par_chunks_mut(each).enumerate().with_min_len(grain(8 * LANES * lines));
    rows.for_each_init(|| vec![Line::ZERO; lines], fill);
    all
}

/// One expert's rows of one part, which some consecutive tasks multiply.
struct Share<'a> {
    part: &'a Part,
    reader: &'a Reader,
    matrix: &'a [u8],
    /// Within the list of rows by expert.
    listed: Range<usize>,
    first_task: usize,
    /// Of weights: whole bundles.
    task_rows: usize,
}

/// What a share's weights are multiplied by.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Floats,
    Integers,
    /// Floats with the values of those integers: the reference for a GPU's integer products.
    Rounded,
}

impl Share<'_> {
    fn form(&self, matmul: &Matmul) -> Form {
        match self.reader {
            Reader::Integers(_) => Form::Integers,
            _ if matmul.integers && self.part.format.takes_integers() => Form::Rounded,
            Reader::Floats(_) => Form::Floats,
        }
    }
}

/// Also gives the count of all their tasks.
fn shares<'a>(
    (matmul, readers): (&'a Matmul, &'a [Reader]),
    inputs: &Inputs<'a>,
    rows: &[(u32, usize)],
) -> (Vec<Share<'a>>, usize) {
    let (mut shares, mut tasks) = (Vec::new(), 0);
    let experts = rows.chunk_by(|a, b| a.0 == b.0).count();
    let stacked = matmul.weights.parts.iter().map(|part| part.rows.end).max().unwrap_or(0);
    let even_share = experts * stacked as usize / (TASKS_PER_THREAD * rayon::current_num_threads());
    for (part, reader) in matmul.weights.parts.iter().zip(readers) {
        let mut start = 0;
        for own in rows.chunk_by(|a, b| a.0 == b.0) {
            let (expert, listed) = (own[0].0, start..start + own.len());
            start = listed.end;
            if !part.experts.contains(&expert) {
                continue;
            }
            // Integers go in pairs of bundles.
            let (most, fewest) = match reader {
                Reader::Floats(_) => (FLOAT_TASK, Order::Bundled.bundle_rows() as usize),
                Reader::Integers(_) => (INTEGER_TASK.saturating_mul(own.len()), 2 * LANES),
            };
            let task_rows = even_share.min(most / matmul.weights.columns as usize);
            let task_rows = task_rows.next_multiple_of(fewest).clamp(fewest, RUN);
            let matrix = matrix(inputs, part, expert);
            shares.push(Share { part, reader, matrix, listed, first_task: tasks, task_rows });
            tasks += part.rows.len().div_ceil(task_rows);
        }
    }
    (shares, tasks)
}

/// A buffer whose parts several threads write. To cut a slice for each row of each task beforehand,
/// on one thread, would take longer than some matmuls do.
struct Results<'a>(*mut f32, usize, PhantomData<&'a mut [f32]>);

#[expect(unsafe_code)]
// SAFETY: it is a `&mut [f32]`, which may go to any thread, and `part` hands no element out twice.
unsafe impl Sync for Results<'_> {}

impl<'a> Results<'a> {
    fn new(buffer: &'a mut [f32]) -> Self {
        Self(buffer.as_mut_ptr(), buffer.len(), PhantomData)
    }

    /// # Safety
    /// No two calls may ask for the same element.
    #[expect(unsafe_code)]
    unsafe fn part(&self, start: usize, len: usize) -> &'a mut [f32] {
        assert!(start + len <= self.1);
        // SAFETY: the range lies in the buffer, and by the contract nothing else refers to it.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(start), len) }
    }
}

pub(super) fn matmul(matmul: &Matmul, readers: &[Reader], inputs: &Inputs, out: &mut Buffers) {
    let Matmul { weights, epilogue, .. } = matmul;
    let rows = rows_by_expert(matmul, inputs);
    let (shares, tasks) = shares((matmul, readers), inputs, &rows);

    let input_is_pairs = matmul.experts.is_some_and(|experts| experts.input_is_pairs);
    let pairs_per_input = if input_is_pairs { 1 } else { matmul.rows.slots as usize };
    let units = weights.columns.div_ceil(COLUMN_ALIGNMENT) as usize;
    let readers_of = |form| {
        let is_read = shares.iter().any(|share| share.form(matmul) == form);
        if is_read { rows.len() / pairs_per_input } else { 0 }
    };
    let floats = prologue((matmul, inputs), (readers_of(Form::Floats), 2 * units), |row, out| {
        out.copy_from_slice(row);
    });
    let rounded = prologue((matmul, inputs), (readers_of(Form::Rounded), 2 * units), |row, out| {
        dispatch!(inputs.level, simd => integer::round_as_floats(simd, row, out));
    });
    let blocks = prologue((matmul, inputs), (readers_of(Form::Integers), units), |row, out| {
        dispatch!(inputs.level, simd => integer::round(simd, row, out));
    });
    let sources = rows.iter().map(|(_, row)| row / pairs_per_input);
    let [floats, rounded]: [Vec<&[Line]>; 2] = [&floats, &rounded]
        .map(|lines| sources.clone().map_while(|row| lines.chunks(2 * units).nth(row)).collect());
    let blocks: Vec<&[Block]> = sources.map_while(|row| blocks.chunks(units).nth(row)).collect();

    let per_column = if matmul.paired { 2 } else { 1 };
    let stored = Results::new(out.get_mut(epilogue.out.buffer));
    let run = |task: usize| {
        let index = shares.partition_point(|share| share.first_task <= task) - 1;
        let Share { part, reader, matrix, ref listed, first_task, task_rows } = shares[index];
        let start = (task - first_task) * task_rows;
        let end = part.rows.len().min(start + task_rows);
        WORKSPACES.with_borrow_mut(|(for_floats, for_integers)| {
            let results = match reader {
                Reader::Floats(decoder) => {
                    let lines = if shares[index].form(matmul) == Form::Rounded { &rounded } else { &floats };
                    let (weights, lines) = ((decoder, matrix, start as u32..end as u32), &lines[listed.clone()]);
                    dispatch!(inputs.level, simd => float::multiply(simd, weights, lines, for_floats))
                }
                Reader::Integers(format) => {
                    let own = &matrix[format.bytes(start)..format.bytes(end)];
                    let next = match shares.get(index + 1) {
                        Some(next) if end == part.rows.len() => next.matrix.as_ptr(),
                        _ => own.as_ptr_range().end,
                    };
                    let bundles = Bundles { matrix: format, words: cast_slice(own), next };
                    integer::multiply(inputs.level, bundles, &blocks[listed.clone()], for_integers)
                }
            };
            let (first_column, columns) = ((part.rows.start as usize + start) / per_column, (end - start) / per_column);
            let results = results.chunks(results.len() / listed.len());
            for (&(_, row), results) in rows[listed.clone()].iter().zip(results) {
                #[expect(unsafe_code)]
                // SAFETY: a row is listed once, under one expert. That expert's parts are distinct
                // rows of the weights, and so are a part's tasks, so these are this task's columns.
                let out = unsafe { stored.part(epilogue.out.row(row).start + first_column, columns) };
                evaluate(&epilogue.expr, inputs, Run { row, first_column, results, per_column }, out);
            }
        })
    };
    let work = shares.iter().map(|share| share.part.rows.len() * share.listed.len());
    let together =
        grain(work.sum::<usize>().saturating_mul(weights.columns as usize) / tasks.max(1));
    (0..tasks).into_par_iter().with_min_len(together).with_max_len(together).for_each(run);
}
