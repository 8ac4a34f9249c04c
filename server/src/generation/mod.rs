//! The one request and the one stream of events that every API translates to and from.

mod choice;
mod record;
mod scores;

use std::sync::Arc;

use laguna_runtime::Penalties;

use crate::SamplingOptions;
use crate::guide::Guide;
use crate::parser::{Markup, Piece};
use crate::vocabulary::Vocabulary;
pub(crate) use choice::Choice;
pub(crate) use scores::Score;

/// Half a minute or so of decoding, on top of what the connection's buffers hold.
const MAX_UNREAD_STEPS: usize = 2048;

/// What to generate. Choice `i` continues prompt `i / choices_per_prompt`.
pub(crate) struct Job {
    pub(crate) prompts: Vec<Vec<u32>>,
    pub(crate) choices_per_prompt: usize,
    /// Cut down to the room that the context has; `None` is all of it. 0 gives only the echo.
    pub(crate) max_tokens: Option<usize>,
    /// Tokens before which no stop counts.
    pub(crate) min_tokens: usize,
    pub(crate) sampling: SamplingOptions,
    pub(crate) penalties: Penalties,
    pub(crate) logit_bias: Vec<(u32, f32)>,
    /// None of them is empty.
    pub(crate) stop_strings: Arc<[String]>,
    /// In addition to the model's end tokens.
    pub(crate) stop_tokens: Vec<u32>,
    /// Runs on past the model's end tokens, though not past `stop_tokens`.
    pub(crate) ignore_eos: bool,
    pub(crate) skip_special_tokens: bool,
    pub(crate) markup: Markup,
    pub(crate) guide: Option<Guide>,
    pub(crate) logprobs: Option<LogprobsRequest>,
    /// For each prompt, the text that its choices start with; or none at all.
    pub(crate) echoes: Vec<String>,
    /// Lengths of the prompt at which other requests are likely to branch off.
    pub(crate) landmarks: Vec<usize>,
    /// Drafts to verify in each step; `None` leaves that to the engine.
    pub(crate) draft_width: Option<usize>,
    /// A choice whose reader falls further behind than this is given up.
    pub(crate) max_unread_steps: usize,
    /// What the log calls the job. Without it, nothing is logged.
    pub(crate) id: Option<String>,
    /// For the log: earlier answers in the prompt that came back without their reasoning.
    pub(crate) turns_without_reasoning: usize,
    /// For the log: where in the prompt each earlier answer ends.
    pub(crate) answer_ends: Vec<usize>,
}

/// Asks for a [`Score`] of each token, the echoed ones too.
pub(crate) struct LogprobsRequest {
    /// How many of the likeliest tokens each lists.
    pub(crate) top: usize,
    pub(crate) vocabulary: Arc<Vocabulary>,
}

impl Job {
    /// One choice for each prompt, with the model's defaults.
    pub(crate) fn new(prompts: Vec<Vec<u32>>) -> Self {
        Self {
            prompts,
            choices_per_prompt: 1,
            max_tokens: None,
            min_tokens: 0,
            sampling: SamplingOptions::default(),
            penalties: Penalties::NONE,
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
            draft_width: None,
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

/// What one step of the engine added to one choice.
#[derive(Clone, Debug, Default)]
pub(crate) struct Event {
    pub(crate) choice: usize,
    /// Lags behind `tokens` while a character, a tag or a stop string may be incomplete.
    pub(crate) pieces: Vec<Piece>,
    /// Includes the token that ends the choice, whose text is left out.
    pub(crate) tokens: Vec<u32>,
    /// If the job asks: one for each of `tokens`, after those of an echoed prompt.
    pub(crate) scores: Vec<Score>,
    /// How many of `tokens` are inside the think block.
    pub(crate) reasoning_tokens: usize,
    /// Tokens of the choice's prompt that were found in the cache.
    pub(crate) cached_tokens: usize,
    /// Whether the choice has a complete tool call so far.
    pub(crate) has_calls: bool,
    /// How many drafts the step accepted; `None` if it verified none.
    pub(crate) accepted_drafts: Option<usize>,
    /// Set on a choice's last event.
    pub(crate) end: Option<End>,
}

impl Event {
    /// The content among the pieces, which is all the text of a job without markup.
    pub(crate) fn text(&self) -> String {
        let texts = self.pieces.iter().filter_map(|piece| match piece {
            Piece::Content(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum End {
    /// The model ended its answer.
    Answered,
    /// One of the job's `stop_tokens`.
    StopToken(u32),
    /// One of the job's `stop_strings`.
    StopString(String),
    /// `max_tokens`, or the end of the context.
    Length,
}

impl End {
    /// As OpenAI's API names it.
    pub(crate) fn finish_reason(&self, has_calls: bool) -> &'static str {
        match self {
            Self::Length => "length",
            _ if has_calls => "tool_calls",
            _ => "stop",
        }
    }
}
