//! The one kind of event that every API translates into its own.

use std::time::Duration;

use laguna_runtime::Restored;

use super::scores::Score;
use crate::parser::Piece;

/// What one step of the engine added to one choice.
#[derive(Clone, Debug, Default)]
pub struct Event {
    pub choice: usize,
    /// Lags behind `tokens` while a character, a tag or a stop string may be incomplete.
    pub pieces: Vec<Piece>,
    /// Includes the token that ends the choice, whose text is left out.
    pub tokens: Vec<u32>,
    /// If the generation asks: one for each of `tokens`, after those of an echoed prompt.
    pub scores: Vec<Score>,
    /// How many of `tokens` are inside the think block.
    pub reasoning_tokens: usize,
    /// Tokens of the choice's prompt that were found in the cache.
    pub cached_tokens: usize,
    pub restored: Restored,
    /// Whether the choice has a complete tool call so far.
    pub has_calls: bool,
    /// The choice's calls so far that broke the grammar, and became content.
    pub malformed_calls: usize,
    /// Where the choice's time has gone so far.
    pub timings: Timings,
    /// How many drafts the step verified.
    pub drafts: usize,
    /// How many drafts the step accepted; `None` if it verified none.
    pub accepted_drafts: Option<usize>,
    /// Set on a choice's last event.
    pub end: Option<End>,
}

impl Event {
    /// The content among the pieces, which is all the text of a generation without markup.
    pub fn text(&self) -> String {
        let texts = self.pieces.iter().filter_map(|piece| match piece {
            Piece::Content(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}

/// What ends a choice in place of its last event.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// For the client.
    pub message: String,
    /// Whether the request brought it on itself, and so would meet it again.
    pub would_recur: bool,
}

impl Failure {
    pub fn passing(message: impl Into<String>) -> Self {
        Self { message: message.into(), would_recur: false }
    }

    pub fn recurring(message: impl Into<String>) -> Self {
        Self { message: message.into(), would_recur: true }
    }
}

/// A choice's time, as the session saw it. A slow reader does not add to it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timings {
    /// From when it was opened until the engine started on it.
    pub queue: Duration,
    /// From then to its first token.
    pub prefill: Duration,
    /// From then to its latest token.
    pub decode: Duration,
}

impl Timings {
    pub fn total(self) -> Duration {
        self.queue + self.prefill + self.decode
    }
}

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq)]
pub enum End {
    /// The model ended its answer.
    Answered,
    /// One of the generation's `stop_tokens`.
    StopToken(u32),
    /// One of the generation's `stop_strings`.
    StopString(String),
    /// `max_tokens`, or the end of the context.
    Length,
}

impl End {
    /// As OpenAI's API names it.
    pub fn finish_reason(&self, has_calls: bool) -> &'static str {
        match self {
            Self::Length => "length",
            _ if has_calls => "tool_calls",
            _ => "stop",
        }
    }
}
