//! The open cards and all that lives on them, for as long as none has failed.

use std::collections::BTreeMap;
use std::time::Duration;

use laguna_compiler::plan::{BufferId, Plan};
use laguna_device::{Deadline, DeviceError, Job, PlanId, Reads, Ticket};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
use crate::card::OpenCard;
use crate::cubins::Cubins;
use crate::nccl::Nccl;
use crate::prepared::{Prepared, Stopwatch};
use crate::queue::{Queue, Sent};
use crate::waiting::{Cards, Milestone, Throttle};

/// The fields are in the order in which they must be dropped, and the cards must be idle by then.
pub(crate) struct Machine {
    plans: Vec<Prepared>,
    /// Without it, exchanges go through host memory. It may change only while there is no plan.
    pub nccl: Option<Nccl>,
    pub queue: Queue,
    /// The last ticket that is known to have ended.
    ended: u64,
    idle: Milestone,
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
        Ok(Self {
            plans: Vec::new(),
            nccl: None,
            queue: Queue::default(),
            ended: 0,
            idle: Milestone::new(&cards)?,
            throttle: Throttle::new(&cards)?,
            cards,
            launchers,
            cubins: Cubins::new(),
        })
    }

    /// Waits until every card is idle.
    pub(crate) fn drain(&mut self) -> Result<()> {
        self.drain_by(&Deadline::usual())
    }

    fn drain_by(&mut self, deadline: &Deadline) -> Result<()> {
        if let Some(&last) = self.queue.flights.keys().last() {
            self.finish(last, deadline)?;
        }
        self.idle.set(&self.cards)?;
        self.queue.counters.waits += 1;
        Cards { open: &self.cards, nccl: self.nccl.as_ref() }
            .wait(deadline, || self.idle.straggler())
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
        self.queue.reserve(&self.cards, self.cards.len().max(2), [step + tables, step])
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

    pub(crate) fn submit(&mut self, job: Job) -> Result<Ticket> {
        let ticket = self.queue.add(&self.cards, job)?;
        self.feeder().feed()?;
        Ok(ticket)
    }

    pub(crate) fn wait(&mut self, ticket: Ticket, deadline: &Deadline) -> Result<Reads> {
        self.finish(ticket.0, deadline)?;
        Ok(self.queue.claim(ticket))
    }

    pub(crate) fn complete(&mut self, job: Job) -> Result<Reads> {
        let ticket = self.submit(job)?;
        self.wait(ticket, &Deadline::usual())
    }

    /// Waits for the end of a job, and so of all before it.
    fn finish(&mut self, ticket: u64, deadline: &Deadline) -> Result<()> {
        if ticket <= self.ended {
            return Ok(());
        }
        self.queue.counters.waits += 1;
        let mut feeder = self.feeder();
        feeder.cards.wait(deadline, || {
            let full = feeder.feed()?;
            let flight = &feeder.queue.flights[&ticket];
            let straggler = flight.straggler()?;
            Ok(if flight.sent == Sent::All { straggler } else { full })
        })?;
        self.ended = ticket;
        Ok(())
    }

    fn feeder(&mut self) -> Feeder<'_> {
        Feeder {
            cards: Cards { open: &self.cards, nccl: self.nccl.as_ref() },
            plans: &mut self.plans,
            queue: &mut self.queue,
            throttle: &mut self.throttle,
            launchers: &self.launchers,
        }
    }

    pub(crate) fn time(&mut self, job: Job, deadline: &Deadline) -> Result<Vec<Duration>> {
        self.drain_by(deadline)?;
        let ticket = self.queue.add(&self.cards, job)?;
        let flight = self.queue.flights.get_mut(&ticket.0).expect("it has just been added");
        flight.send_writes(&self.cards)?;
        let cards = Cards { open: &self.cards, nccl: self.nccl.as_ref() };
        let stopwatches = self.plans[job.plan.0].submit_timed(cards, job.context)?;
        flight.send_reads(&self.cards)?;
        self.wait(ticket, deadline)?;
        let slowest = |stopwatch: &Stopwatch| {
            let mut times = stopwatch.iter().map(|(start, end)| end.since(start));
            times.try_fold(Duration::ZERO, |slowest, time| Ok(slowest.max(time?)))
        };
        stopwatches.iter().map(slowest).collect()
    }

    /// No plan that was prepared with it may run again, so the jobs in flight are given up too.
    pub(crate) fn abort_nccl(&mut self) {
        self.queue.give_up_flights();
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

/// The parts of a machine that pass jobs on to the cards.
struct Feeder<'a> {
    cards: Cards<'a>,
    plans: &'a mut [Prepared],
    queue: &'a mut Queue,
    throttle: &'a mut Throttle,
    launchers: &'a ThreadPool,
}

impl Feeder<'_> {
    /// Sends as much of the jobs as the cards take without blocking. If some is left for later,
    /// gives the card that is full.
    fn feed(&mut self) -> Result<Option<usize>> {
        for flight in self.queue.flights.values_mut() {
            if flight.sent == Sent::Nothing {
                flight.send_writes(self.cards.open)?;
            }
            let Sent::Launches(sent) = &mut flight.sent else { continue };
            let plan = &mut self.plans[flight.plan.0];
            let full =
                plan.submit(sent, self.cards, flight.context, self.throttle, self.launchers)?;
            if full.is_some() {
                return Ok(full);
            }
            flight.send_reads(self.cards.open)?;
        }
        Ok(None)
    }
}
