//! The configs of Laguna, Llama and Granite.

use serde::Deserialize;
use serde_json::Value;

use super::{
    Architecture, ConfigError, Experts, Gate, Keys, Layer, Mlp, ModelConfig, Multipliers, rotary,
};

/// Bounds a matrix's columns, so that a thread that reads a whole row stays under the 65,535 loop
/// iterations after which some drivers silently stop.
pub(super) const MAX_WIDTH: u32 = 1 << 16;
/// The router keeps a score, and grouping two counters, for each expert in workgroup memory.
pub(super) const MAX_EXPERTS: u32 = 1024;
pub(super) const MAX_HEADS: u32 = 512;
pub(super) const MAX_LAYERS: u32 = 1024;
pub(super) const MAX_VOCAB: u32 = 1 << 19;
/// A position must be exact as an f32.
pub(super) const MAX_POSITIONS: u32 = 1 << 24;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum MlpType {
    Dense,
    Sparse,
}

pub(super) fn parse(keys: &Keys) -> Result<ModelConfig, ConfigError> {
    match keys.require::<String>("model_type")?.as_str() {
        "laguna" => {
            keys.only("tie_word_embeddings", false)?;
            let mut config = dimensions(keys, Architecture::Laguna)?;
            let mlps = mlps(keys, layer_count(keys)?)?;
            config.layers = laguna_layers(keys, &mut config, mlps, false, None)?;
            Ok(config)
        }
        "llama" => llama(keys, Architecture::Llama, dense_mlp(keys)?),
        "granitemoe" => granite(keys),
        other => Err(keys.error(
            "model_type",
            format_args!("is \"{other}\"; supported: laguna, llama, granitemoe"),
        )),
    }
}

pub(super) fn layer_count(keys: &Keys) -> Result<u32, ConfigError> {
    keys.size("num_hidden_layers", 1..=MAX_LAYERS, None)
}

pub(super) fn dense_mlp(keys: &Keys) -> Result<Mlp, ConfigError> {
    Ok(Mlp::Dense { width: keys.size("intermediate_size", 1..=MAX_WIDTH, None)? })
}

fn heads(keys: &Keys) -> Result<u32, ConfigError> {
    keys.size("num_attention_heads", 1..=MAX_HEADS, None)
}

pub(super) fn head_dim(keys: &Keys, key: &str, default: Option<u32>) -> Result<u32, ConfigError> {
    let head_dim = keys.size(key, 8..=256, default)?;
    if head_dim % 8 != 0 {
        return Err(keys.error(key, format_args!("is {head_dim}, not a multiple of 8")));
    }
    Ok(head_dim)
}

/// Everything but the layers.
pub(super) fn dimensions(
    keys: &Keys,
    architecture: Architecture,
) -> Result<ModelConfig, ConfigError> {
    keys.only("attention_bias", false)?;
    keys.only("mlp_bias", false)?;
    keys.only("hidden_act", "silu")?;
    keys.only("swa_attention_sink_enabled", false)?;

    let hidden = keys.size("hidden_size", 1..=MAX_WIDTH, None)?;
    let llama_heads = architecture.attends_as_llama().then(|| heads(keys)).transpose()?;
    let head_dim = head_dim(keys, "head_dim", llama_heads.map(|heads| hidden / heads))?;
    Ok(ModelConfig {
        architecture,
        vocab: keys.size("vocab_size", 1..=MAX_VOCAB, None)?,
        hidden,
        head_dim,
        kv_heads: keys.size("num_key_value_heads", 1..=MAX_HEADS, llama_heads)?,
        norm_eps: keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        max_positions: keys.size("max_position_embeddings", 2..=MAX_POSITIONS, Some(4096))?,
        tied_embeddings: keys.get("tie_word_embeddings")?.unwrap_or(false),
        multipliers: Multipliers::NONE,
        layers: Vec::new(),
        warnings: Vec::new(),
    })
}

fn llama(keys: &Keys, architecture: Architecture, mlp: Mlp) -> Result<ModelConfig, ConfigError> {
    keys.only("rope_interleaved", false)?;
    let mut config = dimensions(keys, architecture)?;
    let layer = Layer {
        heads: whole_groups(keys, "num_attention_heads", heads(keys)?, config.kv_heads)?,
        window: None,
        rope: rotary::parse(keys, false, &mut config, Some(10_000.0))?,
        gate: Gate::None,
        mlp,
    };
    config.layers = vec![layer; layer_count(keys)? as usize];
    Ok(config)
}

fn granite(keys: &Keys) -> Result<ModelConfig, ConfigError> {
    let count = keys.size("num_local_experts", 1..=MAX_EXPERTS, None)?;
    let top_k = keys.size("num_experts_per_tok", 1..=count, None)?;
    let width = keys.size("intermediate_size", 1..=MAX_WIDTH, None)?;
    let mlp = Mlp::Sparse(Experts::plain(count, top_k, width));
    let config = llama(keys, Architecture::Granite, mlp)?;
    if config.layers[0].rope.rotated() != config.head_dim {
        return Err(keys.error("partial_rotary_factor", "is not supported for Granite"));
    }
    let numbers = [
        keys.positive("embedding_multiplier")?,
        // transformers' default.
        keys.positive("attention_multiplier")?.or(Some(1.0)),
        keys.positive("residual_multiplier")?,
        keys.positive("logits_scaling")?,
    ];
    Ok(ModelConfig { multipliers: Multipliers::of_granite(numbers, config.head_dim), ..config })
}

