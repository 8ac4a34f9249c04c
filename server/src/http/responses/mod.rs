//! OpenAI's Responses API, which Codex speaks. Nothing is stored between requests.

mod reply;
mod request;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use laguna_chat::Generation;

use super::app::App;
use super::blocks::Transcript;
use super::body::Body;
use super::error::ApiError;
use super::options::{positive, read_sampling};
use reply::Reply;
use request::read_request;

pub(super) async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    let started = app.read(body, |fields, app| {
        app.check_model_name(fields)?;
        let is_streamed = fields.get("stream")?.unwrap_or(false);
        let (request, toolbox) = read_request(fields)?;
        let mut reply = Reply::new(app.name(), fields, toolbox)?;
        let start = || {
            let generation = Generation {
                id: Some(reply.id.clone()),
                max_tokens: positive(fields, "max_output_tokens")?,
                sampling: read_sampling(fields)?,
                ..request.generation(app.model()?)?
            };
            let events = app.intake()?.start(&generation);
            Ok((
                generation.prompts[0].len(),
                events.map_err(|error| ApiError::refused(&error, "input"))?,
            ))
        };
        let (prompt_tokens, events) = match start() {
            // Codex compacts its history only if it finds this code in a stream.
            Err(ApiError { overflow: Some((prompt, _)), message, .. }) if is_streamed => {
                reply.failure_code = "context_length_exceeded";
                (prompt, stream::iter([Err(message)]).boxed())
            }
            started => started?,
        };
        Ok((reply, is_streamed, Transcript::new(prompt_tokens), events))
    });
    let (reply, is_streamed, turn, events) = started.await?;
    if is_streamed {
        return Ok(turn.stream(events, reply));
    }
    Ok(Json(reply.response(&turn.complete(events).await?)).into_response())
}
