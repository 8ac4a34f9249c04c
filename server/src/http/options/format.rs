//! The format that an answer must have.

use laguna_chat::{Format, ResponseFormat};
use serde_json::{Map, Value};

use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::limits::check_shape;
use crate::http::remarks::{say_once, say_unread};

/// `None` is plain text.
pub(in crate::http) fn read_format(
    fields: &Fields<'_>,
) -> Result<Option<ResponseFormat>, ApiError> {
    let mut formats = Vec::new();
    // Anthropic's formats are always strict. OpenAI's are if they say so.
    for (holder, is_strict) in [("output_config", true), ("text", false)] {
        if let Some(holder) = fields.object(holder)? {
            formats.push(typed(&holder, "format", is_strict)?);
            // It is a switch for thinking.
            holder.raw("effort");
            say_unread(&holder);
        }
    }
    formats.push(typed(fields, "response_format", false)?);
    formats.push(typed(fields, "output_format", true)?);
    for name in ["json_schema", "guided_json", "format"] {
        formats.push(bare(fields, name)?);
    }
    if let Some(outputs) = fields.object("structured_outputs")? {
        formats.push(structured(&outputs)?);
    }

    let mut formats = formats.into_iter().flatten();
    let Some(first) = formats.next() else { return Ok(None) };
    for other in formats.filter(|other| other.format.schema != first.format.schema) {
        say_once(format_args!(
            "a request has `{}`, which wins over `{}`",
            first.param, other.param
        ));
    }
    Ok(Some(first))
}

fn any_object() -> Map<String, Value> {
    Map::from_iter([("type".into(), "object".into())])
}

/// An object with a `type`. Chat and completions wrap the schema in `json_schema`, and the other
/// APIs have it beside the `type`.
fn typed(
    fields: &Fields<'_>,
    name: &str,
    is_strict_by_default: bool,
) -> Result<Option<ResponseFormat>, ApiError> {
    let Some(sent) = fields.object(name)? else { return Ok(None) };
    let format = match sent.require::<String>("type")?.as_str() {
        "text" => return Ok(None),
        // llama-server takes a schema here too.
        "json_object" => {
            let schema = sent.get("schema")?.filter(|schema: &Map<_, _>| !schema.is_empty());
            Format { schema: schema.unwrap_or_else(any_object), is_strict: true }
        }
        "json_schema" => {
            let wrapped = sent.object("json_schema")?;
            let holder = wrapped.as_ref().unwrap_or(&sent);
            let is_strict = holder.get("strict")?.unwrap_or(is_strict_by_default);
            Format { schema: holder.require("schema")?, is_strict }
        }
        other => {
            return Err(sent.unknown("type", other, "`text`, `json_object` or `json_schema`"));
        }
    };
    Ok(Some(ResponseFormat { format, param: fields.param(name) }))
}

/// A schema, its JSON text, or Ollama's word `json`.
fn bare(fields: &Fields<'_>, name: &str) -> Result<Option<ResponseFormat>, ApiError> {
    let param = fields.param(name);
    let schema = match fields.text(name).as_deref() {
        None => fields.get(name)?,
        Some("") => None,
        Some("json") => Some(any_object()),
        Some(text) => {
            check_shape(text.as_bytes())?;
            Some(serde_json::from_str(text).map_err(|_| {
                ApiError::invalid(&param, format!("`{param}` must be a JSON schema."))
            })?)
        }
    };
    // OpenAI's wrapper, read as a schema, would allow anything.
    let unwrapped = |mut schema: Map<String, Value>| match schema.get_mut("schema") {
        Some(Value::Object(inner)) => std::mem::take(inner),
        _ => schema,
    };
    let format = schema.map(|schema| Format { schema: unwrapped(schema), is_strict: true });
    Ok(format.map(|format| ResponseFormat { format, param }))
}

/// vLLM's `structured_outputs`.
fn structured(outputs: &Fields<'_>) -> Result<Option<ResponseFormat>, ApiError> {
    let any = (outputs.get("json_object")? == Some(true)).then(|| ResponseFormat {
        format: Format { schema: any_object(), is_strict: true },
        param: outputs.param("json_object"),
    });
    let format = bare(outputs, "json")?.or(any);
    let unread: Vec<_> = outputs.unread().collect();
    match unread
        .into_iter()
        .filter(|it| outputs.raw(it).is_some_and(|it| it.get() != "false"))
        .min()
    {
        Some(name) => {
            let param = outputs.param(name);
            let message = format!("`{param}` is not implemented; `json` and `json_object` are.");
            Err(ApiError::unsupported(&param, message))
        }
        None => Ok(format),
    }
}
