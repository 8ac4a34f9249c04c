//! Devices: things that run a [`Plan`].
//!
//! This crate is internal to laguna-rt: its items are public for the sibling crates only.

pub mod check;
pub mod cpu;
#[cfg(feature = "native")]
pub mod disk_cache;
pub mod gpu;
mod random;
mod rig;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::{Duration, Instant};

use laguna_compiler::Target;
use laguna_compiler::plan::{BufferId, Plan};
pub use random::random_row;
pub use rig::Rig;

/// A device could not be opened, ran out of memory or was lost. Its engine cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(String);

impl DeviceError {
    #[doc(hidden)]
    pub fn new(message: String) -> Self {
        Self(message)
    }
}

/// Work that a browser must wait for. Natively it is done when first polled.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T, DeviceError>> + 'a>>;

/// One card of a device.
#[derive(Clone, Debug)]
pub struct Description {
    pub name: String,
    pub target: Target,
    pub memory: Memory,
}

/// The cards' names, with those that repeat counted.
pub fn names(cards: &[Description]) -> String {
    let runs = cards.chunk_by(|a, b| a.name == b.name);
    let name = |run: &[Description]| match run.len() {
        1 => run[0].name.clone(),
        count => format!("{count} x {}", run[0].name),
    };
    runs.map(name).collect::<Vec<_>>().join(" + ")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The card's own. Where the driver does not tell what is free, all of it is taken to be.
    Dedicated {
        total: u64,
        free: u64,
    },
    /// The host's, as far as it is free.
    Host(u64),
    Unknown,
}

impl Memory {
    #[cfg(feature = "native")]
    fn of_host() -> Self {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // A container's page cache counts as used, though it can be had; so take its whole limit.
        let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        match system.available_memory().min(container) {
            0 => Self::Unknown,
            bytes => Self::Host(bytes),
        }
    }

    #[cfg(not(feature = "native"))]
    fn of_host() -> Self {
        Self::Unknown
    }

    /// What a model may take of it. `share` leaves the rest to other programs.
    pub fn usable(self, share: f64) -> Option<u64> {
        match self {
            Self::Dedicated { total, free } => {
                let for_driver = DRIVER_BYTES.min(total / 16);
                Some(((total as f64 * share) as u64).min(free).saturating_sub(for_driver))
            }
            Self::Host(bytes) => Some((bytes as f64 * share) as u64),
            Self::Unknown => None,
        }
    }

    /// The part of one of `sharers` cards that are the same memory.
    pub fn divided(self, sharers: u64) -> Self {
        match self {
            Self::Dedicated { total, free } => {
                Self::Dedicated { total: total / sharers, free: free / sharers }
            }
            Self::Host(bytes) => Self::Host(bytes / sharers),
            Self::Unknown => Self::Unknown,
        }
    }
}

/// What a driver needs on a card for itself: its context, compiled kernels and graphs.
const DRIVER_BYTES: u64 = 512 << 20;

/// Names a prepared plan until the device's buffers are next allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlanId(pub usize);

/// One step: writes, then a plan, then reads.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    /// Each is a buffer, an offset in words, and the words. They go to every card.
    pub writes: &'a [(BufferId, usize, &'a [u32])],
    pub plan: PlanId,
    /// Positions of the step's longest sequence; see [`Plan::submissions`].
    pub context: u32,
    /// Each is a card, its buffer, and how many of its first words to read.
    pub reads: &'a [(usize, BufferId, usize)],
}

/// What a device has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Times that the host has waited for the device.
    pub waits: u64,
    /// Buffers (a driver's staging buffers too), bind groups and pipelines created.
    pub objects: u64,
}

/// One card, or several that run a plan together.
pub trait Device {
    fn cards(&self) -> &[Description];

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

    /// Copies within a buffer, between ranges that do not overlap. It may return before it is done.
    fn copy(
        &mut self,
        card: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<(), DeviceError>;

    /// Does once all that running `plan` needs.
    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId>;

    /// Starts the job, and gives the words of each of its reads. One with no reads may return
    /// before it is done, which lets prefill chunks overlap across the stages of a pipeline.
    fn run<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Vec<u32>>>;

    /// Runs the job for a benchmark, and gives the time of each launch of its plan.
    fn time<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Duration>>;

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
            self.run(wait).await?;
            let started = Instant::now();
            (0..times).try_for_each(|_| self.copy(0, buffer, 0, bytes, bytes))?;
            self.run(wait).await.map(|_| started.elapsed())
        })
    }

    fn counters(&self) -> Counters;
}
