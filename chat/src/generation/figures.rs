//! A choice's events, added up.

use std::time::Duration;

use laguna_runtime::Restored;

use super::event::Event;

/// How long a choice is so far, and how fast it came.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    pub tokens: usize,
    /// Tokens of the prompt that were found in the cache.
    pub cached_tokens: usize,
    pub restored: Restored,
    /// From the start to the first event, and to the latest.
    pub times: Option<(Duration, Duration)>,
    /// Steps that verified drafts.
    pub draft_rounds: usize,
    pub accepted_drafts: usize,
    pub malformed_calls: usize,
}

impl Figures {
    pub fn add(&mut self, event: &Event) {
        self.tokens += event.tokens.len();
        (self.cached_tokens, self.restored) = (event.cached_tokens, event.restored);
        let now = event.timings.total();
        self.times = Some((self.times.map_or(now, |(first, _)| first), now));
        self.draft_rounds += usize::from(event.accepted_drafts.is_some());
        self.accepted_drafts += event.accepted_drafts.unwrap_or(0);
        self.malformed_calls = event.malformed_calls;
    }

    /// The tokens that a step with drafts gave on average, if there was one.
    pub fn acceptance_length(&self) -> Option<f64> {
        (self.draft_rounds > 0)
            .then(|| 1.0 + self.accepted_drafts as f64 / self.draft_rounds as f64)
    }
}
