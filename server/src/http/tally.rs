//! The counts and the times that a reply reports.

use std::time::Duration;

use laguna_chat::{Event, Generation, Timings};
use serde_json::{Value, json};

/// A generation's events, added up over its choices.
pub(super) struct Tally {
    pub(super) prompt_tokens: usize,
    pub(super) tokens: usize,
    pub(super) reasoning_tokens: usize,
    choices_per_prompt: usize,
    /// For each prompt, what its first choice found in the cache.
    cached: Vec<usize>,
    drafts: usize,
    accepted_drafts: usize,
    /// Choices run side by side, so each time is that of the slowest.
    times: Timings,
}

impl Tally {
    pub(super) fn new(generation: &Generation) -> Self {
        Self {
            prompt_tokens: generation.prompts.iter().map(Vec::len).sum(),
            tokens: 0,
            reasoning_tokens: 0,
            choices_per_prompt: generation.choices_per_prompt,
            cached: vec![0; generation.prompts.len()],
            drafts: 0,
            accepted_drafts: 0,
            times: Timings::default(),
        }
    }

    /// Takes from the event only what it says about the prompt.
    pub(super) fn add_cached(&mut self, event: &Event) {
        if event.choice.is_multiple_of(self.choices_per_prompt) {
            self.cached[event.choice / self.choices_per_prompt] = event.cached_tokens;
        }
    }

    pub(super) fn add(&mut self, event: &Event) {
        self.add_cached(event);
        self.tokens += event.tokens.len();
        self.reasoning_tokens += event.reasoning_tokens;
        self.drafts += event.drafts;
        self.accepted_drafts += event.accepted_drafts.unwrap_or(0);
        self.times.queue = self.times.queue.max(event.timings.queue);
        self.times.prefill = self.times.prefill.max(event.timings.prefill);
        self.times.decode = self.times.decode.max(event.timings.decode);
    }

    pub(super) fn cached_tokens(&self) -> usize {
        self.cached.iter().sum()
    }

    /// llama-server's `timings`, and the time in the queue.
    pub(super) fn timings(&self) -> Value {
        let millis = |time: Duration| time.as_secs_f64() * 1e3;
        let ratio = |over: f64, under: f64| if under > 0.0 { over / under } else { 0.0 };
        let (prefill, decode) = (millis(self.times.prefill), millis(self.times.decode));
        let computed = self.prompt_tokens - self.cached_tokens();
        // A choice's first token comes out of its prompt's step, so it is no part of the speed.
        let decoded = self.tokens.saturating_sub(self.cached.len() * self.choices_per_prompt);
        json!({
            "queue_ms": millis(self.times.queue),
            "cache_n": self.cached_tokens(),
            "prompt_n": computed,
            "prompt_ms": prefill,
            "prompt_per_token_ms": ratio(prefill, computed as f64),
            "prompt_per_second": ratio(1e3 * computed as f64, prefill),
            "predicted_n": self.tokens,
            "predicted_ms": decode,
            "predicted_per_token_ms": ratio(decode, decoded as f64),
            "predicted_per_second": ratio(1e3 * decoded as f64, decode),
            "draft_n": self.drafts,
            "draft_n_accepted": self.accepted_drafts,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_speeds_leave_out_cached_tokens_and_the_first_one() {
        let mut tally = Tally::new(&Generation::new(vec![vec![7; 100]]));
        let [queue, prefill, decode] = [250, 500, 2000].map(Duration::from_millis);
        tally.add(&Event {
            tokens: vec![7; 5],
            cached_tokens: 80,
            timings: Timings { queue, prefill, decode },
            drafts: 7,
            accepted_drafts: Some(3),
            ..Event::default()
        });
        let expected = json!({
            "queue_ms": 250.0, "cache_n": 80,
            "prompt_n": 20, "prompt_ms": 500.0, "prompt_per_token_ms": 25.0, "prompt_per_second": 40.0,
            "predicted_n": 5, "predicted_ms": 2000.0, "predicted_per_token_ms": 500.0,
            "predicted_per_second": 2.0, "draft_n": 7, "draft_n_accepted": 3,
        });
        assert_eq!(tally.timings(), expected);
    }
}
