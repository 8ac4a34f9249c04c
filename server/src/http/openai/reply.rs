//! A generation's events as one JSON body, or as server-sent chunks.

use std::convert::Infallible;

use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, Stream, StreamExt};
use laguna_chat::{End, Event, Generation, Piece};
use serde_json::{Value, json};

use super::delivery::Delivery;
use super::endpoint::Endpoint;
use crate::events::Events;
use crate::http::error::ApiError;
use crate::http::limits::PING_INTERVAL;

/// More scores than this take milliseconds to write, which other streams should not wait for.
const FEW_SCORES: usize = 64;

pub(super) struct Reply {
    /// The members that every body and chunk of this reply starts with.
    head: Value,
    generation: Generation,
    delivery: Delivery,
    /// For each choice, whether a chunk of it has been written.
    begun: Vec<bool>,
    /// For each choice, how many of its calls have begun.
    calls: Vec<usize>,
    /// For each prompt, what its first choice found in the cache.
    cached_tokens: Vec<usize>,
    completion_tokens: usize,
    reasoning_tokens: usize,
}

impl Reply {
    pub(super) fn new<E: Endpoint>(
        model: &str,
        generation: Generation,
        delivery: Delivery,
    ) -> Self {
        let head = json!({
            "id": generation.id,
            "object": if delivery.stream { E::CHUNK_OBJECT } else { E::OBJECT },
            "created": jiff::Timestamp::now().as_second(),
            "model": model,
        });
        let begun = vec![false; generation.prompts.len() * generation.choices_per_prompt];
        let (calls, cached_tokens) = (vec![0; begun.len()], vec![0; generation.prompts.len()]);
        let (completion_tokens, reasoning_tokens) = (0, 0);
        Self {
            head,
            generation,
            delivery,
            begun,
            calls,
            cached_tokens,
            completion_tokens,
            reasoning_tokens,
        }
    }

