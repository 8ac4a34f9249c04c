//! What the metrics and the log learn about one choice. None of its text is in either.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Event, Job};
use crate::metrics::Metrics;

/// Writes its line when it is dropped, so that a cancelled choice has one too.
pub(super) struct Record {
    id: Option<String>,
    metrics: Arc<Metrics>,
    started: Instant,
    prompt_tokens: usize,
    cached_tokens: usize,
    turns_without_reasoning: usize,
    answer_ends: Vec<usize>,
    /// From the start to the first event, and to the latest.
    times: Option<(Duration, Duration)>,
    tokens: usize,
    draft_rounds: usize,
    accepted_drafts: usize,
    malformed_calls: usize,
    outcome: &'static str,
}

impl Record {
    pub(super) fn new(job: &Job, prompt_tokens: usize, metrics: Arc<Metrics>) -> Self {
        Self {
            id: job.id.clone(),
            metrics,
            started: Instant::now(),
            prompt_tokens,
            cached_tokens: 0,
            turns_without_reasoning: job.turns_without_reasoning,
            answer_ends: job.answer_ends.clone(),
            times: None,
            tokens: 0,
            draft_rounds: 0,
            accepted_drafts: 0,
            malformed_calls: 0,
            outcome: "cancelled",
        }
    }

    /// `event` is `None` for a failure. `malformed_calls` counts from the start of the choice.
    pub(super) fn add(&mut self, event: Option<&Event>, malformed_calls: usize) {
        let Some(event) = event else {
            self.outcome = "failed";
            return;
        };
        let now = self.started.elapsed();
        match self.times {
            None => self.metrics.record_first_token(now),
            Some((_, latest)) => self.metrics.record_gap(now - latest),
        }
        let first = self.times.map_or(now, |(first, _)| first);
        self.times = Some((first, now));
        self.cached_tokens = event.cached_tokens;
        self.tokens += event.tokens.len();
        self.draft_rounds += usize::from(event.accepted_drafts.is_some());
        self.accepted_drafts += event.accepted_drafts.unwrap_or(0);
        self.metrics.record_malformed_calls(malformed_calls - self.malformed_calls);
        self.malformed_calls = malformed_calls;
        if let Some(end) = &event.end {
            self.outcome = end.finish_reason(event.has_calls);
            let reason = end.finish_reason(false);
            self.metrics.record_success(reason, self.prompt_tokens, self.tokens, first, now);
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, line: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prompt, cached) = (self.prompt_tokens, self.cached_tokens);
        write!(line, "{}; prompt {prompt} tokens, the first {cached} cached", self.outcome)?;
        if let answers @ 1.. = self.answer_ends.len() {
            let within = self.answer_ends.partition_point(|&end| end < cached);
            write!(line, ", leaving the cache after {within} of {answers} earlier answers")?;
        }
        write!(line, "; generated {}", self.tokens)?;
        if let Some((first, latest)) = self.times {
            write!(line, "; first token in {:.2} s", first.as_secs_f64())?;
            if latest > first {
                let speed = self.tokens.saturating_sub(1) as f64 / (latest - first).as_secs_f64();
                write!(line, ", then {speed:.1} tok/s")?;
            }
        }
        if self.draft_rounds > 0 {
            let length = 1.0 + self.accepted_drafts as f64 / self.draft_rounds as f64;
            write!(line, "; acceptance length {length:.2}")?;
        }
        for (count, what) in [
            (self.turns_without_reasoning, "earlier turns without their reasoning"),
            (self.malformed_calls, "malformed tool calls"),
        ] {
            if count > 0 {
                write!(line, "; {what}: {count}")?;
            }
        }
        Ok(())
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            tracing::info!("{id}: {self}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_has_the_figures() {
        let job = Job {
            turns_without_reasoning: 2,
            answer_ends: vec![30, 64, 90],
            ..Job::new(Vec::new())
        };
        let mut record = Record::new(&job, 100, Arc::new(Metrics::new("model")));
        let event = Event { tokens: vec![7; 5], accepted_drafts: Some(4), ..Event::default() };
        record.add(Some(&event), 1);
        record.cached_tokens = 64;
        record.times = Some((Duration::from_millis(500), Duration::from_millis(2500)));
        assert_eq!(
            record.to_string(),
            "cancelled; prompt 100 tokens, the first 64 cached, leaving the cache after 1 of 3 \
             earlier answers; generated 5; first token in 0.50 s, then 2.0 tok/s; acceptance \
             length 5.00; earlier turns without their reasoning: 2; malformed tool calls: 1"
        );
    }
}
