//! `POST /v1/chat/completions`.

use laguna_chat::{
    Chat, ChatRequest, Ending, Event, Generation, Json, Piece, Score, ToolChoice, Turn, Vocabulary,
};
use serde_json::{Value, json};

use super::delivery::Delivery;
use super::endpoint::Endpoint;
use super::logprobs;
use super::options::read_max_tokens;
use crate::http::app::App;
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::ids::new_id;
use crate::http::options::{read_format, read_tool_choice};
use crate::http::server_options::ReasoningField;

pub(super) struct ChatCompletions;

impl Endpoint for ChatCompletions {
    const PROMPT_FIELD: &str = "messages";
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const PROMPT_IDS_IN_CHOICES: bool = false;

    fn generation(fields: &Fields<'_>, app: &App) -> Result<Generation, ApiError> {
        if fields.get("echo")? == Some(true) {
            return Err(ApiError::unsupported(
                "echo",
                "`echo` is implemented only for completions.",
            ));
        }
        let logprobs = match (fields.get("logprobs")?, fields.get("top_logprobs")?.unwrap_or(0)) {
            (Some(true), top) => Some(logprobs::request(app.model()?, "top_logprobs", top)?),
            (_, 0) => None,
            _ => {
                return Err(ApiError::invalid(
                    "top_logprobs",
                    "`top_logprobs` needs `logprobs: true`.",
                ));
            }
        };
        let request = ChatRequest {
            format: read_format(fields, "response_format", false)?,
            parallel_calls: fields.get("parallel_tool_calls")?.unwrap_or(true),
            thinking_budget: fields.get("thinking_token_budget")?,
            add_special_tokens: fields.get("add_special_tokens")?.unwrap_or(false),
            ..ChatRequest::new(read_chat(fields)?, read_function_choice(fields)?)
        };
        Ok(Generation {
            max_tokens: read_max_tokens(fields)?,
            logprobs,
            ..request.generation(app.model()?)?
        })
    }

    fn output(whole: &Event, delivery: Delivery) -> (&'static str, Value) {
        let Turn { reasoning, content, calls } = Turn::new(&whole.pieces);
        let mut message = json!({"role": "assistant", "content": content});
        write_reasoning(&mut message, reasoning.as_deref(), delivery);
        if !calls.is_empty() {
            let calls = calls.iter().map(|call| new_call(&call.name, &call.arguments));
            message["tool_calls"] = calls.collect();
        }
        ("message", message)
    }

    fn delta(piece: Option<&Piece>, calls: usize, delivery: Delivery) -> (&'static str, Value) {
        let mut delta = json!({});
        let mut write_call = |mut call: Value| {
            call["index"] = json!(calls - 1);
            delta["tool_calls"] = json!([call]);
        };
        match piece {
            Some(Piece::CallStart(name)) => write_call(new_call(name, "")),
            Some(Piece::Arguments(text)) => write_call(json!({"function": {"arguments": text}})),
            Some(Piece::Content(text)) => delta["content"] = json!(text),
            Some(Piece::Reasoning(text)) => write_reasoning(&mut delta, Some(text), delivery),
            Some(Piece::CallEnd | Piece::CallDropped) | None => {}
        }
        ("delta", delta)
    }

    fn logprobs(scores: &[Score], vocabulary: &Vocabulary) -> Value {
        logprobs::of_chat(scores, vocabulary)
    }

    fn opening() -> Option<(&'static str, Value)> {
        Some(("delta", json!({"role": "assistant", "content": ""})))
    }
}

fn new_call(name: &str, arguments: &str) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    json!({"id": new_id("call_"), "type": "function", "function": function})
}

fn write_reasoning(holder: &mut Value, text: Option<&str>, delivery: Delivery) {
    if delivery.reasoning_field != ReasoningField::ReasoningContent {
        holder["reasoning"] = json!(text);
    }
    if delivery.reasoning_field != ReasoningField::Reasoning {
        holder["reasoning_content"] = json!(text);
    }
}

pub(in crate::http) fn read_function_choice(fields: &Fields<'_>) -> Result<ToolChoice, ApiError> {
    read_tool_choice(fields, |choice| {
        choice.object("function")?.ok_or_else(|| choice.missing("function"))?.require("name")
    })
}

pub(in crate::http) fn read_chat(fields: &Fields<'_>) -> Result<Chat, ApiError> {
    let mut chat = Chat::new(fields.require("messages")?);
    chat.tools = fields.get("tools")?.unwrap_or_default();
    if let Some(effort) = fields.get::<String>("reasoning_effort")? {
        chat.set_effort(&effort);
    }
    if let Some(variables) = fields.get::<Json>("chat_template_kwargs")? {
        chat.variables.extend(variables.entries().ok_or_else(|| {
            ApiError::invalid("chat_template_kwargs", "`chat_template_kwargs` must be an object.")
        })?);
    }
    let continues = fields.get("continue_final_message")?.unwrap_or(false);
    chat.ending = match (continues, fields.get("add_generation_prompt")?) {
        (false, None | Some(true)) => Ending::NewTurn,
        (false, Some(false)) => Ending::Closed,
        (true, None | Some(false)) => Ending::InsideLastMessage,
        (true, Some(true)) => {
            return Err(ApiError::invalid(
                "continue_final_message",
                "`continue_final_message` and `add_generation_prompt` cannot both be true.",
            ));
        }
    };
    Ok(chat)
}
