//! What is legal in a graph. The same rules give a new node its shape and check a finished graph.

use super::{Graph, NodeId, Op, Resources, RowKind, Shape};
use crate::plan::{Elect, Nomination, Score};
use crate::tensors::{MatrixId, Tensors};

fn ensure(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}

impl Graph {
    pub(crate) fn validate(&self, resources: &Resources) -> Result<(), String> {
        for (id, node) in self.iter() {
            let located = |problem| format!("%{} in {}: {problem}", id.0, node.scope);
            let ordered = node.inputs.iter().all(|&input| input < id);
            ensure(ordered, "an input is computed after its reader").map_err(located)?;
            let local = node.inputs.iter().all(|&input| self[input].card == node.card);
            let may_fetch = matches!(node.op, Op::Concat | Op::Sum | Op::Elect);
            ensure(local || may_fetch, "an input is on another card").map_err(located)?;
            let shape = shape_of(self, &node.op, &node.inputs, resources).map_err(located)?;
            ensure(shape == node.shape, "the recorded shape is stale").map_err(located)?;
        }
        let known = self.outputs.iter().all(|(_, id)| id.index() < self.nodes.len());
        ensure(known, "an output is not a node")
    }
}

/// The shape of `op` on `inputs`, or why they do not go together.
pub(crate) fn shape_of(
    graph: &Graph,
    op: &Op,
    inputs: &[NodeId],
    resources: &Resources,
) -> Result<Shape, String> {
    let tensors = &resources.tensors;
    let shapes: Vec<Shape> = inputs.iter().map(|&input| graph[input].shape).collect();
    let tokens = |width| Shape { rows: RowKind::Tokens, width };
    match (op, shapes.as_slice()) {
        (Op::Embed(table), []) => Ok(tokens(tensors[*table].columns)),
        (Op::Linear(stack), [x]) => {
            ensure(!matches!(x.rows, RowKind::Pairs(_)), "a linear cannot read expert pairs")?;
            Ok(Shape { rows: x.rows, width: stacked_rows(stack, x.width, tensors)? })
        }
        (Op::ExpertLinear(experts), [x, _]) => {
            let (count, slots) = routing(graph, inputs[1])?;
            ensure(experts.len() == count as usize, "the router scores other experts")?;
            let routed = x.rows == RowKind::Tokens || x.rows == RowKind::Pairs(slots);
            ensure(routed, "the rows are not those that were routed")?;
            let width = stacked_rows(&experts[0], x.width, tensors)?;
            for stack in experts {
                ensure(stacked_rows(stack, x.width, tensors)? == width, "experts differ in size")?;
            }
            Ok(Shape { rows: RowKind::Pairs(slots), width })
        }
        (Op::Norm { weight, .. }, [x]) => {
            ensure(x.width.is_multiple_of(tensors[*weight].len), "the weight does not fit")?;
            Ok(*x)
        }
        (Op::Rope { table, head_dim }, [x]) => {
            ensure(resources.ropes[*table].rotated() <= *head_dim, "the table is too wide")?;
            ensure(*x == tokens(x.width.next_multiple_of(*head_dim)), "expected whole heads")?;
            Ok(*x)
        }
        (Op::Unary(_) | Op::Scale(_), [x]) => Ok(*x),
        (Op::Binary(_), [a, b]) => ensure(a == b, "the operands differ in shape").map(|()| *a),
        (Op::Repeat(times), [x]) => Ok(Shape { width: x.width * times, ..*x }),
        (Op::Slice { start, width }, [x]) => {
            ensure(start + width <= x.width, "the slice is out of range")?;
            Ok(Shape { width: *width, ..*x })
        }
        (Op::Concat, [first, ..]) => {
            ensure(shapes.iter().all(|x| x.rows == first.rows), "the parts differ in rows")?;
            Ok(Shape { width: shapes.iter().map(|x| x.width).sum(), ..*first })
        }
        (Op::Sum, [first, ..]) => {
            ensure(shapes.iter().all(|x| x == first), "the parts differ in shape").map(|()| *first)
        }
        (Op::SelectOutputs, [x]) => {
            ensure(x.rows == RowKind::Tokens, "expected a row for each token")?;
            Ok(Shape { rows: RowKind::Outputs, ..*x })
        }
        (Op::Store(cache), [keys, values]) => {
            let cache = &resources.caches[cache.0];
            let expected = tokens(cache.kv_heads * cache.head_dim);
            ensure(*keys == expected && *values == expected, "they do not fit the cache")?;
            Ok(tokens(0))
        }
        (Op::Attention(id), [queries, _]) => {
            ensure(graph[inputs[1]].op == Op::Store(*id), "expected this cache's store")?;
            let cache = &resources.caches[id.0];
            let whole_groups = queries.width.next_multiple_of(cache.kv_heads * cache.head_dim);
            ensure(*queries == tokens(whole_groups), "expected whole groups of heads")?;
            Ok(*queries)
        }
        (Op::Route { bias, top_k, shared, .. }, [scores]) => {
            let experts = bias.map_or(scores.width, |bias| tensors[bias].len);
            ensure(*scores == tokens(experts), "the bias does not fit the scores")?;
            ensure((1..=scores.width).contains(top_k), "top_k is out of range")?;
            Ok(tokens(2 * (top_k + u32::from(*shared))))
        }
        (Op::Combine, [pairs, _]) => {
            let (_, slots) = routing(graph, inputs[1])?;
            ensure(pairs.rows == RowKind::Pairs(slots), "expected a row for each slot")?;
            Ok(tokens(pairs.width))
        }
        (Op::Sample, [logits]) => {
            ensure(logits.rows == RowKind::Outputs, "expected a row for each output")?;
            Ok(Shape { width: 1, ..*logits })
        }
        (Op::Score, [_, tokens]) => {
            ensure(graph[inputs[1]].op == Op::Sample, "expected sampled tokens")?;
            Ok(Shape { width: Score::WIDTH, ..*tokens })
        }
        (Op::Nominate { .. }, [logits]) => {
            ensure(logits.rows == RowKind::Outputs, "expected a row for each output")?;
            Ok(Shape { width: Nomination::WORDS, ..*logits })
        }
        (Op::Elect, [first, _, ..]) => {
            let nominates = |&input: &NodeId| matches!(graph[input].op, Op::Nominate { .. });
            ensure(inputs.iter().all(nominates), "expected nominations")?;
            Ok(Shape { width: Elect::WIDTH, ..*first })
        }
        _ => Err(format!("the op cannot take {} inputs", inputs.len())),
    }
}

