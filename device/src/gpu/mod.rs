//! The wgpu device.

mod adapter;
mod capabilities;
mod handle;
mod memory;
mod panics;
mod pipelines;
#[cfg(feature = "native")]
mod porter;
mod staging;
mod tally;
mod timing;
#[cfg(feature = "native")]
pub mod tuning;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

pub use adapter::{Adapter, adapters};
pub use capabilities::{Kind, desktop, webgpu};
use handle::Handle;
use laguna_compiler::human_bytes;
use laguna_compiler::plan::{BufferId, Plan};
use laguna_shaders::Tiling;
use pipelines::{Bound, Pipelines};
use staging::{Lent, Staging};
use tally::Tally;
use web_time::Instant;
use wgpu::{BufferUsages, SubmissionIndex};

use crate::{
    Counters, Deadline, Description, Device, DeviceError, Job, Pending, PlanId, Reads, Ticket,
};

/// While loading, the driver may hold this much in staging buffers before it must finish with them.
const LOAD_STAGING_BYTES: u64 = 32 << 20;
/// The card starts on the first launches while the host records the rest.
const LAUNCHES_PER_SUBMISSION: usize = 64;

pub struct Gpu {
    handle: Handle,
    description: Description,
    pipelines: Pipelines,
    tally: Tally,
    buffers: HashMap<BufferId, wgpu::Buffer>,
    plans: Vec<(Plan, Vec<Vec<Bound>>)>,
    /// What no job is using. There is more of it whenever more jobs are in flight.
    staging: Vec<Staging>,
    /// By ticket, with each job's last submission.
    in_flight: BTreeMap<u64, (SubmissionIndex, Lent)>,
    submitted: u64,
    /// Given to the queue since its last submission.
    unflushed_bytes: u64,
    counters: Counters,
}

impl Gpu {
    fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        description: Description,
        tiling: Tiling,
    ) -> Self {
        Self {
            pipelines: Pipelines::new(tiling),
            tally: Tally::new(&device),
            staging: Vec::new(),
            in_flight: BTreeMap::new(),
            submitted: 0,
            buffers: HashMap::new(),
            plans: Vec::new(),
            unflushed_bytes: 0,
            counters: Counters::default(),
            handle: Handle::new(device, queue, description.name.clone()),
            description,
        }
    }

    /// Plans that are prepared from now on have these tiles.
    #[cfg(feature = "native")]
    fn retile(&mut self, tiling: Tiling) {
        self.description.capabilities = tiling.applied_to(self.description.capabilities);
        (self.description.tiling, self.pipelines) = (Some(tiling), Pipelines::new(tiling));
    }

    fn poll(
        &mut self,
        submission_index: Option<SubmissionIndex>,
        deadline: &Deadline,
    ) -> Result<(), DeviceError> {
        self.counters.waits += 1;
        self.handle.wait(submission_index, deadline)
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.poll(None, &Deadline::usual())
    }

    /// The encoder must have a pass of the tally's.
    fn send(&mut self, encoder: wgpu::CommandEncoder) -> SubmissionIndex {
        if std::mem::take(&mut self.unflushed_bytes) > 0 {
            self.tally.mark_writes(&self.handle.queue);
        }
        self.handle.queue.submit([encoder.finish()])
    }

    /// Submits the queue's writes and the encoder's copies, and waits for them.
    fn flush(&mut self, mut encoder: wgpu::CommandEncoder) -> Result<(), DeviceError> {
        self.tally.mark_copies(&mut encoder);
        self.tally.pass(&mut encoder, |_| {});
        self.send(encoder);
        self.drain()
    }

    /// With room to write and to read so many bytes.
    fn take_staging(&mut self, bytes: [u64; 2]) -> Staging {
        let mut staging = self.staging.pop().unwrap_or_else(|| Staging::new(&self.handle.device));
        staging.reserve(&self.handle.device, bytes, &mut self.counters);
        staging
    }

    /// Submits the job with these batches of its plan's launches.
    fn start(&mut self, job: Job, batches: &[Vec<usize>]) -> Result<Ticket, DeviceError> {
        self.handle.healthy()?;
        let written = job.writes.iter().map(|(_, _, words)| 4 * words.len() as u64).sum();
        let read = job.reads.iter().map(|&(.., words)| 4 * words as u64).sum();
        let (staging, mut encoder) = (self.take_staging([written, read]), self.handle.encoder());
        staging
            .record_writes(job, &self.buffers, &mut encoder)
            .map_err(|error| self.handle.error(error))?;

        self.tally.mark_copies(&mut encoder);

        let mut passes = batches.iter().flat_map(|batch| batch.chunks(LAUNCHES_PER_SUBMISSION));
        // A job with no launch is counted too.
        let first = passes.next().unwrap_or_default();
        for (index, batch) in [first].into_iter().chain(passes).enumerate() {
            if index > 0 {
                let next = self.handle.encoder();
                self.send(std::mem::replace(&mut encoder, next));
            }
            let (_, launches) = &self.plans[job.plan.0];
            self.tally.pass(&mut encoder, |pass| {
                batch.iter().flat_map(|&launch| &launches[launch]).for_each(|it| it.record(pass));
            });
        }

        staging.record_reads(job, &self.buffers, &self.tally.buffer, &mut encoder);
        let submission = self.send(encoder);
        self.submitted += 1;
        self.in_flight.insert(self.submitted, (submission, staging.lend(job, self.tally.expected)));
        Ok(Ticket(self.submitted))
    }

    /// For a device whose kernels are checked before a model runs on it. Metal would clamp every index.
    pub fn drop_bounds_checks(&mut self) {
        self.pipelines.checks_bounds = false;
    }
}

