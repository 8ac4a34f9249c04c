//! OpenAI's API, with the extensions of vLLM that its clients use.

mod chat;
mod completions;
mod logprobs;
mod options;
mod reply;

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::{Body, Fields};
use super::new_id;
use super::routes::App;
use crate::generation::{Event, Job, Score};
use crate::parser::Piece;
use crate::vocabulary::Vocabulary;
#[cfg(test)]
pub(crate) use chat::chat_from_request;
pub(super) use chat::{read_chat, read_tool_choice};
use options::{Delivery, read_job};
use reply::Reply;

/// What differs between the endpoints that generate.
trait Endpoint: 'static {
    /// The field to blame for a prompt that the engine refuses.
    const PROMPT_FIELD: &str;
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and of a chunk.
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether `prompt_token_ids` goes in each choice rather than beside `choices`.
    const PROMPT_IDS_IN_CHOICES: bool;

    /// A job with the request's prompts and `max_tokens`, and what else only this endpoint has.
    fn job(fields: &Fields<'_>, app: &App) -> Result<Job, ApiError>;

    /// The member of a choice that holds all its output.
    fn output(whole: &Event, delivery: Delivery) -> (&'static str, Value);

    /// The member of a streamed choice that holds a piece, or nothing. `calls` have begun so far.
    fn delta(piece: Option<&Piece>, calls: usize, delivery: Delivery) -> (&'static str, Value);

    /// A choice's `logprobs`.
    fn logprobs(scores: &[Score], vocabulary: &Vocabulary) -> Value;

    /// The member with the output in a chunk that opens each streamed choice, if there is one.
    fn opening() -> Option<(&'static str, Value)>;
}

pub(super) async fn chat_completions(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<chat::ChatCompletions>(app, body?).await
}

pub(super) async fn completions(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<completions::Completions>(app, body?).await
}

pub(super) async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let max_model_len = app.model()?.limits.max_model_len;
    let models = app.names.iter().map(|name| {
        json!({
            "id": name,
            "object": "model",
            "created": app.started,
            "owned_by": "laguna-rt",
            "root": app.root,
            "max_model_len": max_model_len,
        })
    });
    Ok(Json(json!({"object": "list", "data": models.collect::<Value>()})))
}

/// Checks everything before the status line is sent, so that a stream too gets a real 400.
async fn generate<E: Endpoint>(app: Arc<App>, body: Bytes) -> Result<Response, ApiError> {
    let started = app.read(body, |fields, app| {
        app.check_model_name(fields)?;
        let delivery = Delivery::read(fields, app)?;
        let job = Job { id: Some(new_id(E::ID_PREFIX)), ..read_job::<E>(fields, app)? };
        let events = app.model()?.start(&job);
        let events = events.map_err(|error| ApiError::refused(&error, E::PROMPT_FIELD))?;
        Ok((Reply::new::<E>(app.name(), job, delivery), events))
    });
    let (reply, events) = started.await?;
    reply.send::<E>(events).await
}
