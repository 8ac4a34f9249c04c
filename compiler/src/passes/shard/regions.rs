//! Which values are cut across the cards of a stage, and where.
//!
//! A region is a set of values that column-wise ops tie together: everything between a layer's
//! first linears and its last, or the residual stream. A region is cut if nothing in it needs a
//! whole row. Then the linears that make it are cut by rows, and those that read it by columns.

use std::ops::Range;

use crate::format::{COLUMN_ALIGNMENT, Format};
use crate::ir::{Graph, NodeId, Op, Resources};
use crate::plan::Output;

/// Where a value's columns may be cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cut {
    /// Between the groups of so many KV heads.
    Heads(u32),
    /// At multiples of so many columns.
    Columns(u32),
}

impl Cut {
    /// A cut that gives each of `ranks` cards something, on whole words of codes if it can.
    pub(super) fn of_columns(width: u32, ranks: u32) -> Self {
        Self::Columns(if width >= COLUMN_ALIGNMENT * ranks { COLUMN_ALIGNMENT } else { 1 })
    }

    /// The columns of `rank` in a value of this width.
    pub(super) fn share(self, width: u32, rank: u32, ranks: u32) -> Range<u32> {
        let unit = match self {
            Self::Heads(heads) => width / heads,
            Self::Columns(unit) => unit,
        };
        let boundary = |rank: u32| (width.div_ceil(unit) * rank / ranks * unit).min(width);
        boundary(rank)..boundary(rank + 1)
    }
}

/// For each node, how its value is cut; `None` if every card holds all of it.
pub(super) fn cuts(
    graph: &Graph,
    resources: &Resources,
    formats: &[Format],
    ranks: u32,
) -> Result<Vec<Option<Cut>>, String> {
    if ranks == 1 {
        return Ok(vec![None; graph.nodes.len()]);
    }
    let region = regions(graph);
    let (mut kv_heads, mut whole) = (vec![None; region.len()], vec![false; region.len()]);
    for (id, node) in graph.iter() {
        match node.op {
            Op::Store(cache) => {
                kv_heads[region[id.index()]] = Some(resources.caches[cache.0].kv_heads)
            }
            Op::Norm { .. } | Op::Embed(_) | Op::Route { .. } | Op::Sample | Op::Score => {
                whole[region[id.index()]] = true
            }
            Op::Concat => {
                node.inputs.iter().for_each(|input| whole[region[input.index()]] = true);
                // Each card takes its columns as a view, which must be aligned.
                whole[region[id.index()]] |= node.shape.width < COLUMN_ALIGNMENT * ranks;
            }
            _ => {}
        }
    }
    for &(_, id) in graph.outputs.iter().filter(|(output, _)| *output != Output::Logits) {
        whole[region[id.index()]] = true;
    }

    let mut cuts = Vec::new();
    for (id, node) in graph.iter() {
        let (region, width) = (region[id.index()], node.shape.width);
        cuts.push(match kv_heads[region] {
            // The norms of a region with a cache are those of single heads.
            Some(heads) if heads.is_multiple_of(ranks) => Some(Cut::Heads(heads)),
            Some(heads) => return Err(format!("{} has {heads} key-value heads", node.scope)),
            None if whole[region] => None,
            None if width < ranks => return Err(format!("{} is {width} wide", node.scope)),
            None => Some(Cut::of_columns(width, ranks)),
        });
        if let Some((cut, input)) =
            node.inputs.first().and_then(|input| Some((cuts[input.index()]?, input)))
        {
            check_columns(graph, id, *input, cut, ranks, resources, formats)?;
        }
    }
    Ok(cuts)
}

/// For each node, the first node of its region.
fn regions(graph: &Graph) -> Vec<usize> {
    fn root(parents: &[usize], mut node: usize) -> usize {
        while parents[node] != node {
            node = parents[node];
        }
        node
    }
    let mut parents: Vec<usize> = (0..graph.nodes.len()).collect();
    for (id, node) in graph.iter() {
        let tied = match node.op {
            // The sampler takes cut logits, and a concatenation of whole values can be cut.
            Op::Linear(_) | Op::ExpertLinear(_) | Op::Concat | Op::Sample | Op::Score => &[],
            Op::Combine => &node.inputs[..1],
            _ => &node.inputs[..],
        };
        for input in tied {
            let (a, b) = (root(&parents, id.index()), root(&parents, input.index()));
            parents[a.max(b)] = a.min(b);
        }
    }
    (0..parents.len()).map(|node| root(&parents, node)).collect()
}

/// A quantised matrix can be cut only between whole words of codes.
fn check_columns(
    graph: &Graph,
    reader: NodeId,
    input: NodeId,
    cut: Cut,
    ranks: u32,
    resources: &Resources,
    formats: &[Format],
) -> Result<(), String> {
    let width = graph[input].shape.width;
    let aligned =
        (0..ranks).all(|rank| cut.share(width, rank, ranks).start.is_multiple_of(COLUMN_ALIGNMENT));
    let mut matrices = graph[reader].op.matrices().filter(|_| !aligned);
    match matrices.find(|id| matches!(formats[id.0 as usize], Format::Quantised(_))) {
        Some(id) => Err(format!(
            "the {width} columns of {} are quantised, and cut only at multiples of {COLUMN_ALIGNMENT}",
            resources.tensors[id].module,
        )),
        None => Ok(()),
    }
}
