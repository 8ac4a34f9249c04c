//! A device whose jobs and copies a test can count, and whose copies it can hold up or fail.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use laguna_compiler::Place;
use laguna_compiler::plan::{BufferId, Plan};
use laguna_device::porter::Porter;
use laguna_device::{
    Counters, Deadline, Description, Device, DeviceError, Job, Pending, PlanId, Reads, Ticket,
};

type Result<T> = std::result::Result<T, DeviceError>;

pub(super) type Observations = Arc<Seen>;

#[derive(Default)]
pub(super) struct Seen {
    /// Each one's launches, writes and reads.
    pub jobs: Mutex<Vec<[usize; 3]>>,
    pub copies: AtomicUsize,
    /// No copy starts while it is locked.
    pub gate: Mutex<()>,
    /// A copy then outlasts several steps.
    pub is_slow: AtomicBool,
    pub fails: AtomicBool,
}

pub(super) struct Observed<T> {
    inner: T,
    seen: Observations,
    /// Of each plan.
    launches: Vec<usize>,
}

impl Observed<Box<dyn Device>> {
    pub(super) fn new(inner: Box<dyn Device>) -> (Self, Observations) {
        let seen = Observations::default();
        (Self { inner, seen: seen.clone(), launches: Vec::new() }, seen)
    }
}

impl Seen {
    fn let_through(&self) -> Result<()> {
        drop(self.gate.lock());
        if self.is_slow.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.copies.fetch_add(1, Ordering::SeqCst);
        let failure = self.fails.load(Ordering::SeqCst).then_some("the link is down".into());
        failure.map(DeviceError::new).map_or(Ok(()), Err)
    }
}

impl Porter for Observed<Box<dyn Porter>> {
    fn download(&mut self, pieces: &mut [(Place, &mut [u8])]) -> Result<()> {
        self.seen.let_through().and_then(|()| self.inner.download(pieces))
    }

    fn upload(&mut self, pieces: &[(Place, &[u8])]) -> Result<()> {
        self.seen.let_through().and_then(|()| self.inner.upload(pieces))
    }
}

impl Device for Observed<Box<dyn Device>> {
    fn porter(&mut self, bytes: usize) -> Result<Box<dyn Porter>> {
        let (inner, seen) = (self.inner.porter(bytes)?, self.seen.clone());
        Ok(Box::new(Observed { inner, seen, launches: Vec::new() }))
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        self.launches.push(plan.launches.len());
        self.inner.prepare(plan)
    }

    fn submit(&mut self, job: Job) -> Result<Ticket> {
        let counts = [self.launches[job.plan.0], job.writes.len(), job.reads.len()];
        self.seen.jobs.lock().unwrap().push(counts);
        self.inner.submit(job)
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        self.inner.wait(ticket, deadline)
    }

    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        self.inner.time(job, deadline)
    }

    fn cards(&self) -> &[Description] {
        self.inner.cards()
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        self.inner.allocate(buffers)
    }

    fn write(&mut self, card: usize, id: BufferId, at: u64, bytes: &[u8]) -> Result<()> {
        self.inner.write(card, id, at, bytes)
    }

    fn copy(&mut self, card: usize, id: BufferId, from: u64, to: u64, bytes: u64) -> Result<()> {
        self.inner.copy(card, id, from, to, bytes)
    }

    fn counters(&self) -> Counters {
        self.inner.counters()
    }
}
