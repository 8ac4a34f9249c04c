//! What goes into the engine and what comes out of it.

use std::fmt::{self, Debug, Formatter};
use std::time::Duration;

use laguna_compiler::step::MOST_RANKED;

/// How a token is drawn from a row of logits. The filters apply in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. 0 is greedy.
    pub temperature: f32,
    /// Keeps the `top_k` likeliest tokens, and any that tie with the last. 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens whose probabilities add up to `top_p`. 1 keeps all.
    pub top_p: f32,
    /// Drops tokens less than `min_p` times as likely as the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Keys the noise, together with the position and the token id.
    pub seed: u64,
}

impl Sampling {
    /// Always the likeliest token; the lowest id among equals.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// Checks that each setting is in its range.
    pub fn validate(&self) -> Result<(), RequestError> {
        let refuse = |name, range, value| Err(RequestError::Sampling { name, range, value });
        if !(self.temperature.is_finite() && self.temperature >= 0.0) {
            return refuse("temperature", "0 or more", self.temperature);
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return refuse("top_p", "above 0 and at most 1", self.top_p);
        }
        within("min_p", self.min_p, 0.0..=1.0, "from 0 to 1")
    }
}

/// What lowers the logits of tokens that have come before. They apply before [`Sampling`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Penalties {
    /// Divides a positive logit, and multiplies a negative one, of a token in the prompt or the
    /// output. It comes first.
    pub repetition: f32,
    /// Taken once from the logit of a token in the output.
    pub presence: f32,
    /// Taken for each time that the token is in the output.
    pub frequency: f32,
}

impl Penalties {
    /// No penalty.
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, frequency: 0.0 };

    /// Checks that each is in its range.
    pub fn validate(&self) -> Result<(), RequestError> {
        within("repetition_penalty", self.repetition, 0.001..=1000.0, "from 0.001 to 1000")?;
        within("presence_penalty", self.presence, -2.0..=2.0, "from -2 to 2")?;
        within("frequency_penalty", self.frequency, -2.0..=2.0, "from -2 to 2")
    }
}

fn within(
    name: &'static str,
    value: f32,
    values: std::ops::RangeInclusive<f32>,
    range: &'static str,
) -> Result<(), RequestError> {
    values.contains(&value).then_some(()).ok_or(RequestError::Sampling { name, range, value })
}

/// Limits which tokens a request may generate, as a grammar does.
///
/// It is called on the engine's thread, between the passes of a step. It is given only tokens that
/// it allowed, and never a stop token. An error ends its own request, with
/// [`Finish::ConstraintFailed`].
pub trait Constraint: Send + Sync {
    /// The tokens that may come next, or `None` for all. Bit `t % 32` of word `t / 32` allows token
    /// `t`; ids beyond the last word are not allowed.
    fn allowed(&mut self) -> Result<Option<&[u32]>, String>;

    /// Adds a token, which may be a draft.
    fn push(&mut self, token: u32) -> Result<(), String>;

    /// Takes back the last tokens, which were drafts: at most 15, all pushed in the present step.
    fn pop(&mut self, count: usize);

    /// A copy in the same state, for a copy of the request.
    fn boxed_clone(&self) -> Box<dyn Constraint>;
}

impl Clone for Box<dyn Constraint> {
    fn clone(&self) -> Self {
        self.boxed_clone()
    }
}

impl Debug for dyn Constraint {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("Constraint")
    }
}

/// One sequence to generate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Token ids, used as they are: nothing is added in front.
    pub prompt: Vec<u32>,
    /// The most tokens to generate. The context length may end the sequence sooner.
    pub max_tokens: usize,
    /// Tokens that end the sequence.
    pub stop_tokens: Vec<u32>,
    /// How each token is drawn.
    pub sampling: Sampling,
    /// What counts against tokens that have come before.
    pub penalties: Penalties,
    /// Tokens, each with what is added to its logit: from -100 to 100.
    pub logit_bias: Vec<(u32, f32)>,
    /// No stop token is drawn until so many others have been, unless the constraint allows no other.
    pub min_tokens: usize,
    /// Which tokens may be drawn.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Asks for [`Update::logprobs`], each with so many of the likeliest tokens: at most 20.
    pub logprobs: Option<usize>,
    /// Asks for [`Update::prompt_logprobs`]. Such a prompt is not looked up in the cache, and goes
    /// through the slower decode kernels.
    pub prompt_logprobs: bool,
    /// Lengths of the prompt at which later requests are likely to branch off, such as the end of
    /// a system message. The cache keeps what they would need for longer.
    pub landmarks: Vec<usize>,
    /// Only requests with the same salt, or with none, share cached prefixes.
    pub cache_salt: Option<String>,
    /// Off, no token is taken from the cache. What the request computes is still cached.
    pub cache_prompt: bool,
    /// The drafter's drafts to verify in each step, as far as [`Limits::draft_width`] and the step
    /// have room. Any count turns look-up drafts off. By default, what the engine was set up with.
    pub draft_width: Option<usize>,
    /// For the trace: the id of its reply, and how long it has waited before it is submitted.
    #[doc(hidden)]
    pub reply_id: Option<String>,
    #[doc(hidden)]
    pub waited: Duration,
}

impl Request {
    /// A greedy request with no stop tokens.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            stop_tokens: Vec::new(),
            sampling: Sampling::GREEDY,
            penalties: Penalties::NONE,
            logit_bias: Vec::new(),
            min_tokens: 0,
            constraint: None,
            logprobs: None,
            prompt_logprobs: false,
            landmarks: Vec::new(),
            cache_salt: None,
            cache_prompt: true,
            draft_width: None,
            reply_id: None,
            waited: Duration::ZERO,
        }
    }
}

/// Names a request for as long as it is in the engine. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

