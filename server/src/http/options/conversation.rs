//! The settings of a request that goes through the chat template.

use laguna_chat::{Chat, ChatRequest, Ending, Json, ToolChoice};

use super::format::read_format;
use super::thinking;
use crate::http::error::ApiError;
use crate::http::fields::Fields;

/// A request for an answer to `chat`, in which the model chooses whether to call tools.
pub(in crate::http) fn read_chat_request(
    fields: &Fields<'_>,
    chat: Chat,
) -> Result<ChatRequest, ApiError> {
    let mut request = read_prompt_options(fields, chat)?;
    request.format = read_format(fields)?;
    request.parallel_calls = fields.get("parallel_tool_calls")?.unwrap_or(true);
    Ok(request)
}

/// As [`read_chat_request`], for a prompt that is only to be tokenised.
pub(in crate::http) fn read_prompt_options(
    fields: &Fields<'_>,
    mut chat: Chat,
) -> Result<ChatRequest, ApiError> {
    let thinking_budget = thinking::read(fields, &mut chat)?;
    if let Some(variables) = fields.get::<Json>("chat_template_kwargs")? {
        chat.variables.extend(variables.entries().ok_or_else(|| {
            ApiError::invalid("chat_template_kwargs", "`chat_template_kwargs` must be an object.")
        })?);
    }
    chat.ending =
        match (fields.get("continue_final_message")?, fields.get("add_generation_prompt")?) {
            (None, None) => chat.ending,
            (Some(true), Some(true)) => {
                return Err(ApiError::invalid(
                    "continue_final_message",
                    "`continue_final_message` and `add_generation_prompt` cannot both be true.",
                ));
            }
            (Some(true), _) => Ending::InsideLastMessage,
            (_, Some(false)) => Ending::Closed,
            _ => Ending::NewTurn,
        };
    Ok(ChatRequest {
        thinking_budget,
        add_special_tokens: fields.get("add_special_tokens")?.unwrap_or(false),
        ..ChatRequest::new(chat, ToolChoice::Auto)
    })
}
