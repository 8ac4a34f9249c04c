//! A case's buffers on the CPU: random weights, a random cache and the step.

mod step;
mod weights;

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use laguna_compiler::format::Format;
use laguna_compiler::plan::{BufferId, Kernel, Launch, Plan};
use laguna_compiler::step::PAGE;
use laguna_compiler::tensors::Role;
use laguna_compiler::{Layout, Model, Options, Program, Upload, compile_shapes};

use super::{Case, across};
use crate::cpu::Processor;
use crate::{Description, DeviceError};

/// NaN as one f32, and as two f16.
pub(super) const POISON: u32 = 0x7fc1_7fc1;

pub(super) fn options(case: &Case) -> Options {
    let (sequences, max_model_len) = (case.segments.len() as u32, case.context());
    Options {
        fuse: case.fuse,
        layout: Layout { tensor: case.tensor, ..Layout::one_card() },
        cache_element: case.cache_element,
        rounded: case.rounded,
        round_inputs: case.rounds,
        max_model_len,
        pages: [sequences * max_model_len.div_ceil(PAGE) + 1; 2],
        max_sequences: sequences,
        decode_rows: case.rows,
        prefill_rows: case.rows,
        overlapped: false,
        usual_drafts: 0,
        inspect: false,
        offload: Default::default(),
    }
}

/// A case's step, for cards that are all like one.
pub(super) struct Compiled {
    model: Model,
    program: Program,
}

impl Compiled {
    pub(super) fn new(case: &Case, device: &Description) -> Result<Self, DeviceError> {
        let failed =
            |error: &dyn std::fmt::Display| DeviceError::new(format!("{}: {error}", case.name));
        let model = Model::new(&case.config, None).map_err(|error| failed(&error))?;
        let formats: Vec<Format> = model.tensors().matrices.iter().map(&case.format).collect();
        let options = options(case);
        // A launch binds up to three buffers of weights.
        let affordable = device.memory.usable(0.25).unwrap_or(u64::MAX);
        let mut card = device.capabilities.split_at(affordable.min(case.split_bytes));
        card.longest_submission.flops = card.longest_submission.flops.min(case.submission_flops);
        let shape = options.step_shape(Role::Target, case.family, case.rows);
        let cards = vec![card; case.tensor as usize];
        let program = compile_shapes(&model, &formats, &cards, &options, &[shape])
            .map_err(|error| failed(&error))?;
        Ok(Self { model, program })
    }

    pub(super) fn plan(&self) -> &Plan {
        &self.program.plans[0]
    }
}

pub(super) struct State {
    /// One for each card.
    cpus: Vec<Processor>,
    pub plan: Plan,
    /// Of the first card's buffers.
    pub sizes: BTreeMap<BufferId, u64>,
    uploads: Vec<Upload>,
    /// The byte ranges of the first card's weight buffers that are not zero.
    weights: Vec<(BufferId, Range<usize>)>,
}

impl State {
    /// `earlier` must be of the same model. Its weights are taken, if they lie in the same places.
    pub(super) fn new(
        case: &Case,
        Compiled { model, mut program }: Compiled,
        earlier: Option<Self>,
    ) -> Result<Self, DeviceError> {
        let earlier = earlier.filter(|earlier| earlier.uploads == program.uploads);
        let mut state = Self {
            cpus: program.buffers.iter().map(Processor::new).collect::<Result<_, _>>()?,
            plan: program.plans.remove(0),
            sizes: program.buffers[0].clone(),
            uploads: std::mem::take(&mut program.uploads),
            weights: Vec::new(),
        };
        for &buffer in program.buffers[0].keys() {
            if matches!(buffer, BufferId::Cache(_) | BufferId::Scratch(_)) {
                state.words(buffer).fill(POISON);
            }
        }
        let mut rng = Rng::with_seed(case.seed);
        if let Some(Self { cpus, weights, .. }) = earlier {
            let is_constant =
                |id| matches!(id, BufferId::Weights(_) | BufferId::Vector(_) | BufferId::Grids);
            state.cpus.iter_mut().zip(cpus).for_each(|(cpu, old)| cpu.inherit(old, is_constant));
            state.weights = weights;
        } else {
            state.fill_weights(case, &model, &program.buffers, &mut rng);
        }
        state.fill_step(case, &mut program.encoder, &mut rng);
        Ok(state)
    }

    /// A buffer of the first card.
    pub(super) fn words(&mut self, buffer: BufferId) -> &mut [u32] {
        self.cpus[0].words(buffer)
    }

    pub(super) fn launch(&mut self, launch: &Launch) {
        match &launch.kernel {
            Kernel::Exchange(exchange) => across::exchange(&mut self.cpus, exchange),
            Kernel::Sum(sum) => across::sum(&mut self.cpus, sum),
            kernel => self.cpus[launch.card].launch(kernel),
        }
    }

    /// The byte ranges that a device needs of a buffer.
    pub(super) fn filled(&self, buffer: BufferId) -> Vec<Range<usize>> {
        let whole =
            (!matches!(buffer, BufferId::Weights(_))).then_some(0..self.sizes[&buffer] as usize);
        let uploads =
            self.weights.iter().filter(|(id, _)| *id == buffer).map(|(_, range)| range.clone());
        uploads.chain(whole).collect()
    }
}
