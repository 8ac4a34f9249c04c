//! Laguna: gated attention with normed heads, and a sigmoid-routed mixture of experts.

use super::blocks;
use crate::config::{Experts, Gate, Layer, Mlp, ModelConfig};
use crate::ir::{Builder, NodeId};

pub(super) fn layer(
    b: &mut Builder,
    config: &ModelConfig,
    layer: &Layer,
    index: u32,
    x: NodeId,
) -> NodeId {
    let self_attn = |b: &mut Builder, u| {
        let qkv = blocks::project_qkv(b, config, layer.heads, u);
        attention(b, config, layer, u, qkv)
    };
    blocks::decoder_layer(b, x, self_attn, |b, u| feed_forward(b, layer, index, u))
}

pub(super) fn attention(
    b: &mut Builder,
    config: &ModelConfig,
    layer: &Layer,
    u: NodeId,
    [q, k, v]: [NodeId; 3],
) -> NodeId {
    let q = b.norm_each("q_norm", config.head_dim, q);
    let q = b.rope(&layer.rope, config.head_dim, q);
    let cache = store(b, config, layer, k, v);
    let mut attended = b.attention(q, cache);
    if layer.gate != Gate::None {
        let channels = if layer.gate == Gate::PerElement { 1 } else { config.head_dim };
        let gate = b.linear("g_proj", b.width(attended) / channels, u);
        let gate = b.softplus(gate);
        let gate = b.repeat(channels, gate);
        attended = b.mul(attended, gate);
    }
    b.linear("o_proj", config.hidden, attended)
}

/// Caches keys, normed and rotated, and values as they are.
pub(super) fn store(
    b: &mut Builder,
    config: &ModelConfig,
    layer: &Layer,
    k: NodeId,
    v: NodeId,
) -> NodeId {
    let k = b.norm_each("k_norm", config.head_dim, k);
    let k = b.rope(&layer.rope, config.head_dim, k);
    b.store(layer.window, config.head_dim, k, v)
}

pub(super) fn feed_forward(b: &mut Builder, layer: &Layer, index: u32, u: NodeId) -> NodeId {
    match layer.mlp {
        Mlp::Dense { width } => blocks::dense_mlp(b, width, u),
        Mlp::Sparse(experts) => mixture(b, experts, index, u),
    }
}

fn mixture(b: &mut Builder, experts: Experts, layer: u32, u: NodeId) -> NodeId {
    let mut logits = b.linear("gate", experts.count, u);
    if experts.cap > 0.0 {
        logits = b.scale(1.0 / experts.cap, logits);
        logits = b.tanh(logits);
        logits = b.scale(experts.cap, logits);
    }
    let scores = b.sigmoid(logits);
    let routing = b.route("experts.e_score_correction_bias", experts.top_k, experts.scale, scores);
    let routed = blocks::routed_experts(b, experts, layer, u, routing);
    if experts.shared_width == 0 {
        return routed;
    }
    let shared = b.scope("shared_expert", |b| blocks::dense_mlp(b, experts.shared_width, u));
    b.add(routed, shared)
}
