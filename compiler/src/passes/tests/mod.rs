//! Each pass on small graphs. The snapshots show what it was given and what it made.

mod fuse;
mod join;
mod lower;
mod narrow;
mod shard;
mod split;

use super::{Context, Placement, Schedule, Sharded, merge};
use crate::format::{CacheElement, Float, Format};
use crate::ir::{Builder, NodeId, Resources};
use crate::plan::{Family, Launch, Output, Plan};
use crate::tensors::Role;
use crate::{Blocking, Capabilities, CompileError, Layout, Model, Options, Rounded};

const HIDDEN: u32 = 64;
const CARD: Capabilities = Capabilities::unlimited(Blocking {
    decode_rows: 16,
    expert_rows: 16,
    staged_prefill: true,
    prefill_rows: 64,
    key_block: 64,
    queries: 48,
    splits: 2,
    attention_workgroups: 0,
    prefill_workgroups: 1,
    query_runs: None,
});

type Layer = fn(&mut Builder, NodeId) -> NodeId;

fn mlp(b: &mut Builder, x: NodeId) -> NodeId {
    let u = b.norm("norm", x);
    let (gate, up) = (b.linear("gate_proj", 256, u), b.linear("up_proj", 256, u));
    let gate = b.silu(gate);
    let product = b.mul(gate, up);
    let down = b.linear("down_proj", HIDDEN, product);
    b.add(x, down)
}

/// Four heads of 16 on two KV heads.
fn attention(b: &mut Builder, x: NodeId) -> NodeId {
    let [q, k, v] = [("q", 64), ("k", 32), ("v", 32)].map(|(name, rows)| b.linear(name, rows, x));
    let k = b.norm_each("k_norm", 16, k);
    let store = b.store(None, 16, k, v);
    let attended = b.attention(q, store);
    b.linear("o", HIDDEN, attended)
}

/// Two of four experts.
fn mixture(b: &mut Builder, x: NodeId) -> NodeId {
    let scores = b.linear("router", 4, x);
    let routing = b.route("bias", 2, 1.0, scores);
    let up = b.expert_linear("up", 32, x, routing);
    let down = b.expert_linear("down", HIDDEN, up, routing);
    b.combine(down, routing)
}

/// An embedding and some layers, with what they are compiled for.
struct Bench {
    model: Model,
    format: Format,
    cards: Vec<Capabilities>,
    options: Options,
}

impl Bench {
    fn new(layers: &[Layer]) -> Self {
        let mut resources = Resources::default();
        let mut b = Builder::new(&mut resources, Role::Target, 1e-6);
        let mut x = b.embed("embed", 10, HIDDEN);
        for (index, layer) in (1..).zip(layers) {
            x = b.scope(&format!("l{index}"), |b| layer(b, x));
            b.output(Output::Hidden(index), x);
        }
        let target = b.finish();
        let options = Options {
            fuse: true,
            layout: Layout::one_card(),
            cache_element: CacheElement::F16,
            rounded: Rounded::Neither,
            round_inputs: true,
            max_model_len: 1024,
            pages: [64, 0],
            max_sequences: 1,
            decode_rows: 16,
            prefill_rows: 64,
            overlapped: false,
            usual_drafts: 0,
            inspect: true,
            offload: Default::default(),
        };
        let (model, format) =
            (Model { resources, target, draft: None }, Format::Float(Float::Bf16));
        Self { model, format, cards: vec![CARD], options }
    }

    fn on(self, card: Capabilities) -> Self {
        Self { cards: vec![card], ..self }
    }

    fn across(mut self, tensor: u32, stage_layers: &[u32]) -> Self {
        self.options.layout =
            Layout { tensor, stage_layers: stage_layers.into(), cards_differ: false };
        self.cards = vec![CARD; self.options.layout.cards()];
        self
    }

    fn sharded(&self) -> Result<Sharded, CompileError> {
        let formats = vec![self.format; self.model.tensors().matrices.len()];
        super::shard::shard(&self.model, &formats, &self.cards, &self.options)
    }

    /// Gives `next` the merged graph as text, and its lowering for a step of so many rows.
    fn lowered<T>(
        &self,
        rows: u32,
        next: impl FnOnce(String, Result<Schedule, CompileError>, Context) -> T,
    ) -> T {
        let Sharded { resources, shards, target, .. } = &self.sharded().unwrap();
        let context = Context { resources, shards, cards: &self.cards, options: &self.options };
        let graph = merge::linears(target, resources);
        let family = if rows > 16 { Family::Prefill } else { Family::Decode };
        let shape = self.options.step_shape(Role::Target, family, rows);
        next(graph.print(resources), super::lower::lower(&graph, shape, context), context)
    }

    /// The launches after fusing, and after splitting; and where the weights and the cache lie.
    fn split(&self, rows: u32) -> Result<(Vec<Launch>, Vec<Launch>, Placement), CompileError> {
        self.lowered(rows, |_, schedule, context| {
            let (mut schedule, mut placement) = (schedule?, Placement::default());
            super::fuse::fuse(&mut schedule, context);
            let before = launches(&schedule);
            Ok((before, super::split::split(schedule.tasks, context, &mut placement)?, placement))
        })
    }
}

fn launches(schedule: &Schedule) -> Vec<Launch> {
    schedule.tasks.iter().map(|task| task.launch.clone()).collect()
}

fn kernels(launches: &[Launch]) -> String {
    launches.iter().map(|launch| launch.kernel.name()).collect::<Vec<_>>().join(" ")
}

/// One to a line, without a plan's heading.
fn print(launches: &[Launch]) -> String {
    let plan = Plan::of(launches.to_vec()).to_string();
    plan.split_once('\n').unwrap().1.to_owned()
}

fn before_and_after(before: &str, after: &str) -> String {
    format!("before\n{before}\nafter\n{after}")
}
