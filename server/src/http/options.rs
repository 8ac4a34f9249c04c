//! The request fields that all APIs share.

use std::sync::Arc;

use laguna_chat::{Format, ResponseFormat, SamplingOptions, ToolChoice, top_k_from_signed};
use serde::Deserialize;
use serde_json::{Map, Number};

use super::error::ApiError;
use super::fields::Fields;
use super::limits::{MAX_STOP_BYTES, MAX_STOPS, at_most};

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
    let mut options = SamplingOptions::default();
    options.temperature = fields.get("temperature")?;
    options.top_k = top_k.map_err(|reason| ApiError::invalid("top_k", reason))?;
    options.top_p = fields.get("top_p")?;
    options.min_p = fields.get("min_p")?;
    options.seed = seed.transpose()?;
    options.repetition_penalty = fields.get("repetition_penalty")?;
    options.presence_penalty = fields.get("presence_penalty")?;
    options.frequency_penalty = fields.get("frequency_penalty")?;
    Ok(options)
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

/// Reads the field `name`; `None` is plain text. Chat and completions wrap the schema in
/// `json_schema`, and the other APIs have it beside the `type`.
pub(super) fn read_format(
    fields: &Fields<'_>,
    name: &str,
    is_strict_by_default: bool,
) -> Result<Option<ResponseFormat>, ApiError> {
    let Some(sent) = fields.object(name)? else { return Ok(None) };
    let format = match sent.require::<String>("type")?.as_str() {
        "text" => return Ok(None),
        "json_object" => {
            Format { schema: Map::from_iter([("type".into(), "object".into())]), is_strict: true }
        }
        "json_schema" => {
            let holder = sent.object("json_schema")?.unwrap_or(sent);
            let is_strict = holder.get("strict")?.unwrap_or(is_strict_by_default);
            Format { schema: holder.require("schema")?, is_strict }
        }
        other => {
            return Err(sent.unknown("type", other, "`text`, `json_object` or `json_schema`"));
        }
    };
    Ok(Some(ResponseFormat { format, param: fields.param(name) }))
}

/// Reads `tool_choice` as OpenAI's APIs write it; `name` finds the tool in an object.
pub(super) fn read_tool_choice(
    fields: &Fields<'_>,
    name: impl FnOnce(&Fields<'_>) -> Result<String, ApiError>,
) -> Result<ToolChoice, ApiError> {
    if !fields.is_text("tool_choice") {
        let named = fields.object("tool_choice")?.map(|choice| name(&choice)).transpose()?;
        return Ok(named.map_or(ToolChoice::Auto, ToolChoice::Named));
    }
    match fields.require::<String>("tool_choice")?.as_str() {
        "none" => Ok(ToolChoice::None),
        "auto" => Ok(ToolChoice::Auto),
        "required" => Ok(ToolChoice::Required),
        other => Err(fields.unknown("tool_choice", other, "`none`, `auto`, `required` or a tool")),
    }
}
