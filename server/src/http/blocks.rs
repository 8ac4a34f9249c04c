//! A turn as a list of blocks, which is how Anthropic's API and OpenAI's Responses both show it.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use laguna_chat::{Call, End, Event, Generation, Piece};
use serde_json::Value;

use super::error::ApiError;
use super::ids::new_id;
use super::tally::Tally;
use crate::events::Events;

#[derive(PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    /// With the tool's name.
    Call(String),
}

pub(super) struct Block {
    pub(super) index: usize,
    /// Unique, for an API to put its prefix on.
    pub(super) id: String,
    pub(super) kind: Kind,
    /// For a call, its arguments.
    pub(super) text: String,
}

/// What has just happened to a block.
#[derive(Clone, Copy)]
pub(super) enum Change<'a> {
    Opened,
    Grew(&'a str),
    Closed,
}

/// The turn so far.
pub(super) struct Transcript {
    /// Those that are complete.
    pub(super) blocks: Vec<Block>,
    open: Option<Block>,
    /// A call is held back until it is complete. These APIs cannot take back a block that has
    /// begun, and their clients run what they have of it.
    held_call: Call,
    pub(super) tally: Tally,
    pub(super) has_calls: bool,
    pub(super) end: Option<End>,
}

impl Transcript {
    pub(super) fn new(generation: &Generation) -> Self {
        let tally = Tally::new(generation);
        let held_call = Call::default();
        Self { blocks: Vec::new(), open: None, held_call, tally, has_calls: false, end: None }
    }

    fn add(&mut self, event: Event, report: &mut impl FnMut(&Block, Change<'_>)) {
        self.tally.add(&event);
        for piece in event.pieces {
            match piece {
                Piece::Reasoning(text) => self.write(Kind::Reasoning, &text, report),
                Piece::Content(text) => self.write(Kind::Text, &text, report),
                Piece::CallStart(name) => self.held_call.name = name,
                Piece::Arguments(text) => self.held_call.arguments += &text,
                Piece::CallEnd => {
                    let Call { name, arguments } = std::mem::take(&mut self.held_call);
                    self.write(Kind::Call(name), &arguments, report);
                    self.close(report);
                }
                Piece::CallDropped => self.held_call = Call::default(),
            }
        }
        if event.end.is_some() {
            self.close(report);
        }
        (self.has_calls, self.end) = (event.has_calls, event.end);
    }

    /// Adds to the open block, or to a new one if that is not of `kind`.
    fn write(&mut self, kind: Kind, text: &str, report: &mut impl FnMut(&Block, Change<'_>)) {
        if self.open.as_ref().is_none_or(|open| open.kind != kind) {
            self.close(report);
            let (index, id) = (self.blocks.len(), new_id(""));
            let block = Block { index, id, kind, text: String::new() };
            report(self.open.insert(block), Change::Opened);
        }
        if let Some(block) = self.open.as_mut().filter(|_| !text.is_empty()) {
            block.text += text;
            report(block, Change::Grew(text));
        }
    }

    fn close(&mut self, report: &mut impl FnMut(&Block, Change<'_>)) {
        if let Some(block) = self.open.take() {
            report(&block, Change::Closed);
            self.blocks.push(block);
        }
    }

    /// Waits for the whole turn.
    pub(super) async fn complete(mut self, mut events: Events) -> Result<Self, ApiError> {
        while let Some(event) = events.next().await {
            self.add(event.map_err(ApiError::failed)?, &mut |_, _| {});
        }
        Ok(self)
    }

    /// Sends the turn as server-sent events, each named after its `type`. Each `silence` is broken
    /// by a ping, or by a comment while the stream has not opened.
    pub(super) fn stream<D: Dialect>(
        self,
        events: Events,
        dialect: D,
        silence: Duration,
    ) -> Response {
        let opening = if D::OPENS_AT_ONCE { dialect.opening(&self) } else { Vec::new() };
        let ping = dialect.ping(&self);
        let start = Some((self, events, dialect, D::OPENS_AT_ONCE));
        let rest = stream::unfold(start, |state| async move {
            let (mut turn, mut events, dialect, is_open) = state?;
            let event = match events.next().await {
                Some(Ok(event)) => event,
                Some(Err(failure)) => {
                    return Some((vec![dialect.failure(&turn, failure.message)], None));
                }
                None => return Some((dialect.closing(&turn), None)),
            };
            turn.tally.add_cached(&event);
            let mut sent = if is_open { Vec::new() } else { dialect.opening(&turn) };
            turn.add(event, &mut |block, change| sent.extend(dialect.change(block, change)));
            Some((sent, Some((turn, events, dialect, true))))
        });
        let all = stream::iter(opening).chain(rest.flat_map(stream::iter)).boxed();
        let frames = stream::unfold((all, ping, 0_u64), move |(mut all, ping, count)| async move {
            let mut data = match tokio::time::timeout(silence, all.next()).await {
                Ok(next) => next?,
                Err(_) if count > 0 => ping.clone(),
                Err(_) => return Some((sse::Event::default().comment("ping"), (all, ping, 0))),
            };
            if D::NUMBERS_EVENTS {
                data["sequence_number"] = count.into();
            }
            let frame = sse::Event::default().event(data["type"].as_str().unwrap_or_default());
            Some((frame.data(data.to_string()), (all, ping, count + 1)))
        });
        Sse::new(frames.map(Ok::<_, Infallible>)).into_response()
    }
}

/// The events of one API's stream.
pub(super) trait Dialect: Send + 'static {
    const NUMBERS_EVENTS: bool;
    /// Otherwise the stream opens with the first token.
    const OPENS_AT_ONCE: bool;

    /// What breaks a silence once the stream has opened.
    fn ping(&self, turn: &Transcript) -> Value;
    fn opening(&self, turn: &Transcript) -> Vec<Value>;
    fn change(&self, block: &Block, change: Change<'_>) -> Vec<Value>;
    fn closing(&self, turn: &Transcript) -> Vec<Value>;
    fn failure(&self, turn: &Transcript, message: String) -> Value;
}

/// The events that `dialect` sends after a prompt of five tokens. A comment is a string.
#[cfg(test)]
pub(super) async fn streamed(dialect: impl Dialect, events: Events) -> Vec<Value> {
    let turn = Transcript::new(&Generation::new(vec![vec![7; 5]]));
    let body = turn.stream(events, dialect, crate::test_data::SILENCE).into_body();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let frames = str::from_utf8(&body).unwrap().lines().filter_map(|line| {
        let comment = line.strip_prefix(": ").map(Value::from);
        comment.or_else(|| Some(line.strip_prefix("data: ")?.parse().unwrap()))
    });
    frames.collect()
}
