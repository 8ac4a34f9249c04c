//! `config.json` or a GGUF header, read into what the model files need. Options that would change
//! the mathematics and are not implemented are refused by name.

pub mod dimensions;
mod drafter;
pub mod gguf;
mod keys;
mod rotary;
mod target;

use keys::Keys;
use serde_json::Value;

use crate::rope::Rope;

/// What is wrong with a config. The message names the key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Laguna,
    Llama,
    Granite,
}

impl Architecture {
    /// As `config.json` and GGUF files have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Laguna => "laguna",
            Self::Llama => "llama",
            Self::Granite => "granitemoe",
        }
    }

    /// Whether its attention is Llama's, with no gate and no norms, and is stored as Llama's is.
    pub fn attends_as_llama(self) -> bool {
        self != Self::Laguna
    }
}

/// Constant factors, which only Granite has.
#[derive(Clone, Copy, Debug)]
pub struct Multipliers {
    pub embedding: f32,
    /// Besides attention's usual `1 / sqrt(head_dim)`.
    pub queries: f32,
    /// Of what attention and the MLP add to the residual stream.
    pub residual: f32,
    pub logits: f32,
}

impl Multipliers {
    const NONE: Self = Self { embedding: 1.0, queries: 1.0, residual: 1.0, logits: 1.0 };

    /// From Granite's four numbers. Without its own, attention has the usual scale.
    fn of_granite(
        [embedding, attention, residual, logit_divisor]: [Option<f64>; 4],
        head_dim: u32,
    ) -> Self {
        Self {
            embedding: embedding.unwrap_or(1.0) as f32,
            queries: attention.map_or(1.0, |scale| scale * f64::from(head_dim).sqrt()) as f32,
            residual: residual.unwrap_or(1.0) as f32,
            logits: logit_divisor.map_or(1.0, f64::recip) as f32,
        }
    }
}

/// A stack of decoder layers: a target, or the body of a drafter.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub architecture: Architecture,
    pub vocab: u32,
    pub hidden: u32,
    pub head_dim: u32,
    pub kv_heads: u32,
    pub norm_eps: f32,
    /// The longest context that the model was made for.
    pub max_positions: u32,
    pub tied_embeddings: bool,
    pub multipliers: Multipliers,
    pub layers: Vec<Layer>,
    /// Where a value was missing or stale, and what was taken instead.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub heads: u32,
    /// Keys that a row sees, its own included. `None` is all of them.
    pub window: Option<u32>,
    pub rope: Rope,
    pub gate: Gate,
    pub mlp: Mlp,
}

/// The softplus gate on attention's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    None,
    PerHead,
    PerElement,
    /// `gating: true`, which some code reads as per head and some as per element. It is per head
    /// unless [`ModelConfig::settle_gates`] finds otherwise.
    Unstated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mlp {
    Dense { width: u32 },
    Sparse(Experts),
}

impl Mlp {
    /// 0 for a dense layer.
    pub fn expert_count(self) -> u32 {
        if let Self::Sparse(experts) = self { experts.count } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub count: u32,
    pub top_k: u32,
    pub width: u32,
    /// 0 if there is no shared expert.
    pub shared_width: u32,
    /// Multiplies the routed experts' sum.
    pub scale: f32,
    /// Soft cap of the router's logits; 0 is off.
    pub cap: f32,
}

impl Experts {
    /// With no shared expert, scale or cap.
    fn plain(count: u32, top_k: u32, width: u32) -> Self {
        Self { count, top_k, width, shared_width: 0, scale: 1.0, cap: 0.0 }
    }
}

/// A DFlash drafter.
#[derive(Clone, Debug)]
pub struct DrafterConfig {
    pub body: ModelConfig,
    /// The anchor and the most drafts of one pass.
    pub block_size: u32,
    pub mask_token: u32,
    /// The target's layers whose outputs make the drafter's context.
    pub captures: Vec<u32>,
    target_layers: Option<u32>,
}

/// What a checkpoint holds.
#[derive(Clone, Debug)]
pub enum Config {
    Target(ModelConfig),
    Drafter(DrafterConfig),
}

impl Config {
    /// Reads a `config.json`.
    pub fn parse(json: &Value) -> Result<Self, ConfigError> {
        let keys = Keys::root(json)?;
        if is_drafter(&keys)? {
            DrafterConfig::parse(json).map(Self::Drafter)
        } else {
            target::parse(&keys).map(Self::Target)
        }
    }

    pub fn into_target(self) -> Result<ModelConfig, ConfigError> {
        match self {
            Self::Target(config) => Ok(config),
            Self::Drafter(_) => Err(ConfigError(
                "this is a DFlash drafter, which cannot run alone: name its target as the model \
                 and pass this one with --draft"
                    .into(),
            )),
        }
    }

    pub fn into_drafter(self) -> Result<DrafterConfig, ConfigError> {
        match self {
            Self::Drafter(config) => Ok(config),
            Self::Target(_) => Err(ConfigError(
                "this is a whole model, not a DFlash drafter: pass --draft the DFlash checkpoint \
                 that was made for the target"
                    .into(),
            )),
        }
    }

    /// The checkpoint's own layers and their dimensions.
    pub fn body(&self) -> &ModelConfig {
        match self {
            Self::Target(body) | Self::Drafter(DrafterConfig { body, .. }) => body,
        }
    }

    pub fn body_mut(&mut self) -> &mut ModelConfig {
        match self {
            Self::Target(body) | Self::Drafter(DrafterConfig { body, .. }) => body,
        }
    }
}

impl ModelConfig {
    /// Reads the `config.json` of a target model.
    pub fn parse(json: &Value) -> Result<Self, ConfigError> {
        Config::parse(json)?.into_target()
    }

    /// Decides each gate that the config leaves open from the rows of that layer's `g_proj`.
    pub fn settle_gates(&mut self, gate_rows: impl Fn(usize) -> Option<usize>) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let elements = (layer.heads * self.head_dim) as usize;
            if layer.gate == Gate::Unstated && gate_rows(index) == Some(elements) {
                layer.gate = Gate::PerElement;
            }
        }
    }
}

fn is_drafter(keys: &Keys) -> Result<bool, ConfigError> {
    let architectures: Vec<String> = keys.get("architectures")?.unwrap_or_default();
    Ok(keys.has("dflash_config") || architectures.iter().any(|name| name.starts_with("DFlash")))
}
