//! The request that layouts are ranked by: a turn of a coding agent, late in its conversation.

use std::fmt::{self, Display, Formatter};

use super::{Assumptions, Workload};
use crate::tensors::Role;

const USUAL: Turn = Turn { cached_tokens: 100_000, prompt_tokens: 4096, reply_tokens: 512 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    pub cached_tokens: u32,
    /// Those that are new.
    pub prompt_tokens: u32,
    pub reply_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TurnSeconds {
    pub first_token: f64,
    /// With no drafts.
    pub whole: f64,
}

impl Turn {
    /// The usual turn. Where the context is too short for its prompt, the cached part gives way first.
    pub fn within(max_model_len: u32) -> Self {
        let prompt_tokens = USUAL.prompt_tokens.min(max_model_len);
        let cached_tokens = USUAL.cached_tokens.min(max_model_len - prompt_tokens);
        Self { cached_tokens, prompt_tokens, ..USUAL }
    }

    pub fn seconds(self, assumed: &Assumptions, workload: &Workload) -> TurnSeconds {
        let context = self.cached_tokens + self.prompt_tokens;
        let first_token = assumed.prefill_seconds(workload, self.cached_tokens..context);
        let token = assumed.decode_seconds(workload, Role::Target, 1, context);
        TurnSeconds { first_token, whole: first_token + f64::from(self.reply_tokens) * token }
    }
}

impl Display for Turn {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { cached_tokens, prompt_tokens, reply_tokens } = self;
        write!(
            f,
            "a turn of {prompt_tokens} new tokens after {cached_tokens} cached ones, with a reply of {reply_tokens}"
        )
    }
}
