//! The [`Device`] that the engine sees.

use std::collections::BTreeMap;
use std::time::Duration;

use laguna_compiler::Layout;
use laguna_compiler::plan::{BufferId, Plan};
use laguna_device::porter::Porter;
use laguna_device::{
    Counters, Deadline, Description, Device, DeviceError, Job, Memory, Pending, PlanId, Reads,
    Ticket,
};

use crate::card::OpenCard;
use crate::links::{Groups, Transport, Trial, choice};
use crate::machine::Machine;
use crate::porter::CudaPorter;
use crate::{Result, discovery};

/// One or more CUDA cards.
pub struct Cuda {
    /// What it must connect the cards by, in place of the fastest. It starts as
    /// `LAGUNA_CUDA_TRANSPORT` says.
    pub transport: Option<Transport>,
    descriptions: Vec<Description>,
    /// Or the failure after which the cards were given up.
    machine: Result<Machine>,
}

impl Cuda {
    /// Opens the cards with these ids. An id may repeat. Until they are [connected](Device::connect),
    /// they exchange values by copies through host memory.
    ///
    /// # Errors
    ///
    /// If the driver, NVRTC or a card is missing, too old or faulty.
    pub fn open(ids: &[usize]) -> Result<Self> {
        if ids.is_empty() {
            return Err(DeviceError::new("no CUDA card was named".into()));
        }
        let all = discovery::find()?;
        let (mut cards, mut descriptions) = (Vec::new(), Vec::new());
        for &id in ids {
            let found = discovery::pick(&all, id)?;
            cards.push(OpenCard::new(id, &found.card)?);
            let mut description = found.description.clone();
            description.capabilities.fast = crate::wanted_paths(description.capabilities.fast)?;
            descriptions.push(description);
        }
        let mut cuda =
            Self { transport: choice::asked()?, descriptions, machine: Ok(Machine::new(cards)?) };
        let machine = cuda.machine.as_ref().map_err(Clone::clone)?;
        for (description, card) in cuda.descriptions.iter_mut().zip(machine.cards()) {
            if let Memory::Dedicated { free, .. } = &mut description.memory {
                *free = card.stream.context.free_bytes()?;
            }
        }
        Ok(cuda)
    }

    /// Checks and times every transport among the first `tensor * pipeline` cards. It replaces the
    /// device's buffers.
    ///
    /// # Errors
    ///
    /// If a card fails.
    pub fn try_transports(&mut self, tensor: usize, pipeline: usize) -> Result<Vec<Trial>> {
        self.attempt(|machine| choice::try_all(machine, Groups { tensor, pipeline }))
    }

    fn machine(&mut self) -> Result<&mut Machine> {
        self.machine.as_mut().map_err(|failure| failure.clone())
    }

    /// For work whose failure may leave cards waiting for one another.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Machine) -> Result<T>) -> Result<T> {
        work(self.machine()?).inspect_err(|failure| {
            if let Ok(machine) = std::mem::replace(&mut self.machine, Err(failure.clone())) {
                machine.abandon();
            }
        })
    }

    fn idle_machine(&mut self) -> Result<&mut Machine> {
        self.attempt(Machine::drain)?;
        self.machine()
    }
}

impl Device for Cuda {
    fn cards(&self) -> &[Description] {
        &self.descriptions
    }

    fn connect(&mut self, layout: &Layout) -> Result<()> {
        let groups = Groups { tensor: layout.tensor as usize, pipeline: layout.pipeline() };
        let asked = self.transport;
        self.attempt(|machine| choice::choose(machine, groups, asked))
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        Box::pin(async move { self.idle_machine()?.allocate(buffers) })
    }

    fn write(&mut self, card: usize, buffer: BufferId, offset: u64, bytes: &[u8]) -> Result<()> {
        self.attempt(|machine| machine.card_mut(card).write(buffer, offset, bytes))
    }

    fn copy(
        &mut self,
        card: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<()> {
        self.attempt(|machine| machine.card_mut(card).copy(buffer, from, to, bytes as usize))
    }

    fn porter(&mut self, bytes: usize) -> Result<Box<dyn Porter>> {
        Ok(Box::new(CudaPorter::new(self.idle_machine()?.cards(), bytes)?))
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        Box::pin(async move { self.idle_machine()?.prepare(plan) })
    }

    fn submit(&mut self, job: Job) -> Result<Ticket> {
        self.attempt(|machine| machine.submit(job))
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        Box::pin(async move { self.attempt(|machine| machine.wait(ticket, deadline)) })
    }

    fn jobs_at_once(&self) -> usize {
        self.descriptions.len()
    }

    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        Box::pin(async move { self.attempt(|machine| machine.time(job, deadline)) })
    }

    fn counters(&self) -> Counters {
        self.machine.as_ref().map(|machine| machine.queue.counters).unwrap_or_default()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if let Err(error) = self.attempt(Machine::drain) {
            tracing::debug!("the cards' memory is left to the driver: {error}");
        }
    }
}
