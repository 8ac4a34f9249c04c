//! Passes jobs and experts on to a device, within a fixed amount of its staging memory.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use laguna_compiler::format::Format;
use laguna_compiler::plan::{BufferId, Hosted, Plan};
use rayon::prelude::*;

use crate::{Deadline, Device, DeviceError, Job, PlanId, Reads, Ticket};

/// The host fills one job's staging while the card empties another's.
const JOBS_IN_FLIGHT: usize = 3;
const JOB_BYTES: u64 = 32 << 20;

pub(super) struct Feed {
    pub device: Box<dyn Device>,
    /// It has no launches.
    pub idle: PlanId,
    in_flight: VecDeque<Ticket>,
}

impl Feed {
    pub(super) fn new(device: Box<dyn Device>) -> Self {
        Self { device, idle: PlanId(0), in_flight: VecDeque::new() }
    }

    /// Also makes the device take all the staging that it will need, so that no request can fail
    /// for lack of it. No layer's experts take more than `layer_bytes`.
    pub(super) async fn allocate(
        &mut self,
        buffers: &[BTreeMap<BufferId, u64>],
        layer_bytes: u64,
    ) -> Result<(), DeviceError> {
        self.device.allocate(buffers).await?;
        self.idle = self.device.prepare(&Plan::of(Vec::new())).await?;
        let deadline = &Deadline::usual();
        for (card, buffers) in buffers.iter().enumerate() {
            let banks = buffers.iter().filter(|(id, _)| matches!(id, BufferId::Slots(_)));
            let Some((&bank, &bytes)) = banks.max_by_key(|(_, bytes)| **bytes) else { continue };
            let is_input = |id: &BufferId| {
                matches!(id, BufferId::Step | BufferId::PageTable(_) | BufferId::Places(_))
            };
            let inputs =
                buffers.iter().filter(|(id, _)| is_input(id)).map(|(&id, &bytes)| (id, bytes));
            let sizes = inputs.chain([(bank, bytes.min(layer_bytes).min(JOB_BYTES))]);
            let zeros: Vec<_> =
                sizes.map(|(id, bytes)| (id, vec![0; bytes as usize / 4])).collect();
            let writes: Vec<_> = zeros.iter().map(|(id, words)| (*id, 0, &words[..])).collect();
            // A step reads less than it writes.
            let reads = [(card, BufferId::Step, buffers[&BufferId::Step] as usize / 4)];
            for _ in 0..JOBS_IN_FLIGHT {
                self.send(Job { reads: &reads, ..self.writing(&writes) }, deadline).await?;
            }
            self.drain(deadline).await?;
        }
        Ok(())
    }

    pub(super) fn writing<'a>(&self, writes: &'a [(BufferId, usize, &'a [u32])]) -> Job<'a> {
        Job { writes, plan: self.idle, context: 1, reads: &[] }
    }

    pub(super) async fn send(
        &mut self,
        job: Job<'_>,
        deadline: &Deadline,
    ) -> Result<(), DeviceError> {
        if self.in_flight.len() == JOBS_IN_FLIGHT
            && let Some(oldest) = self.in_flight.pop_front()
        {
            self.device.wait(oldest, deadline).await?;
        }
        self.in_flight.push_back(self.device.submit(job)?);
        Ok(())
    }

    /// Gives the reads of the last job.
    pub(super) async fn drain(&mut self, deadline: &Deadline) -> Result<Reads, DeviceError> {
        let mut reads = Reads::new();
        while let Some(ticket) = self.in_flight.pop_front() {
            reads = self.device.wait(ticket, deadline).await?;
        }
        Ok(reads)
    }

    /// `copies` are experts and their slots, and `experts` is the layer's buffer.
    pub(super) async fn copy(
        &mut self,
        (layer, experts): (&Hosted, &[u32]),
        copies: &[(u32, u32)],
        deadline: &Deadline,
    ) -> Result<(), DeviceError> {
        let [words, slot_words] =
            [layer.expert_bytes, layer.bank.slot_bytes].map(|it| it as usize / 4);
        for batch in copies.chunks((JOB_BYTES / layer.expert_bytes).max(1) as usize) {
            let of_slot = |&(expert, _): &(u32, u32)| {
                bundled(layer, &experts[expert as usize * words..][..words])
            };
            let contents: Vec<_> = batch.iter().map(of_slot).collect();
            let places = batch.iter().map(|&(_, slot)| slot as usize * slot_words);
            let writes: Vec<_> = places
                .zip(&contents)
                .map(|(at, words)| (layer.bank.buffer, at, &words[..]))
                .collect();
            self.send(self.writing(&writes), deadline).await?;
        }
        Ok(())
    }
}

/// An expert in the order that a card reads.
fn bundled<'a>(layer: &Hosted, expert: &'a [u32]) -> Cow<'a, [u32]> {
    let mut converted = Cow::Borrowed(expert);
    for matrix in layer.matrices.iter().filter(|matrix| matrix.is_rebundled) {
        let Format::Quantised(format) = matrix.format else { continue };
        let layout = matrix.format.row_layout(matrix.columns);
        let [start, bundle, all] =
            [matrix.offset, layout.matrix_bytes(1), layout.matrix_bytes(matrix.rows)]
                .map(|bytes| bytes as usize / 4);
        let bundles = converted.to_mut()[start..][..all].par_chunks_mut(bundle);
        bundles
            .zip(expert[start..].par_chunks(bundle))
            .for_each(|(to, from)| format.rebundle(matrix.columns, from, to));
    }
    converted
}
