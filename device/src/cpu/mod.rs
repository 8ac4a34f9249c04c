//! The CPU device: the reference for every kernel, and the fallback where there is no GPU.
//!
//! Each row is computed by itself, in an order that neither the step nor the thread count affects.

mod attention;
mod buffers;
pub(super) mod cache;
mod epilogue;
mod float;
mod instructions;
mod integer;
mod matmul;
mod routing;
mod rowwise;
mod sample;
mod simd;

use std::collections::BTreeMap;
use std::future::ready;
use std::time::{Duration, Instant};

use buffers::Buffers;
use fearless_simd::Level;
pub use instructions::Instructions;
use laguna_compiler::plan::{Access, BufferId, Kernel, Plan, Rows};
use laguna_compiler::step::StepView;
use laguna_compiler::{Target, Tiling};
use matmul::Reader;
use rayon::prelude::*;

use super::{Counters, Description, Device, DeviceError, Job, Memory, Pending, PlanId};
use laguna_compiler::human_bytes;

pub struct Cpu {
    description: Description,
    /// The vector instructions to use.
    level: Level,
    buffers: Buffers,
    /// For each launch of each plan, its stages.
    plans: Vec<Vec<Vec<Stage>>>,
    counters: Counters,
}

/// A kernel that neither routes nor combines besides, with what can be made for it beforehand.
struct Stage {
    kernel: Kernel,
    written: Vec<BufferId>,
    /// For each part of a matmul's weights.
    readers: Vec<Reader>,
}

/// What a kernel may read.
struct Inputs<'a> {
    buffers: &'a Buffers,
    step: StepView<'a>,
    level: Level,
}

impl Inputs<'_> {
    fn active(&self, rows: Rows) -> usize {
        rows.slots as usize
            * if rows.outputs { self.step.outputs.len() } else { self.step.rows.len() }
    }

    /// The input row that a result's row comes from.
    fn source_row(&self, row: usize, select_outputs: bool) -> usize {
        if select_outputs { self.step.outputs[row].row as usize } else { row }
    }
}

impl Cpu {
    /// With the best instructions that the processor has.
    #[expect(clippy::new_without_default, reason = "it asks the system for its memory")]
    pub fn new() -> Self {
        let best = Instructions::available().last().and_then(|best| Self::with(best).ok());
        best.expect("every processor has the baseline")
    }

    pub fn with(instructions: Instructions) -> Result<Self, DeviceError> {
        let level = instructions.level().ok_or_else(|| {
            let available: Vec<_> = Instructions::available().map(Instructions::name).collect();
            let (wanted, available) = (instructions.name(), available.join(", "));
            DeviceError::new(format!("this processor lacks {wanted}; it has {available}"))
        })?;
        let name =
            format!("CPU ({} threads, {})", rayon::current_num_threads(), instructions.name());
        // Splits only cost here: rows and heads give enough parallel work.
        let tiling = Tiling { splits: 2, prefill_workgroups: 1, ..Tiling::GPU };
        let integer_products = instructions != Instructions::Baseline;
        let target = Target { tiling, integer_products, ..Target::DESKTOP };
        Ok(Self {
            description: Description { name, target, memory: Memory::of_host() },
            level,
            buffers: Buffers::default(),
            plans: Vec::new(),
            counters: Counters::default(),
        })
    }

    /// Calls `between` before the first launch and after each.
    fn run_launches(&mut self, job: Job, mut between: impl FnMut() + Send) {
        for &(buffer, offset, words) in job.writes {
            self.buffers.get_mut(buffer)[offset..][..words.len()].copy_from_slice(words);
        }
        let (buffers, launches) = (&mut self.buffers, &self.plans[job.plan.0]);
        // Entering the pool once spares a hand-over to it for every kernel.
        rayon::scope(|_| {
            between();
            for stages in launches {
                let due = stages.iter().filter(|stage| stage.kernel.runs_at(job.context));
                due.for_each(|stage| stage.run(buffers, self.level));
                between();
            }
        });
        self.counters.waits += 1;
    }

    pub(super) fn words(&mut self, buffer: BufferId) -> &mut [u32] {
        self.buffers.get_mut(buffer)
    }

    pub(super) fn launch(&mut self, kernel: &Kernel) {
        Stage::all_of(kernel).iter().for_each(|stage| stage.run(&mut self.buffers, self.level));
    }
}

