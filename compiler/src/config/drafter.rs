//! The config of a DFlash drafter. It looks like a target's, but the target's defaults (sparse
//! layers, a small theta for sliding layers) would be wrong for it.

use serde_json::Value;

use super::target::{MAX_LAYERS, MAX_VOCAB};
use super::{Architecture, ConfigError, DrafterConfig, Keys, ModelConfig};
use super::{rotary, target};
use crate::step::DECODE_ROWS;

pub(super) const DEFAULT_THETA: f64 = 500_000.0;
pub(super) const MAX_BLOCK_SIZE: u32 = 1024;

impl DrafterConfig {
    pub fn parse(json: &Value) -> Result<Self, ConfigError> {
        const LAYERS: &str = "num_target_layers";
        let keys = Keys::root(json)?;
        keys.only("model_type", "laguna")?;
        keys.only("num_experts", 0)?;
        let dflash = keys.child("dflash_config")?;
        let dflash = dflash.ok_or_else(|| keys.error("dflash_config", "is missing"))?;
        dflash.only("causal", true)?;

        let mut body = target::dimensions(&keys, Architecture::Laguna)?;
        if !rotary::has_theta(&keys, true)? {
            body.warnings
                .push(format!("the drafter's config has no rope_theta; using {DEFAULT_THETA}"));
        }
        body.vocab = keys.size("draft_vocab_size", 1..=MAX_VOCAB, Some(body.vocab))?;
        let mlps = vec![target::dense_mlp(&keys)?; target::layer_count(&keys)? as usize];
        let sliding = keys.has("sliding_window");
        body.layers = target::laguna_layers(&keys, &mut body, mlps, sliding, Some(DEFAULT_THETA))?;
        Ok(Self {
            block_size: dflash.size("block_size", 2..=MAX_BLOCK_SIZE, keys.get("block_size")?)?,
            mask_token: dflash.size("mask_token_id", 0..=body.vocab - 1, None)?,
            captures: captures(&keys, &dflash)?,
            target_layers: (dflash.has(LAYERS).then(|| dflash.size(LAYERS, 1..=MAX_LAYERS, None)))
                .transpose()?,
            body,
        })
    }

    /// The most drafts of one step: a verify pass must fit one tile of the decode kernels.
    pub fn max_drafts(&self) -> u32 {
        self.block_size.min(DECODE_ROWS) - 1
    }

    /// Adapts the drafter to a target that has been cut down to `layers` layers.
    pub fn shorten_target(&mut self, layers: u32) {
        self.captures.iter_mut().for_each(|layer| *layer = (*layer).min(layers - 1));
        self.target_layers = None;
    }

    /// A target that this drafter fits, for looking at the drafter on its own.
    pub fn stand_in_target(&self) -> ModelConfig {
        let layers = self.captures.iter().max().map_or(1, |last| last + 1);
        let layers = self.target_layers.unwrap_or(layers) as usize;
        ModelConfig { layers: vec![self.body.layers[0].clone(); layers], ..self.body.clone() }
    }

    /// Checks that this drafter was made for a target of these dimensions.
    pub(crate) fn check_fits(&self, target: &ModelConfig) -> Result<(), ConfigError> {
        let layers = target.layers.len() as u32;
        let pairs = [
            ("a hidden size of", self.body.hidden, target.hidden),
            ("a vocabulary of", self.body.vocab, target.vocab),
            ("a layer count of", self.target_layers.unwrap_or(layers), layers),
        ];
        let mut problems: Vec<String> = pairs
            .iter()
            .filter(|(_, wanted, found)| wanted != found)
            .map(|(what, wanted, found)| {
                format!("it needs {what} {wanted}, the target has {found}")
            })
            .collect();
        if let Some(layer) = self.captures.iter().find(|&&layer| layer >= layers) {
            problems.push(format!("it reads layer {layer}, the target's last is {}", layers - 1));
        }
        if problems.is_empty() {
            return Ok(());
        }
        Err(ConfigError(format!("the drafter does not fit this target: {}", problems.join("; "))))
    }
}

fn captures(keys: &Keys, dflash: &Keys) -> Result<Vec<u32>, ConfigError> {
    const INPUTS: &str = "eagle_aux_hidden_state_layer_ids";
    if dflash.has("target_layer_ids") || !keys.has(INPUTS) {
        layer_list(dflash, "target_layer_ids")
    } else {
        outputs_before(keys, INPUTS)
    }
}

/// For a list that counts layers' inputs, where each id is one more than that of the output.
pub(super) fn outputs_before(keys: &Keys, key: &str) -> Result<Vec<u32>, ConfigError> {
    let outputs: Option<_> =
        layer_list(keys, key)?.iter().map(|layer| layer.checked_sub(1)).collect();
    outputs.ok_or_else(|| keys.error(key, "has 0, which is no layer's output"))
}

fn layer_list(keys: &Keys, key: &str) -> Result<Vec<u32>, ConfigError> {
    let layers: Vec<u32> = keys.require(key)?;
    if !(1..=64).contains(&layers.len()) || layers.iter().any(|&layer| layer > MAX_LAYERS) {
        return Err(keys.error(key, format_args!("must name 1 to 64 layers, up to {MAX_LAYERS}")));
    }
    Ok(layers)
}
