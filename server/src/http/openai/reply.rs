//! A generation's events as one JSON body, or as server-sent chunks.

use std::convert::Infallible;

use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, Stream, StreamExt};
use laguna_chat::{End, Event, Generation, Piece};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::delivery::Delivery;
use super::endpoint::Endpoint;
use crate::events::Events;
use crate::http::error::ApiError;
use crate::http::tally::Tally;

/// More scores than this take milliseconds to write, which other streams should not wait for.
const FEW_SCORES: usize = 64;

pub(super) struct Reply {
    /// The members that every body and chunk of this reply starts with.
    head: Value,
    generation: Generation,
    delivery: Delivery,
    tally: Tally,
    /// For each choice, whether a chunk of it has been written.
    begun: Vec<bool>,
    /// For each choice, how many of its calls have begun.
    calls: Vec<usize>,
    /// How many choices of a stream have not ended.
    running: usize,
}

/// A body or a chunk. Its long lists are borrowed, and go straight into the text.
#[derive(Serialize)]
struct Body<'a, L> {
    #[serde(flatten)]
    head: &'a Value,
    choices: Vec<Choice<'a, L>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Serialize)]
struct Choice<'a, L> {
    index: usize,
    #[serde(flatten)]
    output: Map<String, Value>,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

/// What only a whole body or a last chunk has.
#[derive(Default, Serialize)]
struct Totals {
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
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
        let running = generation.prompts.len() * generation.choices_per_prompt;
        let (begun, calls) = (vec![false; running], vec![0; running]);
        Self { head, tally: Tally::new(&generation), generation, delivery, begun, calls, running }
    }

    /// When the client hangs up, the server drops this future or the body, and `events` with it.
    pub(super) async fn send<E: Endpoint>(self, events: Events) -> Result<Response, ApiError> {
        if !self.delivery.stream {
            let body = self.whole::<E>(events).await?;
            return Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response());
        }
        let ping = KeepAlive::new().interval(self.delivery.silence).text("ping");
        let lines = self.chunks::<E>(events).chain(stream::iter(["[DONE]".to_owned()]));
        let frames = lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)));
        Ok(Sse::new(frames).keep_alive(ping).into_response())
    }

    async fn whole<E: Endpoint>(mut self, mut events: Events) -> Result<String, ApiError> {
        let mut wholes: Vec<_> = (0..self.begun.len()).map(empty_event).collect();
        while let Some(event) = events.next().await {
            let event = event.map_err(ApiError::failed)?;
            self.tally.add(&event);
            let whole = &mut wholes[event.choice];
            whole.pieces.extend(event.pieces);
            whole.has_calls = event.has_calls;
            whole.tokens.extend(event.tokens);
            whole.scores.extend(event.scores);
            whole.end = event.end;
        }
        Ok(write(wholes.iter().map(|whole| whole.scores.len()).sum(), || {
            let (delivery, totals) = (self.delivery, self.totals(true));
            self.body::<E>(wholes.iter().map(|whole| (whole, E::output(whole, delivery))), totals)
        }))
    }

    fn chunks<E: Endpoint>(self, events: Events) -> impl Stream<Item = String> {
        let steps = stream::unfold(Some((self, events, false)), |state| async move {
            let (mut reply, mut events, is_open) = state?;
            match events.next().await {
                Some(Ok(event)) => {
                    let mut chunks = if is_open { Vec::new() } else { reply.openings::<E>() };
                    chunks.extend(write(event.scores.len(), || reply.chunks_of::<E>(event)));
                    Some((chunks, Some((reply, events, true))))
                }
                Some(Err(failure)) => {
                    Some((vec![ApiError::failed(failure).body().to_string()], None))
                }
                None => reply.delivery.include_usage.then(|| {
                    let totals = reply.totals(true);
                    (vec![reply.body::<E>([], totals)], None)
                }),
            }
        });
        steps.flat_map(stream::iter)
    }

    /// They wait for the first token, because benchmarks take the first chunk's time for that of
    /// the prefill. They go out together, because OpenAI's client needs choices to open in order.
    fn openings<E: Endpoint>(&mut self) -> Vec<String> {
        let openings = (0..self.begun.len()).filter_map(|index| {
            Some(self.body::<E>([(&empty_event(index), E::opening()?)], Totals::default()))
        });
        openings.collect()
    }

    /// A chunk for each piece, and then one for the end. That is apart because some clients ignore
    /// the text of a chunk that has a `finish_reason`.
    fn chunks_of<E: Endpoint>(&mut self, event: Event) -> Vec<String> {
        self.tally.add(&event);
        let Event { choice, pieces, tokens, scores, has_calls, end, .. } = event;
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
            chunks.push(self.body::<E>([(&part, delta)], Totals::default()));
            part.tokens.clear();
            part.scores.clear();
        }
        if end.is_some() {
            self.running -= 1;
            let is_last = self.running == 0 && !self.delivery.include_usage;
            let totals = if is_last { self.totals(false) } else { Totals::default() };
            chunks.push(self.body::<E>([(&Event { end, ..part }, nothing)], totals));
        }
        chunks
    }

    /// A body or a chunk, from events and the members that hold their output.
    fn body<'a, E: Endpoint>(
        &mut self,
        parts: impl IntoIterator<Item = (&'a Event, (&'static str, Value))>,
        totals: Totals,
    ) -> String {
        let Self { head, generation, delivery, begun, .. } = self;
        let mut body = Body { head, choices: Vec::new(), prompt_token_ids: None, totals };
        for (event, (member, output)) in parts {
            let reports_calls = event.has_calls && !delivery.names_tool;
            let asked = generation.logprobs.as_ref().filter(|_| !event.scores.is_empty());
            let is_first = !std::mem::replace(&mut begun[event.choice], true);
            let prompt = &generation.prompts[event.choice / generation.choices_per_prompt][..];
            let prompt = (delivery.token_ids && is_first).then_some(prompt);
            body.prompt_token_ids = prompt.filter(|_| !E::PROMPT_IDS_IN_CHOICES);
            body.choices.push(Choice {
                index: event.choice,
                output: Map::from_iter([(member.to_owned(), output)]),
                logprobs: asked.map(|asked| E::logprobs(&event.scores, &asked.vocabulary)),
                finish_reason: event.end.as_ref().map(|end| end.finish_reason(reports_calls)),
                stop_reason: stop_reason(event.end.as_ref()),
                token_ids: delivery.token_ids.then_some(&event.tokens[..]),
                prompt_token_ids: prompt.filter(|_| E::PROMPT_IDS_IN_CHOICES),
            });
        }
        serde_json::to_string(&body).expect("all its keys are strings")
    }

    fn totals(&self, with_usage: bool) -> Totals {
        let tally = &self.tally;
        let usage = with_usage.then(|| {
            json!({
                "prompt_tokens": tally.prompt_tokens,
                "completion_tokens": tally.tokens,
                "total_tokens": tally.prompt_tokens + tally.tokens,
                "prompt_tokens_details": {"cached_tokens": tally.cached_tokens()},
                "completion_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
            })
        });
        Totals { usage, timings: Some(tally.timings()) }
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
mod tests;
