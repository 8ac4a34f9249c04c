//! The CPU as a [`Device`].

mod porter;

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use laguna_compiler::plan::{BufferId, Plan};
use laguna_compiler::step::DECODE_ROWS;
use laguna_compiler::{Blocking, Capabilities};
use rayon::prelude::*;
use web_time::Instant;

use super::Instructions;
use super::buffers::Buffers;
use super::processor::{Processor, Stage};
use super::worker::{Outcome, Worker};
use crate::porter::Porter;
use crate::{
    Counters, Deadline, Description, Device, DeviceError, Job, Memory, Pending, PlanId, Reads,
    Ticket,
};

/// Rows and heads give the threads enough to share, so attention's keys are hardly split.
const BLOCKING: Blocking = Blocking {
    decode_rows: DECODE_ROWS,
    expert_rows: DECODE_ROWS,
    staged_prefill: true,
    prefill_rows: 64,
    key_block: 64,
    queries: 48,
    splits: 2,
    attention_workgroups: 0,
    prefill_workgroups: 1,
    query_runs: None,
};

pub struct Cpu {
    description: Description,
    /// Locked by the job that is running.
    processor: Arc<Mutex<Processor>>,
    /// For each launch of each plan, its stages.
    plans: Vec<Arc<[Vec<Stage>]>>,
    worker: Worker,
    in_flight: BTreeMap<u64, Outcome<Reads>>,
    submitted: u64,
    counters: Counters,
}

impl Cpu {
    /// With the best instructions that the processor has.
    #[expect(clippy::new_without_default, reason = "it asks the system for its memory")]
    pub fn new() -> Self {
        Self::with(Instructions::best()).expect("the best instructions are available")
    }

    pub fn with(instructions: Instructions) -> Result<Self, DeviceError> {
        let level = instructions.level().ok_or_else(|| {
            let available: Vec<_> = Instructions::available().map(Instructions::name).collect();
            let (wanted, available) = (instructions.name(), available.join(", "));
            DeviceError::new(format!("this processor lacks {wanted}; it has {available}"))
        })?;
        let threads = rayon::current_num_threads();
        let plural = if threads == 1 { "" } else { "s" };
        let name = format!("CPU ({threads} thread{plural}, {})", instructions.name());
        let integer_products = instructions != Instructions::Baseline;
        let description = Description {
            name,
            capabilities: Capabilities { integer_products, ..Capabilities::unlimited(BLOCKING) },
            tiling: None,
            memory: Memory::of_host(),
            least_flops_per_second: 1e8,
        };
        Ok(Self {
            description,
            processor: Arc::new(Mutex::new(Processor { level, buffers: Buffers::default() })),
            plans: Vec::new(),
            worker: Worker::default(),
            in_flight: BTreeMap::new(),
            submitted: 0,
            counters: Counters::default(),
        })
    }

    /// It is busy only with a job that has missed its deadline.
    fn idle_processor(&self) -> Result<MutexGuard<'_, Processor>, DeviceError> {
        self.processor.try_lock().map_err(|_| DeviceError::overdue(&self.description.name))
    }

    /// Makes the job's writes, and then gives `work` the plan's launches.
    fn start<T: Send + 'static>(
        &self,
        job: Job,
        work: impl FnOnce(&mut Processor, &[Vec<Stage>]) -> T + Send + 'static,
    ) -> Outcome<T> {
        let (processor, plan) = (Arc::clone(&self.processor), Arc::clone(&self.plans[job.plan.0]));
        let writes = job.owned_writes();
        self.worker.start(move || {
            let mut processor = processor.lock().expect("no earlier job has panicked");
            for (buffer, offset, words) in writes {
                processor.words(buffer)[offset..][..words.len()].copy_from_slice(&words);
            }
            work(&mut processor, &plan)
        })
    }

    fn finish<T: 'static>(&mut self, outcome: Outcome<T>, deadline: &Deadline) -> Pending<'_, T> {
        self.counters.waits += 1;
        let overdue = || DeviceError::overdue(&self.description.name);
        Box::pin(ready(outcome.wait(deadline).ok_or_else(overdue)))
    }
}

impl Device for Cpu {
    fn cards(&self) -> &[Description] {
        std::slice::from_ref(&self.description)
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        self.plans.clear();
        self.counters.objects += buffers[0].len() as u64;
        Box::pin(async move {
            let mut processor = self.idle_processor()?;
            // The old ones go first, so that both need not fit.
            processor.buffers = Buffers::default();
            processor.buffers = Buffers::new(&buffers[0])?;
            Ok(())
        })
    }

    fn write(
        &mut self,
        _: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        let buffers = &mut self.idle_processor()?.buffers;
        copy_in_parallel(bytes, &mut buffers.get_mut(buffer)[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn copy(
        &mut self,
        _: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<(), DeviceError> {
        let [from, to] = [from, to].map(|start| start as usize..(start + bytes) as usize);
        let buffers = &mut self.idle_processor()?.buffers;
        let ranges = buffers.get_mut::<u8>(buffer).get_disjoint_mut([from, to]);
        let [source, destination] = ranges.expect("the ranges are in the buffer, and apart");
        copy_in_parallel(source, destination);
        Ok(())
    }

    fn porter(&mut self, _: usize) -> Result<Box<dyn Porter>, DeviceError> {
        Ok(Box::new(porter::CpuPorter(Arc::clone(&self.processor))))
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        self.plans.push(plan.launches.iter().map(|launch| Stage::all_of(&launch.kernel)).collect());
        Box::pin(ready(Ok(PlanId(self.plans.len() - 1))))
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        let (context, reads) = (job.context, job.reads.to_vec());
        let outcome = self.start(job, move |processor, launches| {
            launches.iter().for_each(|stages| processor.run(stages, context));
            let read = |(_, buffer, words)| processor.words(buffer)[..words].to_vec();
            reads.into_iter().map(read).collect()
        });
        self.submitted += 1;
        self.in_flight.insert(self.submitted, outcome);
        Ok(Ticket(self.submitted))
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        let outcome = self.in_flight.remove(&ticket.0).expect("the ticket is this device's");
        self.finish(outcome, deadline)
    }

    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        let context = job.context;
        let outcome = self.start(job, move |processor, launches| {
            let time = |stages: &Vec<Stage>| {
                let started = Instant::now();
                processor.run(stages, context);
                started.elapsed()
            };
            launches.iter().map(time).collect()
        });
        self.finish(outcome, deadline)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}

/// One thread alone can neither use all of the memory's bandwidth, nor fault pages in as fast.
fn copy_in_parallel(source: &[u8], destination: &mut [u8]) {
    const PIECE: usize = 1 << 20;
    let pieces = destination.par_chunks_mut(PIECE).zip(source.par_chunks(PIECE));
    pieces.for_each(|(to, from)| to.copy_from_slice(from));
}

#[cfg(test)]
mod tests;
