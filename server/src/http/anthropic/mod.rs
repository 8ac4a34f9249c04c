//! Anthropic's Messages API, which Claude Code speaks.

mod reply;
mod request;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::blocks::Transcript;
use super::error::ApiError;
use super::fields::Body;
use super::new_id;
use super::options::{positive, read_sampling, read_stop_strings};
use super::routes::App;
use crate::generation::Job;
use reply::Reply;
use request::read_request;

/// Takes any `model`, because agents name smaller ones for their side tasks.
pub(super) async fn messages(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let started = app.read(body.map_err(ApiError::from)?, |fields, app| {
        let reply = Reply { id: new_id("msg_"), model: app.name().to_owned() };
        let is_streamed = fields.get("stream")?.unwrap_or(false);
        let max_tokens =
            positive(fields, "max_tokens")?.ok_or_else(|| fields.missing("max_tokens"))?;
        let job = Job {
            id: Some(reply.id.clone()),
            max_tokens: Some(max_tokens),
            sampling: read_sampling(fields)?,
            stop_strings: read_stop_strings(fields, "stop_sequences")?,
            ..read_request(fields)?.job(app)?
        };
        let events = app.model()?.start(&job);
        let events = events.map_err(|error| ApiError::refused(&error, "messages"))?;
        Ok((reply, is_streamed, Transcript::new(job.prompts[0].len()), events))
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
    let prompt = app.read(body.map_err(ApiError::from)?, |fields, app| {
        read_request(fields)?.prompt(app.model()?)
    });
    Ok(Json(json!({"input_tokens": prompt.await?.1.len()})))
}

/// An error in this API's shape.
pub(super) struct Error(ApiError);

impl Error {
    fn body(&self) -> Value {
        let kind = match self.0.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let message = match self.0.overflow {
            // Agents match this wording to know that they should compact their history.
            Some((prompt, limit)) => {
                format!("prompt is too long: {prompt} tokens > {limit} maximum")
            }
            None => self.0.message.clone(),
        };
        json!({"type": "error", "error": {"type": kind, "message": message}})
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        self.0.respond_with(self.body())
    }
}
