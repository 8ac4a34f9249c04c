//! The request fields that all APIs share.

use std::sync::Arc;

use laguna_runtime::Penalties;
use serde::Deserialize;
use serde_json::Number;

use super::error::ApiError;
use super::fields::Fields;
use super::limits::{MAX_STOP_BYTES, MAX_STOPS, at_most};
use crate::SamplingOptions;
use crate::sampling::top_k_from_signed;

pub(super) fn positive(fields: &Fields<'_>, name: &str) -> Result<Option<usize>, ApiError> {
    match fields.get::<i64>(name)? {
        Some(count @ ..1) => {
            Err(ApiError::invalid(name, format!("{name} must be at least 1, but is {count}.")))
        }
        count => Ok(count.map(|count| usize::try_from(count).unwrap_or(usize::MAX))),
    }
}

pub(super) fn read_sampling(fields: &Fields<'_>) -> Result<SamplingOptions, ApiError> {
    let top_k = fields.get("top_k")?.map(top_k_from_signed).transpose();
    // Clients send signed and unsigned 64-bit seeds.
    let seed = fields.get::<Number>("seed")?.map(|seed| {
        let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        bits.ok_or_else(|| ApiError::invalid("seed", "seed must be an integer of at most 64 bits."))
    });
    Ok(SamplingOptions {
        temperature: fields.get("temperature")?,
        top_k: top_k.map_err(|reason| ApiError::invalid("top_k", reason))?,
        top_p: fields.get("top_p")?,
        min_p: fields.get("min_p")?,
        seed: seed.transpose()?,
    })
}

pub(super) fn read_penalties(fields: &Fields<'_>) -> Result<Penalties, ApiError> {
    let mut penalties = Penalties::NONE;
    penalties.repetition = fields.get("repetition_penalty")?.unwrap_or(penalties.repetition);
    penalties.presence = fields.get("presence_penalty")?.unwrap_or(penalties.presence);
    penalties.frequency = fields.get("frequency_penalty")?.unwrap_or(penalties.frequency);
    Ok(penalties)
}

pub(super) fn read_stop_strings(
    fields: &Fields<'_>,
    name: &str,
) -> Result<Arc<[String]>, ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Stop {
        One(String),
        Many(Vec<String>),
    }
    let stops = match fields.get(name)? {
        None => Vec::new(),
        Some(Stop::One(stop)) => vec![stop],
        Some(Stop::Many(stops)) => stops,
    };
    if stops.iter().any(String::is_empty) {
        return Err(ApiError::invalid(name, "A stop string cannot be empty."));
    }
    at_most(name, "stop strings", stops.len(), MAX_STOPS)?;
    let longest = stops.iter().map(String::len).max().unwrap_or(0);
    at_most(name, "bytes in a stop string", longest, MAX_STOP_BYTES)?;
    Ok(stops.into())
}
