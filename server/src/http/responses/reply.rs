//! A turn as a response, or as the events that build one.

use laguna_chat::End;
use serde_json::{Value, json};

use super::tools::Toolbox;
use crate::http::blocks::{Block, Change, Dialect, Kind, Transcript};
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::history::{CUSTOM_ARGUMENT, REASONING_MARK};
use crate::http::ids::new_id;

pub(super) struct Reply {
    pub(super) id: String,
    /// The `code` of a failure in the stream.
    pub(super) failure_code: &'static str,
    /// The members of the response that never change.
    head: Value,
    toolbox: Toolbox,
}

impl Reply {
    pub(super) fn new(
        model: &str,
        fields: &Fields<'_>,
        toolbox: Toolbox,
    ) -> Result<Self, ApiError> {
        let id = new_id("resp_");
        let head = json!({
            "id": id,
            "object": "response",
            "created_at": jiff::Timestamp::now().as_second(),
            "model": model,
            "tools": fields.get("tools")?.unwrap_or(json!([])),
            "tool_choice": fields.get("tool_choice")?.unwrap_or(json!("auto")),
            "parallel_tool_calls": fields.get("parallel_tool_calls")?.unwrap_or(true),
            "error": null,
        });
        Ok(Self { id, failure_code: "server_error", head, toolbox })
    }

    pub(super) fn response(&self, turn: &Transcript) -> Value {
        let mut response = self.head.clone();
        let is_cut = turn.end == Some(End::Length);
        response["status"] = json!(match turn.end {
            None => "in_progress",
            Some(_) if is_cut => "incomplete",
            Some(_) => "completed",
        });
        response["incomplete_details"] =
            json!(is_cut.then(|| json!({"reason": "max_output_tokens"})));
        response["output"] = turn.blocks.iter().map(|block| self.item(block, true)).collect();
        response["usage"] = json!(turn.end.is_some().then(|| usage(turn)));
        if turn.end.is_some() {
            response["timings"] = turn.tally.timings();
        }
        response
    }

    fn item(&self, block: &Block, is_done: bool) -> Value {
        let content: Value = part(block).filter(|_| is_done).into_iter().collect();
        let mut item = match &block.kind {
            Kind::Reasoning => {
                // Not every client sends `content` back, and the model needs its old reasoning.
                let sealed = is_done.then(|| format!("{REASONING_MARK}{}", block.text));
                json!({"type": "reasoning", "summary": [], "content": content, "encrypted_content": sealed})
            }
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call(name) => {
                let tool = self.toolbox.find(name);
                let mut item = match tool.is_custom {
                    true => json!({"type": "custom_tool_call", "input": custom_input(block)}),
                    false => json!({"type": "function_call", "arguments": block.text}),
                };
                item["name"] = json!(tool.name);
                item["call_id"] = json!(format!("call_{}", block.id));
                if let Some(namespace) = tool.namespace {
                    item["namespace"] = json!(namespace);
                }
                item
            }
        };
        item["id"] = json!(item_id(block));
        item["status"] = json!(if is_done { "completed" } else { "in_progress" });
        item
    }

    /// The events between an item's `added` and its `done`, each without its place.
    fn inner_events(&self, block: &Block, change: Change<'_>) -> Vec<(&'static str, Value)> {
        let text = &block.text;
        match (&block.kind, change) {
            (Kind::Call(name), Change::Closed) if self.toolbox.find(name).is_custom => {
                let input = custom_input(block);
                vec![
                    ("custom_tool_call_input.delta", json!({"delta": input})),
                    ("custom_tool_call_input.done", json!({"input": input})),
                ]
            }
            (Kind::Call(name), Change::Closed) => {
                let name = self.toolbox.find(name).name;
                vec![("function_call_arguments.done", json!({"name": name, "arguments": text}))]
            }
            (Kind::Call(name), Change::Grew(delta)) if !self.toolbox.find(name).is_custom => {
                vec![("function_call_arguments.delta", json!({"delta": delta}))]
            }
            (Kind::Call(_), _) => Vec::new(),
            (_, Change::Opened) => vec![("content_part.added", json!({"part": part(block)}))],
            (Kind::Reasoning, Change::Grew(delta)) => {
                vec![("reasoning_text.delta", json!({"delta": delta}))]
            }
            (Kind::Text, Change::Grew(delta)) => {
                vec![("output_text.delta", json!({"delta": delta, "logprobs": []}))]
            }
            (kind, Change::Closed) => {
                let done = match kind {
                    Kind::Reasoning => ("reasoning_text.done", json!({"text": text})),
                    _ => ("output_text.done", json!({"text": text, "logprobs": []})),
                };
                vec![done, ("content_part.done", json!({"part": part(block)}))]
            }
        }
    }
}

impl Dialect for Reply {
    const NUMBERS_EVENTS: bool = true;
    /// Only events reset the idle timer of Codex, and none may come before the opening.
    const OPENS_AT_ONCE: bool = true;

