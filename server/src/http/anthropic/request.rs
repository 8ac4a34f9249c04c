//! From a Messages request to a chat.

use laguna_chat::{ChatRequest, Ending, Tool, ToolChoice};

use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::history::{Api, History};
use crate::http::options::read_chat_request;
use crate::http::remarks::{say_once, say_skipped_tool};

pub(in crate::http) fn read_request(fields: &Fields<'_>) -> Result<ChatRequest, ApiError> {
    check_thinking(fields)?;
    let mut chat = History::read(Api::Messages, fields)?;
    // In this API, a last message of the assistant is the start of its answer.
    if chat.messages.last().is_some_and(|last| last.is_assistant() && !last.has_calls()) {
        chat.ending = Ending::InsideLastMessage;
    }
    let mut skipped = Vec::new();
    for tool in fields.list("tools")? {
        let tool = tool?;
        match tool.get::<String>("type")?.filter(|kind| kind != "custom") {
            // Anthropic's own tools, such as web search, come with no schema.
            Some(kind) => {
                say_skipped_tool(&kind);
                skipped.push(tool.text("name").unwrap_or(kind));
            }
            None => {
                if tool.raw("input_examples").is_some() {
                    say_once(format_args!("a tool's `input_examples` are not put in the prompt"));
                }
                let (description, schema) = (tool.get("description")?, tool.get("input_schema")?);
                let function = Tool::new(tool.require("name")?, description, schema);
                chat.tools.push(function.with_strictness(tool.get("strict")? == Some(true)));
            }
        }
    }

    let mut request = read_chat_request(fields, chat)?;
    if let Some(choice) = fields.object("tool_choice")? {
        let has_only_skipped = request.chat.tools.is_empty() && !skipped.is_empty();
        request.tool_choice = match choice.require::<String>("type")?.as_str() {
            "none" => ToolChoice::None,
            "auto" => ToolChoice::Auto,
            "any" if has_only_skipped => ToolChoice::None,
            "any" => ToolChoice::Required,
            "tool" => match choice.require("name")? {
                // Claude Code forces a web search in a request of its own.
                name if skipped.contains(&name) => ToolChoice::None,
                name => ToolChoice::Named(name),
            },
            other => return Err(choice.unknown("type", other, "`none`, `auto`, `any` or `tool`")),
        };
        request.parallel_calls &= choice.get("disable_parallel_tool_use")? != Some(true);
    }
    Ok(request)
}

/// The other APIs let a type pass that we do not know, since the field is not theirs.
fn check_thinking(fields: &Fields<'_>) -> Result<(), ApiError> {
    let Some(thinking) = fields.raw("thinking").and_then(|raw| Fields::of(raw, "thinking")) else {
        return Ok(());
    };
    match thinking.get::<String>("type")?.as_deref() {
        None | Some("enabled" | "adaptive" | "between_tools" | "disabled") => Ok(()),
        Some(other) => {
            let expected = "`enabled`, `adaptive`, `between_tools` or `disabled`";
            Err(thinking.unknown("type", other, expected))
        }
    }
}
