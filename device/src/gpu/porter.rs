//! wgpu's porter. There is one queue, so its copies take their turn among a step's submissions.

use std::collections::BTreeMap;
use std::sync::mpsc;

use laguna_compiler::Place;
use laguna_compiler::plan::BufferId;
use wgpu::{BufferUsages, CommandEncoder, MapMode};

use super::handle::Handle;
use super::tally::{self, Tally};
use crate::porter::{Porter, runs, unstage};
use crate::{Deadline, DeviceError};

/// Between calls, `upload` is mapped and `download` is not.
pub(super) struct GpuPorter {
    handle: Handle,
    buffers: BTreeMap<BufferId, wgpu::Buffer>,
    upload: wgpu::Buffer,
    /// The tally comes last.
    download: wgpu::Buffer,
    tally: Tally,
}

impl GpuPorter {
    pub(super) fn new(
        handle: Handle,
        buffers: BTreeMap<BufferId, wgpu::Buffer>,
        bytes: usize,
    ) -> Result<Self, DeviceError> {
        let device = &handle.device;
        let scope = device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = |usage: BufferUsages| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: bytes.next_multiple_of(8) as u64 + 8,
                usage,
                mapped_at_creation: usage.contains(BufferUsages::MAP_WRITE),
            })
        };
        let upload = buffer(BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC);
        let download = buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        if pollster::block_on(scope.pop()).is_some() {
            return Err(DeviceError::new("the driver has no memory for staging".into()));
        }
        Ok(Self { tally: Tally::new(device), handle, buffers, upload, download })
    }

    /// Submits the copies that `record` makes, and gives `read` what they left in `download`.
    fn carry(
        &mut self,
        record: impl FnOnce(&Self, &mut CommandEncoder),
        read: impl FnOnce(&[u8]),
    ) -> Result<(), DeviceError> {
        self.handle.healthy()?;
        self.upload.unmap();
        let mut encoder = self.handle.encoder();
        record(self, &mut encoder);
        self.tally.mark_copies(&mut encoder);
        self.tally.pass(&mut encoder, |_| {});
        let Self { handle, upload, download, tally, .. } = self;
        let tally_at = download.size() - 8;
        encoder.copy_buffer_to_buffer(&tally.buffer, 0, download, tally_at, 4);
        let submission = handle.queue.submit([encoder.finish()]);

        let (sender, mappings) = mpsc::channel();
        for (buffer, mode) in [(&*upload, MapMode::Write), (&*download, MapMode::Read)] {
            let sender = sender.clone();
            buffer.map_async(mode, .., move |result| _ = sender.send(result));
        }
        drop(sender);
        handle.wait(Some(submission), &Deadline::usual())?;
        // The engine's thread may be the one that is calling back.
        mappings.iter().try_for_each(|mapped| mapped.map_err(|error| handle.error(error)))?;
        let mapped = download.get_mapped_range(..).map_err(|error| handle.error(error))?;
        if mapped[tally_at as usize..][..4] != tally.expected.to_le_bytes() {
            return Err(handle.error(tally::DROPPED));
        }
        read(&mapped);
        drop(mapped);
        download.unmap();
        Ok(())
    }
}

impl Porter for GpuPorter {
    fn download(&mut self, pieces: &mut [(Place, &mut [u8])]) -> Result<(), DeviceError> {
        let runs = runs(pieces);
        let record = |Self { buffers, download, .. }: &Self, encoder: &mut CommandEncoder| {
            for (Place { buffer, offset, .. }, at) in runs {
                let (to, size) = (at.start as u64, at.len() as u64);
                encoder.copy_buffer_to_buffer(&buffers[&buffer], offset, download, to, size);
            }
        };
        self.carry(record, |staged| unstage(staged, pieces))
    }

    fn upload(&mut self, pieces: &[(Place, &[u8])]) -> Result<(), DeviceError> {
        let staging = self.upload.get_mapped_range_mut(..);
        let (mut staging, mut at) = (staging.map_err(|error| self.handle.error(error))?, 0);
        for (_, bytes) in pieces {
            staging.slice(at..at + bytes.len()).copy_from_slice(bytes);
            at += bytes.len();
        }
        drop(staging);
        let record = |Self { buffers, upload, .. }: &Self, encoder: &mut CommandEncoder| {
            for (Place { buffer, offset, .. }, at) in runs(pieces) {
                let (from, size) = (at.start as u64, at.len() as u64);
                encoder.copy_buffer_to_buffer(upload, from, &buffers[&buffer], offset, size);
            }
        };
        self.carry(record, |_| {})
    }
}
