//! OpenAI's Responses API, which Codex speaks. Nothing is stored between requests.

mod reply;
mod request;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use laguna_chat::{Failure, Generation};

use super::app::App;
use super::blocks::Transcript;
use super::body::Body;
use super::error::ApiError;
use super::limits::PING_INTERVAL;
use super::options::{read_generation, read_length, start, unwrapped};
use reply::Reply;
pub(super) use request::read_request;

pub(super) async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    let started = app.read(body, |fields, app| {
        let (fields, model) = (&unwrapped(fields)?, app.model()?);
        app.check_model_name(fields)?;
        let is_streamed = fields.get("stream")?.unwrap_or(false);
        let (request, toolbox) = read_request(fields)?;
        let mut reply = Reply::new(app.name(), fields, toolbox)?;
        let begin = || {
            let prompted = Generation {
                id: Some(reply.id.clone()),
                max_tokens: read_length(fields, false)?.or(None),
                ..request.generation(model)?
            };
            let generation = read_generation(fields, model, prompted)?;
            Ok((Transcript::new(&generation), start(fields, app, &generation, "input")?))
        };
        let (turn, events) = match begin() {
            // Codex compacts its history only if it finds this code in a stream.
            Err(ApiError { overflow: Some(_), message, .. }) if is_streamed => {
                reply.failure_code = "context_length_exceeded";
                let nothing = Transcript::new(&Generation::new(Vec::new()));
                (nothing, stream::iter([Err(Failure::recurring(message))]).boxed())
            }
            started => started?,
        };
        Ok((reply, is_streamed, turn, events))
    });
    let (reply, is_streamed, turn, events) = started.await?;
    if is_streamed {
        return Ok(turn.stream(events, reply, PING_INTERVAL));
    }
    Ok(Json(reply.response(&turn.complete(events).await?)).into_response())
}
