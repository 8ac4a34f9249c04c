//! Runs kernels on the CPU's buffers, and returns when they are done.

use std::collections::BTreeMap;

use fearless_simd::Level;
use laguna_compiler::plan::{Access, BufferId, Kernel};
use laguna_compiler::step::StepView;

use super::buffers::Buffers;
use super::matmul::{self, Reader};
use super::{Inputs, Instructions, attention, election, routing, rowwise, sample};
use crate::DeviceError;

pub(crate) struct Processor {
    /// The vector instructions to use.
    pub(super) level: Level,
    pub(super) buffers: Buffers,
}

/// A kernel that joins no others, with what can be made for it beforehand.
pub(crate) struct Stage {
    kernel: Kernel,
    written: Vec<BufferId>,
    /// For each part of a matmul's weights.
    readers: Vec<Reader>,
}

impl Processor {
    /// With the best instructions that there are, and zeroed buffers of these sizes.
    pub(crate) fn new(sizes: &BTreeMap<BufferId, u64>) -> Result<Self, DeviceError> {
        let level = Instructions::best().level().expect("the best instructions are available");
        Ok(Self { level, buffers: Buffers::new(sizes)? })
    }

    pub(crate) fn words(&mut self, buffer: BufferId) -> &mut [u32] {
        self.buffers.get_mut(buffer)
    }

    pub(crate) fn read(&self, buffer: BufferId) -> &[u32] {
        self.buffers.get(buffer)
    }

    /// Takes some of `other`'s buffers, in place of its own.
    pub(crate) fn inherit(&mut self, other: Self, wanted: impl Fn(BufferId) -> bool) {
        self.buffers.inherit(other.buffers, wanted);
    }

    pub(crate) fn launch(&mut self, kernel: &Kernel) {
        self.run(&Stage::all_of(kernel), u32::MAX);
    }

    /// The stages of one launch, in a step whose longest sequence has `context` positions.
    pub(crate) fn run(&mut self, stages: &[Stage], context: u32) {
        let due = stages.iter().filter(|stage| stage.kernel.runs_at(context));
        due.for_each(|stage| stage.run(&mut self.buffers, self.level));
    }
}

impl Stage {
    pub(crate) fn all_of(kernel: &Kernel) -> Vec<Self> {
        kernel.stages().unwrap_or_else(|| vec![kernel.clone()]).into_iter().map(Self::new).collect()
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
                Kernel::Nominate(kernel) => election::nominate(kernel, inputs, out),
                Kernel::Elect(kernel) => election::elect(kernel, inputs, out),
                Kernel::Admit(_) => unreachable!("the host admits experts between jobs"),
                Kernel::Exchange(_) | Kernel::Sum(_) => unreachable!("one card exchanges nothing"),
            }
        });
    }
}
