//! From a Messages request to a chat.

use laguna_chat::{Chat, ChatRequest, Ending, Message, Tool, ToolChoice};
use serde_json::value::RawValue;

use crate::http::error::ApiError;
use crate::http::fields::{Fields, TextOrList};
use crate::http::options::read_format;

pub(super) fn read_request(fields: &Fields<'_>) -> Result<ChatRequest, ApiError> {
    let mut chat = Chat::new(Vec::new());
    if fields.get::<&RawValue>("system")?.is_some() {
        chat.messages.push(system_message(&fields.texts("system")?));
    }
    let messages = fields.list("messages")?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "There must be at least one message."));
    }
    for message in &messages {
        read_message(message, &mut chat.messages)?;
    }
    // In this API, a last message of the assistant is the start of its answer.
    if chat.messages.last().is_some_and(Message::is_assistant) {
        chat.ending = Ending::InsideLastMessage;
    }
    for tool in fields.list("tools")? {
        // The other types are Anthropic's own tools, such as web search, and come with no schema.
        if tool.get::<String>("type")?.is_none_or(|kind| kind == "custom") {
            let (description, schema) = (tool.get("description")?, tool.get("input_schema")?);
            chat.tools.push(Tool::new(tool.require("name")?, description, schema));
        }
    }

    let mut request = ChatRequest::new(chat, ToolChoice::Auto);
    // The field's name while it was in beta.
    request.format = read_format(fields, "output_format", true)?;
    if let Some(output) = fields.object("output_config")? {
        request.format = read_format(&output, "format", true)?.or(request.format);
        if let Some(effort) = output.get::<String>("effort")? {
            request.chat.set_effort(&effort);
        }
    }
    if let Some(thinking) = fields.object("thinking")? {
        request.chat.set_thinking(match thinking.require::<String>("type")?.as_str() {
            "enabled" | "adaptive" => true,
            "disabled" => false,
            other => {
                return Err(thinking.unknown("type", other, "`enabled`, `adaptive` or `disabled`"));
            }
        });
        request.thinking_budget = thinking.get("budget_tokens")?;
    }
    if let Some(choice) = fields.object("tool_choice")? {
        request.tool_choice = match choice.require::<String>("type")?.as_str() {
            "none" => ToolChoice::None,
            "auto" => ToolChoice::Auto,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(choice.require("name")?),
            other => return Err(choice.unknown("type", other, "`none`, `auto`, `any` or `tool`")),
        };
        request.parallel_calls = choice.get("disable_parallel_tool_use")? != Some(true);
    }
    Ok(request)
}

/// Leaves out what Claude Code changes on every request, which would void the prefix cache.
fn system_message(blocks: &[String]) -> Message {
    let blocks = blocks.iter().filter(|block| !block.starts_with("x-anthropic-billing-header"));
    let lines = blocks.flat_map(|block| block.split_inclusive('\n')).filter(|line| {
        !(line.starts_with("<total_tokens>") && line.trim_end().ends_with("</total_tokens>"))
    });
    Message::text("system", &lines.collect::<String>())
}

fn read_message(sent: &Fields<'_>, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    let role: String = sent.require("role")?;
    let blocks = match (role.as_str(), sent.text_or_list("content")?) {
        ("system", _) => {
            messages.push(system_message(&sent.texts("content")?));
            return Ok(());
        }
        ("user" | "assistant", TextOrList::Text(text)) => {
            messages.push(Message::text(&role, &text));
            return Ok(());
        }
        ("user" | "assistant", TextOrList::List(blocks)) => blocks,
        (other, _) => return Err(sent.unknown("role", other, "`user`, `assistant` or `system`")),
    };
    let (mut message, mut texts, before) = (Message::text(&role, ""), Vec::new(), messages.len());
    for block in blocks {
        match block.require::<String>("type")?.as_str() {
            "thinking" => {
                *message.reasoning.get_or_insert_default() +=
                    &block.require::<String>("thinking")?;
            }
            "redacted_thinking" => {}
            "tool_use" => {
                message.append_call(block.get("id")?, block.require("name")?, block.get("input")?);
            }
            "tool_result" => {
                let content = block.texts("content")?.join("\n");
                messages.push(Message::tool_result(block.get("tool_use_id")?, &content));
            }
            _ => texts.push(block.part_text()?),
        }
    }
    // An answer's text blocks are one text that calls have cut up.
    message.append_text(&texts.join(if message.is_assistant() { "" } else { "\n" }));
    let has_only_results = messages.len() > before && texts.is_empty() && !message.is_assistant();
    if !has_only_results {
        messages.push(message);
    }
    Ok(())
}
