//! The real models' dimensions, for planning and benchmarks where there is no checkpoint.

use serde_json::{Value, json};

struct Dimensions {
    hidden: u32,
    layers: u32,
    sliding_heads: u32,
    dense_width: u32,
    top_k: u32,
    expert_width: u32,
    context: u32,
    yarn_beta_fast: u32,
    captures: &'static [u32],
}

const XS: Dimensions = Dimensions {
    hidden: 2048,
    layers: 40,
    sliding_heads: 64,
    dense_width: 8192,
    top_k: 8,
    expert_width: 512,
    context: 1 << 18,
    yarn_beta_fast: 64,
    captures: &[1, 13, 25, 33, 39],
};
const S: Dimensions = Dimensions {
    hidden: 3072,
    layers: 48,
    sliding_heads: 72,
    dense_width: 12_288,
    top_k: 10,
    expert_width: 1024,
    context: 1 << 20,
    yarn_beta_fast: 32,
    captures: &[1, 10, 19, 29, 38, 47],
};

/// The config of `s-2.1` or `xs-2.1`, or with `-dflash` after the name, of its drafter.
pub fn config(name: &str) -> Option<Value> {
    let target = name.strip_suffix("-dflash");
    let size = match target.unwrap_or(name) {
        "xs-2.1" => XS,
        "s-2.1" => S,
        _ => return None,
    };
    let mut config = json!({
        "model_type": "laguna", "vocab_size": 100_352, "hidden_size": size.hidden, "head_dim": 128,
        "num_key_value_heads": 8, "intermediate_size": size.dense_width, "sliding_window": 512,
        "max_position_embeddings": size.context, "gating": "per-head",
    });
    let is_full = (0..size.layers).map(|layer| layer % 4 == 0);
    let own = match target {
        Some(_) => json!({
            "num_hidden_layers": size.captures.len(), "num_attention_heads": size.sliding_heads, "rope_theta": 500_000,
            "dflash_config": {
                "block_size": 16, "mask_token_id": 12, "num_target_layers": size.layers, "target_layer_ids": size.captures,
            },
        }),
        None => json!({
            "num_hidden_layers": size.layers,
            "layer_types": is_full.clone().map(|full| if full { "full_attention" } else { "sliding_attention" }).collect::<Value>(),
            "num_attention_heads_per_layer": is_full.map(|full| if full { 48 } else { size.sliding_heads }).collect::<Value>(),
            "num_experts": 256, "num_experts_per_tok": size.top_k, "moe_routed_scaling_factor": 2.5,
            "moe_intermediate_size": size.expert_width, "shared_expert_intermediate_size": size.expert_width,
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "yarn", "rope_theta": 500_000, "partial_rotary_factor": 0.5, "factor": size.context / 8192,
                    "original_max_position_embeddings": 8192, "beta_fast": size.yarn_beta_fast,
                },
                "sliding_attention": { "rope_theta": 10_000 },
            },
        }),
    };
    config.as_object_mut()?.extend(own.as_object()?.clone());
    Some(config)
}

/// For `s-2.1` or `xs-2.1`, the name that stands for its drafter.
pub fn drafter_of(target: &str) -> Option<String> {
    Some(format!("{target}-dflash")).filter(|name| config(name).is_some())
}
