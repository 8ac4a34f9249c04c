//! From a Responses request to a chat.

use laguna_chat::{Chat, ChatRequest, Json, Message};
use serde_json::json;
use serde_json::value::RawValue;

use super::tools::{CUSTOM_ARGUMENT, Toolbox, read_name};
use crate::http::error::ApiError;
use crate::http::fields::{Fields, TextOrList};
use crate::http::options::{read_format, read_tool_choice};

/// Marks an `encrypted_content` as ours, which holds the reasoning as it is.
pub(super) const REASONING_MARK: &str = "laguna-rt:";

pub(super) fn read_request(fields: &Fields<'_>) -> Result<(ChatRequest, Toolbox), ApiError> {
    refuse_unsupported(fields)?;
    let instructions = fields.get::<String>("instructions")?;
    let mut chat =
        Chat::new(instructions.iter().map(|text| Message::text("system", text)).collect());
    match fields.text_or_list("input")? {
        TextOrList::Text(text) => chat.messages.push(Message::text("user", &text)),
        TextOrList::List(items) if items.is_empty() => return Err(fields.missing("input")),
        TextOrList::List(items) => {
            items.iter().try_for_each(|item| read_item(item, &mut chat.messages))?;
        }
    }
    if let Some(reasoning) = fields.object("reasoning")?
        && let Some(effort) = reasoning.get::<String>("effort")?
    {
        chat.set_effort(&effort);
    }
    let (toolbox, tools) = Toolbox::read(fields)?;
    chat.tools = tools;
    let mut request = ChatRequest::new(chat, read_tool_choice(fields, read_name)?);
    request.parallel_calls = fields.get("parallel_tool_calls")?.unwrap_or(true);
    request.thinking_budget = fields.get("thinking_token_budget")?;
    if let Some(text) = fields.object("text")? {
        request.format = read_format(&text, "format", false)?;
    }
    Ok((request, toolbox))
}

fn refuse_unsupported(fields: &Fields<'_>) -> Result<(), ApiError> {
    let refuse = |name: &str, advice: &str| {
        Err(ApiError::unsupported(name, format!("`{name}` is not implemented. {advice}")))
    };
    for name in ["previous_response_id", "conversation", "prompt"] {
        if fields.get::<&RawValue>(name)?.is_some() {
            return refuse(
                name,
                "This server stores nothing, so send the whole conversation as `input`.",
            );
        }
    }
    if fields.get("background")? == Some(true) {
        return refuse("background", "Leave it out.");
    }
    if fields.get::<usize>("top_logprobs")?.is_some_and(|count| count > 0) {
        return refuse("top_logprobs", "Leave it out.");
    }
    Ok(())
}

fn read_item(item: &Fields<'_>, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    match item.get::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match (item.require::<String>("role")?.as_str(), item.texts("content")?) {
            ("assistant", texts) => answer(messages).append_text(&texts.concat()),
            (role @ ("system" | "developer" | "user"), texts) => {
                messages.push(Message::text(role, &texts.join("\n")));
            }
            (other, _) => {
                return Err(item.unknown(
                    "role",
                    other,
                    "`system`, `developer`, `user` or `assistant`",
                ));
            }
        },
        "reasoning" => {
            let sealed = item.get::<String>("encrypted_content")?.unwrap_or_default();
            let text = match sealed.strip_prefix(REASONING_MARK) {
                Some(text) => text.to_owned(),
                None => item.texts("content")?.concat(),
            };
            *answer(messages).reasoning.get_or_insert_default() += &text;
        }
        "function_call" => {
            answer(messages).append_call(
                item.get("call_id")?,
                read_name(item)?,
                item.get("arguments")?,
            );
        }
        "custom_tool_call" => {
            let arguments = json!({CUSTOM_ARGUMENT: item.require::<String>("input")?});
            let arguments = Some(Json::string(arguments.to_string()));
            answer(messages).append_call(item.get("call_id")?, read_name(item)?, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(Message::tool_result(
                item.get("call_id")?,
                &item.texts("output")?.join("\n"),
            ));
        }
        other => {
            return Err(item.unknown(
                "type",
                other,
                "a message, reasoning, a call or a call's output",
            ));
        }
    }
    Ok(())
}

/// The assistant's turn in progress: adjacent reasoning, text and calls are one turn.
fn answer(messages: &mut Vec<Message>) -> &mut Message {
    if !messages.last().is_some_and(Message::is_assistant) {
        messages.push(Message::text("assistant", ""));
    }
    messages.last_mut().expect("there is one now")
}
