//! Configs from the keys of a GGUF file. Where a key may be absent, the default is llama.cpp's.

mod header;

use std::ops::RangeInclusive;

pub use header::{Header, HeaderError, TensorEntry};
use serde_json::{Map, Value};

use super::drafter::{DEFAULT_THETA, MAX_BLOCK_SIZE, outputs_before};
use super::target::{
    MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_POSITIONS, MAX_VOCAB, MAX_WIDTH, head_dim, whole_groups,
};
use super::{
    Architecture, Config, ConfigError, DrafterConfig, Experts, Gate, Keys, Layer, Mlp, ModelConfig,
    Multipliers,
};
use crate::rope::{Rope, Scaling, yarn_magnitude};

const ARCHITECTURE: &str = "general.architecture";
const HEADS: &str = "attention.head_count";
/// The file does not list Laguna's kinds of layer: the first of every four is full.
const LAGUNA_PERIOD: u32 = 4;
/// The first upload of the drafter may lack its window.
const DRAFTER_WINDOW: u32 = 512;

impl Config {
    /// Reads the keys of a GGUF header. A Llama's embeddings count as untied: only its tensors tell.
    pub fn from_gguf(all: &Map<String, Value>) -> Result<Self, ConfigError> {
        let root = Keys::new(all, String::new());
        if root.value("general.type").is_some_and(|kind| kind == "adapter") {
            return Err(root.error("general.type", "marks a LoRA adapter; merge it into its model"));
        }
        let architecture: String = root.require(ARCHITECTURE)?;
        let prefix = format!("{architecture}.");
        let own = (all.iter())
            .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())))
            .collect();
        let read = || Reader::new(&root, Keys::new(&own, prefix.clone()));
        match architecture.as_str() {
            "laguna" => read()?.laguna().map(Self::Target),
            "llama" => read()?.llama().map(Self::Target),
            "granitemoe" => read()?.granite().map(Self::Target),
            "dflash" => read()?.drafter(&root).map(Self::Drafter),
            "dflash-draft" | "qwen35-dflash-draft" => Err(root.error(
                ARCHITECTURE,
                format_args!(
                    "is \"{architecture}\", a drafter in the dialect of ik_llama.cpp or lucebox, \
                     which names its tensors and counts its layers differently; use poolside's \
                     drafter, as GGUF or as safetensors"
                ),
            )),
            other => Err(root.error(
                ARCHITECTURE,
                format_args!("is \"{other:.100}\"; supported: laguna, dflash, llama, granitemoe"),
            )),
        }
    }
}

/// The keys under the architecture's name.
struct Reader<'a> {
    keys: Keys<'a>,
    layers: u32,
    tokens: Option<u32>,
}

impl<'a> Reader<'a> {
    fn new(root: &Keys, keys: Keys<'a>) -> Result<Self, ConfigError> {
        let tokens = root.value("tokenizer.ggml.tokens").and_then(Value::as_array);
        let tokens = tokens.map(|tokens| tokens.len() as u32);
        Ok(Self { layers: keys.size("block_count", 1..=MAX_LAYERS, None)?, keys, tokens })
    }

    /// A size that may be given once, or for each layer.
    fn size_at(
        &self,
        key: &str,
        layer: u32,
        range: RangeInclusive<u32>,
    ) -> Result<u32, ConfigError> {
        let size = match self.keys.value(key) {
            Some(Value::Array(_)) => {
                self.keys.per_layer::<u32>(key, self.layers)?.map(|sizes| sizes[layer as usize])
            }
            _ => self.keys.get(key)?,
        };
        self.keys.within(key, size, range)
    }

    /// Everything but the layers.
    fn dimensions(&self, architecture: Architecture) -> Result<ModelConfig, ConfigError> {
        const KV_HEADS: &str = "attention.head_count_kv";
        let keys = &self.keys;
        let hidden = keys.size("embedding_length", 1..=MAX_WIDTH, None)?;
        let first_heads = self.size_at(HEADS, 0, 1..=MAX_HEADS)?;
        let head_dim = head_dim(keys, "attention.key_length", Some(hidden / first_heads))?;
        keys.only("attention.value_length", head_dim)?;
        keys.only("attention.causal", true)?;

        let kv_key = if keys.has(KV_HEADS) { KV_HEADS } else { HEADS };
        let kv_heads = self.size_at(kv_key, 0, 1..=MAX_HEADS)?;
        for layer in 1..self.layers {
            self.size_at(kv_key, layer, kv_heads..=kv_heads)?;
        }
        Ok(ModelConfig {
            architecture,
            vocab: keys.size("vocab_size", 1..=MAX_VOCAB, self.tokens)?,
            hidden,
            head_dim,
            kv_heads,
            norm_eps: keys.positive("attention.layer_norm_rms_epsilon")?.unwrap_or(1e-6) as f32,
            max_positions: keys.size("context_length", 2..=MAX_POSITIONS, None)?,
            tied_embeddings: false,
            multipliers: Multipliers::NONE,
            layers: Vec::new(),
            warnings: Vec::new(),
        })
    }

