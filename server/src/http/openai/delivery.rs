//! The request fields that shape the reply, and not what is generated.

use serde::Deserialize;
use serde_json::Value;

use crate::http::app::App;
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::server_options::ReasoningField;

/// How the reply is sent.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub(super) stream: bool,
    /// Whether a stream ends with a chunk that holds `usage`.
    pub(super) include_usage: bool,
    pub(super) token_ids: bool,
    pub(super) include_reasoning: bool,
    pub(super) reasoning_field: ReasoningField,
    /// Whether the request names the tool to call, in which case a call finishes with `stop`.
    pub(super) names_tool: bool,
}

impl Delivery {
    pub(super) fn read(fields: &Fields<'_>, app: &App) -> Result<Self, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(expecting = "an object")]
        struct StreamOptions {
            include_usage: Option<bool>,
        }
        let options: StreamOptions = fields.get("stream_options")?.unwrap_or_default();
        Ok(Self {
            stream: fields.get("stream")?.unwrap_or(false),
            include_usage: options.include_usage.unwrap_or(false),
            token_ids: fields.get("return_token_ids")?.unwrap_or(false),
            include_reasoning: fields.get("include_reasoning")?.unwrap_or(true),
            reasoning_field: app.options.reasoning_field,
            names_tool: fields.get::<Value>("tool_choice")?.is_some_and(|it| it.is_object()),
        })
    }
}
