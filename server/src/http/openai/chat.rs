//! `POST /v1/chat/completions`.

use laguna_chat::{Chat, Event, Generation, Model, Piece, Score, Turn, Vocabulary};
use serde::Serialize;
use serde_json::{Value, json};

use super::delivery::Delivery;
use super::endpoint::Endpoint;
use super::logprobs;
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::history::{Api, History};
use crate::http::ids::new_id;
use crate::http::options::{read_chat_request, read_length, read_tool_choice};
use crate::http::server_options::ReasoningField;

pub(super) struct ChatCompletions;

impl Endpoint for ChatCompletions {
    const PROMPT_FIELD: &str = "messages";
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const PROMPT_IDS_IN_CHOICES: bool = false;

    fn generation(fields: &Fields<'_>, model: &Model) -> Result<Generation, ApiError> {
        let logprobs = match (fields.get("logprobs")?, fields.get("top_logprobs")?.unwrap_or(0)) {
            (Some(true), top) => Some(logprobs::request(model, "top_logprobs", top)?),
            (_, 0) => None,
            _ => {
                return Err(ApiError::invalid(
                    "top_logprobs",
                    "`top_logprobs` needs `logprobs: true`.",
                ));
            }
        };
        let mut request = read_chat_request(fields, read_chat(fields)?)?;
        (request.tool_choice, request.allowed_tools) =
            read_tool_choice(fields, &request.chat.tools)?;
        let max_tokens = read_length(fields, false)?.or(None);
        Ok(Generation { max_tokens, logprobs, ..request.generation(model)? })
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

    fn logprobs<'a>(scores: &'a [Score], vocabulary: &'a Vocabulary) -> impl Serialize {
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

pub(in crate::http) fn read_chat(fields: &Fields<'_>) -> Result<Chat, ApiError> {
    let chat = History::read(Api::Chat, fields)?;
    Ok(Chat { tools: fields.get("tools")?.unwrap_or_default(), ..chat })
}
