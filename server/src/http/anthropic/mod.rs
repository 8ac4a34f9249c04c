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
use super::ids::new_id;
use super::limits::PING_INTERVAL;
use super::options::{Length, read_generation, read_length, start, unwrapped};
pub(super) use error::Error;
use reply::Reply;
pub(super) use request::read_request;

/// Takes any `model`, because agents name smaller ones for their side tasks.
pub(super) async fn messages(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let started = app.read(body, |fields, app| {
        let (fields, model) = (&unwrapped(fields)?, app.model()?);
        let is_streamed = fields.get("stream")?.unwrap_or(false);
        // With no tokens, the request only puts its prompt in the cache.
        let max_tokens = match read_length(fields, true)? {
            Length::Unsaid => return Err(fields.missing("max_tokens")),
            length => length.or(None),
        };
        let reply = Reply { id: new_id("msg_"), model: app.name().to_owned(), max_tokens };
        let prompted = read_request(fields)?.generation(model)?;
        let prompted = Generation { id: Some(reply.id.clone()), max_tokens, ..prompted };
        let generation = read_generation(fields, model, prompted)?;
        let events = start(fields, app, &generation, "messages")?;
        Ok((reply, is_streamed, Transcript::new(&generation), events))
    });
    let (reply, is_streamed, turn, events) = started.await?;
    if is_streamed {
        return Ok(turn.stream(events, reply, PING_INTERVAL));
    }
    Ok(Json(reply.message(&turn.complete(events).await?)).into_response())
}

pub(super) async fn count_tokens(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Json<Value>, Error> {
    let prompt =
        app.read(body, |fields, app| Ok(read_request(&unwrapped(fields)?)?.prompt(app.model()?)?));
    Ok(Json(json!({"input_tokens": prompt.await?.1.len()})))
}
