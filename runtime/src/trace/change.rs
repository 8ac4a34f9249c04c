//! What became of a request between two steps.

use serde::{Deserialize, Serialize};

/// A request's state, as a step begins. It holds until the next change, or the request's finish.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Change {
    /// As in the step's sequences.
    pub request: u64,
    /// The new one.
    pub state: State,
    /// Why it is queued.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub awaits: Option<Obstacle>,
    /// Tokens of its prompt that were in the cache when it first started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<u32>,
    /// Given with its first change after a reader has joined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrival: Option<Arrival>,
}

/// Where a request stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has not started yet.
    Queued,
    /// It has cache pages, and takes its turns.
    #[default]
    Running,
    /// It had to give its pages up.
    Preempted,
    /// It ended between steps: it was cancelled, or its text had a stop string.
    Closed,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// What a queued request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// As many requests are running as may.
    Slot,
    /// The cache has no room for it, or for one that came before it.
    Cache,
    /// Another request is computing the start of its prompt.
    Prefix,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// How a request came.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Arrival {
    /// By the steps' clock, once its prompt had been tokenised.
    pub time: f64,
    /// That of its reply, and of its line in the log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// In tokens.
    pub prompt_length: u32,
}
