//! Which of a checkpoint's matrices a device holds, or multiplies, in 8 bits.

use super::Model;
use crate::format::{Float, Format};
use crate::ir::{Graph, Op};
use crate::tensors::{MatrixId, Role};

/// The models whose float matrices are rounded to 8 bits as they are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounded {
    Neither,
    Drafter,
    Both,
}

impl Model {
    /// For each matrix, whether it or its input may be rounded for speed.
    ///
    /// Routers may not, since a small error there picks another expert. Nor may an embedding that is
    /// not also the head: a step reads only a row of it for each token.
    pub(crate) fn may_round(&self) -> Vec<bool> {
        let mut allowed = vec![false; self.tensors().matrices.len()];
        for graph in std::iter::once(&self.target).chain(&self.draft) {
            let linears = graph.nodes.iter().filter(|node| !matches!(node.op, Op::Embed(_)));
            linears
                .flat_map(|node| node.op.matrices())
                .for_each(|id| allowed[id.0 as usize] = true);
            routers(graph).for_each(|id| allowed[id.0 as usize] = false);
        }
        allowed
    }

    /// For each matrix, given how it is stored, the format that it is rounded to, if it is.
    pub(crate) fn roundings(&self, stored: &[Format], rounded: Rounded) -> Vec<Option<Format>> {
        let matrices = self.tensors().matrices.iter().zip(stored).zip(self.may_round());
        let rounding =
            matrices.map(|((matrix, stored), is_allowed)| {
                let is_asked = match matrix.role {
                    Role::Target => rounded == Rounded::Both,
                    Role::Drafter => rounded != Rounded::Neither,
                };
                // The published INT8 experts' format, so that a shared expert can join them.
                (is_allowed && is_asked && matches!(stored, Format::Float(_)))
                    .then_some(Format::int(8, 32, Float::Bf16, false))
            });
        rounding.collect()
    }

    /// For each layer up to the last that has any, the bytes of its routed experts on one card.
    pub fn expert_bytes(&self, stored: &[Format], rounded: Rounded) -> Vec<u64> {
        let mut layers = Vec::new();
        let formats = self.roundings(stored, rounded).into_iter().zip(stored);
        for (matrix, (rounding, &stored)) in self.tensors().matrices.iter().zip(formats) {
            if let Some(layer) = matrix.layer().filter(|_| matrix.is_routed()) {
                layers.resize(layers.len().max(layer as usize + 1), 0);
                let layout = rounding.unwrap_or(stored).row_layout(matrix.columns);
                layers[layer as usize] += layout.matrix_bytes(matrix.row_count());
            }
        }
        layers
    }
}

/// The matrices whose results, after some elementwise ops, choose experts.
pub(crate) fn routers(graph: &Graph) -> impl Iterator<Item = MatrixId> {
    let routes = graph.nodes.iter().filter(|node| matches!(node.op, Op::Route { .. }));
    routes.flat_map(|mut node| {
        while !matches!(node.op, Op::Linear(_)) {
            node = &graph[node.inputs[0]];
        }
        node.op.matrices()
    })
}
