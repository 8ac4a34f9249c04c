//! A program: the plans of a model for a few step shapes, and the buffers that they share.

use std::collections::BTreeMap;
use std::iter::successors;

use crate::format::{CacheElement, Format, Grid, Order};
use crate::ir::{CacheId, Graph, Op};
use crate::passes::{self, Context, Placement, Sharded};
use crate::plan::{BufferId, Family, Output, Plan, Pool, StepShape};
use crate::step::{DECODE_ROWS, Encoder, PAGE};
use crate::tensors::{Role, Shard};
use crate::{Layout, Model, Rounded, Target};

/// Short prompts get a plan of their own, which launches fewer idle workgroups.
const SHORT_PREFILL_ROWS: u32 = 64;
/// Sequences that may share a prefill step. Each is a row for the head.
const PREFILL_SEGMENTS: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CompileError {
    #[error("the values of a step of {0} rows are larger than this device can bind")]
    StepTooLarge(u32),
    #[error("one head's cache for this context is larger than this device can bind")]
    CacheTooLarge,
    #[error("{0} query heads for each key-value head do not fit this device's workgroup memory")]
    GroupTooWide(u32),
    #[error("{0}")]
    CannotCut(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// Off, each op of the graph is its own launch: the reference for everything else.
    pub fuse: bool,
    pub layout: Layout,
    pub cache_element: CacheElement,
    pub rounded: Rounded,
    /// A device with [integer products](Target::integer_products) uses them.
    pub round_inputs: bool,
    /// Positions of one sequence.
    pub max_model_len: u32,
    /// Pages in each [`Pool`].
    pub pages: [u32; 2],
    /// Sequences that have page tables, and so may run at once.
    pub max_sequences: u32,
    /// Rows in the largest decode step and in a prefill step, if the device can bind as many.
    pub decode_rows: u32,
    pub prefill_rows: u32,
    /// Drafts that a step usually verifies for each sequence.
    pub draft_width: u32,
    /// Gives every row logits, and keeps those and the hidden states for the host.
    pub inspect: bool,
}

impl Options {
    /// Entries for each sequence in a page table.
    pub fn table_len(&self) -> u32 {
        self.max_model_len.div_ceil(PAGE)
    }

    pub(crate) fn keeps(&self, output: Output) -> bool {
        self.inspect || !matches!(output, Output::Logits | Output::Hidden(_))
    }

    /// The shape of the plan that takes `rows` rows through a family of kernels.
    pub fn step_shape(&self, role: Role, family: Family, rows: u32) -> StepShape {
        let segments = self.max_sequences.min(match family {
            Family::Decode => rows,
            Family::Prefill => PREFILL_SEGMENTS.min(rows / (DECODE_ROWS + 1)).max(1),
        });
        let outputs = if self.inspect || family == Family::Decode { rows } else { segments };
        StepShape { role, family, rows, outputs, segments }
    }
}

/// Parts of a checkpoint's matrices, to be written to a weight buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upload {
    pub card: usize,
    pub buffer: BufferId,
    pub offset: u64,
    /// One, or two of the same shape and format whose rows alternate.
    pub shards: Vec<Shard>,
}

#[derive(Clone, Debug)]
pub struct Program {
    /// For each card, every buffer that a plan binds, with its bytes: a multiple of 16.
    pub buffers: Vec<BTreeMap<BufferId, u64>>,
    /// For each card, the bytes that each page of the full-attention pool takes there.
    pub page_bytes: Vec<u64>,
    pub uploads: Vec<Upload>,
    pub plans: Vec<Plan>,
    /// For the step buffer that the plans share.
    pub encoder: Encoder,
}

/// Bytes of device memory, by use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weights: u64,
    pub cache: u64,
    pub workspace: u64,
}

impl Footprint {
    pub fn of<'a>(buffers: impl IntoIterator<Item = (&'a BufferId, &'a u64)>) -> Self {
        let mut footprint = Self::default();
        for (id, bytes) in buffers {
            *match id {
                BufferId::Weights(_) | BufferId::Vector(_) | BufferId::Grids => {
                    &mut footprint.weights
                }
                BufferId::Cache(_) | BufferId::PageTable(_) => &mut footprint.cache,
                BufferId::Step | BufferId::Scratch(_) => &mut footprint.workspace,
            } += bytes;
        }
        footprint
    }

    pub fn total(self) -> u64 {
        self.weights + self.cache + self.workspace
    }
}

impl Program {
    /// Of all cards together.
    pub fn footprint(&self) -> Footprint {
        Footprint::of(self.buffers.iter().flatten())
    }
}

/// Compiles the plans that serving needs. `formats` says how each of the model's matrices is stored.
///
/// Decode plans double in size up to the options' rows, and there are one or two prefill
/// plans. Sizes whose values the device cannot bind are left out.
pub fn compile(
    model: &Model,
    formats: &[Format],
    target: &Target,
    options: &Options,
) -> Result<Program, CompileError> {
    let sharded = passes::shard(model, formats, target, options)?;
    let mut compiler = Compiler::new(&sharded, target, options);

    let most_rows = options.decode_rows.max(DECODE_ROWS);
    // The drafter's pass comes first, so that it is the one to lay out the weights it shares with
    // the target's pass, which reads only some of them.
    for (role, fewest_rows) in [(Role::Drafter, 4), (Role::Target, 1)] {
        if role == Role::Drafter && model.draft.is_none() {
            continue;
        }
        let sizes = successors(Some(fewest_rows), |&rows| (rows < most_rows).then_some(2 * rows));
        // Four rows cost little more than two, and each size is a set of shaders to compile.
        for rows in sizes.filter(|&rows| rows != 2) {
            match compiler.add(options.step_shape(role, Family::Decode, rows)) {
                Err(CompileError::StepTooLarge(_)) if rows > DECODE_ROWS => break,
                result => result?,
            }
        }
    }

    let mut rows = options.prefill_rows.min(options.max_model_len);
    while rows > DECODE_ROWS {
        rows = match compiler.add(options.step_shape(Role::Target, Family::Prefill, rows)) {
            Ok(()) if rows >= 2 * SHORT_PREFILL_ROWS => SHORT_PREFILL_ROWS,
            Ok(()) => break,
            Err(CompileError::StepTooLarge(_)) => rows / 2,
            Err(error) => return Err(error),
        };
    }
    compiler.finish()
}

