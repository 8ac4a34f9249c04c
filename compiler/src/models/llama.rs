//! Llama.

use super::blocks;
use crate::config::{Layer, Mlp, ModelConfig};
use crate::ir::{Builder, NodeId};

pub(super) fn layer(b: &mut Builder, config: &ModelConfig, layer: &Layer, x: NodeId) -> NodeId {
    let Mlp::Dense { width } = layer.mlp else { unreachable!("Llama's layers are dense") };
    let attention = |b: &mut Builder, u| attention(b, config, layer, u);
    blocks::decoder_layer(b, x, attention, |b, u| blocks::dense_mlp(b, width, u))
}

pub(super) fn attention(b: &mut Builder, config: &ModelConfig, layer: &Layer, u: NodeId) -> NodeId {
    let [q, k, v] = blocks::project_qkv(b, config, layer.heads, u);
    // Every channel is rotated, so the table can scale the queries at no cost.
    let q = b.rope(&layer.rope.scaled(config.multipliers.queries), config.head_dim, q);
    let k = b.rope(&layer.rope, config.head_dim, k);
    let cache = b.store(layer.window, config.head_dim, k, v);
    let attended = b.attention(q, cache);
    b.linear("o_proj", config.hidden, attended)
}
