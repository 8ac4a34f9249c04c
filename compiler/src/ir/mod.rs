//! The graph IR: a model as unfused mathematics.
//!
//! A graph is an arena of nodes in the order in which they can be computed. Every value is an f32
//! matrix of a fixed width, whose row count is symbolic ([`RowKind`]), so that one graph serves
//! steps of every size. A graph names no backend, storage format or buffer.

mod builder;
mod print;
mod validate;

use std::ops::Index;

pub(crate) use builder::Builder;
pub(crate) use validate::shape_of;

use crate::plan::{Binary, CacheLayer, Output, Unary};
use crate::rope::Rope;
use crate::tensors::{MatrixId, Tensors, VectorId};

/// What the graphs of one model share, and their ops point into.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resources {
    pub tensors: Tensors,
    pub ropes: Vec<Rope>,
    pub caches: Vec<CacheLayer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub u32);

/// An index into [`Resources::caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheId(pub usize);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    /// The table's row for each token of the step.
    Embed(MatrixId),
    /// `W x`, with the matrices stacked by rows.
    Linear(Vec<MatrixId>),
    /// `(x, routing)`: for each slot of each row, a linear by the matrices of that slot's expert.
    ExpertLinear(Vec<Vec<MatrixId>>),
    /// RMS norm over each span of the weight's length: a whole row, or each head.
    Norm {
        weight: VectorId,
        eps: f32,
    },
    /// Rotates each head by the row's position, with the table at this index.
    Rope {
        table: usize,
        head_dim: u32,
    },
    Unary(Unary),
    Binary(Binary),
    Scale(f32),
    /// Each column so many times over.
    Repeat(u32),
    Slice {
        start: u32,
        width: u32,
    },
    /// The inputs side by side. They may be on other cards, so one input is a copy from there.
    Concat,
    /// The inputs, from any cards, added in order.
    Sum,
    /// Keeps the rows whose logits the step needs.
    SelectOutputs,
    /// `(keys, values)`: writes the cache. Its value only orders attention after the write.
    Store(CacheId),
    /// `(queries, store)`: causal attention over the cache.
    Attention(CacheId),
    /// From scores, the `top_k` experts by score plus any bias, weighted by score, or with `softmax`
    /// by its exponential, and summing to `scale`. With `shared`, one more slot holds the last
    /// expert with a weight of 1.
    Route {
        bias: Option<VectorId>,
        top_k: u32,
        softmax: bool,
        scale: f32,
        shared: bool,
    },
    /// `(pairs, routing)`: each row's slots, weighted and added in slot order.
    Combine,
    /// A token id from each row of logits.
    Sample,
    /// `(logits, tokens)`: log-probabilities, for the rows that ask for them.
    Score,
    /// What a card says of its part of the logits, which starts at this token.
    Nominate {
        first_token: u32,
    },
    /// From the nominations of all cards, a token and its scores.
    Elect,
}

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowKind {
    Tokens,
    Outputs,
    /// Each of this many expert slots of each token.
    Pairs(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub rows: RowKind,
    pub width: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<NodeId>,
    pub shape: Shape,
    /// Where in the model this is, for people: `layers.3.self_attn`.
    pub scope: String,
    /// The card that computes and holds the value.
    pub card: usize,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
    /// Values that the host may ask for.
    pub outputs: Vec<(Output, NodeId)>,
}

impl Graph {
    /// Adds a node.
    ///
    /// # Panics
    /// If the inputs do not suit the op, which is a bug in a model file or a pass.
    pub(crate) fn push(
        &mut self,
        op: Op,
        inputs: &[NodeId],
        (scope, card): (&str, usize),
        resources: &Resources,
    ) -> NodeId {
        let shape = shape_of(self, &op, inputs, resources)
            .unwrap_or_else(|problem| panic!("invalid node in {scope}: {problem}"));
        self.nodes.push(Node { op, inputs: inputs.to_vec(), shape, scope: scope.to_owned(), card });
        NodeId(self.nodes.len() as u32 - 1)
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index as u32), node))
    }

    /// For each node, the nodes that read it.
    pub(crate) fn readers(&self) -> Vec<Vec<NodeId>> {
        let mut readers = vec![Vec::new(); self.nodes.len()];
        for (id, node) in self.iter() {
            node.inputs.iter().for_each(|input| readers[input.index()].push(id));
        }
        readers
    }
}

impl Op {
    /// The matrices that the op reads.
    pub(crate) fn matrices(&self) -> impl Iterator<Item = MatrixId> {
        let (dense, experts): (&[MatrixId], &[Vec<MatrixId>]) = match self {
            Self::Embed(table) => (std::slice::from_ref(table), &[]),
            Self::Linear(stack) => (stack, &[]),
            Self::ExpertLinear(experts) => (&[], experts),
            _ => (&[], &[]),
        };
        dense.iter().chain(experts.iter().flatten()).copied()
    }
}

impl Node {
    pub(crate) fn place(&self) -> (&str, usize) {
        (&self.scope, self.card)
    }
}

impl NodeId {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}
