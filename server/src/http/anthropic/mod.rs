//! Anthropic's Messages API, which Claude Code speaks.

mod error;
mod reply;
mod request;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use laguna_chat::Generation;
use serde_json::{Value, json};

use super::app::App;
use super::blocks::Transcript;
use super::body::Body;
use super::error::ApiError;
use super::ids::new_id;
use super::options::{positive, read_sampling, read_stop_strings};
pub(super) use error::Error;
use reply::Reply;
use request::read_request;

/// Takes any `model`, because agents name smaller ones for their side tasks.
pub(super) async fn messages(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let started = app.read(body, |fields, app| {
        let reply = Reply { id: new_id("msg_"), model: app.name().to_owned() };
        let is_streamed = fields.get("stream")?.unwrap_or(false);
        let max_tokens =
            positive(fields, "max_tokens")?.ok_or_else(|| fields.missing("max_tokens"))?;
        let generation = Generation {
            id: Some(reply.id.clone()),
            max_tokens: Some(max_tokens),
            sampling: read_sampling(fields)?,
            stop_strings: read_stop_strings(fields, "stop_sequences")?,
            ..read_request(fields)?.generation(app.model()?)?
        };
        let events = app.intake()?.start(&generation);
        let events = events.map_err(|error| ApiError::refused(&error, "messages"))?;
        Ok((reply, is_streamed, Transcript::new(generation.prompts[0].len()), events))
    });
    let (reply, is_streamed, turn, events) = started.await?;
    if is_streamed {
        return Ok(turn.stream(events, reply));
    }
    Ok(Json(reply.message(&turn.complete(events).await?)).into_response())
}

pub(super) async fn count_tokens(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Json<Value>, Error> {
    let prompt = app.read(body, |fields, app| Ok(read_request(fields)?.prompt(app.model()?)?));
    Ok(Json(json!({"input_tokens": prompt.await?.1.len()})))
}
