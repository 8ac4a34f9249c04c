//! Several one-card devices as one, with exchanges through host memory.
//!
//! The cards need have nothing in common, so GPUs of different makers and the CPU can share a model.
//! The host carries each exchange, so a job gets past its first only while the host waits.

mod phases;
mod porter;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use laguna_compiler::plan::{BufferId, Plan};
use phases::{Flight, Prepared};

use crate::porter::Porter;
use crate::{
    Counters, Deadline, Description, Device, DeviceError, Job, Pending, PlanId, Reads, Ticket,
};

pub struct Rig {
    devices: Vec<Box<dyn Device>>,
    descriptions: Vec<Description>,
    /// Each card's, with their sizes.
    buffers: Vec<BTreeMap<BufferId, u64>>,
    plans: Vec<Prepared>,
    /// The jobs that have not ended, of which the first has been started. Or the failure that has
    /// left one half done.
    queue: Result<VecDeque<Flight>, DeviceError>,
    /// How many jobs have ended, and by ticket the reads of those that nobody has waited for.
    ended: u64,
    unclaimed: BTreeMap<u64, Reads>,
}

impl Rig {
    /// One device is given back as it is.
    pub fn join(mut devices: Vec<Box<dyn Device>>) -> Box<dyn Device> {
        if devices.len() == 1 {
            return devices.remove(0);
        }
        let describe = |device: &dyn Device| {
            let mut card = device.cards()[0].clone();
            // The host carries exchanges only, and one job at a time.
            (card.capabilities.sums, card.capabilities.overlaps_prefill) = (false, false);
            card.capabilities.fast.fetches_experts = false;
            card
        };
        let descriptions = devices.iter().map(|device| describe(device.as_ref())).collect();
        let (plans, queue, unclaimed) = (Vec::new(), Ok(VecDeque::new()), BTreeMap::new());
        let buffers = vec![BTreeMap::new(); devices.len()];
        Box::new(Self { devices, descriptions, buffers, plans, queue, ended: 0, unclaimed })
    }

    fn enqueue(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        let queue = self.queue.as_mut().map_err(|failure| failure.clone())?;
        let mut flight = Flight::new(job, &self.buffers);
        if queue.is_empty() {
            flight.start(&self.plans[job.plan.0], &mut self.devices)?;
        }
        queue.push_back(flight);
        Ok(Ticket(self.ended + queue.len() as u64))
    }

    async fn carry_until(
        &mut self,
        ticket: Ticket,
        deadline: &Deadline,
    ) -> Result<Reads, DeviceError> {
        let queue = self.queue.as_mut().map_err(|failure| failure.clone())?;
        while self.ended < ticket.0 {
            let flight = queue.front_mut().expect("the ticket is this device's");
            let plan = &self.plans[flight.plan.0];
            if let Some(reads) = flight.finish_phase(plan, &mut self.devices, deadline).await? {
                queue.pop_front();
                self.ended += 1;
                self.unclaimed.insert(self.ended, reads);
            }
            if let Some(next) = queue.front_mut() {
                next.start(&self.plans[next.plan.0], &mut self.devices)?;
            }
        }
        Ok(self.unclaimed.remove(&ticket.0).expect("the ticket is this device's"))
    }
}

impl Device for Rig {
    fn cards(&self) -> &[Description] {
        &self.descriptions
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        Box::pin(async move {
            self.plans.clear();
            for (card, buffers) in buffers.chunks(1).enumerate() {
                self.devices[card].allocate(buffers).await?;
                self.buffers[card].clone_from(&buffers[0]);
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

    fn porter(&mut self, bytes: usize) -> Result<Box<dyn Porter>, DeviceError> {
        let each = self.devices.iter_mut().map(|device| device.porter(bytes));
        Ok(Box::new(porter::RigPorter(each.collect::<Result<_, _>>()?)))
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        Box::pin(async move {
            self.plans.push(Prepared::new(plan, &mut self.devices).await?);
            Ok(PlanId(self.plans.len() - 1))
        })
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        self.enqueue(job).inspect_err(|failure| self.queue = Err(failure.clone()))
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        Box::pin(async move {
            let reads = self.carry_until(ticket, deadline).await;
            reads.inspect_err(|failure| self.queue = Err(failure.clone()))
        })
    }

    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        let flight = Flight::new(job, &self.buffers);
        Box::pin(flight.time(&self.plans[job.plan.0], &mut self.devices, deadline))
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
