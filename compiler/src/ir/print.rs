//! A graph as text, one node to a line.

use super::{Graph, Op, Resources, RowKind};
use crate::tensors::MatrixId;

impl Op {
    /// A word or two that says what the op does; launches list these.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Linear(_) => "linear",
            Self::ExpertLinear(_) => "expert_linear",
            Self::Norm { .. } => "norm",
            Self::Rope { .. } => "rope",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Scale(_) => "scale",
            Self::Repeat(_) => "repeat",
            Self::Slice { .. } => "slice",
            Self::Concat => "concat",
            Self::Sum => "sum",
            Self::SelectOutputs => "select_outputs",
            Self::Store(_) => "store",
            Self::Attention(_) => "attention",
            Self::Route { .. } => "route",
            Self::Combine => "combine",
            Self::Sample => "sample",
            Self::Score => "score",
            Self::Nominate { .. } => "nominate",
            Self::Elect => "elect",
        }
    }

    fn arguments(&self, resources: &Resources) -> Vec<String> {
        let tensors = &resources.tensors;
        let matrix = |&id: &MatrixId| match &tensors[id] {
            whole if whole.row_count() == whole.stored_rows => whole.module.clone(),
            part => format!("{}[{:?}]", part.module, part.rows),
        };
        match self {
            Self::Embed(table) => vec![matrix(table)],
            Self::Linear(stack) => stack.iter().map(matrix).collect(),
            Self::ExpertLinear(experts) => {
                let first = experts[0].iter().map(matrix);
                first.chain([format!("{} experts", experts.len())]).collect()
            }
            Self::Norm { weight, .. } => vec![tensors[*weight].name.clone()],
            Self::Rope { table, head_dim } => {
                vec![format!("table {table}, {} of {head_dim}", resources.ropes[*table].rotated())]
            }
            Self::Scale(factor) => vec![factor.to_string()],
            Self::Nominate { first_token } => vec![format!("from {first_token}")],
            Self::Repeat(times) => vec![times.to_string()],
            Self::Slice { start, width } => vec![format!("{start}..{}", start + width)],
            Self::Store(cache) | Self::Attention(cache) => match resources.caches[cache.0].window {
                Some(window) => vec![format!("cache {}, window {window}", cache.0)],
                None => vec![format!("cache {}", cache.0)],
            },
            Self::Route { top_k, softmax, scale, shared, .. } => {
                let flags = [(*softmax, "softmax"), (*shared, "shared")];
                let flags = flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1.to_owned());
                [format!("top {top_k}, scale {scale}")].into_iter().chain(flags).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Graph {
    pub(crate) fn print(&self, resources: &Resources) -> String {
        let mut text = String::new();
        for (id, node) in self.iter() {
            let inputs = node.inputs.iter().map(|input| format!("%{}", input.0));
            let arguments: Vec<String> = inputs.chain(node.op.arguments(resources)).collect();
            let rows = match node.shape.rows {
                RowKind::Tokens => "tokens".into(),
                RowKind::Outputs => "outputs".into(),
                RowKind::Pairs(slots) => format!("tokens*{slots}"),
            };
            let (name, arguments, width) = (node.op.name(), arguments.join(", "), node.shape.width);
            text += &format!("%{} = {name}({arguments}) : [{rows}, {width}]", id.0);
            for (output, _) in self.outputs.iter().filter(|(_, node)| *node == id) {
                text += &format!(" -> {output}");
            }
            text.push('\n');
        }
        text
    }
}
