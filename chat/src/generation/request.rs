//! The one request that every API translates its own into.

use std::sync::Arc;

use crate::guide::Guide;
use crate::parser::Markup;
use crate::sampling::SamplingOptions;
use crate::vocabulary::Vocabulary;

/// Half a minute or so of decoding, on top of what the connection's buffers hold.
const MAX_UNREAD_STEPS: usize = 2048;

/// What to generate. Choice `i` continues prompt `i / choices_per_prompt`.
pub struct Generation {
    pub prompts: Vec<Vec<u32>>,
    pub choices_per_prompt: usize,
    /// Cut down to the room that the context has; `None` is all of it. 0 gives only the echo.
    pub max_tokens: Option<usize>,
    /// Tokens before which no stop counts.
    pub min_tokens: usize,
    pub sampling: SamplingOptions,
    pub logit_bias: Vec<(u32, f32)>,
    /// None of them is empty.
    pub stop_strings: Arc<[String]>,
    /// In addition to the model's end tokens.
    pub stop_tokens: Vec<u32>,
    /// Runs on past the model's end tokens, though not past `stop_tokens`.
    pub ignore_eos: bool,
    pub skip_special_tokens: bool,
    pub markup: Markup,
    pub guide: Option<Guide>,
    pub logprobs: Option<LogprobsRequest>,
    /// For each prompt, the text that its choices start with; or none at all.
    pub echoes: Vec<String>,
    /// Lengths of the prompt at which other requests are likely to branch off.
    pub landmarks: Vec<usize>,
    /// Only generations with the same salt share cached prefixes.
    pub cache_salt: Option<String>,
    /// Off, the whole prompt is computed, even if the cache has some of it.
    pub cache_prompt: bool,
    /// Drafts to verify in each step; `None` leaves that to the engine.
    pub draft_count: Option<usize>,
    /// A choice whose reader falls further behind than this is given up.
    pub max_unread_steps: usize,
    /// What the log and the trace call the generation. Without it, nothing is logged.
    pub id: Option<String>,
    /// For the log: earlier answers in the prompt that came back without their reasoning.
    pub turns_without_reasoning: usize,
    /// For the log: where in the prompt each earlier answer ends.
    pub answer_ends: Vec<usize>,
}

/// Asks for a [`Score`](crate::Score) of each token, the echoed ones too.
pub struct LogprobsRequest {
    /// How many of the likeliest tokens each lists.
    pub top: usize,
    pub vocabulary: Arc<Vocabulary>,
}

impl Generation {
    /// One choice for each prompt, with the model's defaults.
    pub fn new(prompts: Vec<Vec<u32>>) -> Self {
        Self {
            prompts,
            choices_per_prompt: 1,
            max_tokens: None,
            min_tokens: 0,
            sampling: SamplingOptions::default(),
            logit_bias: Vec::new(),
            stop_strings: Arc::default(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            skip_special_tokens: true,
            markup: Markup::default(),
            guide: None,
            logprobs: None,
            echoes: Vec::new(),
            landmarks: Vec::new(),
            cache_salt: None,
            cache_prompt: true,
            draft_count: None,
            max_unread_steps: MAX_UNREAD_STEPS,
            id: None,
            turns_without_reasoning: 0,
            answer_ends: Vec::new(),
        }
    }

    /// Whether a grammar says where a choice ends, which is at an end token and nowhere else.
    pub(crate) fn has_grammar(&self) -> bool {
        self.guide.as_ref().is_some_and(Guide::has_grammar)
    }
}
