//! A turn as a message, or as the events that build one.

use laguna_chat::End;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::error::Error;
use crate::http::blocks::{Block, Change, Dialect, Kind, Transcript};
use crate::http::error::ApiError;

pub(super) struct Reply {
    pub(super) id: String,
    pub(super) model: String,
}

#[derive(Serialize)]
pub(super) struct Message {
    #[serde(flatten)]
    head: Value,
    content: Vec<Content>,
}

#[derive(Serialize)]
struct Content {
    #[serde(flatten)]
    members: Value,
    /// A call's arguments; raw, so that numbers keep every digit.
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<Box<RawValue>>,
}

impl Reply {
    pub(super) fn message(&self, turn: &Transcript) -> Message {
        let (stop_reason, stop_sequence) = stop(turn);
        let head = json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage(turn),
        });
        let content = turn.blocks().map(|block| Content {
            members: members(block),
            input: matches!(block.kind, Kind::Call(_)).then(|| {
                RawValue::from_string(block.text.clone()).expect("a complete call holds JSON")
            }),
        });
        Message { head, content: content.collect() }
    }
}

impl Dialect for Reply {
    const NUMBERS_EVENTS: bool = false;

    fn ping(&self, _: &Transcript) -> Value {
        json!({"type": "ping"})
    }

    fn opening(&self, turn: &Transcript) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message(turn)})]
    }

    fn change(&self, block: &Block, change: Change<'_>) -> Vec<Value> {
        let index = block.index;
        let delta = |kind: &str, member: &str, text: &str| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, member: text}});
        let stop = json!({"type": "content_block_stop", "index": index});
        match (change, &block.kind) {
            (Change::Opened, kind) => {
                let mut content = members(block);
                if let Kind::Call(_) = kind {
                    content["input"] = json!({});
                }
                vec![
                    json!({"type": "content_block_start", "index": index, "content_block": content}),
                ]
            }
            (Change::Grew(text), Kind::Reasoning) => {
                vec![delta("thinking_delta", "thinking", text)]
            }
            (Change::Grew(text), Kind::Text) => vec![delta("text_delta", "text", text)],
            (Change::Grew(text), Kind::Call(_)) => {
                vec![delta("input_json_delta", "partial_json", text)]
            }
            (Change::Closed, Kind::Reasoning) => {
                vec![delta("signature_delta", "signature", &block.id), stop]
            }
            (Change::Closed, _) => vec![stop],
        }
    }

    fn closing(&self, turn: &Transcript) -> Vec<Value> {
        let (stop_reason, stop_sequence) = stop(turn);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": usage(turn)}),
            json!({"type": "message_stop"}),
        ]
    }

    fn failure(&self, _: &Transcript, message: String) -> Value {
        Error::from(ApiError::internal(message)).body()
    }
}

/// All of a block but a call's `input`.
fn members(block: &Block) -> Value {
    match &block.kind {
        Kind::Reasoning => {
            // Clients drop thinking that has no signature. A stream sends it last.
            let signature = if block.text.is_empty() { "" } else { &block.id };
            json!({"type": "thinking", "thinking": block.text, "signature": signature})
        }
        Kind::Text => json!({"type": "text", "text": block.text}),
        Kind::Call(name) => {
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name})
        }
    }
}

/// The `stop_reason` and the `stop_sequence`.
fn stop(turn: &Transcript) -> (Option<&'static str>, Option<&str>) {
    match &turn.end {
        None => (None, None),
        Some(End::Length) => (Some("max_tokens"), None),
        Some(_) if turn.has_calls => (Some("tool_use"), None),
        Some(End::StopString(text)) => (Some("stop_sequence"), Some(text)),
        Some(End::Answered | End::StopToken(_)) => (Some("end_turn"), None),
    }
}

fn usage(turn: &Transcript) -> Value {
    json!({
        "input_tokens": turn.prompt_tokens - turn.cached_tokens,
        "cache_read_input_tokens": turn.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": turn.tokens,
    })
}

#[cfg(test)]
mod tests {
    use laguna_chat::Event;

    use super::*;
    use crate::http::blocks::streamed;
    use crate::test_data::eventful_turn;

    fn reply() -> Reply {
        Reply { id: "id".to_owned(), model: "model".to_owned() }
    }

    #[tokio::test]
    async fn a_stream_has_a_block_for_each_part() {
        let events =
            streamed(reply(), vec![Ok(Event { cached_tokens: 3, ..eventful_turn() })]).await;
        let deltas = events.iter().filter(|event| event["type"] == "content_block_delta");
        let deltas = deltas.map(|event| {
            format!("{} {}", event["index"], event["delta"]["type"].as_str().unwrap())
        });
        assert_eq!(
            deltas.collect::<Vec<_>>().join(", "),
            "0 thinking_delta, 0 signature_delta, 1 text_delta, 2 input_json_delta, \
             2 input_json_delta, 3 input_json_delta"
        );
        let last = &events[events.len() - 2];
        assert_eq!(last["delta"]["stop_reason"], "tool_use");
        let counts = ["input_tokens", "cache_read_input_tokens", "output_tokens"];
        assert_eq!(counts.map(|count| &last["usage"][count]), [2, 3, 9]);
    }

    #[tokio::test]
    async fn a_failure_ends_a_stream() {
        let events = streamed(reply(), vec![Err("NaN".to_owned())]).await;
        let error = json!({"type": "error", "error": {"type": "api_error", "message": "NaN"}});
        assert_eq!(events[1..], [error]);
    }
}