/// Compiles one plan for each of `shapes`, in that order.
pub fn compile_shapes(
    model: &Model,
    formats: &[Format],
    target: &Target,
    options: &Options,
    shapes: &[StepShape],
) -> Result<Program, CompileError> {
    let sharded = passes::shard(model, formats, target, options)?;
    let mut compiler = Compiler::new(&sharded, target, options);
    shapes.iter().try_for_each(|&shape| compiler.add(shape))?;
    compiler.finish()
}

struct Compiler<'a> {
    context: Context<'a>,
    target_graph: Graph,
    draft_graph: Option<Graph>,
    placement: Placement,
    plans: Vec<Plan>,
    /// For each card, its scratch buffers so far, each as large as any plan needs.
    buffers: Vec<BTreeMap<BufferId, u64>>,
}

impl<'a> Compiler<'a> {
    fn new(sharded: &'a Sharded, target: &'a Target, options: &'a Options) -> Self {
        let context =
            Context { resources: &sharded.resources, shards: &sharded.shards, target, options };
        Self {
            context,
            target_graph: passes::optimise(&sharded.target, context),
            draft_graph: sharded.draft.as_ref().map(|graph| passes::optimise(graph, context)),
            placement: Placement::default(),
            plans: Vec::new(),
            buffers: vec![BTreeMap::new(); options.layout.cards()],
        }
    }

    fn add(&mut self, shape: StepShape) -> Result<(), CompileError> {
        let graph = match shape.role {
            Role::Target => &self.target_graph,
            Role::Drafter => self.draft_graph.as_ref().expect("a draft plan needs a drafter"),
        };
        let (plan, scratch) = passes::plan(graph, shape, self.context, &mut self.placement)?;
        for (buffers, sizes) in self.buffers.iter_mut().zip(scratch) {
            for (id, bytes) in (0..).map(BufferId::Scratch).zip(sizes) {
                let most = buffers.entry(id).or_default();
                *most = bytes.max(*most);
            }
        }
        self.plans.push(plan);
        Ok(())
    }

    fn finish(self) -> Result<Program, CompileError> {
        let Self {
            context: Context { resources, options, target, .. },
            target_graph,
            placement,
            plans,
            mut buffers,
            ..
        } = self;
        let rows = plans.iter().map(|plan| plan.shape.rows).max().unwrap_or(1);
        let outputs = plans.iter().map(|plan| plan.shape.outputs).max().unwrap_or(1);
        let sampled = target_graph.nodes.iter().find(|node| node.op == Op::Sample);
        let vocab = sampled.map_or(0, |node| target_graph[node.inputs[0]].shape.width);
        let table_bytes = 4 * u64::from(options.max_sequences) * u64::from(options.table_len());
        if table_bytes > target.max_binding_bytes {
            return Err(CompileError::CacheTooLarge);
        }
        let encoder = Encoder::new(rows, outputs, vocab, &resources.ropes);
        for buffers in &mut buffers {
            buffers.insert(BufferId::Step, encoder.buffer_bytes());
            buffers.extend(
                [Pool::Full, Pool::Sliding].map(|pool| (BufferId::PageTable(pool), table_bytes)),
            );
        }

        // Every plan of a role binds the same weights and cache.
        let first_plans = [Role::Target, Role::Drafter]
            .map(|role| plans.iter().find(|plan| plan.shape.role == role));
        for launch in first_plans.into_iter().flatten().flat_map(|plan| &plan.launches) {
            for (id, _) in launch.kernel.bindings() {
                let bytes = match id {
                    BufferId::Vector(vector) => 4 * u64::from(resources.tensors[vector].len),
                    BufferId::Grids => size_of_val(Grid::entries(Order::Bundled)) as u64,
                    BufferId::Weights(index) => placement.weight_buffers[index as usize],
                    BufferId::Cache(index) => placement.cache_buffers[index as usize],
                    BufferId::Step | BufferId::PageTable(_) | BufferId::Scratch(_) => continue,
                };
                buffers[launch.card].insert(id, bytes);
            }
        }
        buffers
            .iter_mut()
            .flat_map(BTreeMap::values_mut)
            .for_each(|bytes| *bytes = bytes.next_multiple_of(16));

        let mut page_bytes = vec![0; buffers.len()];
        for node in &target_graph.nodes {
            if let Op::Store(CacheId(layer)) = node.op
                && resources.caches[layer].pool() == Pool::Full
            {
                page_bytes[node.card] += resources.caches[layer].page_bytes(options.cache_element);
            }
        }
        Ok(Program { buffers, page_bytes, uploads: placement.uploads, plans, encoder })
    }
}
