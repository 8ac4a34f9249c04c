//! A turn as a list of blocks, which is how Anthropic's API and OpenAI's Responses both show it.

use std::convert::Infallible;

use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use laguna_chat::{End, Event, Piece};
use serde_json::Value;

use super::error::ApiError;
use super::ids::new_id;
use super::limits::PING_INTERVAL;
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
    /// A call that is unfinished and must not run.
    pub(super) is_dropped: bool,
}

/// What has just happened to a block.
#[derive(Clone, Copy)]
pub(super) enum Change<'a> {
    Opened,
    Grew(&'a str),
    Closed,
}

/// The turn so far.
#[derive(Default)]
pub(super) struct Transcript {
    closed: Vec<Block>,
    open: Option<Block>,
    pub(super) prompt_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) tokens: usize,
    pub(super) reasoning_tokens: usize,
    pub(super) has_calls: bool,
    pub(super) end: Option<End>,
}

impl Transcript {
    pub(super) fn new(prompt_tokens: usize) -> Self {
        Self { prompt_tokens, ..Self::default() }
    }

    /// Those that are complete.
    pub(super) fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.closed.iter().filter(|block| !block.is_dropped)
    }

    fn add(&mut self, event: Event, report: &mut impl FnMut(&Block, Change<'_>)) {
        for piece in event.pieces {
            match piece {
                Piece::Reasoning(text) => self.write(Some(Kind::Reasoning), &text, report),
                Piece::Content(text) => self.write(Some(Kind::Text), &text, report),
                Piece::CallStart(name) => self.write(Some(Kind::Call(name)), "", report),
                Piece::Arguments(text) => self.write(None, &text, report),
                Piece::CallEnd | Piece::CallDropped => self.close(piece != Piece::CallEnd, report),
            }
        }
        if event.end.is_some() {
            self.close(false, report);
        }
        self.tokens += event.tokens.len();
        self.reasoning_tokens += event.reasoning_tokens;
        (self.cached_tokens, self.has_calls) = (event.cached_tokens, event.has_calls);
        self.end = event.end;
    }

    /// Adds to the open block, or to a new one if that is not of `kind`.
    fn write(
        &mut self,
        kind: Option<Kind>,
        text: &str,
        report: &mut impl FnMut(&Block, Change<'_>),
    ) {
        if let Some(kind) = kind.filter(|kind| self.open.as_ref().is_none_or(|it| it.kind != *kind))
        {
            self.close(false, report);
            let (index, id) = (self.closed.len(), new_id(""));
            let block = Block { index, id, kind, text: String::new(), is_dropped: false };
            report(self.open.insert(block), Change::Opened);
        }
        if let Some(block) = self.open.as_mut().filter(|_| !text.is_empty()) {
            block.text += text;
            report(block, Change::Grew(text));
        }
    }

    fn close(&mut self, is_dropped: bool, report: &mut impl FnMut(&Block, Change<'_>)) {
        if let Some(block) = self.open.take() {
            let block = Block { is_dropped, ..block };
            report(&block, Change::Closed);
            self.closed.push(block);
        }
    }

    /// Waits for the whole turn.
    pub(super) async fn complete(mut self, mut events: Events) -> Result<Self, ApiError> {
        while let Some(event) = events.next().await {
            self.add(event.map_err(ApiError::internal)?, &mut |_, _| {});
        }
        Ok(self)
    }

    /// Sends the turn as server-sent events, each named after its `type`.
    pub(super) fn stream<D: Dialect>(self, events: Events, dialect: D) -> Response {
        let (opening, ping) = (dialect.opening(&self), dialect.ping(&self));
        let rest = stream::unfold(Some((self, events, dialect)), |state| async move {
            let (mut turn, mut events, dialect) = state?;
            let mut sent = Vec::new();
            match events.next().await {
                Some(Ok(event)) => {
                    turn.add(event, &mut |block, change| {
                        sent.extend(dialect.change(block, change))
                    });
                }
                Some(Err(message)) => return Some((vec![dialect.failure(&turn, message)], None)),
                None => return Some((dialect.closing(&turn), None)),
            }
            Some((sent, Some((turn, events, dialect))))
        });
        let all = stream::iter(opening).chain(rest.flat_map(stream::iter)).boxed();
        let with_pings = stream::unfold((all, ping), |(mut all, ping)| async {
            let next = tokio::time::timeout(PING_INTERVAL, all.next()).await;
            Some((next.unwrap_or_else(|_| Some(ping.clone()))?, (all, ping)))
        });
        let frames = with_pings.enumerate().map(|(number, mut data)| {
            if D::NUMBERS_EVENTS {
                data["sequence_number"] = number.into();
            }
            let frame = sse::Event::default().event(data["type"].as_str().unwrap_or_default());
            Ok::<_, Infallible>(frame.data(data.to_string()))
        });
        Sse::new(frames).into_response()
    }
}

/// The events of one API's stream.
pub(super) trait Dialect: Send + 'static {
    const NUMBERS_EVENTS: bool;

    /// What breaks a silence. A comment would not do: it never reaches a client's idle timer.
    fn ping(&self, turn: &Transcript) -> Value;
    fn opening(&self, turn: &Transcript) -> Vec<Value>;
    fn change(&self, block: &Block, change: Change<'_>) -> Vec<Value>;
    fn closing(&self, turn: &Transcript) -> Vec<Value>;
    fn failure(&self, turn: &Transcript, message: String) -> Value;
}

/// The events that `dialect` sends for a choice.
#[cfg(test)]
pub(super) async fn streamed(
    dialect: impl Dialect,
    events: Vec<Result<Event, String>>,
) -> Vec<Value> {
    let body = Transcript::new(5).stream(stream::iter(events).boxed(), dialect).into_body();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let lines = str::from_utf8(&body).unwrap().lines();
    lines.filter_map(|line| Some(line.strip_prefix("data: ")?.parse().unwrap())).collect()
}
