//! One layer's attention by itself, from its projected rows to its gated output.

use std::ops::Range;

use bytemuck::cast_slice;
use fastrand::Rng;
use half::f16;
use laguna_compiler::config::dimensions;
use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{Attention, BufferId, Family, Kernel, Launch};
use laguna_compiler::step::{PAGE, Row, StepInput};
use laguna_compiler::tensors::Role;
use laguna_compiler::{Capabilities, Options, Program, compile_shapes};
use laguna_device::{Device, Job};
use laguna_runtime::{Blueprint, Settings};
use pollster::block_on;
use serde_json::json;

use crate::cuda_sass::RTX_3090;

/// A layer with one KV head and an f16 cache, and the positions that a sequence goes through it.
#[derive(Clone)]
pub(super) struct Layer {
    pub head_dim: u32,
    pub group: u32,
    pub window: Option<u32>,
    pub card: Capabilities,
    pub family: Family,
    pub rounds: bool,
    /// Off, a joined launch runs as the plain ones that it stands for.
    pub joins: bool,
    pub prefetches: bool,
    /// The cache holds those before them.
    pub positions: Range<u32>,
    pub rows_a_step: u32,
    /// The position whose row is all NaN.
    pub spoilt: Option<u32>,
}

impl Layer {
    /// A full layer of S, in one step.
    pub(super) fn new(family: Family, positions: Range<u32>) -> Self {
        Self {
            head_dim: 128,
            group: 6,
            window: None,
            card: RTX_3090.capabilities(),
            family,
            rounds: true,
            joins: true,
            prefetches: true,
            rows_a_step: positions.len() as u32,
            positions,
            spoilt: None,
        }
    }

    fn compile(&self) -> Program {
        let mut config = dimensions::config("s-2.1").expect("the name is built in");
        let kind = if self.window.is_some() { "sliding_attention" } else { "full_attention" };
        let changes = json!({
            "num_hidden_layers": 1, "layer_types": [kind], "sliding_window": self.window.unwrap_or(1),
            "head_dim": self.head_dim, "num_key_value_heads": 1, "num_attention_heads_per_layer": [self.group],
            "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64,
        });
        for (key, value) in changes.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        let folder = tempfile::tempdir().expect("a temporary folder");
        std::fs::write(folder.path().join("config.json"), config.to_string()).expect("room for it");
        let (blueprint, formats) =
            Blueprint::from_configs(folder.path(), None).expect("it is valid");
        let options = Options {
            cache_element: CacheElement::F16,
            round_inputs: self.rounds,
            max_model_len: self.positions.end,
            pages: [self.positions.end.div_ceil(PAGE); 2],
            ..Settings::default().options(&blueprint).expect("valid settings")
        };
        let shape = options.step_shape(Role::Target, self.family, self.rows_a_step);
        compile_shapes(&blueprint.model, &formats, &[self.card], &options, &[shape])
            .expect("it compiles")
    }

    pub(super) fn attention(&self) -> Attention {
        let launches = self.compile().plans.remove(0).launches;
        let found = launches.into_iter().find_map(|launch| match launch.kernel {
            Kernel::Attention(attention) => Some(attention),
            _ => None,
        });
        found.expect("the layer has attention")
    }

    /// Each position's output. A position gets the same input in every run.
    pub(super) fn run(&self, device: &mut dyn Device) -> Vec<Vec<f32>> {
        let Program { buffers, plans, mut encoder, .. } = self.compile();
        let all = &plans[0].launches;
        let at = all.iter().position(|launch| matches!(launch.kernel, Kernel::Attention(_)));
        let at = at.expect("the layer has attention");
        let (own, stages) = match all[at].kernel.stages() {
            Some(stages) => (&all[at..=at], stages),
            None => {
                let own = &all[at - 1..=at + 1];
                (own, own.iter().map(|launch| launch.kernel.clone()).collect())
            }
        };
        let [Kernel::Spans(spans), Kernel::Attention(attention), Kernel::Map(merge)] = &stages[..]
        else {
            panic!("attention is three plain launches");
        };
        let plain = |kernel: &Kernel| Launch { kernel: kernel.clone(), ..own[0].clone() };
        let launches = if self.joins { own.to_vec() } else { stages.iter().map(plain).collect() };

        block_on(device.allocate(&buffers)).expect("there is room");
        let mut write = |buffer, bytes: &[u8]| device.write(0, buffer, 0, bytes).expect("it fits");
        let rng = &mut Rng::with_seed(1);
        for norm in spans.jobs.iter().filter_map(|job| job.norm) {
            let gains: Vec<f32> = (0..self.head_dim).map(|_| 0.5 + rng.f32()).collect();
            write(norm.weight, cast_slice(&gains));
        }
        let table: Vec<u32> = (0..self.positions.end.div_ceil(PAGE)).collect();
        write(BufferId::PageTable(attention.cache.pool), cast_slice(&table));
        // Values are positive, so that their sums grow and the errors of those do not cancel.
        let half_page = (PAGE * self.head_dim) as usize;
        let channel =
            |index: usize| rng.f32() + if (index / half_page) % 2 == 1 { 0.5 } else { -0.5 };
        let history = (0..2 * half_page * table.len()).map(channel);
        let history: Vec<u16> = history.map(|value| f16::from_f32(value).to_bits()).collect();
        write(attention.cache.shards[0], cast_slice(&history));

        let plan = block_on(device.prepare(&plans[0].with_launches(launches))).expect("it loads");
        let (input, out) = (spans.jobs[0].input, merge.epilogue.out);
        encoder.prefetch = self.prefetches;
        let mut outputs = Vec::new();
        for first in self.positions.clone().step_by(self.rows_a_step as usize) {
            let positions = first..self.positions.end.min(first + self.rows_a_step);
            let row = |position| Row { token: 0, position, pages: [position / PAGE; 2] };
            let mut step = StepInput::default();
            step.push_segment(positions.clone().map(row), 0, plans[0].attention_rows);
            let rows: Vec<f32> = positions.flat_map(|at| self.input(at, input.stride)).collect();
            let step_writes = encoder.encode(&step).map(|(at, words)| (BufferId::Step, at, words));
            let writes: Vec<_> =
                step_writes.chain([(input.buffer, 0, cast_slice(&rows))]).collect();
            let reads = [(0, out.buffer, step.rows.len() * out.stride as usize)];
            let job = Job { writes: &writes, plan, context: step.context(), reads: &reads };
            let found = block_on(device.complete(job)).expect("the device works").remove(0);
            outputs.extend(cast_slice(&found).chunks(out.stride as usize).map(<[f32]>::to_vec));
        }
        outputs
    }

    /// A row's queries, key, value and gates.
    fn input(&self, position: u32, width: u32) -> impl Iterator<Item = f32> {
        let (mut rng, is_spoilt) = (Rng::with_seed(position.into()), self.spoilt == Some(position));
        (0..width).map(move |_| if is_spoilt { f32::NAN } else { 2.0 * rng.f32() - 1.0 })
    }
}
