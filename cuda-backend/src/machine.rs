//! The open cards and all that lives on them, for as long as none has failed.

use std::collections::BTreeMap;
use std::time::Duration;

use laguna_compiler::plan::{BufferId, Plan};
use laguna_device::{DeviceError, Job, PlanId};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
use crate::card::OpenCard;
use crate::cubins::Cubins;
use crate::nccl::Nccl;
use crate::prepared::{Prepared, Stopwatch};
use crate::queue::Queue;
use crate::waiting::{Rig, Throttle};

/// The fields are in the order in which they must be dropped, and the cards must be idle by then.
pub(crate) struct Machine {
    plans: Vec<Prepared>,
    /// Without it, exchanges go through host memory. It may change only while there is no plan.
    pub nccl: Option<Nccl>,
    pub queue: Queue,
    throttle: Throttle,
    pub cards: Vec<OpenCard>,
    launchers: ThreadPool,
    cubins: Cubins,
}

impl Machine {
    pub(crate) fn new(cards: Vec<OpenCard>) -> Result<Self> {
        let launchers = ThreadPoolBuilder::new()
            .num_threads(cards.len())
            .thread_name(|card| format!("cuda-launcher-{card}"))
            .build()
            .map_err(|error| DeviceError::new(format!("cannot start a thread: {error}")))?;
        let (queue, throttle) = (Queue::new(&cards)?, Throttle::new(&cards)?);
        Ok(Self {
            plans: Vec::new(),
            nccl: None,
            queue,
            throttle,
            cards,
            launchers,
            cubins: Cubins::new(),
        })
    }

    pub(crate) fn drain(&mut self) -> Result<()> {
        self.queue.drain(Rig { cards: &self.cards, nccl: self.nccl.as_ref() })
    }

    /// The cards must be idle.
    pub(crate) fn allocate(&mut self, sizes: &[BTreeMap<BufferId, u64>]) -> Result<()> {
        self.plans.clear();
        self.cards.iter_mut().for_each(OpenCard::free_buffers);
        for (card, sizes) in self.cards.iter_mut().zip(sizes) {
            card.allocate(sizes)?;
            self.queue.counters.objects += sizes.len() as u64;
        }
        // A step writes at most these, and reads less than it writes.
        let all: BTreeMap<_, _> = sizes.iter().flatten().collect();
        let words = |wanted: fn(&BufferId) -> bool| -> usize {
            all.iter().filter(|(id, _)| wanted(id)).map(|(_, bytes)| **bytes as usize / 4).sum()
        };
        let step = words(|id| *id == BufferId::Step);
        let tables = words(|id| matches!(id, BufferId::PageTable(_)));
        self.queue.reserve(
            Rig { cards: &self.cards, nccl: self.nccl.as_ref() },
            step + tables,
            step,
        )
    }

    /// The cards must be idle.
    pub(crate) fn prepare(&mut self, plan: &Plan) -> Result<PlanId> {
        let objects = &mut self.queue.counters.objects;
        let prepared =
            Prepared::new(plan, &mut self.cards, self.nccl.as_mut(), &self.cubins, objects)?;
        *objects += 1;
        self.plans.push(prepared);
        Ok(PlanId(self.plans.len() - 1))
    }

    pub(crate) fn run(&mut self, job: Job) -> Result<Vec<Vec<u32>>> {
        let rig = Rig { cards: &self.cards, nccl: self.nccl.as_ref() };
        self.queue.begin(rig, job)?;
        self.plans[job.plan.0].submit(rig, job.context, &mut self.throttle, &self.launchers)?;
        self.queue.end(rig, job.reads)
    }

    pub(crate) fn time(&mut self, job: Job) -> Result<Vec<Duration>> {
        let rig = Rig { cards: &self.cards, nccl: self.nccl.as_ref() };
        self.queue.drain(rig)?;
        self.queue.begin(rig, job)?;
        let stopwatches = self.plans[job.plan.0].submit_timed(rig, job.context)?;
        self.queue.drain(rig)?;
        let slowest = |stopwatch: &Stopwatch| {
            let mut times = stopwatch.iter().map(|(start, end)| end.since(start));
            times.try_fold(Duration::ZERO, |slowest, time| Ok(slowest.max(time?)))
        };
        stopwatches.iter().map(slowest).collect()
    }

    /// No plan that was prepared with it may run again.
    pub(crate) fn abort_nccl(&mut self) {
        if let Some(nccl) = self.nccl.take() {
            nccl.abort();
        }
    }

    /// Gives up after a failure. Nothing is freed, since freeing waits for work that may never end.
    pub(crate) fn abandon(mut self) {
        self.abort_nccl();
        std::mem::forget(self);
    }
}
