//! The request fields that all APIs share, under the names that other servers have for them too.
//!
//! A route reads what it can honour. [`start`] then refuses the fields that are left, if they would
//! change the result, and logs the others.

mod conversation;
mod foreign;
mod format;
mod generation;
mod thinking;
mod tool_choice;
mod unsupported;

use futures_util::StreamExt;
use laguna_chat::{Generation, Piece};

use super::app::App;
use super::error::ApiError;
use super::fields::Fields;
use super::remarks::say_unread;
use crate::events::Events;
pub(super) use conversation::{read_chat_request, read_prompt_options};
pub(super) use foreign::sifted_object;
pub(super) use format::read_format;
pub(super) use generation::{Length, positive, read_generation, read_length};
pub(super) use tool_choice::{flat_name, read_tool_choice, read_tool_name};

/// The objects in which Ollama, SGLang and OpenAI's clients keep settings.
const HOLDERS: [&str; 3] = ["options", "sampling_params", "extra_body"];

/// A request's fields, with all its settings at the top.
pub(super) fn unwrapped<'a>(fields: &'a Fields<'_>) -> Result<Fields<'a>, ApiError> {
    fields.unwrapping(&HOLDERS).map(foreign::sift)
}

/// Starts the generation that has been read from `fields`, whose prompt came from `prompt_param`.
pub(super) fn start(
    fields: &Fields<'_>,
    app: &App,
    generation: &Generation,
    prompt_param: &str,
) -> Result<Events, ApiError> {
    let shows_reasoning = thinking::is_shown(fields)?;
    unsupported::refuse(fields)?;
    say_unread(fields);
    let room = app.room_for_stops(&generation.stop_strings)?;
    let events = app.intake()?.start(generation);
    let events = events.map_err(|error| ApiError::refused(&error, prompt_param))?;
    let events = events.map(move |mut event| {
        let _until_the_events_are_dropped = &room;
        if !shows_reasoning && let Ok(event) = &mut event {
            event.pieces.retain(|piece| !matches!(piece, Piece::Reasoning(_)));
        }
        event
    });
    Ok(events.boxed())
}
