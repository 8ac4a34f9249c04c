//! Granite's mixture of experts: a Llama whose MLPs are routed by a softmax.

use super::{blocks, llama};
use crate::config::{Layer, Mlp, ModelConfig};
use crate::ir::{Builder, NodeId};

pub(super) fn layer(
    b: &mut Builder,
    config: &ModelConfig,
    layer: &Layer,
    index: u32,
    x: NodeId,
) -> NodeId {
    let Mlp::Sparse(experts) = layer.mlp else { unreachable!("Granite's layers are sparse") };
    let attention = |b: &mut Builder, u| {
        let attended = llama::attention(b, config, layer, u);
        b.scale(config.multipliers.residual, attended)
    };
    let mixture = |b: &mut Builder, u| {
        let logits = b.linear("gate", experts.count, u);
        let routing = b.route_by_softmax(experts.top_k, logits);
        let routed = blocks::routed_experts(b, experts, index, u, routing);
        b.scale(config.multipliers.residual, routed)
    };
    blocks::decoder_layer(b, x, attention, mixture)
}
