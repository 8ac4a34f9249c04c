//! Sharding: one graph becomes a graph across the cards of a [`Layout`].
//!
//! Within a stage, each card computes its own columns of the values that are cut (see [`regions`])
//! and all of the others. A linear that reads a cut value gives each card a term of a sum; the
//! terms travel as far as linear ops take them, and are then exchanged and added in rank order.

mod regions;
mod sampling;

use std::collections::HashMap;
use std::ops::Range;

use regions::Cut;

use super::merge::without_dead_nodes;
use crate::format::{COLUMN_ALIGNMENT, Format};
use crate::ir::{CacheId, Graph, Node, NodeId, Op, Resources};
use crate::plan::{Binary, CacheLayer, Output};
use crate::tensors::{MatrixId, Role, Shard};
use crate::{Capabilities, CompileError, Layout, Model, Options};

/// A model whose matrices and caches are the parts that single cards hold.
pub(crate) struct Sharded {
    pub resources: Resources,
    /// For each matrix of `resources`, which part of the model's it is.
    pub shards: Vec<Shard>,
    pub target: Graph,
    pub draft: Option<Graph>,
}

pub(crate) fn shard(
    model: &Model,
    formats: &[Format],
    cards: &[Capabilities],
    options: &Options,
) -> Result<Sharded, CompileError> {
    let layout = &options.layout;
    let resources = Resources {
        tensors: model.resources.tensors.only_vectors(),
        ropes: model.resources.ropes.clone(),
        caches: Vec::new(),
    };
    let mut parts = Parts {
        model,
        formats,
        roundings: model.roundings(formats, options.rounded),
        may_round: model.may_round(),
        integer_products: cards
            .iter()
            .map(|card| options.round_inputs && card.integer_products)
            .collect(),
        resources,
        shards: Vec::new(),
        matrices: HashMap::new(),
        caches: HashMap::new(),
    };
    let elects = !options.inspect && cards.iter().all(|card| card.fast.samples_slices);
    let mut cut = |graph: &Graph, role| {
        let cuts =
            regions::cuts(graph, &model.resources, formats, layout.tensor).map_err(|problem| {
                CompileError::CannotCut(format!(
                    "the model cannot be cut {} ways: {problem}",
                    layout.tensor
                ))
            })?;
        let (new, values) = (Graph::default(), Vec::new());
        Ok(Sharder { graph, layout, cuts, elects, parts: &mut parts, new, values }.run(role))
    };
    let target = cut(&model.target, Role::Target)?;
    let draft = model.draft.as_ref().map(|graph| cut(graph, Role::Drafter)).transpose()?;
    Ok(Sharded { resources: parts.resources, shards: parts.shards, target, draft })
}

/// The stage of each node, given each stage's layers. The embedding is on the first; the head and
/// the drafter are on the last.
pub(crate) fn stage_of_each_node(graph: &Graph, stage_layers: &[u32]) -> Vec<usize> {
    let last_node = |layers: u32| {
        let hidden = graph.outputs.iter().find(|(output, _)| *output == Output::Hidden(layers));
        // The drafter's graph has none of the target's layers: it leaves right after the embedding.
        hidden.map_or(0, |(_, id)| id.index())
    };
    let layers_before = (1..stage_layers.len()).map(|stages| stage_layers[..stages].iter().sum());
    let ends: Vec<usize> = layers_before.map(last_node).collect();
    (0..graph.nodes.len()).map(|node| ends.partition_point(|&end| end < node)).collect()
}

/// The parts of matrices and caches so far, each once.
struct Parts<'a> {
    model: &'a Model,
    formats: &'a [Format],
    /// A matrix is rounded after it is cut, so it can be cut anywhere.
    roundings: Vec<Option<Format>>,
    may_round: Vec<bool>,
    /// For each card, whether it multiplies integers.
    integer_products: Vec<bool>,
    resources: Resources,
    shards: Vec<Shard>,
    matrices: HashMap<Shard, MatrixId>,
    /// By the model's cache and the rank.
    caches: HashMap<(usize, u32), CacheId>,
}