/// One layer for each of `mlps`. Without `layer_types`, all are sliding or all are full.
pub(super) fn laguna_layers(
    keys: &Keys,
    config: &mut ModelConfig,
    mlps: Vec<Mlp>,
    sliding_by_default: bool,
    default_theta: Option<f64>,
) -> Result<Vec<Layer>, ConfigError> {
    const HEADS: &str = "num_attention_heads_per_layer";
    let count = mlps.len() as u32;
    let sliding: Vec<bool> = match keys.per_layer::<LayerType>("layer_types", count)? {
        Some(types) => types.iter().map(|&kind| kind == LayerType::SlidingAttention).collect(),
        None => vec![sliding_by_default; mlps.len()],
    };
    let (heads_key, head_counts) = match keys.per_layer(HEADS, count)? {
        Some(list) => (HEADS, list),
        None => ("num_attention_heads", vec![heads(keys)?; mlps.len()]),
    };
    let windows = keys.per_layer::<Option<u32>>("sliding_windows", count)?;
    let gates = gates(keys, count)?;

    let mut ropes = [None, None];
    let mut layers = Vec::new();
    for (index, mlp) in mlps.into_iter().enumerate() {
        let sliding = sliding[index];
        let listed = windows.as_ref().and_then(|windows| windows[index]);
        let window = match listed.filter(|window| (1..=MAX_POSITIONS).contains(window)) {
            _ if !sliding => None,
            Some(window) => Some(window),
            None => Some(keys.size("sliding_window", 1..=MAX_POSITIONS, None)?),
        };
        let rope = match &mut ropes[usize::from(sliding)] {
            Some(rope) => rope,
            unread => unread.insert(rotary::parse(keys, sliding, config, default_theta)?),
        };
        let heads = whole_groups(keys, heads_key, head_counts[index], config.kv_heads)?;
        layers.push(Layer { heads, window, rope: rope.clone(), gate: gates[index], mlp });
    }
    Ok(layers)
}

pub(super) fn whole_groups(
    keys: &Keys,
    key: &str,
    heads: u32,
    kv_heads: u32,
) -> Result<u32, ConfigError> {
    if heads == 0 || heads > MAX_HEADS || !heads.is_multiple_of(kv_heads) {
        let problem = format!(
            "has {heads} heads; expected a multiple of the {kv_heads} key-value heads, at most \
             {MAX_HEADS}"
        );
        return Err(keys.error(key, problem));
    }
    Ok(heads)
}

fn gates(keys: &Keys, layers: u32) -> Result<Vec<Gate>, ConfigError> {
    let gate = |key, value: &Value| match (value, value.as_str()) {
        (Value::Bool(true), _) => Ok(Gate::Unstated),
        (Value::Bool(false), _) => Ok(Gate::None),
        (_, Some("per-head" | "per_head")) => Ok(Gate::PerHead),
        (_, Some("per-element" | "per_element")) => Ok(Gate::PerElement),
        _ => {
            let problem = format!("has {value}; supported: true, false, per-head, per-element");
            Err(keys.error(key, problem))
        }
    };
    let overall = keys.value("gating").map_or(Ok(Gate::Unstated), |value| gate("gating", value))?;
    match keys.per_layer::<Value>("gating_types", layers)? {
        Some(list) if overall != Gate::None => {
            list.iter().map(|value| gate("gating_types", value)).collect()
        }
        _ => Ok(vec![overall; layers as usize]),
    }
}

fn mlps(keys: &Keys, layers: u32) -> Result<Vec<Mlp>, ConfigError> {
    keys.only("decoder_sparse_step", 1)?;
    let types = match keys.per_layer("mlp_layer_types", layers)? {
        Some(types) => types,
        None => {
            let dense: Vec<u32> = keys.get("mlp_only_layers")?.unwrap_or(vec![0]);
            let kind =
                |layer| if dense.contains(&layer) { MlpType::Dense } else { MlpType::Sparse };
            (0..layers).map(kind).collect()
        }
    };
    let mlp = |kind| match kind {
        MlpType::Dense => dense_mlp(keys),
        MlpType::Sparse => experts(keys).map(Mlp::Sparse),
    };
    types.into_iter().map(mlp).collect()
}

fn experts(keys: &Keys) -> Result<Experts, ConfigError> {
    keys.only("moe_apply_router_weight_on_input", false)?;
    keys.only("norm_topk_prob", true)?;
    keys.only("moe_router_score_func", "sigmoid")?;
    let count = keys.size("num_experts", 1..=MAX_EXPERTS, None)?;
    const CAP: &str = "moe_router_logit_softcapping";
    let capped = keys.get::<f64>(CAP)?.is_some_and(|cap| cap > 0.0);
    Ok(Experts {
        count,
        top_k: keys.size("num_experts_per_tok", 1..=count, None)?,
        width: keys.size("moe_intermediate_size", 1..=MAX_WIDTH, None)?,
        shared_width: keys.size("shared_expert_intermediate_size", 0..=MAX_WIDTH, None)?,
        scale: keys.positive("moe_routed_scaling_factor")?.unwrap_or(1.0) as f32,
        cap: if capped { keys.positive(CAP)?.unwrap_or(0.0) as f32 } else { 0.0 },
    })
}
