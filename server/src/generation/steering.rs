//! Writes tokens for the model: the end of its reasoning, or the start of a call.
//!
//! The engine knows nothing of this. The sequence is cancelled and submitted again with the tokens
//! appended, and finds nearly all of itself in the prefix cache. A choice needs that once at most.

use laguna_runtime::Request;

use super::Job;
use crate::model::Model;
use crate::parser::THINK_END;
use crate::text::Tokenizer;
use crate::worker::{Intake, Updates};

pub(super) struct Steering {
    pub(super) thinking_budget: Option<usize>,
    pub(super) forced_call: Option<String>,
    /// Continues the sequence from where it is now.
    pub(super) request: Request,
    pub(super) tokenizer: Tokenizer,
    pub(super) intake: Intake,
    pub(super) max_unread_steps: usize,
}

impl Steering {
    /// `None` if the job forces nothing.
    pub(super) fn new(model: &Model, job: &Job, request: &Request) -> Option<Self> {
        (job.thinking_budget.is_some() || job.forced_call.is_some()).then(|| Self {
            thinking_budget: job.thinking_budget,
            forced_call: job.forced_call.clone(),
            request: request.clone(),
            tokenizer: model.text.tokenizer.clone(),
            intake: model.intake.clone(),
            max_unread_steps: job.max_unread_steps,
        })
    }

    pub(super) fn advance(&mut self, token: u32) {
        self.request.prompt.push(token);
        self.request.max_tokens -= 1;
    }

    /// `reasoning` is the number of tokens in the think block, while that is open.
    pub(super) fn is_due(&self, reasoning: Option<usize>, wants_to_end: bool) -> bool {
        let is_over_budget =
            reasoning.zip(self.thinking_budget).is_some_and(|(had, may)| had >= may);
        is_over_budget || (self.forced_call.is_some() && (reasoning.is_none() || wants_to_end))
    }

    /// What to write, as far as there is room for it.
    pub(super) fn tokens(&self, is_reasoning: bool) -> Result<Vec<u32>, String> {
        let close = if is_reasoning { THINK_END } else { "" };
        let call = self.forced_call.as_deref().unwrap_or_default();
        let mut tokens = self.tokenizer.encode(&format!("{close}{call}"), false)?;
        tokens.truncate(self.request.max_tokens);
        Ok(tokens)
    }

    /// Goes on after `forced`; `None` if that leaves no room.
    pub(super) fn resume(mut self, forced: &[u32]) -> Option<Updates> {
        forced.iter().for_each(|&token| self.advance(token));
        if self.request.max_tokens == 0 {
            return None;
        }
        let (mut submission, updates) = self.intake.prepare(self.request, self.max_unread_steps);
        submission.is_continuation = true;
        self.intake.submit(vec![submission]);
        Some(updates)
    }
}
