//! The open cards and all that lives on them, for as long as none has failed.

use std::collections::BTreeMap;
use std::time::Duration;

use laguna_compiler::plan::{BufferId, Family, Plan};
use laguna_device::{Deadline, Job, PlanId, Reads, Ticket};

use crate::Result;
use crate::card::OpenCard;
use crate::cubins::Cubins;
use crate::feeder::{Feeder, Lane};
use crate::launchers::Launchers;
use crate::links::{Links, Transport};
use crate::prepared::{Prepared, Stopwatch};
use crate::queue::Queue;
use crate::waiting::{self, Cards, Milestone};

/// The fields are in the order in which they must be dropped, and the cards must be idle by then.
pub(crate) struct Machine {
    /// For each plan, its form on each lane that may run it.
    plans: Vec<Vec<Prepared>>,
    pub links: Links,
    pub queue: Queue,
    /// The last ticket that is known to have ended.
    ended: u64,
    idle: Milestone,
    launchers: Launchers,
    lanes: Vec<Lane>,
    /// The driver's, for each card.
    ids: Vec<usize>,
    cubins: Cubins,
}

impl Machine {
    pub(crate) fn new(cards: Vec<OpenCard>) -> Result<Self> {
        Ok(Self {
            plans: Vec::new(),
            links: Links::default(),
            queue: Queue::default(),
            ended: 0,
            idle: Milestone::new(&cards)?,
            launchers: Launchers::new(&cards)?,
            ids: cards.iter().map(|card| card.stream.context.id).collect(),
            lanes: vec![Lane::new(cards)?],
            cubins: Cubins::new(),
        })
    }

    pub(crate) fn cards(&self) -> &[OpenCard] {
        &self.lanes[0].cards
    }

    pub(crate) fn card_mut(&mut self, card: usize) -> &mut OpenCard {
        &mut self.lanes[0].cards[card]
    }

    /// Waits until every card is idle.
    pub(crate) fn drain(&mut self) -> Result<()> {
        self.drain_by(&Deadline::usual())
    }

    pub(crate) fn drain_by(&mut self, deadline: &Deadline) -> Result<()> {
        if let Some(&last) = self.queue.flights.keys().last() {
            self.finish(last, deadline)?;
        }
        self.idle.set(self.cards())?;
        self.queue.counters.waits += 1;
        waiting::wait((&self.ids, &self.links), deadline, || self.idle.straggler())
    }

    /// The cards must be idle.
    pub(crate) fn allocate(&mut self, sizes: &[BTreeMap<BufferId, u64>]) -> Result<()> {
        self.plans.clear();
        self.lanes.truncate(1);
        self.lanes[0].cards.iter_mut().for_each(OpenCard::free_buffers);
        for (card, sizes) in self.lanes[0].cards.iter_mut().zip(sizes) {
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
        // A communicator of NCCL's serves one stream at a time.
        if all.keys().any(|id| matches!(id, BufferId::Twin(_)))
            && self.links.prefill == Transport::Host
        {
            let twins = self.cards().iter().map(OpenCard::twin).collect::<Result<_>>()?;
            self.lanes.push(Lane::new(twins)?);
        }
        self.queue.reserve(&self.lanes[0].cards, self.ids.len().max(2), [step + tables, step])
    }

    /// The cards must be idle.
    pub(crate) fn prepare(&mut self, plan: &Plan) -> Result<PlanId> {
        let objects = &mut self.queue.counters.objects;
        let lanes = if plan.shape.family == Family::Prefill { self.lanes.len() } else { 1 };
        let prepare = |lane: &mut Lane| {
            Prepared::new(plan, &mut lane.cards, &self.links, &self.cubins, objects)
        };
        let prepared: Vec<_> =
            self.lanes[..lanes].iter_mut().map(prepare).collect::<Result<_>>()?;
        *objects += 1;
        // No card may write to a mailbox that another has yet to clear.
        if prepared[0].has_mailboxes() {
            self.drain()?;
        }
        self.plans.push(prepared);
        Ok(PlanId(self.plans.len() - 1))
    }

    pub(crate) fn submit(&mut self, job: Job) -> Result<Ticket> {
        let ticket = self.queue.add(&self.lanes[0].cards, job, self.plans[job.plan.0].len())?;
        let (mut feeder, queue, _) = self.parts();
        feeder.feed(queue.flights.values_mut())?;
        Ok(ticket)
    }

    pub(crate) fn wait(&mut self, ticket: Ticket, deadline: &Deadline) -> Result<Reads> {
        self.finish(ticket.0, deadline)?;
        Ok(self.queue.claim(ticket))
    }

    /// Waits for the end of a job, and so of all before it.
    fn finish(&mut self, ticket: u64, deadline: &Deadline) -> Result<()> {
        if ticket <= self.ended {
            return Ok(());
        }
        self.queue.counters.waits += 1;
        let (mut feeder, queue, ids) = self.parts();
        waiting::wait((ids, feeder.links), deadline, || {
            let held = feeder.feed(queue.flights.values_mut())?;
            Ok(queue.flights[&ticket].straggler()?.map(|card| held.unwrap_or(card)))
        })?;
        self.ended = ticket;
        self.links.check_alarm()
    }

    fn parts(&mut self) -> (Feeder<'_>, &mut Queue, &[usize]) {
        let Self { lanes, links, plans, queue, launchers, ids, .. } = self;
        (Feeder { lanes, links, plans, launchers }, queue, ids)
    }

    pub(crate) fn time(&mut self, job: Job, deadline: &Deadline) -> Result<Vec<Duration>> {
        self.drain_by(deadline)?;
        let ticket = self.queue.add(&self.lanes[0].cards, job, 1)?;
        let (mut feeder, queue, ids) = self.parts();
        let flight = queue.flights.get_mut(&ticket.0).expect("it has just been added");
        (0..ids.len()).try_for_each(|card| feeder.begin(flight, card, false))?;
        let cards = Cards { open: &feeder.lanes[0].cards, links: feeder.links };
        let stopwatches = feeder.plans[job.plan.0][0].submit_timed(cards, flight.step)?;
        (0..ids.len()).try_for_each(|card| feeder.end(flight, card))?;
        self.wait(ticket, deadline)?;
        let slowest = |stopwatch: &Stopwatch| {
            let mut times = stopwatch.iter().map(|(start, end)| end.since(start));
            times.try_fold(Duration::ZERO, |slowest, time| Ok(slowest.max(time?)))
        };
        stopwatches.iter().map(slowest).collect()
    }

    /// Ends a transport's waits. No plan may run again, so the jobs in flight are given up too.
    pub(crate) fn abort(&mut self, transport: Transport) {
        self.queue.give_up_flights();
        self.links.abort(transport);
    }

    /// Gives up after a failure. Nothing is freed, since freeing waits for work that may never end.
    pub(crate) fn abandon(mut self) {
        self.abort(Transport::Nccl);
        self.abort(Transport::Mailbox);
        std::mem::forget(self);
    }
}
