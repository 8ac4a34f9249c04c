//! The event of one step.

use serde::{Deserialize, Serialize};

use super::{Change, brief};

/// One pass of the target, with the drafter's pass before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    /// Counts the engine's steps, traced or not.
    pub index: u64,
    /// When it began, in seconds since the engine started.
    pub time: f64,
    /// Which kernels it went through.
    pub stage: Stage,
    /// Where its time went.
    pub seconds: Phases,
    /// Seconds besides those, in which a pass was run again to time its launches.
    #[serde(serialize_with = "brief::one", skip_serializing_if = "brief::is_zero")]
    pub overhead: f32,
    /// Each request whose state is not what it was in the last step.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Change>,
    /// The plans that ran, in order.
    pub passes: Vec<Pass>,
    /// Each sequence that had rows in it.
    pub sequences: Vec<Sequence>,
    /// Only where experts live in host memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<ExpertCache>,
}

/// What the cards' caches of experts did in a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExpertCache {
    /// Experts that the step needed and a card had.
    pub hits: u64,
    /// Those that it lacked.
    pub misses: u64,
    /// From host memory to the cards.
    pub copied_bytes: u64,
    /// For each sparse layer, as the step began. Empty on the first step after a reader has joined.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resident: Vec<Residents>,
}

/// Which of a layer's experts are on the card: expert `e` is bit `e % 4` of hexadecimal digit `e / 4`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Residents(pub String);

impl Residents {
    /// From whether each expert is.
    pub fn of(experts: &[bool]) -> Self {
        let digit = |four: &[bool]| four.iter().rev().fold(0, |bits, &it| 2 * bits + u32::from(it));
        Self(experts.chunks(4).filter_map(|four| char::from_digit(digit(four), 16)).collect())
    }

    /// `None` if it does not say.
    pub fn has(&self, expert: usize) -> Option<bool> {
        let digit = char::from(*self.0.as_bytes().get(expert / 4)?).to_digit(16)?;
        Some(digit >> (expert % 4) & 1 == 1)
    }
}

/// The two kinds of step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Long runs of a prompt.
    Prefill,
    /// A few rows of each sequence.
    #[default]
    Decode,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// Seconds by the host's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Phases {
    /// Choosing the sequences, their pages and how many drafts they verify.
    #[serde(serialize_with = "brief::one")]
    pub schedule: f32,
    /// The drafter's pass.
    #[serde(serialize_with = "brief::one")]
    pub draft: f32,
    /// The target's pass.
    #[serde(serialize_with = "brief::one")]
    pub verify: f32,
    /// Comparing tokens, and updating the cache.
    #[serde(serialize_with = "brief::one")]
    pub accept: f32,
}

impl Phases {
    /// The whole step.
    pub fn total(self) -> f32 {
        self.schedule + self.draft + self.verify + self.accept
    }
}

/// One run of a plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    /// An index into the header's plans.
    pub plan: usize,
    /// For each of the plan's launches. Empty on most steps, as timing them slows a step down.
    #[serde(serialize_with = "brief::all", skip_serializing_if = "Vec::is_empty")]
    pub launch_seconds: Vec<f32>,
}

/// What a step did for one request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sequence {
    /// Unique within a run.
    pub request: u64,
    /// The position of its first row.
    pub position: u32,
    /// Its rows in the target's pass: tokens that were not yet in the cache, then the drafts.
    pub rows: u32,
    /// Given on its first step after a reader has joined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
    /// How many drafts were verified, and why. Absent where the step could not speculate.
    #[serde(rename = "width", skip_serializing_if = "Option::is_none")]
    pub decision: Option<Decision>,
    /// What was proposed. Those beyond the chosen count were not verified.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drafts: Vec<Draft>,
    /// What the target drew at each of the last rows: one more than there are verified drafts, and
    /// none in the middle of a prompt. Choice `i` is compared with draft `i`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub choices: Vec<Choice>,
    /// How many of the emitted tokens were drafts.
    pub accepted: u32,
    /// How many of the choices, from the first, joined the text.
    pub emitted: u32,
    /// Seconds from its arrival until those were handed over, as the log counts them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elapsed: Option<f64>,
    /// Set on its last step, unless it is closed between steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish: Option<Ending>,
    /// For each sparse layer, in the header's order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Routes>,
}

/// A sequence's tokens before a step's choices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// The whole prompt, then what was generated.
    pub tokens: Vec<u32>,
    /// How many of them are the prompt.
    pub prompt_length: u32,
}

/// A token that the drafter proposed, or that was looked up in the sequence's own text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Draft {
    /// Its id.
    pub token: u32,
    /// The drafter's probability of it, or how often such matches have been right.
    #[serde(rename = "p", serialize_with = "brief::one")]
    pub probability: f32,
    /// Only of a look-up draft: how many tokens before it match those where it was found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub matched: Option<u32>,
}

/// A token that the target drew.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    /// Its id.
    pub token: u32,
    /// The target's probability of it.
    #[serde(rename = "p", serialize_with = "brief::one")]
    pub probability: f32,
    /// Its place among the drafter's likeliest tokens for this position, 1 being the likeliest.
    /// Absent below the first 20, and where the drafter made no draft.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
}

/// The decision on how many drafts to verify.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Decision {
    /// The number chosen.
    pub drafts: u32,
    /// Why.
    pub reason: Reason,
    /// What the policy expected of each count that it weighed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Candidate>,
}

/// Why a count of drafts was chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The request or the server asked for it.
    #[default]
    Fixed,
    /// It had the most expected tokens per second.
    Best,
    /// To see whether drafts have become worth verifying.
    Probe,
    /// To learn what a step with this many drafts costs.
    Measure,
    /// The request's limit, the cache or the step had no room for more.
    NoRoom,
    /// The next draft was a token that the request's format, or its `min_tokens`, forbids.
    Forbidden,
    /// The next draft would end a request that has a format. The target can draw that unaided.
    End,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// What a step with some count of drafts was expected to give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Candidate {
    /// The count.
    pub drafts: u32,
    /// Tokens emitted.
    #[serde(serialize_with = "brief::one")]
    pub tokens: f32,
    /// The step's length.
    #[serde(serialize_with = "brief::one")]
    pub seconds: f32,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// A stop token.
    Stop,
    /// Its token limit, or the end of the context.
    Length,
    /// A logit that is NaN or infinite.
    NotFinite,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// Where one layer sent a sequence's rows: `experts_per_token` entries for each row. If they are
/// for fewer rows than the sequence has, as in a long prefill, they are for its last ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Routes {
    /// Routed experts, from 0.
    pub experts: Vec<u16>,
    /// What each one's output is multiplied by.
    #[serde(serialize_with = "brief::all")]
    pub weights: Vec<f32>,
}
