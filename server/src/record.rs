//! What the metrics and the log learn about one choice. None of its text is in either.

use std::fmt;
use std::sync::Arc;

use laguna_chat::{Event, Figures, Generation};
use laguna_runtime::trace;

use crate::metrics::Metrics;

tokio::task_local! {
    /// The `x-request-id` of the request that is being read, already bounded and escaped.
    pub(crate) static REQUEST_ID: Option<String>;
}

/// Writes its line when it is dropped, so that a cancelled choice has one too.
pub(crate) struct Record {
    id: Option<String>,
    request_id: Option<String>,
    metrics: Arc<Metrics>,
    prompt_tokens: usize,
    turns_without_reasoning: usize,
    answer_ends: Vec<usize>,
    figures: Figures,
    outcome: &'static str,
}

impl Record {
    pub(crate) fn new(generation: &Generation, choice: usize, metrics: Arc<Metrics>) -> Self {
        Self {
            id: generation.id.clone(),
            request_id: REQUEST_ID.try_with(Clone::clone).ok().flatten(),
            metrics,
            prompt_tokens: generation.prompts[choice / generation.choices_per_prompt].len(),
            turns_without_reasoning: generation.turns_without_reasoning,
            answer_ends: generation.answer_ends.clone(),
            figures: Figures::default(),
            outcome: "cancelled",
        }
    }

    /// `event` is `None` for a failure.
    pub(crate) fn add(&mut self, event: Option<&Event>) {
        let Some(event) = event else {
            self.outcome = "failed";
            return;
        };
        let (before, now) = (self.figures, event.timings.total());
        self.figures.add(event);
        match before.times {
            None => self.metrics.record_first_token(now),
            Some((_, latest)) => self.metrics.record_gap(now - latest),
        }
        self.metrics.record_malformed_calls(event.malformed_calls - before.malformed_calls);
        if let Some(end) = &event.end {
            self.outcome = end.finish_reason(event.has_calls);
            let (reason, tokens) = (end.finish_reason(false), self.figures.tokens);
            let first = before.times.map_or(now, |(first, _)| first);
            self.metrics.record_success(reason, self.prompt_tokens, tokens, first, now);
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, line: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Figures { tokens, cached_tokens: cached, times, malformed_calls, .. } = self.figures;
        let prompt = self.prompt_tokens;
        write!(line, "{}; prompt {prompt} tokens, the first {cached} cached", self.outcome)?;
        if let Some(restored) = trace::Restored::of(self.figures.restored) {
            write!(line, "{restored}")?;
        }
        if let answers @ 1.. = self.answer_ends.len() {
            let within = self.answer_ends.partition_point(|&end| end < cached);
            write!(line, ", leaving the cache after {within} of {answers} earlier answers")?;
        }
        write!(line, "; generated {tokens}")?;
        if let Some((first, latest)) = times {
            write!(line, "; first token in {:.2} s", first.as_secs_f64())?;
            if latest > first {
                let speed = tokens.saturating_sub(1) as f64 / (latest - first).as_secs_f64();
                write!(line, ", then {speed:.1} tok/s")?;
            }
        }
        if let Some(length) = self.figures.acceptance_length() {
            write!(line, "; acceptance length {length:.2}")?;
        }
        for (count, what) in [
            (self.turns_without_reasoning, "earlier turns without their reasoning"),
            (malformed_calls, "malformed tool calls"),
        ] {
            if count > 0 {
                write!(line, "; {what}: {count}")?;
            }
        }
        if let Some(id) = &self.request_id {
            write!(line, "; x-request-id \"{id}\"")?;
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
    use std::time::Duration;

    use laguna_chat::Timings;

    use super::*;

    #[test]
    fn the_line_has_the_figures() {
        let generation = Generation {
            turns_without_reasoning: 2,
            answer_ends: vec![30, 64, 90],
            ..Generation::new(vec![vec![7; 100]])
        };
        let mut record = Record::new(&generation, 0, Arc::new(Metrics::new("model")));
        let at = |millis| Event {
            timings: Timings { decode: Duration::from_millis(millis), ..Timings::default() },
            cached_tokens: 64,
            ..Event::default()
        };
        record.add(Some(&at(500)));
        let (tokens, accepted_drafts) = (vec![7; 5], Some(4));
        record.add(Some(&Event { tokens, accepted_drafts, malformed_calls: 1, ..at(2500) }));
        assert_eq!(
            record.to_string(),
            "cancelled; prompt 100 tokens, the first 64 cached, leaving the cache after 1 of 3 \
             earlier answers; generated 5; first token in 0.50 s, then 2.0 tok/s; acceptance \
             length 5.00; earlier turns without their reasoning: 2; malformed tool calls: 1"
        );
    }
}
