//! A JSON request body, read one field at a time so that every error names its field.

use std::collections::HashMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::error::ApiError;
use super::limits::check_shape;

/// The members of the body's object, or of one inside it. Those that nobody asks for are ignored.
pub(super) struct Fields<'a> {
    /// The way to this object, such as `messages[1].`.
    prefix: String,
    members: HashMap<String, &'a RawValue>,
}

/// A field that may be a string or a list of objects.
pub(super) enum TextOrList<'a> {
    Text(String),
    List(Vec<Fields<'a>>),
}

impl<'a> Fields<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        check_shape(body)?;
        let top = |members| Self { prefix: String::new(), members };
        serde_json::from_slice(body).map(top).map_err(|error| {
            let message = match error.classify() {
                serde_json::error::Category::Data => "The body must be a JSON object.".to_owned(),
                _ => format!("The body is not valid JSON: {error}."),
            };
            ApiError::new(StatusCode::BAD_REQUEST, message)
        })
    }

    /// `None` if the field is absent or null.
    pub(super) fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let Some(raw) = self.members.get(name) else { return Ok(None) };
        let name = self.param(name);
        let mut deserializer = serde_json::Deserializer::from_str(raw.get());
        serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
            let param = match error.path().to_string() {
                path if path == "." => name,
                path if path.starts_with('[') => format!("{name}{path}"),
                path => format!("{name}.{path}"),
            };
            // The position counts from the start of the field, and would mislead.
            let reason = error.inner().to_string();
            let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
            ApiError::invalid(&param, format!("Invalid `{param}`: {}.", in_json_terms(reason)))
        })
    }

    pub(super) fn require<T: Deserialize<'a>>(&self, name: &str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| self.missing(name))
    }

    pub(super) fn object(&self, name: &str) -> Result<Option<Self>, ApiError> {
        Ok(self.get(name)?.map(|members| Self { prefix: self.param(name) + ".", members }))
    }

    /// Empty if the field is absent or null.
    pub(super) fn list(&self, name: &str) -> Result<Vec<Self>, ApiError> {
        let objects = self.get::<Vec<_>>(name)?.unwrap_or_default().into_iter().enumerate();
        let prefix = |index| format!("{}[{index}].", self.param(name));
        Ok(objects.map(|(index, members)| Self { prefix: prefix(index), members }).collect())
    }

    pub(super) fn is_text(&self, name: &str) -> bool {
        self.members.get(name).is_some_and(|raw| raw.get().starts_with('"'))
    }

    pub(super) fn text_or_list(&self, name: &str) -> Result<TextOrList<'a>, ApiError> {
        match self.is_text(name) {
            true => self.require(name).map(TextOrList::Text),
            false => self.list(name).map(TextOrList::List),
        }
    }

    /// The texts of a field that is a string or a list of text parts.
    pub(super) fn texts(&self, name: &str) -> Result<Vec<String>, ApiError> {
        match self.text_or_list(name)? {
            TextOrList::Text(text) => Ok(vec![text]),
            TextOrList::List(parts) => parts.iter().map(Self::part_text).collect(),
        }
    }

    /// The text of an object that is one part of a message.
    pub(super) fn part_text(&self) -> Result<String, ApiError> {
        match self.get::<String>("type")? {
            Some(kind) if kind != "text" && !kind.ends_with("_text") => Err(ApiError::invalid(
                self.param("type"),
                format!("This model is text-only; it cannot read a part of type `{kind}`."),
            )),
            _ => self.require("text"),
        }
    }

    pub(super) fn missing(&self, name: &str) -> ApiError {
        let param = self.param(name);
        ApiError::invalid(&param, format!("`{param}` is required."))
    }

    /// `expected` lists what the field may be, such as "`a` or `b`".
    pub(super) fn unknown(&self, name: &str, found: &str, expected: &str) -> ApiError {
        let param = self.param(name);
        ApiError::invalid(&param, format!("`{param}` must be {expected}, but is `{found}`."))
    }

    pub(super) fn param(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// Replaces the Rust type at the end of one of serde's messages.
fn in_json_terms(reason: &str) -> String {
    let Some((found, expected)) = reason.rsplit_once(", expected ") else {
        return reason.to_owned();
    };
    let expected = match expected {
        "f32" => "a number",
        "i64" => "an integer",
        "usize" => "an integer that is not negative",
        "u32" => "a token id",
        "a sequence" => "a list",
        "a map" => "an object",
        other => other,
    };
    format!("{found}, expected {expected}")
}
