//! Lowering: each op of the graph becomes its plainest kernels, for one step shape.

use std::collections::HashMap;
use std::iter::successors;

use super::{Context, Schedule, Task};
use crate::ir::{CacheId, Graph, Node, NodeId, Op, RowKind};
use crate::plan::*;
use crate::rope::Rope;
use crate::tensors::MatrixId;
use crate::{Capabilities, CompileError};

/// A token and seven drafts.
const USUAL_VERIFY_ROWS: u32 = 8;
/// The sampler keeps a list of slices in workgroup memory.
const MAX_SLICES: u32 = 1024;

pub(super) fn lower(
    graph: &Graph,
    shape: StepShape,
    context: Context,
) -> Result<Schedule, CompileError> {
    let layers = graph.nodes.iter().filter_map(|node| match node.op {
        Op::Attention(cache) => Some((node, &context.resources.caches[cache.0])),
        _ => None,
    });
    let group = |(node, layer)| group_size(node, layer);
    let widest_group = layers.clone().map(group).max().unwrap_or(1);
    let full_layers = layers.filter(|(_, layer)| layer.window.is_none());
    let widest_full_group = full_layers.map(group).max().unwrap_or(widest_group);
    let blocks = context.cards.iter().map(|card| AttentionBlock::on(card, widest_group));
    let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
    // All cards read the same tiles from the step's buffer.
    let queries = blocks.iter().map(|block| block.queries).min().expect("there is a card");
    // Full layers have the most keys, so a verify should read theirs once, even if the other layers
    // must then take a tile in parts.
    let verify_rows = (queries / widest_full_group).min(USUAL_VERIFY_ROWS);
    let attention_rows = (queries / widest_group).max(verify_rows).clamp(1, shape.rows);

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
    for tasks in schedule.tasks.split_mut(|task| matches!(task.launch.kernel, Kernel::Exchange(_)))
    {
        tasks.sort_by_key(|task| task.launch.card);
    }
    Ok(schedule)
}

fn group_size(attention: &Node, cache: &CacheLayer) -> u32 {
    attention.shape.width / (cache.kv_heads * cache.head_dim)
}

/// The keys and the queries that a workgroup of attention can hold.
#[derive(Clone, Copy)]
struct AttentionBlock {
    keys: u32,
    queries: u32,
}

