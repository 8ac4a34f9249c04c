//! Lowering: each op of the graph becomes its plainest kernels, for one step shape.

mod across;
mod attention;
mod matmul;

use std::collections::HashMap;

use attention::AttentionBlock;

use super::{Context, Schedule, Task};
use crate::CompileError;
use crate::ir::{CacheId, Graph, Node, NodeId, Op, RowKind};
use crate::plan::*;
use crate::rope::Rope;
use crate::tensors::MatrixId;

/// The sampler keeps a list of slices in workgroup memory.
const MAX_SLICES: u32 = 1024;

pub(super) fn lower(
    graph: &Graph,
    shape: StepShape,
    context: Context,
) -> Result<Schedule, CompileError> {
    let (blocks, attention_rows) = attention::tiling(graph, shape, context)?;
    let schedule =
        Schedule { tasks: Vec::new(), sizes: Vec::new(), outputs: Vec::new(), attention_rows };
    let (views, tiles, exchanges) = (Vec::new(), HashMap::new(), HashMap::new());
    let mut lowering =
        Lowering { graph, shape, context, blocks, schedule, views, tiles, exchanges, card: 0 };
    for (id, node) in graph.iter() {
        if lowering.rows(node.shape.rows).total() > context.cards[node.card].max_grid {
            return Err(CompileError::StepTooLarge(shape.rows));
        }
        let view = lowering.node(id, node);
        lowering.views.push(view);
    }

    let Lowering { mut schedule, views, .. } = lowering;
    if schedule.sizes.iter().any(|&(card, bytes)| bytes > context.cards[card].max_binding_bytes) {
        return Err(CompileError::StepTooLarge(shape.rows));
    }
    let kept = graph.outputs.iter().filter(|(output, _)| context.options.keeps(*output));
    schedule.outputs =
        kept.map(|&(output, id)| (output, graph[id].card, views[id.index()])).collect();
    // Between two exchanges the cards are independent. Each one's launches go together, so that
    // neighbours can fuse.
    for tasks in schedule.tasks.split_mut(|task| task.launch.kernel.crosses_cards()) {
        tasks.sort_by_key(|task| task.launch.card);
    }
    Ok(schedule)
}

struct Lowering<'a> {
    graph: &'a Graph,
    shape: StepShape,
    context: Context<'a>,
    /// For each card.
    blocks: Vec<AttentionBlock>,
    schedule: Schedule,
    /// Where the value of each node so far lies.
    views: Vec<View>,
    /// For each route, what its expert linears read.
    tiles: HashMap<NodeId, ExpertTiles>,
    /// For the inputs of each exchange, its task.
    exchanges: HashMap<Vec<NodeId>, usize>,
    /// The card of the node being lowered.
    card: usize,
}