    /// Gives `config` its layers. `ropes` are those of full layers and of sliding ones.
    fn with_layers(
        &self,
        mut config: ModelConfig,
        windows: Vec<Option<u32>>,
        ropes: [&Rope; 2],
        mlp: impl Fn(&Self, u32) -> Result<Mlp, ConfigError>,
    ) -> Result<ModelConfig, ConfigError> {
        // No key says how attention is gated.
        let gate = if config.architecture.attends_as_llama() { Gate::None } else { Gate::Unstated };
        for (index, window) in (0..).zip(windows) {
            let heads = self.size_at(HEADS, index, 1..=MAX_HEADS)?;
            let heads = whole_groups(&self.keys, HEADS, heads, config.kv_heads)?;
            let rope = ropes[usize::from(window.is_some())].clone();
            config.layers.push(Layer { heads, window, rope, gate, mlp: mlp(self, index)? });
        }
        Ok(config)
    }

    fn laguna(&self) -> Result<ModelConfig, ConfigError> {
        let config = self.dimensions(Architecture::Laguna)?;
        let theta = self.keys.positive("rope.freq_base")?.unwrap_or(10_000.0);
        let full = self.full_rope(&config, theta)?;
        let sliding = Rope::new(
            self.rotated("rope.dimension_count_swa", &config, full.rotated())?,
            self.keys.positive("rope.freq_base_swa")?.unwrap_or(theta),
            Scaling::None,
        );
        let dense_layers = self.keys.size("leading_dense_block_count", 0..=self.layers, None)?;
        let mlp = |reader: &Self, layer| {
            if layer < dense_layers { reader.dense(layer) } else { reader.experts(layer) }
        };
        self.with_layers(config, self.windows(0, LAGUNA_PERIOD)?, [&full, &sliding], mlp)
    }

    fn llama(&self) -> Result<ModelConfig, ConfigError> {
        self.keys.only("expert_count", 0)?;
        self.like_llama(Architecture::Llama, Self::dense)
    }

    fn granite(&self) -> Result<ModelConfig, ConfigError> {
        self.keys.only("expert_shared_feed_forward_length", 0)?;
        let count = self.keys.size("expert_count", 1..=MAX_EXPERTS, None)?;
        let config = self.like_llama(Architecture::Granite, |reader, layer| {
            let top_k = reader.size_at("expert_used_count", layer, 1..=count)?;
            let width = reader.size_at("feed_forward_length", layer, 1..=MAX_WIDTH)?;
            Ok(Mlp::Sparse(Experts::plain(count, top_k, width)))
        })?;
        let [embedding, attention, residual, logits] =
            ["embedding_scale", "attention.scale", "residual_scale", "logit_scale"]
                .map(|key| self.scale(key));
        let numbers = [embedding?, attention?, residual?, logits?];
        Ok(ModelConfig { multipliers: Multipliers::of_granite(numbers, config.head_dim), ..config })
    }

    fn like_llama(
        &self,
        architecture: Architecture,
        mlp: impl Fn(&Self, u32) -> Result<Mlp, ConfigError>,
    ) -> Result<ModelConfig, ConfigError> {
        let config = self.dimensions(architecture)?;
        // The converter's reordering of Q and K is undone for whole heads.
        self.keys.only("rope.dimension_count", config.head_dim)?;
        let theta = self.keys.positive("rope.freq_base")?.unwrap_or(10_000.0);
        let rope = self.full_rope(&config, theta)?;
        self.with_layers(config, vec![None; self.layers as usize], [&rope; 2], mlp)
    }

    fn drafter(&self, root: &Keys) -> Result<DrafterConfig, ConfigError> {
        const CAPTURES: &str = "target_layers";
        let keys = &self.keys;
        if !keys.has("decoder_arch") {
            let problem = "is missing, so this drafter is not one of poolside's for Laguna";
            return Err(keys.error("decoder_arch", problem));
        }
        keys.only("decoder_arch", "laguna")?;
        let mut body = self.dimensions(Architecture::Laguna)?;
        let theta = keys.positive("rope.freq_base")?.unwrap_or_else(|| {
            body.warnings
                .push(format!("the drafter has no dflash.rope.freq_base; using {DEFAULT_THETA}"));
            DEFAULT_THETA
        });
        let rope = self.full_rope(&body, theta)?;
        let windows = self.windows(DRAFTER_WINDOW, 0)?;
        let body = self.with_layers(body, windows, [&rope; 2], Self::dense)?;
        let captures = outputs_before(keys, CAPTURES)?;
        Ok(DrafterConfig {
            block_size: keys.size("block_size", 2..=MAX_BLOCK_SIZE, None)?,
            mask_token: root.size("tokenizer.ggml.mask_token_id", 0..=body.vocab - 1, None)?,
            // The last capture is the output of the target's last layer.
            target_layers: captures.iter().max().map(|last| last + 1),
            captures,
            body,
        })
    }

