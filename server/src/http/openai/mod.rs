//! OpenAI's API, with the extensions of vLLM that its clients use.

mod chat;
mod completions;
mod delivery;
mod endpoint;
mod logprobs;
mod options;
mod reply;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use laguna_chat::Generation;
use serde_json::{Value, json};

use super::app::App;
use super::body::Body;
use super::error::ApiError;
use super::ids::new_id;
pub(super) use chat::{read_chat, read_function_choice};
use delivery::Delivery;
use endpoint::Endpoint;
use options::read_generation;
use reply::Reply;

pub(super) async fn chat_completions(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<chat::ChatCompletions>(app, body).await
}

pub(super) async fn completions(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Response, ApiError> {
    generate::<completions::Completions>(app, body).await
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
async fn generate<E: Endpoint>(app: Arc<App>, body: Body) -> Result<Response, ApiError> {
    let started = app.read(body, |fields, app| {
        app.check_model_name(fields)?;
        let delivery = Delivery::read(fields, app)?;
        let generation =
            Generation { id: Some(new_id(E::ID_PREFIX)), ..read_generation::<E>(fields, app)? };
        let events = app.intake()?.start(&generation);
        let events = events.map_err(|error| ApiError::refused(&error, E::PROMPT_FIELD))?;
        Ok((Reply::new::<E>(app.name(), generation, delivery), events))
    });
    let (reply, events) = started.await?;
    reply.send::<E>(events).await
}
