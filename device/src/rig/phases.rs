//! A plan cut at its exchanges, and a job's way through the pieces.

use std::collections::BTreeMap;
use std::time::Duration;

use laguna_compiler::plan::{BufferId, Exchange, Kernel, Launch, Plan};
use web_time::Instant;

use crate::{Deadline, Device, DeviceError, Job, PlanId, Reads, Ticket};

type Devices = [Box<dyn Device>];
type Writes = Vec<(BufferId, usize, Vec<u32>)>;

pub(super) struct Prepared {
    phases: Vec<Phase>,
    /// For each card, a plan with no launches.
    idle: Vec<PlanId>,
    launches: usize,
}

/// What the cards do by themselves, and the exchange that follows; the last phase has none.
struct Phase {
    /// For each card that has launches: their plan, and their indices in the whole plan.
    work: Vec<Option<(PlanId, Vec<usize>)>>,
    exchange: Option<(usize, Exchange)>,
}

impl Prepared {
    pub(super) async fn new(plan: &Plan, devices: &mut Devices) -> Result<Self, DeviceError> {
        let mut prepared =
            Self { phases: Vec::new(), idle: Vec::new(), launches: plan.launches.len() };
        for device in devices.iter_mut() {
            prepared.idle.push(device.prepare(&plan.with_launches(Vec::new())).await?);
        }
        let exchanges =
            plan.launches.iter().enumerate().filter_map(|(index, launch)| match &launch.kernel {
                Kernel::Exchange(exchange) => Some(Some((index, exchange.clone()))),
                _ => None,
            });
        let mut start = 0;
        for exchange in exchanges.chain([None]) {
            let end = exchange.as_ref().map_or(plan.launches.len(), |(index, _)| *index);
            let mut work = Vec::new();
            for (card, device) in devices.iter_mut().enumerate() {
                let own: Vec<usize> =
                    (start..end).filter(|&index| plan.launches[index].card == card).collect();
                let launches =
                    own.iter().map(|&index| Launch { card: 0, ..plan.launches[index].clone() });
                let own_plan = plan.with_launches(launches.collect());
                work.push(if own.is_empty() {
                    None
                } else {
                    Some((device.prepare(&own_plan).await?, own))
                });
            }
            prepared.phases.push(Phase { work, exchange });
            start = end + 1;
        }
        Ok(prepared)
    }
}

/// A job that has not ended.
pub(super) struct Flight {
    pub plan: PlanId,
    context: u32,
    reads: Vec<(usize, BufferId, usize)>,
    /// For each card, what it is to be given before it next runs.
    inbox: Vec<Writes>,
    phase: usize,
    /// For each card, its job in the present phase.
    tickets: Vec<Option<Ticket>>,
}

impl Flight {
    /// `buffers` are each card's.
    pub(super) fn new(job: Job, buffers: &[BTreeMap<BufferId, u64>]) -> Self {
        let own_writes = |buffers: &BTreeMap<_, _>| {
            let own = job.writes.iter().filter(|(buffer, ..)| buffers.contains_key(buffer));
            own.map(|&(buffer, offset, words)| (buffer, offset, words.to_vec())).collect()
        };
        Self {
            plan: job.plan,
            context: job.context,
            reads: job.reads.to_vec(),
            inbox: buffers.iter().map(own_writes).collect(),
            phase: 0,
            tickets: Vec::new(),
        }
    }

    /// What the present phase reads: its exchange's sources, or at the end the job's own reads.
    fn phase_reads(&self, prepared: &Prepared) -> Vec<(usize, BufferId, usize)> {
        let Some((_, exchange)) = &prepared.phases[self.phase].exchange else {
            return self.reads.clone();
        };
        let sources = exchange.sources.iter();
        sources.map(|piece| (piece.card, piece.buffer, piece.words as usize)).collect()
    }

