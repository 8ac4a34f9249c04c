//! The CPU device: the reference for every kernel, and the fallback where there is no GPU.
//!
//! Each row is computed by itself, in an order that neither the step nor the thread count affects.

mod attention;
pub(super) mod cache;
mod codes;
mod epilogue;
mod matmul;
mod products;
mod routing;
mod rowwise;
mod sample;
mod scales;
mod simd;
mod weights;

use std::collections::BTreeMap;
use std::future::ready;
use std::time::{Duration, Instant};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::Level;
use laguna_compiler::Target;
use laguna_compiler::plan::{Access, BufferId, Kernel, Plan, Rows, View};
use laguna_compiler::step::StepView;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{Counters, Description, Device, DeviceError, Job, Memory, Pending, PlanId};
use crate::human_bytes;

pub struct Cpu {
    description: Description,
    /// The vector instructions to use.
    level: Level,
    buffers: Buffers,
    /// Each kernel with the buffers that it writes.
    plans: Vec<Vec<(Kernel, Vec<BufferId>)>>,
    counters: Counters,
}

#[derive(Default)]
struct Buffers(FxHashMap<BufferId, Vec<u32>>);

impl Buffers {
    fn get<T: Pod>(&self, id: BufferId) -> &[T] {
        cast_slice(&self.0[&id])
    }

    fn get_mut<T: Pod>(&mut self, id: BufferId) -> &mut [T] {
        cast_slice_mut(self.0.get_mut(&id).expect("the plan's buffers are allocated"))
    }

    fn row<T: Pod>(&self, view: View, row: usize) -> &[T] {
        &self.get(view.buffer)[view.row(row)]
    }

    fn row_mut<T: Pod>(&mut self, view: View, row: usize) -> &mut [T] {
        &mut self.get_mut(view.buffer)[view.row(row)]
    }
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
    #[expect(clippy::new_without_default, reason = "it asks the system for its memory")]
    pub fn new() -> Self {
        let name = format!("CPU ({} threads)", rayon::current_num_threads());
        // Splits only cost here: rows and heads give enough parallel work.
        let tiling = laguna_compiler::Tiling { splits: 2, ..Target::DESKTOP.tiling };
        let description = Description {
            name,
            target: Target { tiling, ..Target::DESKTOP },
            memory: Memory::of_host(),
        };
        Self {
            description,
            level: Level::new(),
            buffers: Buffers::default(),
            plans: Vec::new(),
            counters: Counters::default(),
        }
    }

    /// Calls `between` before the first launch and after each.
    fn run_launches(&mut self, job: Job, mut between: impl FnMut() + Send) {
        for &(buffer, offset, words) in job.writes {
            self.buffers.get_mut(buffer)[offset..][..words.len()].copy_from_slice(words);
        }
        let (buffers, kernels) = (&mut self.buffers, &self.plans[job.plan.0]);
        // Entering the pool once spares a hand-over to it for every kernel.
        rayon::scope(|_| {
            between();
            for (kernel, written) in kernels {
                if kernel.runs_at(job.context) {
                    buffers.launch(kernel, written, self.level);
                }
                between();
            }
        });
        self.counters.waits += 1;
    }

    pub(super) fn words(&mut self, buffer: BufferId) -> &mut [u32] {
        self.buffers.get_mut(buffer)
    }

    pub(super) fn launch(&mut self, kernel: &Kernel) {
        self.buffers.launch(kernel, &written(kernel), self.level);
    }
}

fn written(kernel: &Kernel) -> Vec<BufferId> {
    kernel
        .bindings()
        .into_iter()
        .filter(|&(_, access)| access == Access::Write)
        .map(|(id, _)| id)
        .collect()
}

impl Buffers {
    fn launch(&mut self, kernel: &Kernel, written: &[BufferId], level: Level) {
        if let Kernel::Matmul(matmul) = kernel
            && let Some(stages) = matmul.stages()
        {
            return stages
                .iter()
                .for_each(|stage| self.launch(stage, &self::written(stage), level));
        }
        let mut out = Self(written.iter().filter_map(|id| self.0.remove_entry(id)).collect());
        let step = StepView::new(self.get(BufferId::Step));
        let inputs = Inputs { buffers: self, step, level };
        match kernel {
            Kernel::Embed(kernel) => matmul::embed(kernel, &inputs, &mut out),
            Kernel::Matmul(kernel) => matmul::matmul(kernel, &inputs, &mut out),
            Kernel::Map(kernel) => rowwise::map(kernel, &inputs, &mut out),
            Kernel::Spans(kernel) => rowwise::spans(kernel, &inputs, &mut out),
            Kernel::Attention(kernel) => attention::attention(kernel, &inputs, &mut out),
            Kernel::Route(kernel) => routing::route(kernel, &inputs, &mut out),
            Kernel::Group(kernel) => routing::group(kernel, &inputs, &mut out),
            Kernel::SliceMax(kernel) => sample::slice_max(kernel, &inputs, &mut out),
            Kernel::Sample(kernel) => sample::sample(kernel, &inputs, &mut out),
            Kernel::Score(kernel) => sample::score(kernel, &inputs, &mut out),
            Kernel::Exchange(_) => unreachable!("one card exchanges nothing"),
        }
        self.0.extend(out.0);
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
        let allocate = |(&id, &bytes)| {
            Some((id, bytemuck::try_zeroed_vec(usize::try_from(bytes / 4).ok()?).ok()?))
        };
        let allocated = buffers.iter().map(allocate).collect::<Option<_>>().ok_or_else(|| {
            DeviceError(format!(
                "out of memory: the model needs {}",
                human_bytes(buffers.values().sum())
            ))
        });
        Box::pin(ready(allocated.map(|buffers| self.buffers = Buffers(buffers))))
    }

    fn write(
        &mut self,
        _: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.buffers.get_mut(buffer)[offset as usize..][..bytes.len()].copy_from_slice(bytes);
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
        // One thread alone cannot use all of the memory's bandwidth.
        const PIECE: usize = 1 << 20;
        let [from, to] = [from, to].map(|start| start as usize..(start + bytes) as usize);
        let ranges = self.buffers.get_mut::<u8>(buffer).get_disjoint_mut([from, to]);
        let [source, destination] = ranges.expect("the ranges are in the buffer, and apart");
        destination
            .par_chunks_mut(PIECE)
            .zip(source.par_chunks(PIECE))
            .for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        self.plans.push(
            plan.launches
                .iter()
                .map(|launch| (launch.kernel.clone(), written(&launch.kernel)))
                .collect(),
        );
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
        for level in simd::levels() {
            pollster::block_on(crate::device::check::start_up(&mut Cpu { level, ..Cpu::new() }))
                .unwrap();
        }
    }
}