impl Stage {
    fn all_of(kernel: &Kernel) -> Vec<Self> {
        let stages = if let Kernel::Matmul(matmul) = kernel { matmul.stages() } else { None };
        stages.unwrap_or_else(|| vec![kernel.clone()]).into_iter().map(Self::new).collect()
    }

    fn new(kernel: Kernel) -> Self {
        let written = kernel.bindings().into_iter().filter(|&(_, access)| access == Access::Write);
        let readers = match &kernel {
            Kernel::Matmul(matmul) => (matmul.weights.parts.iter())
                .map(|part| Reader::new(part.format, matmul.weights.columns))
                .collect(),
            _ => Vec::new(),
        };
        Self { written: written.map(|(id, _)| id).collect(), readers, kernel }
    }

    fn run(&self, buffers: &mut Buffers, level: Level) {
        buffers.writing(&self.written, |buffers, out| {
            let inputs =
                &Inputs { buffers, step: StepView::new(buffers.get(BufferId::Step)), level };
            match &self.kernel {
                Kernel::Embed(kernel) => matmul::embed(kernel, inputs, out),
                Kernel::Matmul(kernel) => matmul::matmul(kernel, &self.readers, inputs, out),
                Kernel::Map(kernel) => rowwise::map(kernel, inputs, out),
                Kernel::Spans(kernel) => rowwise::spans(kernel, inputs, out),
                Kernel::Attention(kernel) => attention::attention(kernel, inputs, out),
                Kernel::Route(kernel) => routing::route(kernel, inputs, out),
                Kernel::Group(kernel) => routing::group(kernel, inputs, out),
                Kernel::SliceMax(kernel) => sample::slice_max(kernel, inputs, out),
                Kernel::Sample(kernel) => sample::sample(kernel, inputs, out),
                Kernel::Score(kernel) => sample::score(kernel, inputs, out),
                Kernel::Exchange(_) => unreachable!("one card exchanges nothing"),
            }
        });
    }
}

impl Device for Cpu {
    fn cards(&self) -> &[Description] {
        std::slice::from_ref(&self.description)
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        let buffers = &buffers[0];
        (self.buffers, self.plans) = (Buffers::default(), Vec::new());
        self.counters.objects += buffers.len() as u64;
        let allocated = Buffers::new(buffers).ok_or_else(|| {
            DeviceError::new(format!(
                "out of memory: the model needs {}",
                human_bytes(buffers.values().sum())
            ))
        });
        Box::pin(ready(allocated.map(|buffers| self.buffers = buffers)))
    }

    fn write(
        &mut self,
        _: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        copy_in_parallel(
            bytes,
            &mut self.buffers.get_mut(buffer)[offset as usize..][..bytes.len()],
        );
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
        let ranges = self.buffers.get_mut::<u8>(buffer).get_disjoint_mut([from, to]);
        let [source, destination] = ranges.expect("the ranges are in the buffer, and apart");
        copy_in_parallel(source, destination);
        Ok(())
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        self.plans.push(plan.launches.iter().map(|launch| Stage::all_of(&launch.kernel)).collect());
        Box::pin(ready(Ok(PlanId(self.plans.len() - 1))))
    }

    fn run<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Vec<u32>>> {
        self.run_launches(job, || {});
        let reads =
            job.reads.iter().map(|&(_, buffer, words)| self.buffers.get(buffer)[..words].to_vec());
        Box::pin(ready(Ok(reads.collect())))
    }

    fn time<'a>(&'a mut self, job: Job<'a>) -> Pending<'a, Vec<Duration>> {
        let mut moments = Vec::new();
        self.run_launches(job, || moments.push(Instant::now()));
        Box::pin(ready(Ok(moments.windows(2).map(|pair| pair[1] - pair[0]).collect())))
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

/// How many tasks of so many multiplications are worth handing to another thread.
fn grain(work: usize) -> usize {
    (1_usize << 16).div_ceil(work.max(1))
}

/// A dot product in an order that is fixed and that the compiler can vectorise.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 16;
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

fn normalise(x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = (dot(x, x) / x.len() as f32 + eps).sqrt().recip();
    x.iter_mut().zip(weight).for_each(|(x, weight)| *x *= scale * weight);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrower_vectors_agree_with_the_widest() {
        for instructions in Instructions::available() {
            let mut cpu = Cpu::with(instructions).unwrap();
            pollster::block_on(crate::check::start_up(&mut cpu)).unwrap();
        }
    }
}