impl Lowering<'_> {
    fn node(&mut self, id: NodeId, node: &Node) -> View {
        self.card = node.card;
        let mut inputs: Vec<View> =
            node.inputs.iter().map(|input| self.views[input.index()]).collect();
        if node.op == Op::Sum && self.context.cards.iter().all(|card| card.sums) {
            return self.sum(node, &inputs);
        }
        if node.inputs.iter().any(|&input| self.graph[input].card != node.card) {
            inputs = self.fetch(node, &inputs);
            if let [whole] = inputs[..] {
                return whole;
            }
        }
        if let Op::Slice { start, width } = node.op {
            return inputs[0].slice(start, width);
        }
        let rows = self.rows(node.shape.rows);
        let out = self.value(rows.total(), node.shape.width);
        let map =
            |source, expr| Kernel::Map(Map { rows, source, epilogue: Epilogue { expr, out } });
        let load = |index: usize| Expr::load(inputs[index]);
        let spans = |job| Kernel::Spans(Spans { rows, jobs: vec![job] });
        let copy = |input: View, sink| SpanJob {
            input,
            select_outputs: false,
            span: input.width,
            norm: None,
            rotation: None,
            sink,
        };
        let stage = || copy(inputs[0], Sink::View(out));

        let kernels = match &node.op {
            Op::Embed(_) => {
                let weights = Weights { columns: out.width, parts: Vec::new() };
                vec![Kernel::Embed(Embed { rows, weights, out })]
            }
            Op::Linear(_) | Op::ExpertLinear(_) => vec![self.matmul(node, rows, inputs[0], out)],
            &Op::Norm { weight, eps } => {
                let span = self.context.resources.tensors[weight].len;
                let norm = Some(Norm { weight: BufferId::Vector(weight), eps });
                vec![spans(SpanJob { span, norm, ..stage() })]
            }
            &Op::Rope { table, head_dim } => {
                let ropes = &self.context.resources.ropes;
                let offset = ropes[..table].iter().map(Rope::rotated).sum();
                let rotation = Some(Rotation { offset, rotated: ropes[table].rotated() });
                vec![spans(SpanJob { span: head_dim, rotation, ..stage() })]
            }
            Op::SelectOutputs => vec![spans(SpanJob { select_outputs: true, ..stage() })],
            Op::Concat => {
                let mut start = 0;
                let place = |&part: &View| {
                    start += part.width;
                    spans(copy(part, Sink::View(out.slice(start - part.width, part.width))))
                };
                inputs.iter().map(place).collect()
            }
            &Op::Store(cache) => {
                let cache = self.cache(cache);
                let store = |(&input, half)| {
                    let sink = Sink::Cache(cache.clone(), half);
                    spans(SpanJob { span: cache.head_dim, ..copy(input, sink) })
                };
                inputs.iter().zip([CacheHalf::Keys, CacheHalf::Values]).map(store).collect()
            }
            &Op::Unary(op) => vec![map(None, Expr::unary(op, load(0)))],
            &Op::Binary(op) => vec![map(None, Expr::binary(op, load(0), load(1)))],
            &Op::Scale(by) => {
                vec![map(None, Expr::binary(Binary::Mul, load(0), Expr::Constant(by)))]
            }
            &Op::Repeat(repeat) => vec![map(None, Expr::Load { view: inputs[0], repeat })],
            Op::Sum => {
                let sum = (1..inputs.len())
                    .map(load)
                    .fold(load(0), |a, b| Expr::binary(Binary::Add, a, b));
                vec![map(None, sum)]
            }
            Op::Combine => {
                let source = MapSource::Combine { pairs: inputs[0], routing: inputs[1] };
                vec![map(Some(source), Expr::Result(0))]
            }
            &Op::Attention(cache) => {
                let attention = self.attention(node, cache, rows, inputs[0]);
                let source = attention.merge_source();
                vec![Kernel::Attention(attention), map(Some(source), Expr::Result(0))]
            }
            &Op::Route { bias, top_k, softmax, scale, shared } => {
                let (scores, bias) = (inputs[0], bias.map(BufferId::Vector));
                self.route(id, Route { rows, scores, bias, top_k, softmax, scale, shared, out })
            }
            Op::Sample => {
                let slices = self.slices(rows, inputs[0], 0);
                vec![Kernel::SliceMax(slices), Kernel::Sample(Sample { slices, out })]
            }
            Op::Score => {
                vec![Kernel::Score(Score { rows, logits: inputs[0], tokens: inputs[1], out })]
            }
            &Op::Nominate { first_token } => {
                let slices = self.slices(rows, inputs[0], first_token);
                vec![Kernel::SliceMax(slices), Kernel::Nominate(Nominate { slices, out })]
            }
            Op::Elect => {
                let (nominations, cards) = (inputs[0], inputs.len() as u32);
                vec![Kernel::Elect(Elect { rows, nominations, cards, out })]
            }
            Op::Slice { .. } => unreachable!("a slice is a view"),
        };

        let stack: Vec<Vec<MatrixId>> = match &node.op {
            &Op::Embed(table) => vec![vec![table]],
            Op::Linear(stack) => vec![stack.clone()],
            Op::ExpertLinear(experts) => experts.clone(),
            _ => Vec::new(),
        };
        for kernel in kernels {
            let launch = Launch {
                card: node.card,
                scope: node.scope.clone(),
                ops: vec![node.op.name()],
                kernel,
            };
            self.schedule.tasks.push(Task { launch, stack: stack.clone() });
        }
        out
    }

    fn slices(&mut self, rows: Rows, logits: View, first_token: u32) -> Slices {
        let slice = logits.width.div_ceil(MAX_SLICES).next_multiple_of(256);
        let maxima = self.value(rows.total(), logits.width.div_ceil(slice));
        let shaped = self.value(rows.total(), logits.width);
        Slices { rows, logits, first_token, shaped, slice, maxima }
    }

    fn rows(&self, kind: RowKind) -> Rows {
        match kind {
            RowKind::Tokens => Rows { outputs: false, capacity: self.shape.rows, slots: 1 },
            RowKind::Pairs(slots) => Rows { outputs: false, capacity: self.shape.rows, slots },
            RowKind::Outputs => Rows { outputs: true, capacity: self.shape.outputs, slots: 1 },
        }
    }

    fn value(&mut self, rows: u32, width: u32) -> View {
        self.value_on(self.card, rows, width)
    }

    fn value_on(&mut self, card: usize, rows: u32, width: u32) -> View {
        let view = View::whole(BufferId::Scratch(self.schedule.sizes.len() as u32), width);
        self.schedule.sizes.push((card, 4 * u64::from(rows) * u64::from(view.stride)));
        view
    }

    /// The whole layer; the split pass gives it shards.
    fn cache(&self, CacheId(layer): CacheId) -> CacheView {
        let cache = &self.context.resources.caches[layer];
        CacheView {
            layer,
            pool: cache.pool(),
            heads: 0..cache.kv_heads,
            head_dim: cache.head_dim,
            element: self.context.options.cache_element,
            shards: Vec::new(),
            pages_per_shard: 0,
        }
    }
}
