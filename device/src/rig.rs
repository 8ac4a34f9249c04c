//! Several one-card devices as one, with exchanges through host memory.
//!
//! The cards need have nothing in common, so GPUs of different makers can share a model.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use laguna_compiler::plan::{BufferId, Exchange, Kernel, Launch, Plan};

use super::{Counters, Description, Device, DeviceError, Job, Pending, PlanId};

pub struct Rig {
    devices: Vec<Box<dyn Device>>,
    descriptions: Vec<Description>,
    plans: Vec<Prepared>,
}

struct Prepared {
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

/// For each card, what it is to be given before it next runs.
type Inbox = Vec<Vec<(BufferId, usize, Vec<u32>)>>;

impl Rig {
    /// One device is given back as it is.
    pub fn join(mut devices: Vec<Box<dyn Device>>) -> Box<dyn Device> {
        if devices.len() == 1 {
            return devices.remove(0);
        }
        let descriptions = devices.iter().map(|device| device.cards()[0].clone()).collect();
        Box::new(Self { devices, descriptions, plans: Vec::new() })
    }

    async fn prepare_phases(&mut self, plan: &Plan) -> Result<PlanId, DeviceError> {
        let mut prepared =
            Prepared { phases: Vec::new(), idle: Vec::new(), launches: plan.launches.len() };
        for device in &mut self.devices {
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
            for (card, device) in self.devices.iter_mut().enumerate() {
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
        self.plans.push(prepared);
        Ok(PlanId(self.plans.len() - 1))
    }

    /// With `times`, launches run one by one and their times are written there.
    async fn run_phases(
        &mut self,
        job: Job<'_>,
        mut times: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Vec<u32>>, DeviceError> {
        let Prepared { phases, idle, .. } = &self.plans[job.plan.0];
        let written =
            job.writes.iter().map(|&(buffer, offset, words)| (buffer, offset, words.to_vec()));
        let mut inbox: Inbox = vec![written.collect(); self.devices.len()];
        for Phase { work, exchange } in phases {
            let mut plans: Vec<Option<PlanId>> =
                work.iter().map(|work| work.as_ref().map(|(plan, _)| *plan)).collect();
            if let Some(times) = &mut times {
                for (card, (plan, indices)) in
                    work.iter().enumerate().filter_map(|(card, work)| Some((card, work.as_ref()?)))
                {
                    let given = std::mem::take(&mut inbox[card]);
                    let timed = Job {
                        writes: &borrowed(&given),
                        plan: *plan,
                        context: job.context,
                        reads: &[],
                    };
                    let own = self.devices[card].time(timed).await?;
                    indices.iter().zip(own).for_each(|(&index, time)| times[index] = time);
                }
                plans.fill(None);
            }

            let started = times.is_some().then(Instant::now);
            let Some((index, exchange)) = exchange else {
                // Page tables must reach even the cards that this plan does not use.
                for (card, plan) in
                    plans.iter_mut().enumerate().filter(|(card, _)| !inbox[*card].is_empty())
                {
                    plan.get_or_insert(idle[card]);
                }
                return run_all(&mut self.devices, &mut inbox, plans, idle, job.context, job.reads)
                    .await;
            };
            assert!(!exchange.sum, "a rig's targets offer no all-reduce");
            let reads: Vec<_> = exchange
                .sources
                .iter()
                .map(|piece| (piece.card, piece.buffer, piece.words as usize))
                .collect();
            let words = run_all(&mut self.devices, &mut inbox, plans, idle, job.context, &reads)
                .await?
                .concat();
            for &(card, buffer) in &exchange.destinations {
                inbox[card].push((buffer, 0, words.clone()));
            }
            if let (Some(times), Some(started)) = (&mut times, started) {
                times[*index] = started.elapsed();
            }
        }
        unreachable!("the last phase has no exchange")
    }
}

fn borrowed(writes: &[(BufferId, usize, Vec<u32>)]) -> Vec<(BufferId, usize, &[u32])> {
    writes.iter().map(|(buffer, offset, words)| (*buffer, *offset, &words[..])).collect()
}

/// Starts every card that has a plan or is read from, and only then waits for them.
async fn run_all(
    devices: &mut [Box<dyn Device>],
    inbox: &mut Inbox,
    plans: Vec<Option<PlanId>>,
    idle: &[PlanId],
    context: u32,
    reads: &[(usize, BufferId, usize)],
) -> Result<Vec<Vec<u32>>, DeviceError> {
    let own_reads = |card| {
        reads
            .iter()
            .filter(|read| read.0 == card)
            .map(|&(_, buffer, words)| (0, buffer, words))
            .collect()
    };
    let own_reads: Vec<Vec<_>> = (0..devices.len()).map(own_reads).collect();
    let plans: Vec<Option<PlanId>> = plans
        .iter()
        .enumerate()
        .map(|(card, plan)| plan.or((!own_reads[card].is_empty()).then_some(idle[card])))
        .collect();
    let given: Inbox = inbox
        .iter_mut()
        .zip(&plans)
        .map(|(inbox, plan)| plan.map_or(Vec::new(), |_| std::mem::take(inbox)))
        .collect();
    let writes: Vec<_> = given.iter().map(|given| borrowed(given)).collect();

    let mut started = Vec::new();
    for (card, device) in devices.iter_mut().enumerate() {
        started.push(plans[card].map(|plan| {
            device.run(Job { writes: &writes[card], plan, context, reads: &own_reads[card] })
        }));
    }
    let mut results = Vec::new();
    for pending in started {
        results.push(
            if let Some(pending) = pending { pending.await? } else { Vec::new() }.into_iter(),
        );
    }
    Ok(reads.iter().filter_map(|&(card, ..)| results[card].next()).collect())
}

impl Device for Rig {
    fn cards(&self) -> &[Description] {
        &self.descriptions
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        Box::pin(async move {
            self.plans.clear();
            for (device, buffers) in self.devices.iter_mut().zip(buffers.chunks(1)) {
                device.allocate(buffers).await?;
            }
            Ok(())
        })
    }

    fn write(
        &mut self,
        card: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.devices[card].write(0, buffer, offset, bytes)
    }

    fn copy(
        &mut self,
        card: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<(), DeviceError> {
        self.devices[card].copy(0, buffer, from, to, bytes)
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        Box::pin(self.prepare_phases(plan))
    }

    fn run<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Vec<u32>>> {
        Box::pin(self.run_phases(job, None))
    }

    fn time<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Duration>> {
        Box::pin(async move {
            let mut times = vec![Duration::ZERO; self.plans[job.plan.0].launches];
            self.run_phases(job, Some(&mut times)).await?;
            Ok(times)
        })
    }

    fn time_copies(&mut self, bytes: u64, times: u32) -> Pending<'_, Duration> {
        self.plans.clear();
        self.devices[0].time_copies(bytes, times)
    }

    fn counters(&self) -> Counters {
        let each = self.devices.iter().map(|device| device.counters());
        each.fold(Counters::default(), |a, b| Counters {
            waits: a.waits + b.waits,
            objects: a.objects + b.objects,
        })
    }
}
