//! Streams weights from checkpoints to a device.

use std::collections::HashMap;

use laguna_compiler::format::{BUNDLE_ROWS, RowLayout};
use laguna_compiler::plan::BufferId;
use laguna_compiler::tensors::{Shard, Tensors, VectorId};
use laguna_compiler::{Program, Upload};

use crate::checkpoint::Weights;
use crate::device::{Device, DeviceError};
use crate::dummy::random_row;

/// The host repacks about this much at a time.
const PIECE_BYTES: usize = 8 << 20;

/// How far loading has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes of weights on the device so far.
    pub loaded_bytes: u64,
    /// Bytes of weights in all.
    pub total_bytes: u64,
}

/// Writes each vector to the cards that bind it.
fn upload_vectors<'a>(
    device: &mut dyn Device,
    program: &Program,
    values: impl Fn(VectorId) -> &'a [f32],
) -> Result<(), DeviceError> {
    for (card, buffers) in program.buffers.iter().enumerate() {
        for &buffer in buffers.keys() {
            if let BufferId::Vector(id) = buffer {
                device.write(card, buffer, 0, bytemuck::cast_slice(values(id)))?;
            }
        }
    }
    Ok(())
}

fn bytes(upload: &Upload) -> u64 {
    layout(upload).matrix_bytes((upload.shards.len() * upload.shards[0].rows.len()) as u32)
}

fn layout(upload: &Upload) -> RowLayout {
    upload.shards[0].format.row_layout(upload.shards[0].columns.len() as u32)
}

pub(super) fn upload(
    device: &mut dyn Device,
    program: &Program,
    weights: &Weights,
    mut report: impl FnMut(Progress),
) -> Result<(), DeviceError> {
    upload_vectors(device, program, |id| &weights.vectors[id.0 as usize])?;
    let mut progress =
        Progress { loaded_bytes: 0, total_bytes: program.uploads.iter().map(bytes).sum() };
    let mut piece = Vec::new();
    for upload in &program.uploads {
        let (layout, rows) = (layout(upload), upload.shards[0].rows.len() as u32);
        let row_bytes = layout.bytes as usize;
        let stride = upload.shards.len() * row_bytes;
        let rows_per_piece = ((PIECE_BYTES / stride).max(1) as u32).next_multiple_of(BUNDLE_ROWS);
        for start in (0..rows).step_by(rows_per_piece as usize) {
            let end = rows.min(start + rows_per_piece);
            piece.clear();
            piece.resize(
                layout.matrix_bytes((end - start) * upload.shards.len() as u32) as usize,
                0,
            );
            for (turn, shard) in upload.shards.iter().enumerate() {
                let shard = Shard {
                    rows: shard.rows.start + start..shard.rows.start + end,
                    ..shard.clone()
                };
                let own_rows = piece.chunks_mut(row_bytes).skip(turn).step_by(upload.shards.len());
                weights.matrices[shard.matrix.0 as usize].pack(&shard, own_rows);
            }
            layout.bundle(&mut piece);
            device.write(
                upload.card,
                upload.buffer,
                upload.offset + u64::from(start) * stride as u64,
                &piece,
            )?;
            progress.loaded_bytes += piece.len() as u64;
            report(progress);
        }
    }
    Ok(())
}

/// Fills the weights with random values. The host sends a few rows, and the device repeats them.
pub(super) fn fill_randomly(
    device: &mut dyn Device,
    program: &Program,
    tensors: &Tensors,
    mut report: impl FnMut(Progress),
) -> Result<(), DeviceError> {
    /// More than a router has, so that no two experts score alike; and a prime number of bundles, so
    /// that no two matrices start alike.
    const DISTINCT_ROWS: u32 = 131 * BUNDLE_ROWS;
    let ones =
        vec![1.0; tensors.vectors.iter().map(|vector| vector.len as usize).max().unwrap_or(0)];
    upload_vectors(device, program, |id| &ones[..tensors[id].len as usize])?;

    let mut progress =
        Progress { loaded_bytes: 0, total_bytes: program.uploads.iter().map(bytes).sum() };
    let (mut rng, mut patterns) = (fastrand::Rng::with_seed(0), HashMap::new());
    let kind = |upload: &Upload| (upload.shards[0].format, upload.shards[0].columns.len() as u32);
    for run in program.uploads.chunk_by(|a, b| a.buffer == b.buffer && kind(a) == kind(b)) {
        let (Upload { card, buffer, offset, .. }, (format, columns)) = (&run[0], kind(&run[0]));
        let pattern: &mut Vec<u8> = patterns.entry((format, columns)).or_insert_with(|| {
            let rows = (0..DISTINCT_ROWS).flat_map(|_| random_row(format, columns, 1.0, &mut rng));
            let mut rows: Vec<u8> = rows.collect();
            layout(&run[0]).bundle(&mut rows);
            rows
        });
        pattern.rotate_left(layout(&run[0]).matrix_bytes(2 * BUNDLE_ROWS) as usize);
        let total: u64 = run.iter().map(bytes).sum();
        let mut filled = total.min(pattern.len() as u64);
        device.write(*card, *buffer, *offset, &pattern[..filled as usize])?;
        while filled < total {
            let more = filled.min(total - filled);
            device.copy(*card, *buffer, *offset, offset + filled, more)?;
            filled += more;
        }
        progress.loaded_bytes += total;
        report(progress);
    }
    Ok(())
}
