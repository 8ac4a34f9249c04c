//! Which of a checkpoint's float matrices a device holds in 8 bits.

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
    /// For each matrix, given how it is stored, the format that it is rounded to, if it is.
    ///
    /// Routers stay as they are, since a small error there picks another expert. So does an embedding
    /// that is not also the head: a step reads only a row of it for each token.
    pub(crate) fn roundings(&self, stored: &[Format], rounded: Rounded) -> Vec<Option<Format>> {
        let mut roundings = vec![None; stored.len()];
        for graph in std::iter::once(&self.target).chain(&self.draft) {
            let linears = graph.nodes.iter().filter(|node| !matches!(node.op, Op::Embed(_)));
            for id in linears.flat_map(|node| node.op.matrices()) {
                let is_asked = match self.tensors()[id].role {
                    Role::Target => rounded == Rounded::Both,
                    Role::Drafter => rounded != Rounded::Neither,
                };
                let is_float = matches!(stored[id.0 as usize], Format::Float(_));
                // The published INT8 experts' format, so that a shared expert can join them.
                roundings[id.0 as usize] =
                    (is_asked && is_float).then_some(Format::int(8, 32, Float::Bf16, false));
            }
            routers(graph).for_each(|id| roundings[id.0 as usize] = None);
        }
        roundings
    }
}

/// The matrices whose results, after some elementwise ops, choose experts.
fn routers(graph: &Graph) -> impl Iterator<Item = MatrixId> {
    let routes = graph.nodes.iter().filter(|node| matches!(node.op, Op::Route { .. }));
    routes.flat_map(|mut node| {
        while !matches!(node.op, Op::Linear(_)) {
            node = &graph[node.inputs[0]];
        }
        node.op.matrices()
    })
}
