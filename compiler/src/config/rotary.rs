//! The rotary settings, in each of the spellings that configs use.

use serde_json::Value;

use super::{ConfigError, Keys, ModelConfig};
use crate::rope::{Rope, Scaling, yarn_magnitude};

/// The table of one kind of layer. `default_theta` serves if the config names none.
pub(super) fn parse(
    root: &Keys,
    sliding: bool,
    config: &mut ModelConfig,
    default_theta: Option<f64>,
) -> Result<Rope, ConfigError> {
    let (own, head_dim) = (section(root, sliding)?, config.head_dim);
    let inherited = |key| match own.as_ref().filter(|own| own.has(key)) {
        Some(own) => own.positive(key),
        None => root.positive(key),
    };
    let theta = inherited("rope_theta")?.or(default_theta);
    let theta =
        theta.ok_or_else(|| own.as_ref().unwrap_or(root).error("rope_theta", "is missing"))?;
    let share = inherited("partial_rotary_factor")?.unwrap_or(1.0);
    let rotated = (f64::from(head_dim) * share) as u32;
    if rotated == 0 || rotated > head_dim || rotated % 2 == 1 {
        let problem =
            format!("is {share}, which rotates {rotated} of a head's {head_dim} channels");
        return Err(root.error("partial_rotary_factor", problem));
    }
    let scaling = own.map_or(Ok(Scaling::None), |own| scaling(&own, root, &mut config.warnings))?;
    Ok(Rope::new(rotated, theta, scaling))
}

/// Whether the config gives a theta for this kind of layer.
pub(super) fn has_theta(root: &Keys, sliding: bool) -> Result<bool, ConfigError> {
    Ok(root.has("rope_theta") || section(root, sliding)?.is_some_and(|own| own.has("rope_theta")))
}

fn section<'a>(root: &Keys<'a>, sliding: bool) -> Result<Option<Keys<'a>>, ConfigError> {
    let kind = if sliding { "sliding_attention" } else { "full_attention" };
    let parameters = root.child("rope_parameters")?;
    if let Some(parameters) = &parameters
        && parameters.has(kind)
    {
        return parameters.child(kind);
    }
    if sliding && root.has("swa_rope_parameters") {
        return root.child("swa_rope_parameters");
    }
    match parameters {
        Some(by_kind) if by_kind.has("full_attention") || by_kind.has("sliding_attention") => {
            Err(by_kind.error(kind, "is missing"))
        }
        Some(flat) => Ok(Some(flat)),
        None => root.child("rope_scaling"),
    }
}

fn scaling(own: &Keys, root: &Keys, warnings: &mut Vec<String>) -> Result<Scaling, ConfigError> {
    let required = |key| own.positive(key)?.ok_or_else(|| own.error(key, "is missing"));
    let trained = || {
        const KEY: &str = "original_max_position_embeddings";
        let outer = root.child("rope_parameters")?.map(|outer| outer.positive(KEY)).transpose()?;
        let found = own.positive(KEY)?.or(outer.flatten()).or(root.positive(KEY)?);
        found.ok_or_else(|| own.error(KEY, "is missing"))
    };
    let kind: Option<String> = own.get("rope_type")?.or(own.get("type")?);
    match kind.as_deref().unwrap_or("default") {
        "default" => Ok(Scaling::None),
        "linear" => Ok(Scaling::Linear { factor: required("factor")? }),
        "llama3" => Ok(Scaling::Llama3 {
            factor: required("factor")?,
            trained: trained()?,
            low: required("low_freq_factor")?,
            high: required("high_freq_factor")?,
        }),
        "yarn" => {
            own.only("mscale", Value::Null)?;
            own.only("mscale_all_dim", Value::Null)?;
            own.only("truncate", true)?;
            let factor = required("factor")?;
            Ok(Scaling::Yarn {
                factor,
                trained: trained()?,
                beta_fast: own.positive("beta_fast")?.unwrap_or(32.0),
                beta_slow: own.positive("beta_slow")?.unwrap_or(1.0),
                magnitude: attention_factor(own.positive("attention_factor")?, factor, warnings),
            })
        }
        other => {
            let problem = format!("is \"{other}\"; supported: default, yarn, linear, llama3");
            Err(own.error("rope_type", problem))
        }
    }
}

/// Early uploads say 1.0 where later uploads of the same weights hold the derived value.
fn attention_factor(stated: Option<f64>, factor: f64, warnings: &mut Vec<String>) -> f64 {
    let derived = yarn_magnitude(factor);
    if stated == Some(1.0) && factor > 1.0 {
        warnings.push(format!(
            "the config's YaRN attention_factor of 1.0 is most likely stale; using {derived:.4}, \
             which follows from its factor of {factor}"
        ));
        return derived;
    }
    stated.unwrap_or(derived)
}
