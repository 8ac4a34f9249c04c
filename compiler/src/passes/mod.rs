//! The passes. Their order stands here and nowhere else: in [`Passes::on_graphs`] those that serve
//! every step shape, and in [`Passes::for_shape`] those that are run for each.

mod context;
mod fuse;
mod join;
mod lower;
mod memory;
mod merge;
mod narrow;
mod offload;
mod prefetch;
mod schedule;
mod shard;
mod split;
#[cfg(test)]
mod tests;

use context::Context;
use offload::Store;
use schedule::{Schedule, Task};
use shard::Sharded;
pub(crate) use shard::stage_of_each_node;
use split::Placement;

use crate::format::Format;
use crate::plan::{Access, BufferId, Family, Launch, Plan, StepShape};
use crate::tensors::Role;
use crate::{Capabilities, CompileError, Model, Options};

/// A model on its way through the passes.
pub(crate) struct Passes<'a> {
    pub sharded: Sharded,
    pub cards: &'a [Capabilities],
    pub options: &'a Options,
    /// Of the weights and caches that the plans so far read.
    pub placement: Placement,
    /// Of the experts that live in host memory. The target's first plan lays it out.
    pub store: Store,
}

impl<'a> Passes<'a> {
    pub(crate) fn on_graphs(
        model: &Model,
        formats: &[Format],
        cards: &'a [Capabilities],
        options: &'a Options,
    ) -> Result<Self, CompileError> {
        let mut sharded = shard::shard(model, formats, cards, options)?;
        for graph in [&mut sharded.target].into_iter().chain(&mut sharded.draft) {
            if options.fuse {
                *graph = merge::shared_experts(graph, &sharded.resources);
                *graph = merge::linears(graph, &sharded.resources);
            }
            if let Err(problem) = graph.validate(&sharded.resources) {
                panic!("invalid graph: {problem}");
            }
        }
        Ok(Self {
            sharded,
            cards,
            options,
            placement: Placement::default(),
            store: Store::default(),
        })
    }

    /// Also gives the bytes of each card's scratch buffers.
    pub(crate) fn for_shape(
        &mut self,
        shape: StepShape,
    ) -> Result<(Plan, Vec<Vec<u64>>), CompileError> {
        let Sharded { resources, shards, target, draft } = &self.sharded;
        let (cards, options) = (self.cards, self.options);
        let context = Context { resources, shards, cards, options };
        let graph = match shape.role {
            Role::Target => target,
            Role::Drafter => draft.as_ref().expect("a draft plan needs a drafter"),
        };

        let mut schedule = lower::lower(graph, shape, context)?;
        if options.fuse {
            fuse::fuse(&mut schedule, context);
        }
        narrow::narrow(&mut schedule, graph, context)?;
        let Schedule { tasks, sizes, outputs, attention_rows } = schedule;
        let tasks = offload::offload(tasks, shape, context, &mut self.store);
        self.placement.uploads.append(&mut self.store.uploads);
        let mut launches = split::split(tasks, context, &mut self.placement)?;
        if options.fuse && shape.family == Family::Decode {
            join::join(&mut launches, context);
            prefetch::prefetch(&mut launches, cards);
        }
        let mut plan = Plan { shape, attention_rows, launches, gathering: Vec::new(), outputs };
        let scratch = memory::share_buffers(&mut plan, &sizes, cards.len());
        check(&plan, cards);
        plan.set_gathering_apart();
        Ok((plan, scratch))
    }
}

/// The rules that every backend relies on. Breaking one is a bug in a pass.
fn check(plan: &Plan, cards: &[Capabilities]) {
    let is_local = |launch: &&Launch| !launch.kernel.crosses_cards();
    for Launch { card, scope, kernel, .. } in plan.launches.iter().filter(is_local) {
        let bindings = kernel.bindings();
        assert!(
            kernel.bound_at_once() <= cards[*card].max_bindings,
            "{scope} binds too many buffers"
        );
        let written = |buffer: BufferId| bindings.contains(&(buffer, Access::Write));
        let aliased =
            bindings.iter().any(|&(buffer, access)| access == Access::Read && written(buffer));
        assert!(!aliased, "{scope} binds one buffer for reading and for writing");
    }
}