impl AttentionBlock {
    /// With room for at least `group` queries.
    fn on(card: &Capabilities, group: u32) -> Result<Self, CompileError> {
        // Workgroup memory holds a score for each key of a block, and four words, per query.
        let queries_that_fit = |keys: u32| card.workgroup_bytes / (4 * (keys + 4));
        let mut sizes =
            successors(Some(card.blocking.key_block), |&keys| (keys > 32).then_some(keys / 2));
        let keys = sizes.find(|&keys| queries_that_fit(keys) >= group);
        let keys = keys.ok_or(CompileError::GroupTooWide(group))?;
        Ok(Self { keys, queries: card.blocking.queries.min(queries_that_fit(keys)) })
    }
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
                let Attention { partials, splits, cache: CacheView { head_dim, .. }, .. } =
                    attention;
                let source = MapSource::Merge { partials, splits, head_dim };
                vec![Kernel::Attention(attention), map(Some(source), Expr::Result(0))]
            }
            &Op::Route { bias, top_k, softmax, scale, shared } => {
                let (scores, bias) = (inputs[0], bias.map(BufferId::Vector));
                self.route(id, Route { rows, scores, bias, top_k, softmax, scale, shared, out })
            }
            Op::Sample => {
                let logits = inputs[0];
                let slice = logits.width.div_ceil(MAX_SLICES).next_multiple_of(256);
                let maxima = self.value(rows.total(), logits.width.div_ceil(slice));
                let shaped = self.value(rows.total(), logits.width);
                let slices = Slices { rows, logits, shaped, slice, maxima };
                vec![Kernel::SliceMax(slices), Kernel::Sample(Sample { slices, out })]
            }
            Op::Score => {
                vec![Kernel::Score(Score { rows, logits: inputs[0], tokens: inputs[1], out })]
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

    /// Brings a node's inputs to its card, in one exchange with the other cards that want the
    /// same. Gives where they arrive, or where their sum does.
    fn fetch(&mut self, node: &Node, inputs: &[View]) -> Vec<View> {
        let rows = self.rows(self.graph[node.inputs[0]].shape.rows);
        let sum = node.op == Op::Sum
            && self.shape.family == Family::Prefill
            && self.context.cards.iter().all(|card| card.all_reduce);
        let mut parts = if sum { inputs[..1].to_vec() } else { inputs.to_vec() };
        let buffer = self.value(rows.total(), parts.iter().map(|part| part.stride).sum()).buffer;
        let mut offset = 0;
        for part in &mut parts {
            assert_eq!(part.offset, 0, "only whole values are exchanged");
            (part.buffer, part.offset) = (buffer, offset);
            offset = offset.saturating_add(rows.total().saturating_mul(part.stride));
        }

        let tasks = &mut self.schedule.tasks;
        let task = *self.exchanges.entry(node.inputs.clone()).or_insert_with(|| {
            let piece = |(&id, view): (&NodeId, &View)| Piece {
                card: self.graph[id].card,
                buffer: view.buffer,
                words: rows.total().saturating_mul(view.stride),
            };
            let sources: Vec<Piece> = node.inputs.iter().zip(inputs).map(piece).collect();
            let (card, scope, ops) = (sources[0].card, node.scope.clone(), vec![node.op.name()]);
            let kernel =
                Kernel::Exchange(Exchange { rows, sources, destinations: Vec::new(), sum });
            tasks.push(Task { launch: Launch { card, scope, ops, kernel }, stack: Vec::new() });
            tasks.len() - 1
        });
        if let Kernel::Exchange(exchange) = &mut tasks[task].launch.kernel {
            exchange.destinations.push((node.card, buffer));
        }
        parts
    }

    fn rows(&self, kind: RowKind) -> Rows {
        match kind {
            RowKind::Tokens => Rows { outputs: false, capacity: self.shape.rows, slots: 1 },
            RowKind::Pairs(slots) => Rows { outputs: false, capacity: self.shape.rows, slots },
            RowKind::Outputs => Rows { outputs: true, capacity: self.shape.outputs, slots: 1 },
        }
    }

    fn value(&mut self, rows: u32, width: u32) -> View {
        let view = View::whole(BufferId::Scratch(self.schedule.sizes.len() as u32), width);
        self.schedule.sizes.push((self.card, 4 * u64::from(rows) * u64::from(view.stride)));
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

    fn matmul(&self, node: &Node, rows: Rows, input: View, out: View) -> Kernel {
        assert_eq!(input.offset % 4, 0, "a matmul reads its input as vec4");
        let input_is_pairs = matches!(self.graph[node.inputs[0]].shape.rows, RowKind::Pairs(_));
        let experts =
            node.inputs.get(1).map(|route| ExpertTiles { input_is_pairs, ..self.tiles[route] });
        let blocking = &self.context.cards[self.card].blocking;
        // The head sees a few rows even in prefill.
        let family = if rows.outputs { Family::Decode } else { self.shape.family };
        let tile_rows = match (experts.map(|experts| experts.source), family) {
            (Some(TileSource::Routing(_)), _) => 1,
            (Some(TileSource::Groups(groups)), _) => groups.tile_rows,
            (None, Family::Decode) => rows.capacity.min(blocking.decode_rows),
            (None, Family::Prefill) => blocking.prefill_rows,
        };
        Kernel::Matmul(Matmul {
            family: if blocking.staged_prefill { family } else { Family::Decode },
            rows,
            tile_rows,
            input,
            select_outputs: false,
            norm: None,
            weights: Weights { columns: input.width, parts: Vec::new() },
            paired: false,
            experts,
            epilogue: Epilogue::store(out),
            route: None,
            combine: None,
        })
    }

    fn route(&mut self, id: NodeId, route: Route) -> Vec<Kernel> {
        let Route { rows, top_k, out: routing, .. } = route;
        let routed = route.scores.width;
        let tiles = |source| ExpertTiles { routed, top_k, input_is_pairs: false, source };
        if rows.capacity == 1 && self.shape.family == Family::Decode {
            self.tiles.insert(id, tiles(TileSource::Routing(routing)));
            return vec![Kernel::Route(route)];
        }
        let blocking = &self.context.cards[self.card].blocking;
        let tile_rows = match self.shape.family {
            Family::Decode => rows.capacity.min(blocking.expert_rows),
            Family::Prefill => {
                let per_expert = (rows.capacity * top_k).div_ceil(routed);
                let fewest = if blocking.staged_prefill { 16 } else { 2 };
                per_expert.next_power_of_two().clamp(fewest, blocking.prefill_rows)
            }
        };
        let experts = routed + u32::from(route.shared);
        let pairs = rows.capacity * routing.width / 2;
        // At worst, every expert leaves a tile with one pair.
        let count = pairs.min((pairs + experts * (tile_rows - 1)) / tile_rows);
        let out =
            Groups { buffer: self.value(1, 4 * count + pairs).buffer, tiles: count, tile_rows };
        self.tiles.insert(id, tiles(TileSource::Groups(out)));
        vec![Kernel::Route(route), Kernel::Group(Group { rows, routing, experts, out })]
    }

    fn attention(&mut self, node: &Node, cache: CacheId, rows: Rows, queries: View) -> Attention {
        assert_eq!(queries.offset % 4, 0, "attention reads its queries as vec4");
        let layer = &self.context.resources.caches[cache.0];
        let (tile_rows, block) = (self.schedule.attention_rows, self.blocks[self.card]);
        let key_block = block.keys;
        // At worst, every segment leaves a tile with one row.
        let tiles =
            rows.capacity.min((rows.capacity + self.shape.segments * (tile_rows - 1)) / tile_rows);
        // In decode this must not depend on the step's shape: it sets the order of a row's sums.
        let blocking = &self.context.cards[self.card].blocking;
        let blocks = self.context.options.max_model_len.div_ceil(key_block);
        let mut splits =
            blocking.splits.max(blocks.min(blocking.attention_workgroups / layer.kv_heads));
        if let Some(window) = layer.window {
            splits = splits.min(window.div_ceil(key_block));
        }
        if self.shape.family == Family::Prefill {
            splits = splits.min(blocking.prefill_workgroups.div_ceil(tiles * layer.kv_heads));
        }
        let (heads, group) = (queries.width / layer.head_dim, group_size(node, layer));
        let parts = tile_rows.div_ceil((block.queries / group).max(1));
        Attention {
            rows,
            queries,
            group,
            window: layer.window,
            tiles,
            tile_rows,
            workgroup_rows: tile_rows.div_ceil(parts),
            key_block,
            splits,
            keys: 0..self.context.options.max_model_len,
            partials: self.value(rows.total(), heads * splits * (layer.head_dim + 4)),
            cache: self.cache(cache),
        }
    }
}
