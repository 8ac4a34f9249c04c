//! The settings that say how tokens are drawn and where an answer ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use laguna_chat::{Generation, Model, SamplingOptions, top_k_from_signed};
use serde::Deserialize;
use serde_json::Number;

use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::limits::{
    MAX_BIASES, MAX_SALT_BYTES, MAX_STOP_BYTES, MAX_STOPS, at_most, check_ids,
};

const LENGTHS: [&str; 7] = [
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
    "max_tokens_to_sample",
];

/// How long a request lets its answer be.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::http) enum Length {
    Unsaid,
    Unlimited,
    AtMost(usize),
}

impl Length {
    /// As a generation takes it, given the route's default.
    pub(in crate::http) fn or(self, default: Option<usize>) -> Option<usize> {
        match self {
            Self::Unsaid => default,
            Self::Unlimited => None,
            Self::AtMost(tokens) => Some(tokens),
        }
    }
}

pub(in crate::http) fn read_length(
    fields: &Fields<'_>,
    may_be_zero: bool,
) -> Result<Length, ApiError> {
    let name = fields.first(&LENGTHS);
    Ok(match fields.get::<i64>(name)? {
        // For llama-server and Ollama, -1 is no limit and -2 is the rest of the context.
        Some(-2 | -1) => Length::Unlimited,
        Some(0) if may_be_zero => Length::AtMost(0),
        _ => positive(fields, name)?.map_or(Length::Unsaid, Length::AtMost),
    })
}

pub(in crate::http) fn positive(
    fields: &Fields<'_>,
    name: &str,
) -> Result<Option<usize>, ApiError> {
    match fields.get::<i64>(name)? {
        Some(count @ ..1) => {
            Err(ApiError::invalid(name, format!("{name} must be at least 1, but is {count}.")))
        }
        count => Ok(count.map(|count| usize::try_from(count).unwrap_or(usize::MAX))),
    }
}

/// Adds the settings to a generation that has its prompts and its `max_tokens`.
pub(in crate::http) fn read_generation(
    fields: &Fields<'_>,
    model: &Model,
    prompted: Generation,
) -> Result<Generation, ApiError> {
    let logit_bias: BTreeMap<u32, f32> = fields.get("logit_bias")?.unwrap_or_default();
    let salt = fields.first(&["cache_salt", "extra_key"]);
    let generation = Generation {
        min_tokens: fields.get(fields.first(&["min_tokens", "min_new_tokens"]))?.unwrap_or(0),
        sampling: read_sampling(fields)?,
        logit_bias: logit_bias.into_iter().collect(),
        draft_count: fields.get(fields.first(&["num_speculative_tokens", "speculative.n_max"]))?,
        stop_strings: read_stop_strings(fields)?,
        stop_tokens: fields.get("stop_token_ids")?.unwrap_or_default(),
        ignore_eos: fields.get("ignore_eos")?.unwrap_or(false),
        skip_special_tokens: fields.get("skip_special_tokens")?.unwrap_or(true),
        cache_salt: fields.get(salt)?,
        cache_prompt: fields.get("cache_prompt")?.unwrap_or(true),
        ..prompted
    };
    let salt_bytes = generation.cache_salt.as_ref().map_or(0, String::len);
    at_most(salt, "bytes in a cache salt", salt_bytes, MAX_SALT_BYTES)?;
    at_most("stop_token_ids", "stop tokens", generation.stop_tokens.len(), MAX_STOPS)?;
    at_most("logit_bias", "biases", generation.logit_bias.len(), MAX_BIASES)?;
    check_ids(model, "stop_token_ids", generation.stop_tokens.iter().copied())?;
    check_ids(model, "logit_bias", generation.logit_bias.iter().map(|&(token, _)| token))?;
    if let Some(most) = generation.max_tokens.filter(|&most| most < generation.min_tokens) {
        let message =
            format!("min_tokens is {}, more than max_tokens, {most}.", generation.min_tokens);
        return Err(ApiError::invalid("min_tokens", message));
    }
    Ok(generation)
}

fn read_sampling(fields: &Fields<'_>) -> Result<SamplingOptions, ApiError> {
    let top_k = fields.get("top_k")?.map(top_k_from_signed).transpose();
    // Clients send signed and unsigned 64-bit seeds. For other servers, -1 asks for a fresh one.
    let seed = fields.get::<Number>(fields.first(&["seed", "sampling_seed", "random_seed"]))?;
    let seed = seed.filter(|seed| seed.as_i64() != Some(-1)).map(|seed| {
        let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        bits.ok_or_else(|| ApiError::invalid("seed", "seed must be an integer of at most 64 bits."))
    });
    let mut options = SamplingOptions::default();
    options.temperature = fields.get("temperature")?;
    if fields.get("do_sample")? == Some(false) {
        options.temperature = Some(0.0);
    }
    options.top_k = top_k.map_err(|reason| ApiError::invalid("top_k", reason))?;
    options.top_p = fields.get("top_p")?;
    options.min_p = fields.get("min_p")?;
    options.seed = seed.transpose()?;
    options.repetition_penalty =
        fields.get(fields.first(&["repetition_penalty", "repeat_penalty", "rep_pen"]))?;
    options.presence_penalty = fields.get("presence_penalty")?;
    options.frequency_penalty = fields.get("frequency_penalty")?;

    // Without a penalty, the window for it changes nothing.
    let is_off = |penalty: Option<f32>, off| penalty.is_none_or(|penalty| penalty == off);
    if is_off(options.repetition_penalty, 1.0)
        && is_off(options.presence_penalty, 0.0)
        && is_off(options.frequency_penalty, 0.0)
    {
        fields.raw("repeat_last_n");
    }
    Ok(options)
}

fn read_stop_strings(fields: &Fields<'_>) -> Result<Arc<[String]>, ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Stop {
        One(String),
        Many(Vec<String>),
    }
    let mut stops = Vec::new();
    for name in ["stop", "stop_sequences", "stop_strings"] {
        match fields.get(name)? {
            None => continue,
            Some(Stop::One(stop)) => stops.push(stop),
            Some(Stop::Many(many)) => stops.extend(many),
        }
        if stops.iter().any(String::is_empty) {
            return Err(ApiError::invalid(name, "A stop string cannot be empty."));
        }
        at_most(name, "stop strings", stops.len(), MAX_STOPS)?;
        let longest = stops.iter().map(String::len).max().unwrap_or(0);
        at_most(name, "bytes in a stop string", longest, MAX_STOP_BYTES)?;
    }
    Ok(stops.into())
}
