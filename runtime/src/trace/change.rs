//! What became of a request between two steps.

use std::fmt;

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
    /// What of those was copied back from lower tiers, if any was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored: Option<Restored>,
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
    /// Its cached prefix is being copied back from host memory or the disk.
    Copy,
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

/// The part of a cached prefix that the device no longer had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restored {
    /// Tokens that came from host memory.
    pub host: u32,
    /// Tokens that came from the disk.
    pub disk: u32,
    /// How long the copies took.
    pub seconds: f32,
}

impl Restored {
    /// `None` if the device had all of it.
    pub fn of(restored: crate::Restored) -> Option<Self> {
        let [host, disk] = [restored.host_tokens, restored.disk_tokens].map(|it| it as u32);
        (host > 0 || disk > 0).then_some(Self { host, disk, seconds: restored.time.as_secs_f32() })
    }
}

/// For the log and the viewer, to follow the count of cached tokens.
impl fmt::Display for Restored {
    fn fmt(&self, text: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiers = [(self.host, "host memory"), (self.disk, "disk")];
        let used = tiers.into_iter().filter(|&(tokens, _)| tokens > 0);
        let parts: Vec<_> = used.map(|(tokens, tier)| format!("{tokens} from {tier}")).collect();
        write!(text, " ({} in {:.3} s)", parts.join(" and "), self.seconds)
    }
}
