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
    pub(super) max_tokens: Option<usize>,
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
        let (stop_reason, stop_sequence) = self.stop(turn);
        let mut head = json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage(turn),
        });
        if turn.end.is_some() {
            head["timings"] = turn.tally.timings();
        }
        let content = turn.blocks.iter().map(|block| Content {
            members: members(block),
            input: matches!(block.kind, Kind::Call(_)).then(|| {
                RawValue::from_string(block.text.clone()).expect("a complete call holds JSON")
            }),
        });
        Message { head, content: content.collect() }
    }

    /// The `stop_reason` and the `stop_sequence`.
    fn stop<'a>(&self, turn: &'a Transcript) -> (Option<&'static str>, Option<&'a str>) {
        let has_all_tokens = self.max_tokens.is_some_and(|most| turn.tally.tokens >= most);
        match &turn.end {
            None => (None, None),
            Some(End::Length) if has_all_tokens => (Some("max_tokens"), None),
            Some(End::Length) => (Some("model_context_window_exceeded"), None),
            Some(_) if turn.has_calls => (Some("tool_use"), None),
            Some(End::StopString(text)) => (Some("stop_sequence"), Some(text)),
            Some(End::Answered | End::StopToken(_)) => (Some("end_turn"), None),
        }
    }
}

impl Dialect for Reply {
    const NUMBERS_EVENTS: bool = false;
    const OPENS_AT_ONCE: bool = false;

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
        let (stop_reason, stop_sequence) = self.stop(turn);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        let (usage, timings) = (usage(turn), turn.tally.timings());
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": usage, "timings": timings}),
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

fn usage(Transcript { tally, .. }: &Transcript) -> Value {
    json!({
        "input_tokens": tally.prompt_tokens - tally.cached_tokens(),
        "cache_read_input_tokens": tally.cached_tokens(),
        "cache_creation_input_tokens": 0,
        "output_tokens": tally.tokens,
        "output_tokens_details": {"thinking_tokens": tally.reasoning_tokens},
    })
}

#[cfg(test)]
mod tests {
    use laguna_chat::Event;

    use super::*;
    use crate::http::blocks::streamed;
    use crate::test_data::{eventful_turn, played, slow_call};

    fn reply() -> Reply {
        Reply { id: "id".to_owned(), model: "model".to_owned(), max_tokens: None }
    }

    #[tokio::test]
    async fn a_stream_has_a_block_for_each_part_but_a_dropped_call() {
        let events =
            streamed(reply(), played(vec![Ok(Event { cached_tokens: 3, ..eventful_turn() })]))
                .await;
        let deltas = events.iter().filter(|event| event["type"] == "content_block_delta");
        let deltas = deltas.map(|event| {
            format!("{} {}", event["index"], event["delta"]["type"].as_str().unwrap())
        });
        assert_eq!(
            deltas.collect::<Vec<_>>().join(", "),
            "0 thinking_delta, 0 signature_delta, 1 text_delta, 2 input_json_delta"
        );
        assert_eq!(events.iter().filter(|it| it["content_block"]["type"] == "tool_use").count(), 1);
        let last = &events[events.len() - 2];
        assert_eq!(last["delta"]["stop_reason"], "tool_use");
        let counts = ["input_tokens", "cache_read_input_tokens", "output_tokens"];
        assert_eq!(counts.map(|count| &last["usage"][count]), [2, 3, 9]);
        assert_eq!(counts.map(|count| &events[0]["message"]["usage"][count]), [2, 3, 0]);
    }

    #[tokio::test]
    async fn comments_fill_the_wait_for_the_first_token_and_pings_that_for_a_call() {
        let events = streamed(reply(), slow_call()).await;
        let mut kinds: Vec<_> =
            events.iter().map(|event| event["type"].as_str().unwrap_or("comment")).collect();
        kinds.dedup();
        assert_eq!(kinds[..4], ["comment", "message_start", "ping", "content_block_start"]);
    }

    #[tokio::test]
    async fn a_failure_ends_a_stream() {
        let events =
            streamed(reply(), played(vec![Err(laguna_chat::Failure::recurring("NaN"))])).await;
        let error = json!({"type": "error", "error": {"type": "api_error", "message": "NaN"}});
        assert_eq!(events, [error]);
    }
}