impl RequestId {
    /// What the trace calls it.
    #[doc(hidden)]
    pub fn number(self) -> u64 {
        self.0
    }
}

/// What one step did for one request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// The request.
    pub id: RequestId,
    /// The new tokens. With [`Finish::Stop`], the last one is the stop token.
    pub tokens: Vec<u32>,
    /// Drafts that the step verified; 0 in a step that did not speculate.
    pub drafted: usize,
    /// How many of `tokens` were drafts that the target agreed with.
    pub accepted: usize,
    /// Tokens of the prompt that were found in the cache when the request started.
    pub cached_tokens: usize,
    /// What of those was copied back to the device.
    pub restored: Restored,
    /// Set on a request's last update.
    pub finish: Option<Finish>,
    /// With [`Finish::ConstraintFailed`], the constraint's message.
    pub error: Option<String>,
    /// One for each of `tokens`, if the request asked.
    pub logprobs: Vec<Logprobs>,
    /// On the first update of a request that asked: one for each token of the prompt but the first.
    pub prompt_logprobs: Vec<Logprobs>,
}

impl Update {
    pub(super) fn failed(self, error: String) -> Self {
        Self { finish: Some(Finish::ConstraintFailed), error: Some(error), ..self }
    }
}

/// The part of a cached prefix that the device no longer had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Tokens that came from host memory.
    pub host_tokens: usize,
    /// Tokens that came from the disk.
    pub disk_tokens: usize,
    /// How long the copies took.
    pub time: Duration,
}

/// The target's natural log-probabilities at one position: its own, before penalties, constraint
/// and [`Sampling`]. None is below -9999.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// Of the token that stands there.
    pub logprob: f32,
    /// The likeliest tokens with theirs, the best first.
    pub top: Vec<(u32, f32)>,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// It produced one of its stop tokens.
    Stop,
    /// It reached `max_tokens` or the end of the context.
    Length,
    /// The model produced a logit that is NaN or infinite. Other requests are unharmed.
    NotFinite,
    /// Its [`Constraint`] failed, or allowed no token.
    ConstraintFailed,
}

/// What an engine can take. Copy it out to check requests away from the engine's thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Prompt and output of one request together, in tokens.
    pub max_model_len: usize,
    /// Token ids run from 0 to one less than this.
    pub vocab_size: usize,
    /// The most drafts that the drafter makes for a request in a step; 0 without one.
    pub draft_width: usize,
    /// Tokens that the full-attention cache holds, for all requests together.
    pub cache_tokens: usize,
}

impl Limits {
    /// Refuses exactly the requests that [`Engine::submit`](super::Engine::submit) would.
    pub fn check(&self, request: &Request) -> Result<(), RequestError> {
        if request.prompt.len() >= self.max_model_len {
            let (prompt, limit) = (request.prompt.len(), self.max_model_len);
            return Err(RequestError::PromptTooLong { prompt, limit });
        }
        self.check_tokens(&request.prompt)?;
        if request.max_tokens == 0 {
            return Err(RequestError::NoTokensAsked);
        }
        for &(token, bias) in &request.logit_bias {
            self.check_tokens(&[token])?;
            within("logit_bias", bias, -100.0..=100.0, "from -100 to 100")?;
        }
        let ranked = request.logprobs.unwrap_or(0) as f32;
        within("logprobs", ranked, 0.0..=MOST_RANKED as f32, "from 0 to 20")?;
        request.penalties.validate()?;
        request.sampling.validate()
    }

    pub(super) fn check_tokens(&self, tokens: &[u32]) -> Result<(), RequestError> {
        if tokens.is_empty() {
            return Err(RequestError::EmptyPrompt);
        }
        match tokens.iter().find(|&&token| token as usize >= self.vocab_size) {
            Some(&token) => Err(RequestError::UnknownToken { token, vocab_size: self.vocab_size }),
            None => Ok(()),
        }
    }
}

/// How busy an engine is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Load {
    /// Requests that hold cache pages.
    pub running: usize,
    /// Requests that wait for room.
    pub waiting: usize,
    /// The share of the cache's pages in use, from 0 to 1, in the fuller of its pools.
    pub cache_usage: f64,
    /// How often a request has had to give its pages up until there is room again.
    pub preemptions: u64,
    /// Where experts live in host memory: how often a step has needed one that was on the card.
    pub expert_hits: u64,
    /// And one that was not.
    pub expert_misses: u64,
    /// The bytes of experts that have been copied to the cards.
    pub expert_bytes_copied: u64,
    /// The cache's tier in host memory.
    pub host_tier: TierLoad,
    /// Its tier on disk.
    pub disk_tier: TierLoad,
}

/// What a tier of the cache holds, and has given back.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TierLoad {
    /// What it holds.
    pub bytes: u64,
    /// The most that it may hold; 0 if it is off.
    pub limit_bytes: u64,
    /// Tokens that requests have taken from it, when they started or after they were preempted.
    pub restored_tokens: u64,
    /// How long those copies have taken.
    pub restore_time: Duration,
}

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message is its variant's documentation")]
pub enum RequestError {
    #[error("The prompt is empty; it needs at least one token.")]
    EmptyPrompt,
    // Coding agents match this wording to know that they should compact their history.
    #[error(
        "This model's maximum context length is {limit} tokens. However, your prompt contains \
         {prompt} input tokens. Please reduce the length of the messages."
    )]
    PromptTooLong { prompt: usize, limit: usize },
    #[error("Token id {token} is out of range: the vocabulary has {vocab_size} ids.")]
    UnknownToken { token: u32, vocab_size: usize },
    #[error("max_tokens must be at least 1.")]
    NoTokensAsked,
    #[error("{name} must be {range}, but is {value}.")]
    Sampling { name: &'static str, range: &'static str, value: f32 },
}
