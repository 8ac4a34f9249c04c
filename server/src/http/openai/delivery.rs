//! The request fields that shape the reply, and not what is generated.

use std::time::Duration;

use crate::http::app::App;
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::limits::PING_INTERVAL;
use crate::http::options::sifted_object;
use crate::http::remarks::say_unread;
use crate::http::server_options::ReasoningField;

/// How the reply is sent.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub(super) stream: bool,
    /// Whether a stream ends with a chunk that holds `usage`.
    pub(super) include_usage: bool,
    pub(super) token_ids: bool,
    /// After so long, a stream gets a comment.
    pub(super) silence: Duration,
    pub(super) reasoning_field: ReasoningField,
    /// Whether the request names the tool to call, in which case a call finishes with `stop`.
    pub(super) names_tool: bool,
}

impl Delivery {
    pub(super) fn read(fields: &Fields<'_>, app: &App) -> Result<Self, ApiError> {
        let mut include_usage = false;
        // The second is OpenRouter's.
        let holders = [fields.object("stream_options")?, sifted_object(fields, "usage")];
        for (holder, name) in holders.into_iter().zip(["include_usage", "include"]) {
            if let Some(options) = holder {
                include_usage |= options.get(name)?.unwrap_or(false);
                say_unread(&options);
            }
        }
        let choice = fields.raw("tool_choice").and_then(|raw| Fields::of(raw, ""));
        Ok(Self {
            stream: fields.get("stream")?.unwrap_or(false),
            include_usage,
            token_ids: fields.get("return_token_ids")?.unwrap_or(false),
            silence: PING_INTERVAL,
            reasoning_field: app.options.reasoning_field,
            names_tool: choice
                .is_some_and(|it| it.text("type").as_deref() != Some("allowed_tools")),
        })
    }
}
