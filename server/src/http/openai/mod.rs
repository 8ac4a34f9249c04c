//! OpenAI's API, with the extensions of vLLM that its clients use.

mod chat;
mod completions;
mod delivery;
mod endpoint;
mod logprobs;
mod reply;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use laguna_chat::{Generation, Model};

use super::app::App;
use super::body::Body;
use super::error::ApiError;
use super::fields::Fields;
use super::ids::new_id;
use super::limits::{MAX_CHOICES, MAX_PROMPT_TOKENS, at_most};
use super::options::{positive, read_generation, start, unwrapped};
pub(super) use chat::read_chat;
use delivery::Delivery;
use endpoint::Endpoint;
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

/// Checks everything before the status line is sent, so that a stream too gets a real 400.
async fn generate<E: Endpoint>(app: Arc<App>, body: Body) -> Result<Response, ApiError> {
    let started = app.read(body, |fields, app| {
        let fields = &unwrapped(fields)?;
        app.check_model_name(fields)?;
        let delivery = Delivery::read(fields, app)?;
        let generation = read_choices::<E>(fields, app.model()?)?;
        let events = start(fields, app, &generation, E::PROMPT_FIELD)?;
        Ok((Reply::new::<E>(app.name(), generation, delivery), events))
    });
    let (reply, events) = started.await?;
    reply.send::<E>(events).await
}

fn read_choices<E: Endpoint>(fields: &Fields<'_>, model: &Model) -> Result<Generation, ApiError> {
    let per_prompt = positive(fields, fields.first(&["n", "n_cmpl"]))?.unwrap_or(1);
    let mut generation = Generation {
        id: Some(new_id(E::ID_PREFIX)),
        choices_per_prompt: per_prompt,
        ..E::generation(fields, model)?
    };
    let param = if per_prompt > 1 { "n" } else { E::PROMPT_FIELD };
    at_most(param, "choices", generation.prompts.len().saturating_mul(per_prompt), MAX_CHOICES)?;
    let prompt_tokens = generation.prompts.iter().map(Vec::len).sum::<usize>() * per_prompt;
    at_most(param, "prompt tokens over all choices", prompt_tokens, MAX_PROMPT_TOKENS)?;
    logprobs::bound(&mut generation, model)?;
    read_generation(fields, model, generation)
}
