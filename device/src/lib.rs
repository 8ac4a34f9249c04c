//! Devices: things that run a [`Plan`].
//!
//! This crate is internal to laguna-rt: its items are public for the sibling crates only.

pub mod check;
pub mod cpu;
mod deadline;
mod description;
#[cfg(feature = "native")]
pub mod disk_cache;
pub mod experts;
pub mod gpu;
pub mod porter;
mod random;
mod rig;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::Duration;

pub use deadline::Deadline;
pub use description::{Description, Memory, names};
use laguna_compiler::Layout;
use laguna_compiler::plan::{BufferId, Plan};
use porter::Porter;
pub use random::random_row;
pub use rig::Rig;
use web_time::Instant;

/// A device could not be opened, ran out of memory or was lost. Its engine cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(String);

impl DeviceError {
    #[doc(hidden)]
    pub fn new(message: String) -> Self {
        Self(message)
    }

    #[doc(hidden)]
    pub fn overdue(card: &str) -> Self {
        Self(format!("{card} has not finished its work by the deadline"))
    }
}

/// Work that a browser must wait for. Natively it is done when first polled.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T, DeviceError>> + 'a>>;

/// Names a prepared plan until the device's buffers are next allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlanId(pub usize);

/// One step: writes, then a plan, then reads.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    /// Each is a buffer, an offset in words, and the words. They go to every card that has it.
    pub writes: &'a [(BufferId, usize, &'a [u32])],
    pub plan: PlanId,
    /// Positions of the step's longest sequence; see [`Plan::launches_at`].
    pub context: u32,
    /// Each is a card, its buffer, and how many of its first words to read.
    pub reads: &'a [(usize, BufferId, usize)],
}

impl Job<'_> {
    fn owned_writes(&self) -> Vec<(BufferId, usize, Vec<u32>)> {
        self.writes
            .iter()
            .map(|&(buffer, offset, words)| (buffer, offset, words.to_vec()))
            .collect()
    }
}

/// The words of each of a job's reads.
pub type Reads = Vec<Vec<u32>>;

/// A job in flight, by its number on the device that took it.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "the job keeps its staging memory until it is waited for"]
pub struct Ticket(pub u64);

/// What a device has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Times that the host has waited for the device.
    pub waits: u64,
    /// Buffers (a driver's staging buffers too), bind groups and pipelines created.
    pub objects: u64,
}

/// One card, or several that run a plan together.
///
/// Jobs take effect in the order in which they were submitted. [`Self::allocate`], [`Self::write`],
/// [`Self::copy`] and the timing methods are for a device whose tickets have all been waited for.
/// After an error, a device may refuse all further work.
pub trait Device {
    fn cards(&self) -> &[Description];

    /// Chooses how the cards of a layout exchange values. It may replace the device's buffers.
    fn connect(&mut self, _layout: &Layout) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Replaces all buffers with zeroed ones of these sizes in bytes, and forgets all plans. There
    /// is a map for each card.
    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()>;

    /// For loading. `offset` and the length are multiples of 4.
    fn write(
        &mut self,
        card: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError>;

    /// Between writes. In a browser they cannot block, and a whole model would pile up in memory.
    fn catch_up(&mut self) -> Pending<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// Copies within a buffer, between ranges that do not overlap. It may return before it is done.
    fn copy(
        &mut self,
        card: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<(), DeviceError>;

    /// One for the buffers of the cache, until they are next allocated, that takes so many bytes at a time.
    fn porter(&mut self, _bytes: usize) -> Result<Box<dyn Porter>, DeviceError> {
        Err(DeviceError::new(format!("{} cannot copy beside its steps", names(self.cards()))))
    }

    /// Does once all that running `plan` needs.
    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId>;

    /// Takes a copy of the job, and returns without waiting for it or for any job before it.
    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError>;

    /// Gives the job's reads, or an error if it has not ended by `deadline`. A browser offers no
    /// wait with a deadline; there, its own watchdog ends a job that hangs.
    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads>;

    /// Submits a small job and waits for it.
    fn complete(&mut self, job: Job) -> Pending<'_, Reads> {
        let ticket = self.submit(job);
        Box::pin(async move { self.wait(ticket?, &Deadline::usual()).await })
    }

    /// How many jobs its cards can work on at the same time, as the stages of a pipeline.
    fn jobs_at_once(&self) -> usize {
        1
    }

    /// Runs the job for a benchmark, and gives the time of each launch of its plan.
    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>>;

    /// Copies between two buffers of `bytes` on the first card, `times` times, and waits. It
    /// replaces the device's buffers, and gives the time of the copies alone.
    fn time_copies(&mut self, bytes: u64, times: u32) -> Pending<'_, Duration> {
        Box::pin(async move {
            let (buffer, mut buffers) =
                (BufferId::Scratch(0), vec![BTreeMap::new(); self.cards().len()]);
            buffers[0].insert(buffer, 2 * bytes);
            self.allocate(&buffers).await?;
            let plan = self.prepare(&Plan::of(Vec::new())).await?;
            let wait = Job { writes: &[], plan, context: 1, reads: &[(0, buffer, 1)] };
            // Memory that was never written may not be there yet.
            self.copy(0, buffer, bytes, 0, bytes)?;
            self.copy(0, buffer, 0, bytes, bytes)?;
            self.complete(wait).await?;
            let started = Instant::now();
            (0..times).try_for_each(|_| self.copy(0, buffer, 0, bytes, bytes))?;
            self.complete(wait).await.map(|_| started.elapsed())
        })
    }

    fn counters(&self) -> Counters;
}