    /// Each layer's window. A period of `n` makes the first of every `n` layers full, and 0 none.
    fn windows(&self, window: u32, period: u32) -> Result<Vec<Option<u32>>, ConfigError> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.keys.size("attention.sliding_window", 0..=MAX_POSITIONS, Some(window))?;
        let flag = |value: &Value| {
            let flag = value.as_bool().or(value.as_u64().map(|number| number != 0));
            flag.ok_or_else(|| self.keys.error(PATTERN, format_args!("has {value}, not a flag")))
        };
        let sliding: Vec<bool> = match self.keys.value(PATTERN) {
            Some(Value::Array(_)) => {
                let flags = self.keys.per_layer::<Value>(PATTERN, self.layers)?;
                flags.iter().flatten().map(flag).collect::<Result<_, _>>()?
            }
            Some(&Value::Bool(all)) => vec![all; self.layers as usize],
            _ => {
                let period = self.keys.get(PATTERN)?.unwrap_or(period);
                (0..self.layers).map(|layer| layer.checked_rem(period) != Some(0)).collect()
            }
        };
        Ok(sliding.into_iter().map(|sliding| (sliding && window > 0).then_some(window)).collect())
    }

    fn rotated(&self, key: &str, config: &ModelConfig, default: u32) -> Result<u32, ConfigError> {
        match self.keys.size(key, 2..=config.head_dim, Some(default))? {
            odd if odd % 2 == 1 => Err(self.keys.error(key, format_args!("is {odd}, not even"))),
            even => Ok(even),
        }
    }

    fn full_rope(&self, config: &ModelConfig, theta: f64) -> Result<Rope, ConfigError> {
        const KIND: &str = "rope.scaling.type";
        const MAGNITUDE: &str = "rope.scaling.attn_factor";
        let keys = &self.keys;
        let factor = self.scale("rope.scaling.factor")?.or(self.scale("rope.scale_linear")?);
        let (factor, magnitude) = (factor.unwrap_or(1.0), keys.positive(MAGNITUDE)?.unwrap_or(1.0));
        let scaling = match keys.get::<String>(KIND)?.as_deref().unwrap_or("linear") {
            "none" | "linear" if magnitude != 1.0 => {
                return Err(keys.error(MAGNITUDE, "is supported only with YaRN"));
            }
            "none" => Scaling::None,
            "linear" => Scaling::Linear { factor },
            // `yarn_attn_factor` is left alone, as in llama.cpp: some files hold 1.0 there, and
            // others the finished magnitude.
            "yarn" => {
                keys.only("rope.scaling.yarn_log_multiplier", Value::Null)?;
                let trained = keys.positive("rope.scaling.original_context_length")?;
                Scaling::Yarn {
                    factor,
                    trained: trained.unwrap_or(config.max_positions.into()),
                    beta_fast: keys.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                    beta_slow: keys.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
                    magnitude: yarn_magnitude(factor) * magnitude,
                }
            }
            other => {
                let problem = format!("is \"{other:.100}\"; supported: none, linear, yarn");
                return Err(keys.error(KIND, problem));
            }
        };
        let rotated = self.rotated("rope.dimension_count", config, config.head_dim)?;
        Ok(Rope::new(rotated, theta, scaling))
    }

    /// A multiplier, of which 0 means that there is none.
    fn scale(&self, key: &str) -> Result<Option<f64>, ConfigError> {
        if self.keys.get::<f64>(key)? == Some(0.0) { Ok(None) } else { self.keys.positive(key) }
    }

    fn dense(&self, layer: u32) -> Result<Mlp, ConfigError> {
        Ok(Mlp::Dense { width: self.size_at("feed_forward_length", layer, 1..=MAX_WIDTH)? })
    }

    fn experts(&self, layer: u32) -> Result<Mlp, ConfigError> {
        const GATING: &str = "expert_gating_func";
        const SHARED: &str = "expert_shared_feed_forward_length";
        let keys = &self.keys;
        if let Some(gating @ (1 | 3..)) = keys.get::<u32>(GATING)? {
            let problem = format!("is {gating}, but only 2, the sigmoid, is supported");
            return Err(keys.error(GATING, problem));
        }
        keys.only("expert_weights_norm", true)?;
        keys.size("expert_group_count", 0..=1, Some(1))?;

        let count = keys.size("expert_count", 1..=MAX_EXPERTS, None)?;
        let width = self.size_at("expert_feed_forward_length", layer, 1..=MAX_WIDTH)?;
        let shared_width = if keys.has(SHARED) {
            self.size_at(SHARED, layer, 0..=MAX_WIDTH)?
        } else {
            width * keys.size("expert_shared_count", 0..=MAX_WIDTH / width, Some(1))?
        };
        Ok(Mlp::Sparse(Experts {
            count,
            top_k: self.size_at("expert_used_count", layer, 1..=count)?,
            width,
            shared_width,
            scale: self.scale("expert_weights_scale")?.unwrap_or(1.0) as f32,
            cap: 0.0,
        }))
    }
}
