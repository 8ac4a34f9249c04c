//! The passes, in order.

mod fuse;
mod join;
mod lower;
mod memory;
mod merge;
mod shard;
mod split;

pub(crate) use shard::{Sharded, shard, stage_of_each_node};
pub(crate) use split::Placement;

use crate::format::Format;
use crate::ir::{Graph, Resources};
use crate::plan::{Access, BufferId, Kernel, Launch, Output, Plan, StepShape, View};
use crate::tensors::{MatrixId, Shard};
use crate::{CompileError, Options, Target};

/// What every pass may consult.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub resources: &'a Resources,
    /// One for each matrix of `resources`.
    pub shards: &'a [Shard],
    pub target: &'a Target,
    pub options: &'a Options,
}

impl Context<'_> {
    fn format(&self, matrix: MatrixId) -> Format {
        self.shards[matrix.0 as usize].format
    }
}

/// A launch whose weights and cache have no place yet.
#[derive(Clone, Debug)]
struct Task {
    launch: Launch,
    /// For each expert, the matrices that a matmul or an embedding stacks.
    stack: Vec<Vec<MatrixId>>,
}

/// A plan in the making: each value still has a scratch buffer to itself.
struct Schedule {
    tasks: Vec<Task>,
    /// The card and the bytes of each scratch buffer.
    sizes: Vec<(usize, u64)>,
    outputs: Vec<(Output, usize, View)>,
    attention_rows: u32,
}

/// The passes on the graph that follow [`shard`]. They serve every step shape.
pub(crate) fn optimise(graph: &Graph, context: Context) -> Graph {
    let mut graph = graph.clone();
    if context.options.fuse {
        graph = merge::shared_experts(&graph, context.resources);
        graph = merge::linears(&graph, context.resources);
    }
    if let Err(problem) = graph.validate(context.resources) {
        panic!("invalid graph: {problem}");
    }
    graph
}

/// The passes from a graph to one plan. Also gives the bytes of each card's scratch buffers.
pub(crate) fn plan(
    graph: &Graph,
    shape: StepShape,
    context: Context,
    placement: &mut Placement,
) -> Result<(Plan, Vec<Vec<u64>>), CompileError> {
    let mut schedule = lower::lower(graph, shape, context)?;
    if context.options.fuse {
        fuse::fuse(&mut schedule, context);
    }
    let Schedule { tasks, sizes, outputs, attention_rows } = schedule;
    let mut launches = split::split(tasks, context, placement)?;
    if context.options.fuse {
        join::join(&mut launches, context.target);
    }
    let mut plan = Plan { shape, attention_rows, launches, outputs };
    let scratch = memory::share_buffers(&mut plan, &sizes, context.options.layout.cards());
    check(&plan, context.target);
    Ok((plan, scratch))
}

/// The rules that every backend relies on. Breaking one is a bug in a pass.
fn check(plan: &Plan, target: &Target) {
    let is_local = |launch: &&Launch| !matches!(launch.kernel, Kernel::Exchange(_));
    for Launch { scope, kernel, .. } in plan.launches.iter().filter(is_local) {
        let bindings = kernel.bindings();
        assert!(bindings.len() as u32 <= target.max_bindings, "{scope} binds too many buffers");
        let written = |buffer: BufferId| bindings.contains(&(buffer, Access::Write));
        let aliased =
            bindings.iter().any(|&(buffer, access)| access == Access::Read && written(buffer));
        assert!(!aliased, "{scope} binds one buffer for reading and for writing");
    }
}