    /// Starts all the cards that have a part in the present phase, so that they work at once.
    pub(super) fn start(
        &mut self,
        prepared: &Prepared,
        devices: &mut Devices,
    ) -> Result<(), DeviceError> {
        let work = &prepared.phases[self.phase].work;
        self.submit(|card| work[card].as_ref().map(|(plan, _)| *plan), prepared, devices)
    }

    fn submit(
        &mut self,
        plan_of: impl Fn(usize) -> Option<PlanId>,
        prepared: &Prepared,
        devices: &mut Devices,
    ) -> Result<(), DeviceError> {
        let (all_reads, is_last) =
            (self.phase_reads(prepared), self.phase + 1 == prepared.phases.len());
        for (card, device) in devices.iter_mut().enumerate() {
            let own = all_reads.iter().filter(|read| read.0 == card);
            let reads: Vec<_> = own.map(|&(_, buffer, words)| (0, buffer, words)).collect();
            // Page tables must reach even the cards that this plan does not use.
            let has_copies = !reads.is_empty() || (is_last && !self.inbox[card].is_empty());
            let submit = |plan| {
                let given = std::mem::take(&mut self.inbox[card]);
                device.submit(Job {
                    writes: &borrowed(&given),
                    plan,
                    context: self.context,
                    reads: &reads,
                })
            };
            let plan = plan_of(card).or(has_copies.then_some(prepared.idle[card]));
            self.tickets.push(plan.map(submit).transpose()?);
        }
        Ok(())
    }

    /// Waits for the present phase and moves on to the next. After the last, gives the job's reads.
    pub(super) async fn finish_phase(
        &mut self,
        prepared: &Prepared,
        devices: &mut Devices,
        deadline: &Deadline,
    ) -> Result<Option<Reads>, DeviceError> {
        let mut by_card = Vec::new();
        for (device, ticket) in devices.iter_mut().zip(std::mem::take(&mut self.tickets)) {
            let own = match ticket {
                Some(ticket) => device.wait(ticket, deadline).await?,
                None => Vec::new(),
            };
            by_card.push(own.into_iter());
        }
        let in_order = self.phase_reads(prepared).into_iter();
        let reads: Reads = in_order.filter_map(|(card, ..)| by_card[card].next()).collect();
        let Some((_, exchange)) = &prepared.phases[self.phase].exchange else {
            return Ok(Some(reads));
        };
        let words = reads.concat();
        for &(card, buffer) in &exchange.destinations {
            self.inbox[card].push((buffer, 0, words.clone()));
        }
        self.phase += 1;
        Ok(None)
    }

    /// Runs the whole job, one card at a time, and gives the time of each launch.
    pub(super) async fn time(
        mut self,
        prepared: &Prepared,
        devices: &mut Devices,
        deadline: &Deadline,
    ) -> Result<Vec<Duration>, DeviceError> {
        let mut times = vec![Duration::ZERO; prepared.launches];
        for Phase { work, exchange } in &prepared.phases {
            for (card, work) in work.iter().enumerate() {
                let Some((plan, indices)) = work else { continue };
                let given = std::mem::take(&mut self.inbox[card]);
                let job = Job {
                    writes: &borrowed(&given),
                    plan: *plan,
                    context: self.context,
                    reads: &[],
                };
                let own = devices[card].time(job, deadline).await?;
                indices.iter().zip(own).for_each(|(&index, time)| times[index] = time);
            }
            let started = Instant::now();
            self.submit(|_| None, prepared, devices)?;
            self.finish_phase(prepared, devices, deadline).await?;
            if let Some((index, _)) = exchange {
                times[*index] = started.elapsed();
            }
        }
        Ok(times)
    }
}

fn borrowed(writes: &[(BufferId, usize, Vec<u32>)]) -> Vec<(BufferId, usize, &[u32])> {
    writes.iter().map(|(buffer, offset, words)| (*buffer, *offset, &words[..])).collect()
}
