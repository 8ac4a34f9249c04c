//! `POST /v1/completions`.

use laguna_chat::{Event, Generation, Guide, Model, Piece, Score, Vocabulary};
use laguna_runtime::Request;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::delivery::Delivery;
use super::endpoint::Endpoint;
use super::logprobs;
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::limits::{MAX_CHOICES, at_most};
use crate::http::options::{read_format, read_length};

const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) struct Completions;

/// A generation with the prompts, which are a string, a list of token ids, or a list of either.
fn read_prompts(fields: &Fields<'_>, model: &Model) -> Result<Generation, ApiError> {
    const PARAM: &str = Completions::PROMPT_FIELD;
    let add_special_tokens = fields.get("add_special_tokens")?.unwrap_or(true);
    let echoes = fields.get("echo")?.unwrap_or(false);
    let whole: &RawValue = fields.require(PARAM)?;
    let items = whole.get().strip_prefix('[').unwrap_or_default();
    let is_list = items.trim_start().starts_with(['"', '[']);
    let sent: Vec<&RawValue> = if is_list { fields.require(PARAM)? } else { vec![whole] };
    at_most(PARAM, "choices", sent.len(), MAX_CHOICES)?;

    let mut generation = Generation::new(Vec::new());
    for prompt in sent {
        let text = serde_json::from_str::<String>(prompt.get()).ok();
        let tokens = match &text {
            Some(text) => model.tokenize(text, add_special_tokens, PARAM)?,
            None => serde_json::from_str(prompt.get()).map_err(|_| {
                let message =
                    "`prompt` must be a string, a list of token ids, or a list of either.";
                ApiError::invalid(PARAM, message)
            })?,
        };
        // Checked at once, so that the rest of a hopeless list is not tokenised.
        let request = Request::new(tokens, 1);
        model.limits.check(&request).map_err(|error| ApiError::refused(&error, PARAM))?;
        if echoes {
            let text = text.map_or_else(|| model.text.tokenizer.decode(&request.prompt), Ok);
            generation.echoes.push(text.map_err(|reason| ApiError::invalid(PARAM, reason))?);
        }
        generation.prompts.push(request.prompt);
    }
    Ok(generation)
}

fn read_guide(fields: &Fields<'_>, model: &Model) -> Result<Option<Guide>, ApiError> {
    Ok(read_format(fields)?.map(|asked| model.guide(&asked.format, &asked.param)).transpose()?)
}

impl Endpoint for Completions {
    const PROMPT_FIELD: &str = "prompt";
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const PROMPT_IDS_IN_CHOICES: bool = true;

    fn generation(fields: &Fields<'_>, model: &Model) -> Result<Generation, ApiError> {
        let generation = read_prompts(fields, model)?;
        // Evaluation tools ask for no tokens when they only score a prompt.
        let length = read_length(fields, !generation.echoes.is_empty())?;
        let top = match fields.get::<bool>("logprobs") {
            Ok(is_asked) => (is_asked == Some(true)).then_some(0),
            Err(_) => fields.get("logprobs")?,
        };
        Ok(Generation {
            max_tokens: length.or(model.text.default_max_tokens().or(Some(DEFAULT_MAX_TOKENS))),
            logprobs: top.map(|top| logprobs::request(model, "logprobs", top)).transpose()?,
            guide: read_guide(fields, model)?,
            ..generation
        })
    }

    fn output(whole: &Event, _: Delivery) -> (&'static str, Value) {
        ("text", json!(whole.text()))
    }

    fn delta(piece: Option<&Piece>, _: usize, _: Delivery) -> (&'static str, Value) {
        ("text", if let Some(Piece::Content(text)) = piece { json!(text) } else { json!("") })
    }

    fn logprobs<'a>(scores: &'a [Score], vocabulary: &'a Vocabulary) -> impl Serialize {
        logprobs::of_completion(scores, vocabulary)
    }

    fn opening() -> Option<(&'static str, Value)> {
        None
    }
}
