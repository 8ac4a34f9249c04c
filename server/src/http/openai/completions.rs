//! `POST /v1/completions`.

use laguna_runtime::Request;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::options::Delivery;
use super::{ApiError, Endpoint, Fields};
use crate::generation::{Event, Job};
use crate::http::limits::{MAX_CHOICES, at_most, tokenize};
use crate::http::routes::App;
use crate::model::Model;
use crate::parser::Piece;

pub(super) struct Completions;

/// `prompt` is a string, a list of token ids, or a list of either.
fn read_prompts(fields: &Fields<'_>, model: &Model) -> Result<Vec<Vec<u32>>, ApiError> {
    const PARAM: &str = Completions::PROMPT_FIELD;
    let add_special_tokens = fields.get("add_special_tokens")?.unwrap_or(true);
    let whole: &RawValue = fields.require(PARAM)?;
    let items = whole.get().strip_prefix('[').unwrap_or_default();
    let is_list = items.trim_start().starts_with(['"', '[']);
    let sent: Vec<&RawValue> = if is_list { fields.require(PARAM)? } else { vec![whole] };
    at_most(PARAM, "choices", sent.len(), MAX_CHOICES)?;

    let read = |prompt: &RawValue| {
        let tokens = match serde_json::from_str::<String>(prompt.get()) {
            Ok(text) => tokenize(model, &text, add_special_tokens, PARAM)?,
            Err(_) => serde_json::from_str(prompt.get()).map_err(|_| {
                let message =
                    "`prompt` must be a string, a list of token ids, or a list of either.";
                ApiError::invalid(PARAM, message)
            })?,
        };
        // Checked at once, so that the rest of a hopeless list is not tokenised.
        let request = Request::new(tokens, 1);
        model.limits.check(&request).map_err(|error| ApiError::refused(&error, PARAM))?;
        Ok(request.prompt)
    };
    sent.into_iter().map(read).collect()
}

impl Endpoint for Completions {
    const PROMPT_FIELD: &str = "prompt";
    const DEFAULT_MAX_TOKENS: Option<usize> = Some(16);
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const PROMPT_IDS_IN_CHOICES: bool = true;

    fn job(fields: &Fields<'_>, app: &App) -> Result<Job, ApiError> {
        if fields.get::<Value>("thinking_token_budget")?.is_some() {
            let message = "`thinking_token_budget` is not implemented for plain completions.";
            return Err(ApiError::unsupported("thinking_token_budget", message));
        }
        read_prompts(fields, app.model()?).map(Job::new)
    }

    fn output(whole: &Event, _: Delivery) -> (&'static str, Value) {
        ("text", json!(whole.text()))
    }

    fn delta(piece: Option<&Piece>, _: usize, _: Delivery) -> (&'static str, Value) {
        ("text", if let Some(Piece::Content(text)) = piece { json!(text) } else { json!("") })
    }

    fn opening() -> Option<(&'static str, Value)> {
        None
    }
}
