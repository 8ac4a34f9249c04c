//! From a model to a program: which step shapes get plans, and the buffers that they need.

use std::collections::BTreeMap;
use std::iter::successors;

use crate::format::{Format, Grid, Order};
use crate::ir::{CacheId, Op};
use crate::passes::Passes;
use crate::plan::{BufferId, Family, Plan, Pool, StepShape};
use crate::step::{DECODE_ROWS, Encoder};
use crate::tensors::Role;
use crate::{Capabilities, CompileError, Model, Options, PageMap, Program};

/// Short prompts get a plan of their own, which launches fewer idle workgroups.
const SHORT_PREFILL_ROWS: u32 = 64;

/// Compiles the plans that serving needs. `formats` says how each of the model's matrices is stored,
/// and `cards` are those of the options' layout.
///
/// Decode plans double in size up to the options' rows, and there are one or two prefill
/// plans. Sizes whose values the device cannot bind are left out.
pub fn compile(
    model: &Model,
    formats: &[Format],
    cards: &[Capabilities],
    options: &Options,
) -> Result<Program, CompileError> {
    let mut compiler = Compiler::new(model, formats, cards, options)?;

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
    // It stands for several steps of the full size.
    let chunk = options.step_shape(Role::Target, Family::Prefill, options.prefill_rows);
    if compiler.plans.iter().any(|plan| plan.shape == chunk) {
        for rows in options.streamed_sizes() {
            match compiler.add(options.step_shape(Role::Target, Family::Prefill, rows)) {
                Ok(()) => break,
                Err(CompileError::StepTooLarge(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    compiler.finish()
}

/// Compiles one plan for each of `shapes`, in that order.
pub fn compile_shapes(
    model: &Model,
    formats: &[Format],
    cards: &[Capabilities],
    options: &Options,
    shapes: &[StepShape],
) -> Result<Program, CompileError> {
    let mut compiler = Compiler::new(model, formats, cards, options)?;
    shapes.iter().try_for_each(|&shape| compiler.add(shape))?;
    compiler.finish()
}

struct Compiler<'a> {
    passes: Passes<'a>,
    plans: Vec<Plan>,
    /// For each card, its scratch buffers so far, each as large as any plan needs.
    buffers: Vec<BTreeMap<BufferId, u64>>,
}

impl<'a> Compiler<'a> {
    fn new(
        model: &Model,
        formats: &[Format],
        cards: &'a [Capabilities],
        options: &'a Options,
    ) -> Result<Self, CompileError> {
        assert_eq!(cards.len(), options.layout.cards(), "the layout is for these cards");
        Ok(Self {
            passes: Passes::on_graphs(model, formats, cards, options)?,
            plans: Vec::new(),
            buffers: vec![BTreeMap::new(); cards.len()],
        })
    }

    fn add(&mut self, shape: StepShape) -> Result<(), CompileError> {
        let (plan, scratch) = self.passes.for_shape(shape)?;
        let has_twin = self.passes.options.overlapped && shape.family == Family::Prefill;
        for (buffers, sizes) in self.buffers.iter_mut().zip(scratch) {
            for (id, bytes) in (0..).map(BufferId::Scratch).zip(sizes) {
                for id in [id].into_iter().chain(id.twin().filter(|_| has_twin)) {
                    let most = buffers.entry(id).or_default();
                    *most = bytes.max(*most);
                }
            }
        }
        self.plans.push(plan);
        Ok(())
    }

    fn finish(self) -> Result<Program, CompileError> {
        let Self {
            passes: Passes { sharded, cards, options, placement, store },
            plans,
            mut buffers,
        } = self;
        let (resources, target_graph) = (&sharded.resources, &sharded.target);
        let rows = plans.iter().map(|plan| plan.shape.rows).max().unwrap_or(1);
        let outputs = plans.iter().map(|plan| plan.shape.outputs).max().unwrap_or(1);
        let sampled = target_graph.nodes.iter().find(|node| node.op == Op::Sample);
        let vocab = sampled.map_or(0, |node| target_graph[node.inputs[0]].shape.width);
        let table_bytes = 4 * u64::from(options.max_sequences) * u64::from(options.table_len());
        if cards.iter().any(|card| table_bytes > card.max_binding_bytes) {
            return Err(CompileError::CacheTooLarge);
        }
        let encoder = Encoder::new(rows, outputs, vocab, &resources.ropes);
        for buffers in &mut buffers {
            let tables = [Pool::Full, Pool::Sliding].map(BufferId::PageTable);
            let tables = tables.map(|id| (id, table_bytes));
            for (id, bytes) in tables.into_iter().chain([(BufferId::Step, encoder.buffer_bytes())])
            {
                buffers.insert(id, bytes);
                buffers.extend(id.twin().filter(|_| options.overlapped).map(|twin| (twin, bytes)));
            }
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
                    BufferId::Step
                    | BufferId::PageTable(_)
                    | BufferId::Scratch(_)
                    | BufferId::Twin(_) => continue,
                    BufferId::Host(_)
                    | BufferId::Slots(_)
                    | BufferId::Ledger
                    | BufferId::Places(_) => store.buffers[&(launch.card, id)],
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
        let page_map = PageMap::new(placement.caches.into_values().flatten().collect(), &buffers);
        Ok(Program { buffers, page_bytes, page_map, uploads: placement.uploads, plans, encoder })
    }
}