/// The experts and the slots of a route, the shared one included.
fn routing(graph: &Graph, id: NodeId) -> Result<(u32, u32), String> {
    let Op::Route { top_k, shared, .. } = graph[id].op else {
        return Err("expected a route".into());
    };
    let routed = graph[graph[id].inputs[0]].shape.width;
    Ok((routed + u32::from(shared), top_k + u32::from(shared)))
}

fn stacked_rows(stack: &[MatrixId], columns: u32, tensors: &Tensors) -> Result<u32, String> {
    match stack.iter().map(|&id| &tensors[id]).find(|matrix| matrix.columns != columns) {
        Some(matrix) => Err(format!("{} cannot take {columns} columns", matrix.module)),
        None => Ok(stack.iter().map(|&id| tensors[id].row_count()).sum()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Builder;
    use crate::tensors::Role;

    fn sum_of_linears() -> (Graph, Resources) {
        let mut resources = Resources::default();
        let mut b = Builder::new(&mut resources, Role::Target, 1e-6);
        let x = b.embed("embed", 10, 8);
        let (wide, narrow) = (b.linear("wide", 16, x), b.linear("narrow", 8, x));
        b.add(x, narrow);
        b.silu(wide);
        (b.finish(), resources)
    }

    #[test]
    fn broken_graphs_are_refused_with_the_node_and_the_reason() {
        let (graph, resources) = sum_of_linears();
        assert_eq!(graph.validate(&resources), Ok(()));
        let problem = |change: fn(&mut Graph)| {
            let mut broken = graph.clone();
            change(&mut broken);
            broken.validate(&resources).unwrap_err()
        };
        assert!(problem(|g| g.nodes[3].inputs[1] = NodeId(1)).contains("differ in shape"));
        assert!(problem(|g| g.nodes[2].inputs[0] = NodeId(1)).contains("narrow cannot take 16"));
        assert!(problem(|g| g.nodes[1].inputs[0] = NodeId(3)).contains("after its reader"));
        assert!(problem(|g| g.nodes[1].card = 1).contains("another card"));
        assert!(problem(|g| g.nodes[4].shape.width = 3).starts_with("%4"));
        assert!(problem(|g| g.nodes[3].inputs.clear()).contains("cannot take 0 inputs"));
    }
}