impl Device for Gpu {
    fn cards(&self) -> &[Description] {
        std::slice::from_ref(&self.description)
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        let buffers = &buffers[0];
        Box::pin(async move {
            self.plans.clear();
            // Writes that still wait would go to buffers that are gone.
            if self.unflushed_bytes > 0 {
                self.flush(self.handle.encoder())?;
            }
            self.buffers.drain().for_each(|(_, buffer)| buffer.destroy());
            self.drain()?;

            let scope = self.handle.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
            let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            for (&id, &size) in buffers {
                let descriptor =
                    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
                self.buffers.insert(id, self.handle.device.create_buffer(&descriptor));
            }
            self.counters.objects += buffers.len() as u64;
            // A step writes at most these, and reads less than it writes.
            let bytes = |wanted: fn(&BufferId) -> bool| {
                buffers.iter().filter(|(id, _)| wanted(id)).map(|(_, bytes)| bytes).sum()
            };
            let step_bytes: u64 = bytes(|id| *id == BufferId::Step);
            let table_bytes: u64 = bytes(|id| matches!(id, BufferId::PageTable(_)));
            let staging = self.take_staging([step_bytes + table_bytes, step_bytes]);
            self.staging.push(staging);
            if scope.pop().await.is_some() {
                self.buffers.clear();
                return Err(DeviceError::new(format!(
                    "the model does not fit on {}: it needs {}; free some memory, lower \
                     --max-model-len, or use a quantised checkpoint",
                    self.description.name,
                    human_bytes(buffers.values().sum()),
                )));
            }
            self.handle.healthy()
        })
    }

    fn write(
        &mut self,
        _: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.handle.queue.write_buffer(&self.buffers[&buffer], offset, bytes);
        self.counters.objects += 1;
        self.unflushed_bytes += bytes.len() as u64;
        if self.unflushed_bytes >= LOAD_STAGING_BYTES {
            self.flush(self.handle.encoder())?;
        }
        self.handle.healthy()
    }

    #[cfg(target_arch = "wasm32")]
    fn catch_up(&mut self) -> Pending<'_, ()> {
        Box::pin(async move {
            if self.unflushed_bytes == 0 {
                let (sender, done) = futures_channel::oneshot::channel();
                self.handle.queue.on_submitted_work_done(move || _ = sender.send(()));
                done.await.map_err(|error| self.handle.error(error))?;
            }
            self.handle.healthy()
        })
    }

    fn copy(
        &mut self,
        _: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<(), DeviceError> {
        // wgpu copies only between different buffers.
        let size = bytes.min(LOAD_STAGING_BYTES);
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let between = self.handle.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        });
        let (buffer, mut encoder) = (&self.buffers[&buffer], self.handle.encoder());
        for done in (0..bytes).step_by(size as usize) {
            let piece = size.min(bytes - done);
            encoder.copy_buffer_to_buffer(buffer, from + done, &between, 0, piece);
            encoder.copy_buffer_to_buffer(&between, 0, buffer, to + done, piece);
        }
        self.counters.objects += 1;
        self.flush(encoder)
    }

    #[cfg(feature = "native")]
    fn porter(&mut self, bytes: usize) -> Result<Box<dyn crate::Porter>, DeviceError> {
        let cache = self.buffers.iter().filter(|(id, _)| matches!(id, BufferId::Cache(_)));
        let cache = cache.map(|(&id, buffer)| (id, buffer.clone())).collect();
        Ok(Box::new(porter::GpuPorter::new(self.handle.clone(), cache, bytes)?))
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        Box::pin(async move {
            let scope = self.handle.device.push_error_scope(wgpu::ErrorFilter::Validation);
            let kernels = plan.launches.iter().map(|launch| &launch.kernel);
            let bound = kernels.map(|kernel| {
                self.pipelines.bind(&self.handle.device, kernel, &self.buffers, &mut self.counters)
            });
            self.plans.push((plan.clone(), bound.collect()));
            if let Some(error) = scope.pop().await {
                return Err(self.handle.error(error));
            }
            self.handle.healthy()?;
            #[cfg(feature = "native")]
            self.pipelines.save();
            Ok(PlanId(self.plans.len() - 1))
        })
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        let limit = self.description.capabilities.longest_submission;
        self.start(job, &self.plans[job.plan.0].0.submissions(job.context, limit))
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        let in_flight = self.in_flight.remove(&ticket.0);
        let (submission, lent) = in_flight.expect("the ticket is this device's");
        Box::pin(async move {
            self.poll(Some(submission), deadline)?;
            let (staging, reads) =
                lent.take_back().await.map_err(|error| self.handle.error(error))?;
            self.staging.push(staging);
            Ok(reads)
        })
    }

    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        Box::pin(self.time_launches(job, deadline))
    }

    /// `copy` goes through a third buffer, and so would show half the bandwidth.
    fn time_copies(&mut self, bytes: u64, times: u32) -> Pending<'_, Duration> {
        Box::pin(async move {
            let [a, b] = [0, 1].map(BufferId::Scratch);
            self.allocate(&[BTreeMap::from([(a, bytes), (b, bytes)])]).await?;
            let mut copies = |count| {
                let (started, mut encoder) = (Instant::now(), self.handle.encoder());
                (0..count).for_each(|_| {
                    encoder.copy_buffer_to_buffer(&self.buffers[&a], 0, &self.buffers[&b], 0, bytes)
                });
                self.flush(encoder).map(|()| started.elapsed())
            };
            copies(1).and_then(|_| copies(times))
        })
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
