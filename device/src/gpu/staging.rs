//! The buffers that a job's writes and reads pass through, as `Queue::write_buffer` would allocate.

use std::collections::HashMap;

use bytemuck::{cast_slice, pod_collect_to_vec};
use futures_channel::oneshot;
use laguna_compiler::plan::BufferId;
use wgpu::{BufferUsages, MapMode};

use crate::{Counters, Job, Reads};

type Error = Box<dyn std::error::Error>;

/// The [tally](super::tally) comes first in `download`.
const TALLY_BYTES: u64 = 4;

/// Between jobs, `upload` is mapped and `download` is not.
pub(super) struct Staging {
    upload: wgpu::Buffer,
    download: wgpu::Buffer,
}

/// The staging of a job that has been submitted.
pub(super) struct Lent {
    staging: Staging,
    mappings: [oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>; 2],
    /// The words of each read. They lie one after another.
    reads: Vec<usize>,
    expected_tally: u32,
}

fn buffer(device: &wgpu::Device, size: u64, mode: MapMode) -> wgpu::Buffer {
    let usage = match mode {
        MapMode::Write => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        MapMode::Read => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
    };
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: mode == MapMode::Write,
    })
}

impl Staging {
    pub(super) fn new(device: &wgpu::Device) -> Self {
        Self {
            upload: buffer(device, 16, MapMode::Write),
            download: buffer(device, 16, MapMode::Read),
        }
    }

    /// Makes room to write and to read so many bytes.
    pub(super) fn reserve(
        &mut self,
        device: &wgpu::Device,
        [written, read]: [u64; 2],
        counters: &mut Counters,
    ) {
        let read = TALLY_BYTES + read;
        for (own, bytes, mode) in
            [(&mut self.upload, written, MapMode::Write), (&mut self.download, read, MapMode::Read)]
        {
            if own.size() < bytes {
                *own = buffer(device, bytes, mode);
                counters.objects += 1;
            }
        }
    }

    pub(super) fn record_writes(
        &self,
        job: Job,
        buffers: &HashMap<BufferId, wgpu::Buffer>,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<(), Error> {
        let (mut staged, mut at) = (self.upload.get_mapped_range_mut(..)?, 0);
        for &(buffer, offset, words) in job.writes {
            let bytes: &[u8] = cast_slice(words);
            staged.slice(at..at + bytes.len()).copy_from_slice(bytes);
            let (to, size) = (&buffers[&buffer], bytes.len() as u64);
            encoder.copy_buffer_to_buffer(&self.upload, at as u64, to, 4 * offset as u64, size);
            at += bytes.len();
        }
        drop(staged);
        self.upload.unmap();
        Ok(())
    }

    pub(super) fn record_reads(
        &self,
        job: Job,
        buffers: &HashMap<BufferId, wgpu::Buffer>,
        tally: &wgpu::Buffer,
        encoder: &mut wgpu::CommandEncoder,
    ) {
        encoder.copy_buffer_to_buffer(tally, 0, &self.download, 0, TALLY_BYTES);
        let mut at = TALLY_BYTES;
        for &(_, buffer, words) in job.reads {
            let bytes = 4 * words as u64;
            encoder.copy_buffer_to_buffer(&buffers[&buffer], 0, &self.download, at, bytes);
            at += bytes;
        }
    }

    /// Asks for both buffers back, once what was recorded has been submitted.
    pub(super) fn lend(self, job: Job, expected_tally: u32) -> Lent {
        let map = |(buffer, mode): (&wgpu::Buffer, _)| {
            let (sender, receiver) = oneshot::channel();
            buffer.map_async(mode, .., |result| _ = sender.send(result));
            receiver
        };
        let mappings = [(&self.upload, MapMode::Write), (&self.download, MapMode::Read)].map(map);
        Lent {
            staging: self,
            mappings,
            reads: job.reads.iter().map(|&(.., words)| words).collect(),
            expected_tally,
        }
    }
}

impl Lent {
    /// Natively, the job's submission must have been polled to its end.
    pub(super) async fn take_back(self) -> Result<(Staging, Reads), Error> {
        for mapping in self.mappings {
            mapping.await??;
        }
        let mapped = self.staging.download.get_mapped_range(..)?;
        let (tally, mut unread) = mapped.split_at(TALLY_BYTES as usize);
        if tally != self.expected_tally.to_le_bytes() {
            return Err(super::tally::DROPPED.into());
        }
        let take = |words: usize| unread.split_off(..4 * words).map(pod_collect_to_vec);
        let reads = self.reads.into_iter().filter_map(take).collect();
        drop(mapped);
        self.staging.download.unmap();
        Ok((self.staging, reads))
    }
}
