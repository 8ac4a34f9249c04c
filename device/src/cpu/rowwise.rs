//! Elementwise expressions, norms, rotations and cache writes.

use laguna_compiler::plan::{Map, MapSource, Rotation, Sink, SpanJob, Spans};
use rayon::prelude::*;

use super::cache::Entry;
use super::epilogue::{RUN, Run, evaluate};
use super::{Buffers, Inputs, grain, normalise};

pub(super) fn map(map: &Map, inputs: &Inputs, out: &mut Buffers) {
    let view = map.epilogue.out;
    let rows = out.get_mut::<f32>(view.buffer).par_chunks_mut(view.stride as usize);
    rows.take(inputs.active(map.rows))
        .enumerate()
        .with_min_len(grain(16 * view.width as usize))
        .for_each(|(row, stored)| {
            let values = &mut stored[view.row(0)];
            values.fill(0.0);
            if let Some(source) = map.source {
                add_source(source, inputs, row, values);
            }
            for (first_column, values) in (0..).step_by(RUN).zip(values.chunks_mut(RUN)) {
                let results = &mut [0.0; RUN][..values.len()];
                results.copy_from_slice(values);
                evaluate(
                    &map.epilogue.expr,
                    inputs,
                    Run { row, first_column, results, per_column: 1 },
                    values,
                );
            }
        });
}

fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

fn add_source(source: MapSource, inputs: &Inputs, row: usize, sums: &mut [f32]) {
    match source {
        MapSource::Combine { pairs, routing } => {
            let slots = routing.width as usize / 2;
            for (slot, &weight) in
                inputs.buffers.row::<f32>(routing, row)[slots..].iter().enumerate()
            {
                add_scaled(sums, weight, inputs.buffers.row(pairs, row * slots + slot));
            }
        }
        MapSource::Merge { partials, splits, head_dim } => {
            let channels = head_dim as usize;
            let heads =
                inputs.buffers.row::<f32>(partials, row).chunks(splits as usize * (channels + 4));
            for (sums, head) in sums.chunks_mut(channels).zip(heads) {
                let records =
                    head.chunks(channels + 4).filter(|record| record[channels + 1] != 0.0);
                let largest =
                    records.clone().map(|record| record[channels]).fold(f32::MIN, f32::max);
                let rescale = |record: &[f32]| (record[channels] - largest).exp();
                let total: f32 =
                    records.clone().map(|record| rescale(record) * record[channels + 1]).sum();
                records.for_each(|record| add_scaled(sums, rescale(record) / total, record));
            }
        }
    }
}

pub(super) fn spans(spans: &Spans, inputs: &Inputs, out: &mut Buffers) {
    let (rows, mut values) = (inputs.active(spans.rows), Vec::new());
    for job in &spans.jobs {
        let (cache, half) = match &job.sink {
            Sink::View(view) => {
                let stored = out.get_mut::<f32>(view.buffer).par_chunks_mut(view.stride as usize);
                (stored.take(rows).enumerate().with_min_len(grain(8 * view.width as usize)))
                    .for_each(|(row, stored)| run_job(job, inputs, row, &mut stored[view.row(0)]));
                continue;
            }
            Sink::Cache(cache, half) => (cache, *half),
        };
        values.resize(job.input.width as usize, 0.0);
        for (index, row) in inputs.step.rows[..rows].iter().enumerate() {
            run_job(job, inputs, index, &mut values);
            for (head, channels) in (0..).zip(values.chunks(job.span as usize)) {
                let (shard, bytes) = cache.locate(row.pages[cache.pool as usize], head);
                Entry { cache, half, position: row.position }
                    .store(&mut out.get_mut(cache.shards[shard])[bytes], channels);
            }
        }
    }
}

fn run_job(job: &SpanJob, inputs: &Inputs, row: usize, values: &mut [f32]) {
    values
        .copy_from_slice(inputs.buffers.row(job.input, inputs.source_row(row, job.select_outputs)));
    for span in values.chunks_mut(job.span as usize) {
        if let Some(norm) = job.norm {
            normalise(span, inputs.buffers.get(norm.weight), norm.eps);
        }
        if let Some(rotation) = job.rotation {
            rotate(span, rotation, inputs.step.rope(row));
        }
    }
}

fn rotate(head: &mut [f32], Rotation { offset, rotated }: Rotation, tables: &[f32]) {
    let pairs = rotated as usize / 2;
    let (cosines, sines) = tables[offset as usize..].split_at(pairs);
    let (lows, highs) = head.split_at_mut(pairs);
    for ((low, high), (cos, sin)) in lows.iter_mut().zip(highs).zip(cosines.iter().zip(sines)) {
        (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
    }
}
