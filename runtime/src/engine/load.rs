//! Streams weights from checkpoints to a device.

use std::collections::HashMap;
use std::ops::Range;

use laguna_compiler::format::{Grid, Order, RowLayout};
use laguna_compiler::plan::BufferId;
use laguna_compiler::tensors::{Shard, Tensors, VectorId};
use laguna_compiler::{Program, Upload};
use rayon::prelude::*;
use twox_hash::XxHash3_128;

use crate::LoadError;
use crate::checkpoint::Weights;
use laguna_device::random_row;
use laguna_device::{Device, DeviceError};

/// The host repacks about this much at a time, and a thread so much of that, within its own cache.
const BATCH_BYTES: usize = 8 << 20;
const PIECE_BYTES: usize = 128 << 10;

/// How far loading has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes of weights on the device so far.
    pub loaded_bytes: u64,
    /// Bytes of weights in all.
    pub total_bytes: u64,
}

/// Writes each vector, and the grids, to the cards that bind them.
fn upload_vectors<'a>(
    device: &mut dyn Device,
    program: &Program,
    values: impl Fn(VectorId) -> &'a [f32],
) -> Result<(), DeviceError> {
    for (card, buffers) in program.buffers.iter().enumerate() {
        for &buffer in buffers.keys() {
            let bytes = match buffer {
                BufferId::Vector(id) => bytemuck::cast_slice(values(id)),
                BufferId::Grids => bytemuck::cast_slice(Grid::entries(Order::Bundled)),
                _ => continue,
            };
            device.write(card, buffer, 0, bytes)?;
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

/// Whole bundles of an upload.
struct Piece<'a> {
    upload: &'a Upload,
    /// Of each of its shards.
    rows: Range<u32>,
    /// Its place in the upload's buffer.
    at: Range<u64>,
}

impl<'a> Piece<'a> {
    fn all_of(upload: &'a Upload) -> impl Iterator<Item = Self> {
        let (layout, rows) = (layout(upload), upload.shards[0].rows.len() as u32);
        let turns = upload.shards.len() as u32;
        let each = (PIECE_BYTES as u32)
            .div_ceil(turns * layout.bytes)
            .next_multiple_of(layout.bundle_rows());
        (0..rows).step_by(each as usize).map(move |start| {
            let rows = start..rows.min(start + each);
            let [start, end] =
                [rows.start, rows.end].map(|row| upload.offset + layout.matrix_bytes(row * turns));
            Self { upload, rows, at: start..end }
        })
    }

    fn shards(&self) -> impl Iterator<Item = Shard> {
        self.upload.shards.iter().map(|shard| {
            let rows = shard.rows.start + self.rows.start..shard.rows.start + self.rows.end;
            Shard { rows, ..shard.clone() }
        })
    }

    fn pack(&self, weights: &Weights, out: &mut [u8]) -> Result<(), LoadError> {
        let (layout, turns) = (layout(self.upload), self.upload.shards.len());
        out.fill(0);
        for (turn, shard) in self.shards().enumerate() {
            let own_rows = out.chunks_mut(layout.bytes as usize).skip(turn).step_by(turns);
            let matrix = &weights.matrices[shard.matrix.0 as usize];
            matrix.refuse_nan(&shard)?;
            matrix.pack(&shard, own_rows)?;
        }
        layout.bundle(out);
        Ok(())
    }

    fn digest(&self, packed: &[u8]) -> u128 {
        let Shard { matrix, rows, columns, .. } = &self.upload.shards[0];
        digest_at(&[matrix.0, rows.start + self.rows.start, columns.start], packed)
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        let [own, other] = [self, next].map(|piece| (piece.upload.card, piece.upload.buffer));
        own == other && self.at.end == next.at.start
    }
}

/// Gives a digest of all that the device was given, or 0 if none is wanted.
pub(super) async fn upload(
    device: &mut dyn Device,
    program: &Program,
    weights: &Weights<'_>,
    wants_digest: bool,
    mut report: impl FnMut(Progress),
) -> Result<u128, LoadError> {
    let vectors = weights.vectors.iter().filter(|_| wants_digest).zip(0..);
    let of_vector =
        |(values, index): (&Vec<f32>, _)| digest_at(&[index], bytemuck::cast_slice(values));
    let mut digest = vectors.map(of_vector).fold(0, u128::wrapping_add);
    upload_vectors(device, program, |id| &weights.vectors[id.0 as usize])?;
    let mut progress =
        Progress { loaded_bytes: 0, total_bytes: program.uploads.iter().map(bytes).sum() };
    let mut pieces = program.uploads.iter().flat_map(Piece::all_of).peekable();
    let mut staging = Vec::new();
    while let Some(first) = pieces.next() {
        let (Upload { card, buffer, .. }, mut at) = (first.upload, first.at.clone());
        let mut batch = vec![first];
        while at.end - at.start < BATCH_BYTES as u64
            && let Some(next) = pieces.next_if(|next| batch[batch.len() - 1].is_followed_by(next))
        {
            at.end = next.at.end;
            batch.push(next);
        }
        let length = (at.end - at.start) as usize;
        staging.resize(length.max(staging.len()), 0);
        let mut rest = &mut staging[..length];
        let claim = |piece: &Piece| rest.split_off_mut(..(piece.at.end - piece.at.start) as usize);
        let places: Vec<&mut [u8]> = batch.iter().filter_map(claim).collect();
        let pack = |(piece, out): (&Piece, &mut [u8])| {
            piece.pack(weights, out).map(|()| if wants_digest { piece.digest(out) } else { 0 })
        };
        let digests: Vec<u128> =
            batch.par_iter().zip(places).map(pack).collect::<Result<_, _>>()?;
        digest = digests.into_iter().fold(digest, u128::wrapping_add);
        device.write(*card, *buffer, at.start, &staging[..length])?;
        device.catch_up().await?;

        for own in batch.chunk_by(|a, b| std::ptr::eq(a.upload, b.upload)) {
            let rows = own[0].rows.start..own[own.len() - 1].rows.end;
            let whole = Piece { rows, at: at.clone(), ..own[0] };
            whole
                .shards()
                .for_each(|shard| weights.matrices[shard.matrix.0 as usize].release(&shard));
        }
        progress.loaded_bytes += length as u64;
        report(progress);
    }
    Ok(digest)
}

/// Of bytes and their place in the model. Such digests are added up, so their order does not matter.
fn digest_at(place: &[u32], bytes: &[u8]) -> u128 {
    XxHash3_128::oneshot_with_seed(XxHash3_128::oneshot(bytemuck::cast_slice(place)) as u64, bytes)
}

/// Fills the weights with random values. The host sends a few rows, and the device repeats them.
pub(super) fn fill_randomly(
    device: &mut dyn Device,
    program: &Program,
    tensors: &Tensors,
    mut report: impl FnMut(Progress),
) -> Result<(), LoadError> {
    /// More than a router has, so that no two experts score alike; and a prime number, so that no two
    /// matrices start alike.
    const DISTINCT_BUNDLES: u32 = 131;
    let ones =
        vec![1.0; tensors.vectors.iter().map(|vector| vector.len as usize).max().unwrap_or(0)];
    upload_vectors(device, program, |id| &ones[..tensors[id].len as usize])?;

    let mut progress =
        Progress { loaded_bytes: 0, total_bytes: program.uploads.iter().map(bytes).sum() };
    let (mut rng, mut patterns) = (fastrand::Rng::with_seed(0), HashMap::new());
    let kind = |upload: &Upload| (upload.shards[0].format, upload.shards[0].columns.len() as u32);
    for run in program.uploads.chunk_by(|a, b| a.buffer == b.buffer && kind(a) == kind(b)) {
        let (Upload { card, buffer, offset, .. }, (format, columns)) = (&run[0], kind(&run[0]));
        let bundle_rows = format.order().bundle_rows();
        let pattern: &mut Vec<u8> = patterns.entry((format, columns)).or_insert_with(|| {
            let rows = (0..DISTINCT_BUNDLES * bundle_rows)
                .flat_map(|_| random_row(format, columns, 1.0, &mut rng));
            let mut rows: Vec<u8> = rows.collect();
            layout(&run[0]).bundle(&mut rows);
            rows
        });
        pattern.rotate_left(layout(&run[0]).matrix_bytes(2 * bundle_rows) as usize);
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