    /// When the client hangs up, the server drops this future or the body, and `events` with it.
    pub(super) async fn send<E: Endpoint>(self, events: Events) -> Result<Response, ApiError> {
        if !self.delivery.stream {
            let body = self.whole::<E>(events).await?;
            return Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response());
        }
        let lines = self.chunks::<E>(events).chain(stream::iter(["[DONE]".to_owned()]));
        let frames = lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)));
        let ping = KeepAlive::new().interval(PING_INTERVAL).text("ping");
        Ok(Sse::new(frames).keep_alive(ping).into_response())
    }

    async fn whole<E: Endpoint>(mut self, mut events: Events) -> Result<String, ApiError> {
        let mut wholes: Vec<_> = (0..self.begun.len()).map(empty_event).collect();
        while let Some(event) = events.next().await {
            let event = self.take_in(event.map_err(ApiError::internal)?);
            let whole = &mut wholes[event.choice];
            whole.pieces.extend(event.pieces);
            whole.has_calls = event.has_calls;
            whole.tokens.extend(event.tokens);
            whole.scores.extend(event.scores);
            whole.end = event.end;
        }
        Ok(write(wholes.iter().map(|whole| whole.scores.len()).sum(), || {
            let delivery = self.delivery;
            let mut body =
                self.body::<E>(wholes.iter().map(|whole| (whole, E::output(whole, delivery))));
            body["usage"] = self.usage();
            body.to_string()
        }))
    }

    fn chunks<E: Endpoint>(mut self, events: Events) -> impl Stream<Item = String> {
        let openings: Vec<String> = (0..self.begun.len())
            .filter_map(|index| Some(self.body::<E>([(&empty_event(index), E::opening()?)])))
            .map(|chunk| chunk.to_string())
            .collect();
        let rest = stream::unfold(Some((self, events)), |state| async move {
            let (mut reply, mut events) = state?;
            match events.next().await {
                Some(Ok(event)) => {
                    let chunks = write(event.scores.len(), || reply.chunks_of::<E>(event));
                    Some((chunks, Some((reply, events))))
                }
                Some(Err(message)) => {
                    Some((vec![ApiError::internal(message).body().to_string()], None))
                }
                None => reply.delivery.include_usage.then(|| {
                    let mut last = reply.body::<E>([]);
                    last["usage"] = reply.usage();
                    (vec![last.to_string()], None)
                }),
            }
        });
        stream::iter(openings).chain(rest.flat_map(stream::iter))
    }

    /// A chunk for each piece, and then one for the end. That is apart because some clients ignore
    /// the text of a chunk that has a `finish_reason`.
    fn chunks_of<E: Endpoint>(&mut self, event: Event) -> Vec<String> {
        let Event { choice, pieces, tokens, scores, has_calls, end, .. } = self.take_in(event);
        let mut deltas = Vec::new();
        for piece in pieces.iter().filter(|it| !matches!(it, Piece::CallEnd | Piece::CallDropped)) {
            self.calls[choice] += usize::from(matches!(piece, Piece::CallStart(_)));
            deltas.push(E::delta(Some(piece), self.calls[choice], self.delivery));
        }
        let nothing = E::delta(None, self.calls[choice], self.delivery);
        let has_figures = !scores.is_empty() || (self.delivery.token_ids && !tokens.is_empty());
        if deltas.is_empty() && has_figures {
            deltas.push(nothing.clone());
        }
        let (mut part, mut chunks) =
            (Event { tokens, scores, has_calls, ..empty_event(choice) }, Vec::new());
        for delta in deltas {
            chunks.push(self.body::<E>([(&part, delta)]).to_string());
            part.tokens.clear();
            part.scores.clear();
        }
        if end.is_some() {
            chunks.push(self.body::<E>([(&Event { end, ..part }, nothing)]).to_string());
        }
        chunks
    }

    /// Counts the event, and takes out what the client does not want.
    fn take_in(&mut self, mut event: Event) -> Event {
        self.completion_tokens += event.tokens.len();
        self.reasoning_tokens += event.reasoning_tokens;
        if event.choice.is_multiple_of(self.generation.choices_per_prompt) {
            self.cached_tokens[event.choice / self.generation.choices_per_prompt] =
                event.cached_tokens;
        }
        if !self.delivery.include_reasoning {
            event.pieces.retain(|piece| !matches!(piece, Piece::Reasoning(_)));
        }
        event
    }

    /// A body or a chunk, from events and the members that hold their output.
    fn body<'a, E: Endpoint>(
        &mut self,
        parts: impl IntoIterator<Item = (&'a Event, (&'static str, Value))>,
    ) -> Value {
        let mut body = self.head.clone();
        let mut choices = Vec::new();
        for (event, (member, output)) in parts {
            let reports_calls = event.has_calls && !self.delivery.names_tool;
            let mut choice = json!({
                "index": event.choice,
                member: output,
                "logprobs": null,
                "finish_reason": event.end.as_ref().map(|end| end.finish_reason(reports_calls)),
                "stop_reason": stop_reason(event.end.as_ref()),
            });
            if let Some(asked) =
                self.generation.logprobs.as_ref().filter(|_| !event.scores.is_empty())
            {
                choice["logprobs"] = E::logprobs(&event.scores, &asked.vocabulary);
            }
            let is_first = !std::mem::replace(&mut self.begun[event.choice], true);
            if self.delivery.token_ids {
                choice["token_ids"] = json!(event.tokens);
                if is_first {
                    let holder = if E::PROMPT_IDS_IN_CHOICES { &mut choice } else { &mut body };
                    let prompt =
                        &self.generation.prompts[event.choice / self.generation.choices_per_prompt];
                    holder["prompt_token_ids"] = json!(prompt);
                }
            }
            choices.push(choice);
        }
        body["choices"] = choices.into();
        body
    }

    fn usage(&self) -> Value {
        let prompt_tokens: usize = self.generation.prompts.iter().map(Vec::len).sum();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens.iter().sum::<usize>()},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        })
    }
}