    fn ping(&self, turn: &Transcript) -> Value {
        json!({"type": "response.in_progress", "response": self.response(turn)})
    }

    fn opening(&self, turn: &Transcript) -> Vec<Value> {
        vec![json!({"type": "response.created", "response": self.response(turn)}), self.ping(turn)]
    }

    fn change(&self, block: &Block, change: Change<'_>) -> Vec<Value> {
        let mut events = self.inner_events(block, change);
        for (_, event) in &mut events {
            event["item_id"] = json!(item_id(block));
            if !matches!(block.kind, Kind::Call(_)) {
                event["content_index"] = json!(0);
            }
        }
        match change {
            Change::Opened => {
                events.insert(0, ("output_item.added", json!({"item": self.item(block, false)})))
            }
            Change::Grew(_) => {}
            Change::Closed => {
                events.push(("output_item.done", json!({"item": self.item(block, true)})))
            }
        }
        let events = events.into_iter().map(|(kind, mut event)| {
            event["type"] = json!(format!("response.{kind}"));
            event["output_index"] = json!(block.index);
            event
        });
        events.collect()
    }

    fn closing(&self, turn: &Transcript) -> Vec<Value> {
        let kind = if turn.end == Some(End::Length) {
            "response.incomplete"
        } else {
            "response.completed"
        };
        vec![json!({"type": kind, "response": self.response(turn)})]
    }

    fn failure(&self, turn: &Transcript, message: String) -> Value {
        let mut response = self.response(turn);
        response["status"] = json!("failed");
        response["error"] = json!({"code": self.failure_code, "message": message});
        json!({"type": "response.failed", "response": response})
    }
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call(_) => "fc",
    };
    format!("{prefix}_{}", block.id)
}

/// The one content part of an item that is not a call.
fn part(block: &Block) -> Option<Value> {
    match block.kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": block.text})),
        Kind::Text => Some(json!({"type": "output_text", "text": block.text, "annotations": []})),
        Kind::Call(_) => None,
    }
}

/// If the model used other keys, the tool gets them all, and can tell it what was wrong.
fn custom_input(block: &Block) -> String {
    let arguments: Value = block.text.parse().unwrap_or_default();
    arguments[CUSTOM_ARGUMENT].as_str().unwrap_or(&block.text).to_owned()
}

fn usage(Transcript { tally, .. }: &Transcript) -> Value {
    json!({
        "input_tokens": tally.prompt_tokens,
        "input_tokens_details": {"cached_tokens": tally.cached_tokens(), "cache_write_tokens": 0},
        "output_tokens": tally.tokens,
        "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
        "total_tokens": tally.prompt_tokens + tally.tokens,
    })
}

#[cfg(test)]
mod tests {
    use super::super::tools::Declared;
    use super::*;
    use crate::http::blocks::streamed;
    use crate::test_data::{eventful_turn, played, slow_call};

    fn reply(toolbox: Toolbox) -> Reply {
        Reply::new("model", &Fields::parse(b"{}").unwrap(), toolbox).unwrap()
    }

    async fn events(toolbox: Toolbox) -> Vec<Value> {
        streamed(reply(toolbox), played(vec![Ok(eventful_turn())])).await
    }

    #[tokio::test]
    async fn events_fill_the_wait_for_a_call() {
        let events = streamed(reply(Toolbox::default()), slow_call()).await;
        let waiting = events[1..].iter().take_while(|it| it["type"] == "response.in_progress");
        assert!(waiting.count() >= 3 && events.iter().all(Value::is_object), "{events:?}");
    }

    #[tokio::test]
    async fn items_are_done_in_order_and_a_dropped_call_is_never_added() {
        let events = events(Toolbox::default()).await;
        let kinds =
            events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]);
        assert_eq!(
            kinds.collect::<Vec<_>>().join(" "),
            "created in_progress \
             output_item.added content_part.added reasoning_text.delta reasoning_text.done \
             content_part.done output_item.done \
             output_item.added content_part.added output_text.delta output_text.done \
             content_part.done output_item.done \
             output_item.added function_call_arguments.delta \
             function_call_arguments.done output_item.done completed"
        );
        assert!(
            events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number)
        );
        let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
        let done: Value = done.map(|event| event["item"].clone()).collect();
        assert_eq!(events.last().unwrap()["response"]["output"], done);
    }

    #[tokio::test]
    async fn a_custom_tool_gets_its_text_and_its_namespace_back() {
        let tool = Declared { name: "sh".into(), namespace: Some("os".into()), is_custom: true };
        let events = events(Toolbox([("run".to_owned(), tool)].into())).await;
        let item = &events.last().unwrap()["response"]["output"][2];
        let members = ["type", "namespace", "name", "input"].map(|member| &item[member]);
        assert_eq!(members, ["custom_tool_call", "os", "sh", "ls"]);
    }
}
