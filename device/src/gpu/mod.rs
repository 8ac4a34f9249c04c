//! The wgpu device.

mod adapter;
mod pipelines;
#[cfg(feature = "native")]
pub mod tuning;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use adapter::{Adapter, Kind, adapters};
use bytemuck::cast_slice;
use futures_channel::oneshot;
use laguna_compiler::plan::{BufferId, Plan};
use pipelines::{Bound, Pipelines};
use wgpu::{BufferUsages, MapMode};

use super::{Counters, Description, Device, DeviceError, Job, Pending, PlanId};
use laguna_compiler::human_bytes;

/// While loading, the driver may hold this much in staging buffers before it must finish with them.
const LOAD_STAGING_BYTES: u64 = 32 << 20;
/// The card starts on the first launches while the host records the rest.
const LAUNCHES_PER_SUBMISSION: usize = 64;

pub struct Gpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    description: Description,
    /// The first error that wgpu reported. After it, nothing that the device computes is trusted.
    fault: Arc<OnceLock<String>>,
    pipelines: Pipelines,
    buffers: HashMap<BufferId, wgpu::Buffer>,
    plans: Vec<(Plan, Vec<Bound>)>,
    /// A step's input and output pass through these two, as `Queue::write_buffer` would allocate.
    /// Between steps the first is mapped and the second is not.
    upload: wgpu::Buffer,
    download: wgpu::Buffer,
    unflushed_bytes: u64,
    counters: Counters,
}

type Mapping = oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>;

