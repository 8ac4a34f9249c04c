//! The launches on which candidates are timed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use laguna_compiler::config::ModelConfig;
use laguna_compiler::format::{CacheElement, Format};
use laguna_compiler::plan::{BufferId, Family, Kernel, Plan};
use laguna_compiler::step::{DECODE_ROWS, PAGE, Row, StepInput};
use laguna_compiler::tensors::Role;
use laguna_compiler::{Capabilities, Layout, Model, Options, Rounded, compile_shapes};
use laguna_shaders::Tiling;
use serde_json::json;

use crate::gpu::Gpu;
use crate::{Device, DeviceError, Job};

/// The position after a probe's last row.
const CONTEXT: u32 = 256;
/// Candidates take turns for about this long. Each counts with its best run, which is the one that
/// other programs and a card's slow clock after idling have harmed least.
const TIMING: Duration = Duration::from_millis(200);
const FEWEST_ROUNDS: u32 = 3;

/// Part of a step of a dense model whose weights are zero: its MLPs' gate and up, or its attention.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Probe {
    OneRow,
    Verify,
    Prefill,
    Attention,
}

struct Trial {
    plan: Plan,
    buffers: BTreeMap<BufferId, u64>,
    /// Its records alone: no launch that is timed reads rotary values.
    step: Vec<u32>,
}

impl Probe {
    /// The time that it takes in each tiling.
    pub(super) async fn time(
        self,
        gpu: &mut Gpu,
        tilings: &[Tiling],
    ) -> Result<Vec<Duration>, DeviceError> {
        let card = gpu.description.capabilities;
        let trials = tilings.iter().map(|tiling| self.trial(tiling.applied_to(card)));
        let trials = trials.collect::<Result<Vec<_>, _>>()?;
        let mut buffers = BTreeMap::new();
        for Trial { plan, buffers: sizes, .. } in &trials {
            for (id, _) in plan.launches.iter().flat_map(|launch| launch.kernel.bindings()) {
                let most = buffers.entry(id).or_default();
                *most = sizes[&id].max(*most);
            }
        }
        gpu.allocate(&[buffers]).await?;

        let writes: Vec<_> =
            trials.iter().map(|trial| [(BufferId::Step, 0, &trial.step[..])]).collect();
        let mut jobs = Vec::new();
        for ((trial, writes), &tiling) in trials.iter().zip(&writes).zip(tilings) {
            gpu.retile(tiling);
            let plan = gpu.prepare(&trial.plan).await?;
            let job = Job { writes, plan, context: CONTEXT, reads: &[] };
            // Some drivers compile only now.
            gpu.complete(job).await?;
            jobs.push(job);
        }
        let (started, mut best) = (Instant::now(), vec![Duration::MAX; jobs.len()]);
        for _ in (0..).take_while(|&round| round < FEWEST_ROUNDS || started.elapsed() < TIMING) {
            for (&job, best) in jobs.iter().zip(&mut best) {
                let submitted = Instant::now();
                gpu.complete(job).await?;
                *best = submitted.elapsed().min(*best);
            }
        }
        Ok(best)
    }

    fn trial(self, card: Capabilities) -> Result<Trial, DeviceError> {
        // On a GPU, decode reads 200 MB, which no cache holds. A software driver is bound by
        // arithmetic, and gets about a millisecond of it.
        let is_gpu = card.blocking.staged_prefill;
        let (hidden, width) = if is_gpu { (3072, 4096) } else { (512, 512) };
        let (family, rows, layers) = match self {
            Self::OneRow => (Family::Decode, 1, 8),
            Self::Verify => (Family::Decode, DECODE_ROWS, if is_gpu { 8 } else { 1 }),
            Self::Prefill | Self::Attention => {
                (Family::Prefill, if is_gpu { CONTEXT } else { 32 }, 1)
            }
        };
        let config = json!({
            "model_type": "llama", "vocab_size": 256, "num_hidden_layers": layers,
            "hidden_size": hidden, "intermediate_size": width,
            "num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 64,
        });
        let config = ModelConfig::parse(&config).expect("the config is valid");
        let model = Model::new(&config, None).expect("the config is valid");
        let formats = vec![Format::Q8_0; model.tensors().matrices.len()];
        let options = Options {
            fuse: true,
            layout: Layout::one_card(),
            cache_element: CacheElement::F16,
            rounded: Rounded::Neither,
            round_inputs: true,
            max_model_len: CONTEXT,
            pages: [CONTEXT / PAGE; 2],
            max_sequences: 1,
            decode_rows: rows,
            prefill_rows: rows,
            overlapped: false,
            usual_drafts: 0,
            inspect: false,
            offload: Default::default(),
        };
        let shape = options.step_shape(Role::Target, family, rows);
        let mut program = compile_shapes(&model, &formats, &[card], &options, &[shape])
            .map_err(|error| DeviceError::new(error.to_string()))?;

        let mut plan = program.plans.remove(0);
        plan.launches.retain(|launch| match &launch.kernel {
            Kernel::Matmul(matmul) => matmul.paired && self != Self::Attention,
            Kernel::Attention(_) => self == Self::Attention,
            _ => false,
        });
        let mut step = StepInput::default();
        let row = |position| Row { token: 0, position, pages: [0; 2] };
        step.push_segment((CONTEXT - rows..CONTEXT).map(row), 0, plan.attention_rows);
        let (_, records) = program.encoder.encode(&step).next().expect("every step has records");
        let step = records.to_vec();
        Ok(Trial { plan, buffers: program.buffers.remove(0), step })
    }
}
