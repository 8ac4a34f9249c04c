//! What the architectures have in common.

use crate::config::{Experts, ModelConfig};
use crate::ir::{Builder, NodeId};
use crate::plan::Output;

const EMBEDDING: &str = "model.embed_tokens";

pub(super) fn embed(b: &mut Builder, config: &ModelConfig) -> NodeId {
    let x = b.embed(EMBEDDING, config.vocab, config.hidden);
    b.scale(config.multipliers.embedding, x)
}

/// From normed hidden states to logits and a token.
pub(super) fn head(b: &mut Builder, config: &ModelConfig, x: NodeId) {
    let module = if config.tied_embeddings { EMBEDDING } else { "lm_head" };
    let logits = b.linear(module, config.vocab, x);
    let logits = b.scale(config.multipliers.logits, logits);
    let tokens = b.sample(logits);
    let scores = b.score(logits, tokens);
    b.output(Output::Logits, logits);
    b.output(Output::Tokens, tokens);
    b.output(Output::Scores, scores);
}

/// A pre-norm decoder layer: `attention` and `mlp` each add to the residual stream `x`.
pub(super) fn decoder_layer<'a>(
    b: &mut Builder<'a>,
    x: NodeId,
    attention: impl FnOnce(&mut Builder<'a>, NodeId) -> NodeId,
    mlp: impl FnOnce(&mut Builder<'a>, NodeId) -> NodeId,
) -> NodeId {
    let u = b.norm("input_layernorm", x);
    let attended = b.scope("self_attn", |b| attention(b, u));
    let x = b.add(x, attended);
    let u = b.norm("post_attention_layernorm", x);
    let fed = b.scope("mlp", |b| mlp(b, u));
    b.add(x, fed)
}

/// `down(silu(gate u) * up u)`, where `linear` applies the matrix of a name and a row count.
fn swiglu<'a>(
    b: &mut Builder<'a>,
    width: u32,
    u: NodeId,
    linear: impl Fn(&mut Builder<'a>, &str, u32, NodeId) -> NodeId,
) -> NodeId {
    let (gate, up) = (linear(b, "gate_proj", width, u), linear(b, "up_proj", width, u));
    let gate = b.silu(gate);
    let product = b.mul(gate, up);
    linear(b, "down_proj", b.width(u), product)
}

pub(super) fn dense_mlp(b: &mut Builder, width: u32, u: NodeId) -> NodeId {
    swiglu(b, width, u, Builder::linear)
}

/// The weighted sum of the experts that `routing` chose, which is also an output of that `layer`.
pub(super) fn routed_experts(
    b: &mut Builder,
    experts: Experts,
    layer: u32,
    u: NodeId,
    routing: NodeId,
) -> NodeId {
    b.output(Output::Routing { layer, top_k: experts.top_k }, routing);
    let pairs =
        swiglu(b, experts.width, u, |b, module, rows, x| b.expert_linear(module, rows, x, routing));
    b.combine(pairs, routing)
}

/// Queries, keys and values from three matrices.
pub(super) fn project_qkv(
    b: &mut Builder,
    config: &ModelConfig,
    heads: u32,
    u: NodeId,
) -> [NodeId; 3] {
    [("q_proj", heads), ("k_proj", config.kv_heads), ("v_proj", config.kv_heads)]
        .map(|(module, heads)| b.linear(module, heads * config.head_dim, u))
}