fn staging(device: &wgpu::Device, size: u64, mode: MapMode) -> wgpu::Buffer {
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

impl Gpu {
    fn new(device: wgpu::Device, queue: wgpu::Queue, description: Description) -> Self {
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&fault), Arc::clone(&fault));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error.get_or_init(|| error.to_string());
        }));
        device.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| format!("the device was lost: {message}"));
        });
        Self {
            pipelines: Pipelines::new(description.target.tiling),
            upload: staging(&device, 16, MapMode::Write),
            download: staging(&device, 16, MapMode::Read),
            buffers: HashMap::new(),
            plans: Vec::new(),
            unflushed_bytes: 0,
            counters: Counters::default(),
            device,
            queue,
            description,
            fault,
        }
    }

    /// Plans that are prepared from now on have these tiles.
    #[cfg(feature = "native")]
    fn retile(&mut self, tiling: laguna_compiler::Tiling) {
        (self.description.target.tiling, self.pipelines) = (tiling, Pipelines::new(tiling));
    }

    /// An error for `problem`, or for the fault that came before it.
    fn error(&self, problem: impl ToString) -> DeviceError {
        DeviceError::new(format!(
            "{}: {}",
            self.description.name,
            self.fault.get_or_init(|| problem.to_string())
        ))
    }

    fn healthy(&self) -> Result<(), DeviceError> {
        self.fault.get().map_or(Ok(()), |fault| Err(self.error(fault)))
    }

    /// Natively, blocks until all submitted work is done. A browser does not block.
    fn wait(&mut self) -> Result<(), DeviceError> {
        (self.counters.waits, self.unflushed_bytes) = (self.counters.waits + 1, 0);
        self.device.poll(wgpu::PollType::wait_indefinitely()).map_err(|error| self.error(error))?;
        self.healthy()
    }

    fn reserve_staging(&mut self, upload_bytes: u64, download_bytes: u64) {
        for (buffer, bytes, mode) in [
            (&mut self.upload, upload_bytes, MapMode::Write),
            (&mut self.download, download_bytes, MapMode::Read),
        ] {
            if buffer.size() < bytes {
                *buffer = staging(&self.device, bytes, mode);
                self.counters.objects += 1;
            }
        }
    }

    fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&wgpu::CommandEncoderDescriptor::default())
    }

    /// Submits the job with these batches of its plan's launches, and asks for the staging buffers
    /// back. Its reads land one after another in `self.download`.
    fn start(&mut self, job: Job, batches: &[Vec<usize>]) -> Result<[Mapping; 2], DeviceError> {
        self.healthy()?;
        let written = job.writes.iter().map(|(_, _, words)| 4 * words.len() as u64).sum();
        self.reserve_staging(written, job.reads.iter().map(|&(.., words)| 4 * words as u64).sum());

        let mut encoder = self.encoder();
        let mut staged = self.upload.get_mapped_range_mut(..).map_err(|error| self.error(error))?;
        let mut at = 0;
        for &(buffer, offset, words) in job.writes {
            let bytes: &[u8] = cast_slice(words);
            staged.slice(at..at + bytes.len()).copy_from_slice(bytes);
            encoder.copy_buffer_to_buffer(
                &self.upload,
                at as u64,
                &self.buffers[&buffer],
                4 * offset as u64,
                bytes.len() as u64,
            );
            at += bytes.len();
        }
        drop(staged);
        self.upload.unmap();

        let (_, launches) = &self.plans[job.plan.0];
        for (index, batch) in
            batches.iter().flat_map(|batch| batch.chunks(LAUNCHES_PER_SUBMISSION)).enumerate()
        {
            if index > 0 {
                self.queue.submit([std::mem::replace(&mut encoder, self.encoder()).finish()]);
            }
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
            for Bound { pipeline, bind_group, workgroups: [x, y, z] } in
                batch.iter().map(|&launch| &launches[launch])
            {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bind_group, &[]);
                pass.dispatch_workgroups(*x, *y, *z);
            }
        }

        let mut at = 0;
        for &(_, buffer, words) in job.reads {
            encoder.copy_buffer_to_buffer(
                &self.buffers[&buffer],
                0,
                &self.download,
                at,
                4 * words as u64,
            );
            at += 4 * words as u64;
        }
        self.queue.submit([encoder.finish()]);
        Ok([(&self.upload, MapMode::Write), (&self.download, MapMode::Read)].map(
            |(buffer, mode)| {
                let (sender, receiver) = oneshot::channel();
                buffer.map_async(mode, .., |result| _ = sender.send(result));
                receiver
            },
        ))
    }

    async fn finish(
        &mut self,
        job: Job<'_>,
        mappings: [Mapping; 2],
    ) -> Result<Vec<Vec<u32>>, DeviceError> {
        self.wait()?;
        for mapping in mappings {
            mapping.await.map_err(|error| self.error(error))?.map_err(|error| self.error(error))?;
        }
        let mapped = self.download.get_mapped_range(..).map_err(|error| self.error(error))?;
        let mut unread: &[u8] = &mapped;
        let mut take =
            |words: usize| unread.split_off(..4 * words).map(bytemuck::pod_collect_to_vec);
        let reads = job.reads.iter().filter_map(|&(.., words)| take(words)).collect();
        drop(mapped);
        self.download.unmap();
        Ok(reads)
    }

    /// The time from submitting these launches to their end.
    async fn round_trip(
        &mut self,
        job: Job<'_>,
        launches: Vec<usize>,
    ) -> Result<Duration, DeviceError> {
        let started = Instant::now();
        let mappings = self.start(job, &[launches])?;
        self.finish(job, mappings).await.map(|_| started.elapsed())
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
            self.buffers.drain().for_each(|(_, buffer)| buffer.destroy());
            self.wait()?;

            let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
            let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            for (&id, &size) in buffers {
                let descriptor =
                    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
                self.buffers.insert(id, self.device.create_buffer(&descriptor));
            }
            self.counters.objects += buffers.len() as u64;
            // A step writes at most these, and reads less than it writes.
            let bytes = |wanted: fn(&BufferId) -> bool| {
                buffers.iter().filter(|(id, _)| wanted(id)).map(|(_, bytes)| bytes).sum()
            };
            let step_bytes: u64 = bytes(|id| *id == BufferId::Step);
            self.reserve_staging(
                step_bytes + bytes(|id| matches!(id, BufferId::PageTable(_))),
                step_bytes,
            );
            if scope.pop().await.is_some() {
                self.buffers.clear();
                return Err(DeviceError::new(format!(
                    "the model does not fit on {}: it needs {}; free some memory, lower \
                     --max-model-len, or use a quantised checkpoint",
                    self.description.name,
                    human_bytes(buffers.values().sum()),
                )));
            }
            self.healthy()
        })
    }

    fn write(
        &mut self,
        _: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.queue.write_buffer(&self.buffers[&buffer], offset, bytes);
        self.counters.objects += 1;
        self.unflushed_bytes += bytes.len() as u64;
        if self.unflushed_bytes >= LOAD_STAGING_BYTES {
            self.queue.submit([]);
            self.wait()?;
        }
        self.healthy()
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
        let between = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        });
        let (buffer, mut encoder) = (&self.buffers[&buffer], self.encoder());
        for done in (0..bytes).step_by(size as usize) {
            let piece = size.min(bytes - done);
            encoder.copy_buffer_to_buffer(buffer, from + done, &between, 0, piece);
            encoder.copy_buffer_to_buffer(&between, 0, buffer, to + done, piece);
        }
        self.queue.submit([encoder.finish()]);
        self.counters.objects += 1;
        self.wait()
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        Box::pin(async move {
            let scope = self.device.push_error_scope(wgpu::ErrorFilter::Validation);
            let kernels = plan.launches.iter().map(|launch| &launch.kernel);
            let bound = kernels.map(|kernel| {
                self.pipelines.bind(&self.device, kernel, &self.buffers, &mut self.counters)
            });
            self.plans.push((plan.clone(), bound.collect()));
            if let Some(error) = scope.pop().await {
                return Err(self.error(error));
            }
            self.healthy()?;
            #[cfg(feature = "native")]
            self.pipelines.save();
            Ok(PlanId(self.plans.len() - 1))
        })
    }

    fn run<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Vec<u32>>> {
        // Submitted before the future is polled, so that the cards of a rig work at the same time.
        let started = self.start(job, &self.plans[job.plan.0].0.submissions(job.context));
        Box::pin(async move { self.finish(job, started?).await })
    }

    /// By the host's clock, less the time of a submission with no launch.
    fn time<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Duration>> {
        Box::pin(async move {
            self.round_trip(job, Vec::new()).await?;
            let job = Job { writes: &[], ..job };
            let overhead = self.round_trip(job, Vec::new()).await?;
            let (plan, _) = &self.plans[job.plan.0];
            let mut times = vec![Duration::ZERO; plan.launches.len()];
            for launch in plan.submissions(job.context).concat() {
                times[launch] = self.round_trip(job, vec![launch]).await?.saturating_sub(overhead);
            }
            Ok(times)
        })
    }

    /// `copy` goes through a third buffer, and so would show half the bandwidth.
    fn time_copies(&mut self, bytes: u64, times: u32) -> Pending<'_, Duration> {
        Box::pin(async move {
            let [a, b] = [0, 1].map(BufferId::Scratch);
            self.allocate(&[BTreeMap::from([(a, bytes), (b, bytes)])]).await?;
            let mut copies = |count| {
                let (started, mut encoder) = (Instant::now(), self.encoder());
                (0..count).for_each(|_| {
                    encoder.copy_buffer_to_buffer(&self.buffers[&a], 0, &self.buffers[&b], 0, bytes)
                });
                self.queue.submit([encoder.finish()]);
                self.wait().map(|()| started.elapsed())
            };
            copies(1).and_then(|_| copies(times))
        })
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