impl Parts<'_> {
    fn matrix(
        &mut self,
        card: usize,
        matrix: MatrixId,
        rows: Range<u32>,
        columns: Range<u32>,
    ) -> MatrixId {
        let whole = &self.model.tensors()[matrix];
        let format = match self.formats[matrix.0 as usize] {
            Format::Quantised(quantised) if columns != (0..whole.columns) => {
                Format::Quantised(quantised.cut(&columns))
            }
            format => self.roundings[matrix.0 as usize].unwrap_or(format),
        };
        let interleaves = self.integer_products[card] && self.may_round[matrix.0 as usize];
        let format = if interleaves { format.interleaved() } else { format };
        *self.matrices.entry(Shard { matrix, rows, columns, format }).or_insert_with_key(|shard| {
            self.shards.push(shard.clone());
            self.resources.tensors.push_shard(whole, shard)
        })
    }

    fn cache(&mut self, CacheId(layer): CacheId, rank: u32, ranks: u32) -> CacheId {
        *self.caches.entry((layer, rank)).or_insert_with(|| {
            let whole = &self.model.caches()[layer];
            self.resources
                .caches
                .push(CacheLayer { kv_heads: whole.kv_heads / ranks, ..whole.clone() });
            CacheId(self.resources.caches.len() - 1)
        })
    }
}

/// A value of the original graph, on the cards of one stage.
#[derive(Clone)]
struct Value {
    /// One for each rank; or one, on the first rank only.
    nodes: Vec<NodeId>,
    /// The nodes are terms whose sum is the value.
    is_partial: bool,
}

struct Sharder<'a, 'b> {
    graph: &'a Graph,
    layout: &'a Layout,
    cuts: Vec<Option<Cut>>,
    /// Logits that are cut stay on their cards.
    elects: bool,
    parts: &'a mut Parts<'b>,
    new: Graph,
    values: Vec<Value>,
}

impl Sharder<'_, '_> {
    fn run(mut self, role: Role) -> Graph {
        let stages = stage_of_each_node(self.graph, &self.layout.stage_layers);
        let readers = self.graph.readers();
        for (id, node) in self.graph.iter() {
            let stage = stages[id.index()];
            if id.0 > 0 && stages[id.index() - 1] != stage {
                // All that is still needed moves on now, the drafter's captures too, so that a
                // stage is free for the next chunk once it has passed this one on.
                let needed = (0..id.index())
                    .filter(|&earlier| readers[earlier].last().is_some_and(|&last| last >= id));
                needed.for_each(|earlier| self.send(NodeId(earlier as u32), stage));
            }
            let value = self.node(id, node, stage);
            self.values.push(value);
            for &(output, _) in self.graph.outputs.iter().filter(|&&(_, of)| of == id) {
                if output == Output::Logits && self.elects {
                    continue;
                }
                let whole = self.on_first_rank(id);
                self.new.outputs.push((output, whole));
            }
        }
        self.new.outputs.sort_by_key(|(output, _)| {
            self.graph.outputs.iter().position(|(other, _)| other == output)
        });
        // A draft need not be the very token that all the logits would give.
        if role == Role::Target {
            self.gather_logits();
        }
        without_dead_nodes(self.new)
    }

    /// A node for each card of a stage, from the op and the inputs that `make` gives for its rank.
    fn on_each(
        &mut self,
        scope: &str,
        stage: usize,
        mut make: impl FnMut(&mut Parts, u32) -> (Op, Vec<NodeId>),
    ) -> Vec<NodeId> {
        let mut node = |rank| {
            let (op, inputs) = make(self.parts, rank);
            self.new.push(
                op,
                &inputs,
                (scope, self.layout.card(stage, rank)),
                &self.parts.resources,
            )
        };
        (0..self.layout.tensor).map(&mut node).collect()
    }

    fn stage(&self, node: NodeId) -> usize {
        self.new[node].card / self.layout.tensor as usize
    }

    /// The value's nodes, added up first if they are terms.
    fn settled(&mut self, id: NodeId) -> Vec<NodeId> {
        let Value { nodes, is_partial } = self.values[id.index()].clone();
        if is_partial {
            let nodes = self.on_each(&self.graph[id].scope, self.stage(nodes[0]), |_, _| {
                (Op::Sum, nodes.clone())
            });
            self.values[id.index()] = Value { nodes, is_partial: false };
        }
        self.values[id.index()].nodes.clone()
    }

