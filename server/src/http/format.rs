//! Structured output, as each API asks for it.

use axum::http::StatusCode;
use llguidance::Matcher;
use serde_json::Map;

use super::error::ApiError;
use super::fields::Fields;
use crate::guide::{Calls, Format, Refusal};
use crate::model::Model;

pub(super) struct ResponseFormat {
    format: Format,
    /// The field that it came from.
    param: String,
}

impl ResponseFormat {
    /// Reads the field `name`; `None` is plain text. Chat and completions wrap the schema in
    /// `json_schema`, and the other APIs have it beside the `type`.
    pub(super) fn read(
        fields: &Fields<'_>,
        name: &str,
        is_strict_by_default: bool,
    ) -> Result<Option<Self>, ApiError> {
        let Some(sent) = fields.object(name)? else { return Ok(None) };
        let format = match sent.require::<String>("type")?.as_str() {
            "text" => return Ok(None),
            "json_object" => Format {
                schema: Map::from_iter([("type".into(), "object".into())]),
                is_strict: true,
            },
            "json_schema" => {
                let holder = sent.object("json_schema")?.unwrap_or(sent);
                let is_strict = holder.get("strict")?.unwrap_or(is_strict_by_default);
                Format { schema: holder.require("schema")?, is_strict }
            }
            other => {
                return Err(sent.unknown("type", other, "`text`, `json_object` or `json_schema`"));
            }
        };
        Ok(Some(Self { format, param: fields.param(name) }))
    }
}

/// The grammar of an answer that is content in `format`, or `calls`; `None` if neither is given.
pub(super) fn compile(
    model: &Model,
    format: Option<&ResponseFormat>,
    calls: Option<&Calls<'_>>,
) -> Result<Option<Matcher>, ApiError> {
    if format.is_none() && calls.is_none() {
        return Ok(None);
    }
    let param = format.map_or("tool_choice", |asked| &asked.param);
    let compile = || model.grammars()?.compile(format.map(|asked| &asked.format), calls);
    compile().map(Some).map_err(|refusal| match refusal {
        Refusal::Invalid(reason) => ApiError::cannot_apply(param, &reason),
        Refusal::Busy => {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "Too many schemas are being compiled.")
        }
    })
}