/// Writes JSON that holds so many scores.
fn write<T>(scores: usize, json: impl FnOnce() -> T) -> T {
    if scores > FEW_SCORES { tokio::task::block_in_place(json) } else { json() }
}

fn empty_event(choice: usize) -> Event {
    Event { choice, ..Event::default() }
}

/// vLLM's field for which of the request's own stops ended a choice.
fn stop_reason(end: Option<&End>) -> Value {
    match end {
        Some(End::StopToken(token)) => json!(token),
        Some(End::StopString(text)) => json!(text),
        Some(End::Answered | End::Length) | None => Value::Null,
    }
}

#[cfg(test)]
mod tests {
    use super::super::chat::ChatCompletions;
    use super::*;
    use crate::http::server_options::ReasoningField;
    use crate::test_data::eventful_turn;

    /// The status and body of a chat reply whose choice fails after one token.
    async fn failing_reply(stream: bool) -> (u16, String) {
        let pieces = vec![Piece::Content("Hi".to_owned())];
        let token = Event { pieces, tokens: vec![7], ..Event::default() };
        send(stream, vec![Ok(token), Err("NaN".to_owned())]).await
    }

    #[tokio::test]
    async fn a_dropped_call_is_left_out_of_a_message_and_unfinished_in_a_stream() {
        let whole: Value = send(false, vec![Ok(eventful_turn())]).await.1.parse().unwrap();
        let (choice, message) = (&whole["choices"][0], &whole["choices"][0]["message"]);
        assert_eq!(choice["finish_reason"], "tool_calls");
        let texts = ["reasoning", "reasoning_content", "content"].map(|name| &message[name]);
        assert_eq!(texts, ["Hm.", "Hm.", "On it."]);
        assert_eq!(message["tool_calls"].as_array().unwrap().len(), 1);
        assert_eq!(message["tool_calls"][0]["function"]["arguments"], r#"{"input": "ls"}"#);

        let (_, body) = send(true, vec![Ok(eventful_turn())]).await;
        let chunks = body.lines().filter_map(|line| line.strip_prefix("data: ")?.parse().ok());
        let mut calls = [String::new(), String::new()];
        for chunk in chunks.collect::<Vec<Value>>() {
            if let Some(call) = chunk.pointer("/choices/0/delta/tool_calls/0") {
                let text = &mut calls[call["index"].as_u64().unwrap() as usize];
                assert_eq!(call["id"].is_string(), text.is_empty());
                text.extend(
                    ["name", "arguments"].iter().filter_map(|it| call["function"][it].as_str()),
                );
            }
        }
        assert_eq!(calls, [r#"run{"input": "ls"}"#, r#"run{"input": "rm"#]);
    }

    async fn send(stream: bool, events: Vec<Result<Event, String>>) -> (u16, String) {
        let reasoning_field = ReasoningField::Both;
        let delivery = Delivery {
            stream,
            include_usage: true,
            token_ids: false,
            include_reasoning: true,
            reasoning_field,
            names_tool: false,
        };
        let reply =
            Reply::new::<ChatCompletions>("model", Generation::new(vec![vec![2]]), delivery);
        let response =
            reply.send::<ChatCompletions>(stream::iter(events).boxed()).await.into_response();
        let status = response.status().as_u16();
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        (status, String::from_utf8(body.to_vec()).unwrap())
    }

    const ERROR: &str =
        r#"{"error":{"message":"NaN","type":"server_error","param":null,"code":null}}"#;

    #[tokio::test]
    async fn a_failure_is_a_500() {
        assert_eq!(failing_reply(false).await, (500, ERROR.to_owned()));
    }

    #[tokio::test]
    async fn a_failure_in_a_stream_is_its_last_chunk() {
        let (status, body) = failing_reply(true).await;
        assert_eq!(status, 200);
        assert!(body.contains(r#""delta":{"content":"Hi"}"#), "{body}");
        assert!(body.ends_with(&format!("data: {ERROR}\n\ndata: [DONE]\n\n")), "{body}");
    }
}