    /// The whole value on the first card of its stage. One that was cut is then there only.
    fn on_first_rank(&mut self, id: NodeId) -> NodeId {
        let nodes = self.settled(id);
        if self.cuts[id.index()].take().is_none() {
            return nodes[0];
        }
        let place = (self.graph[id].scope.as_str(), self.new[nodes[0]].card);
        let whole = self.new.push(Op::Concat, &nodes, place, &self.parts.resources);
        self.values[id.index()].nodes = vec![whole];
        whole
    }

    fn send(&mut self, id: NodeId, stage: usize) {
        let nodes = self.settled(id);
        self.values[id.index()].nodes = self.on_each(&self.graph[id].scope, stage, |_, rank| {
            (Op::Concat, vec![nodes[rank as usize]])
        });
    }

    fn node(&mut self, id: NodeId, node: &Node, stage: usize) -> Value {
        let (layout, ranks) = (self.layout, self.layout.tensor);
        let partial = |input: &NodeId| self.values[input.index()].is_partial;
        let keeps_terms = match node.op {
            Op::Combine => partial(&node.inputs[0]),
            Op::Binary(Binary::Add) => node.inputs.iter().all(partial),
            _ => false,
        };
        if matches!(node.op, Op::Sample | Op::Score) {
            return self.sampling(node, stage);
        }
        let as_needed = |&input: &NodeId| {
            if keeps_terms { self.values[input.index()].nodes.clone() } else { self.settled(input) }
        };
        let mut inputs: Vec<Vec<NodeId>> = node.inputs.iter().map(as_needed).collect();
        if matches!(node.op, Op::Route { .. }) && self.layout.cards_differ && ranks > 1 {
            // Different cards may round scores differently, and must still pick the same experts.
            let scores = inputs[0][0];
            inputs[0] = self.on_each(&node.scope, stage, |_, _| (Op::Concat, vec![scores]));
            inputs[0][0] = scores;
        }

        let width = node.shape.width;
        let input = node
            .inputs
            .first()
            .map(|input| (self.cuts[input.index()], self.graph[*input].shape.width));
        let (own_cut, (input_cut, input_width)) =
            (self.cuts[id.index()], input.unwrap_or((None, 0)));
        // Each card looks up some columns of the embedding.
        let narrowest = |table: MatrixId| match self.parts.formats[table.0 as usize] {
            Format::Float(_) => 1,
            Format::Quantised(_) => COLUMN_ALIGNMENT,
        };
        let gathers =
            ranks > 1 && matches!(node.op, Op::Embed(table) if width >= ranks * narrowest(table));
        let share = |cut: Option<Cut>, width, rank| {
            cut.map_or(0..width, |cut| cut.share(width, rank, ranks))
        };
        let mut nodes = self.on_each(&node.scope, stage, |parts, rank| {
            let (mut op, card) = (node.op.clone(), layout.card(stage, rank));
            let mut cut = |id: &mut MatrixId| {
                *id = parts.matrix(
                    card,
                    *id,
                    share(own_cut, width, rank),
                    share(input_cut, input_width, rank),
                )
            };
            match &mut op {
                Op::Linear(stack) => stack.iter_mut().for_each(cut),
                Op::ExpertLinear(experts) => experts.iter_mut().flatten().for_each(&mut cut),
                Op::Embed(table) => {
                    let columns =
                        share(gathers.then(|| Cut::of_columns(width, ranks)), width, rank);
                    *table = parts.matrix(
                        card,
                        *table,
                        0..parts.model.tensors()[*table].row_count(),
                        columns,
                    );
                }
                Op::Store(cache) | Op::Attention(cache) => {
                    *cache = parts.cache(*cache, rank, ranks)
                }
                _ => {}
            }
            (op, inputs.iter().map(|nodes| nodes[rank as usize]).collect())
        });
        if gathers {
            nodes = self.on_each(&node.scope, stage, |_, _| (Op::Concat, nodes.clone()));
        }
        if node.op == Op::Concat && own_cut.is_some() {
            // Joining all the inputs is one launch, and a card's columns of that are a view.
            nodes = self.on_each(&node.scope, stage, |_, rank| {
                let Range { start, end } = share(own_cut, width, rank);
                (Op::Slice { start, width: end - start }, vec![nodes[rank as usize]])
            });
        }
        let makes_terms =
            matches!(node.op, Op::Linear(_) | Op::ExpertLinear(_)) && input_cut.is_some();
        Value { nodes, is_partial: keeps_terms || makes_terms }
    }
}
