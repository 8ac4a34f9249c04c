//! Turns the engine's updates for one sequence into events.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use laguna_runtime::{Finish, Update};

use super::record::Record;
use super::scores::Scorer;
use super::{End, Event, Job};
use crate::metrics::Metrics;
use crate::model::Events;
use crate::parser::{Close, Halt, Parser, Piece};
use crate::text::{Detokenizer, Released, StopStrings, TextModel};
use crate::worker::Updates;

pub(crate) struct Choice {
    index: usize,
    /// Dropping it is how an end that only the text shows reaches the engine.
    updates: Updates,
    detokenizer: Detokenizer,
    end_tokens: Vec<u32>,
    /// Finds an end token that is spelled in pieces, which also counts in the reasoning.
    end_text: StopStrings,
    parser: Parser,
    /// Tokens to come before a stop in the text counts.
    owed_tokens: usize,
    /// The prompt's text and tokens, until the first event has repeated them.
    echo: Option<(String, Vec<u32>)>,
    /// The engine cannot run a prompt without drawing a token, which is then dropped.
    is_only_echo: bool,
    scorer: Option<Scorer>,
    record: Record,
}

impl Choice {
    pub(crate) fn new(
        index: usize,
        job: &Job,
        text: &TextModel,
        metrics: Arc<Metrics>,
        updates: Updates,
    ) -> Self {
        let end_text = text.end_text.filter(|_| !job.ignore_eos && !job.has_grammar());
        let prompt = index / job.choices_per_prompt;
        let scorer = (job.logprobs.as_ref())
            .map(|asked| Scorer::new(asked.vocabulary.clone(), job.skip_special_tokens));
        Self {
            index,
            updates,
            detokenizer: Detokenizer::new(text.tokenizer.clone(), job.skip_special_tokens),
            end_tokens: text.end_tokens.clone(),
            end_text: StopStrings::new(end_text.into_iter().map(str::to_owned).collect()),
            parser: Parser::new(&job.markup, job.stop_strings.clone()),
            owed_tokens: job.min_tokens,
            echo: job.echoes.get(prompt).map(|text| (text.clone(), job.prompts[prompt].clone())),
            is_only_echo: job.max_tokens == Some(0),
            scorer,
            record: Record::new(job, job.prompts[prompt].len(), metrics),
        }
    }

    pub(crate) fn follow(self) -> Events {
        let events = stream::unfold(Some(self), |choice| async move {
            let mut choice = choice?;
            let event = choice.updates.next().await.and_then(|update| choice.read_update(update));
            choice.record.add(event.as_ref().ok(), choice.parser.malformed_calls());
            let goes_on = matches!(event, Ok(Event { end: None, .. }));
            Some((event, goes_on.then_some(choice)))
        });
        events.boxed()
    }

    fn read_update(&mut self, update: Update) -> Result<Event, String> {
        if let Some(reason) = update.error {
            return Err(format!("The answer cannot be kept to its format: {reason}"));
        }
        let mut event = self.read(&update.tokens, update.finish)?;
        if let Some((text, tokens)) = self.echo.take() {
            let scorer = self.scorer.iter_mut().zip([update.prompt_logprobs]);
            event
                .scores
                .extend(scorer.flat_map(|(it, logprobs)| it.echo(&text, &tokens, logprobs)));
            event.pieces.splice(..0, (!text.is_empty()).then_some(Piece::Content(text)));
        }
        if let Some(scorer) = &mut self.scorer {
            let tokens = event.tokens.iter().zip(update.logprobs);
            event.scores.extend(tokens.map(|(&token, logprobs)| scorer.next(token, logprobs)));
        }
        event.accepted_drafts = (update.drafted > 0).then_some(update.accepted);
        event.cached_tokens = update.cached_tokens;
        event.has_calls = self.parser.calls() > 0;
        Ok(event)
    }

    /// Goes token by token, so that the result does not depend on how many a step delivers.
    fn read(&mut self, tokens: &[u32], finish: Option<Finish>) -> Result<Event, String> {
        let mut event = Event { choice: self.index, ..Event::default() };
        let (shown, stop_token) = match (finish, tokens) {
            _ if self.is_only_echo => (&[][..], None),
            (Some(Finish::Stop), [shown @ .., last]) => (shown, Some(*last)),
            _ => (tokens, None),
        };
        for &token in shown {
            self.accept(token, &mut event)?;
            if event.end.is_some() {
                return Ok(event);
            }
        }
        let end = match (finish, stop_token) {
            (None, _) => return Ok(event),
            (Some(Finish::NotFinite), _) => {
                let message = "The model produced a logit that is NaN or infinite.";
                tracing::error!("{message}");
                return Err(message.to_owned());
            }
            (_, Some(token)) if self.end_tokens.contains(&token) => End::Answered,
            (_, Some(token)) => End::StopToken(token),
            (_, None) => End::Length,
        };
        event.tokens.extend(stop_token);
        self.flush(end, &mut event)?;
        Ok(event)
    }

    fn accept(&mut self, token: u32, event: &mut Event) -> Result<(), String> {
        event.tokens.push(token);
        self.parser.may_stop = self.owed_tokens == 0;
        self.owed_tokens = self.owed_tokens.saturating_sub(1);
        let text = self.detokenizer.push(token)?;
        let released = match self.parser.may_stop {
            true => self.end_text.push(&text),
            false => Released { text, stop: None },
        };
        self.parser.push(&released.text, &mut event.pieces);
        if released.stop.is_some() || self.parser.halt().is_some() {
            self.close(End::Answered, event);
        } else if self.parser.is_reasoning() {
            event.reasoning_tokens += 1;
        }
        Ok(())
    }

    /// Ends the choice after the text that is still held on the way to the parser.
    fn flush(&mut self, end: End, event: &mut Event) -> Result<(), String> {
        let held = self.end_text.finish() + &self.detokenizer.finish()?;
        self.parser.push(&held, &mut event.pieces);
        self.close(end, event);
        Ok(())
    }

    fn close(&mut self, end: End, event: &mut Event) {
        let close = if end == End::Answered { Close::EndToken } else { Close::Cut };
        self.parser.finish(close, &mut event.pieces);
        event.end = Some(match self.parser.halt() {
            Some(Halt::StopString(stop)) => End::StopString(stop.clone()),
            _ => end,
        });
    }
}

#[cfg(test)]
mod tests {
    use laguna_runtime::Request;

    use super::*;
    use crate::test_data::golden;
    use crate::worker::Intake;

    fn encode(pieces: &[&str]) -> Vec<u32> {
        let tokenizer = TextModel::load(&golden()).unwrap().tokenizer;
        pieces.iter().flat_map(|text| tokenizer.encode(text, false).unwrap()).collect()
    }

    /// A choice of the golden model that also stops at "END", and has lost its engine.
    fn choice(min_tokens: usize) -> Choice {
        let stop_strings = ["END".to_owned()].into();
        let job = Job { stop_strings, min_tokens, ..Job::new(vec![vec![2]]) };
        let (_, updates) = Intake::abandoned().prepare(Request::new(vec![2], 1), 1);
        let text = TextModel::load(&golden()).unwrap();
        Choice::new(0, &job, &text, Arc::new(Metrics::new("model")), updates)
    }

    #[test]
    fn text_stops_nothing_before_min_tokens() {
        let event = choice(15).read(&encode(&["END</assi", "stant>aENDb"]), None).unwrap();
        assert_eq!(event.text(), "END</assistant>a");
    }

    fn read(pieces: &[&str], finish: Option<Finish>) -> (String, usize, Option<End>) {
        let event = choice(0).read(&encode(pieces), finish).unwrap();
        (event.text(), event.tokens.len(), event.end)
    }

    #[test]
    fn tokens_after_a_stop_string_are_dropped() {
        let end = Some(End::StopString("END".to_owned()));
        assert_eq!(read(&["aENDbc"], Some(Finish::Length)), ("a".to_owned(), 4, end));
    }

    #[test]
    fn an_end_token_is_counted_but_not_shown_and_releases_held_text() {
        let result = read(&["aEN", "</assistant>"], Some(Finish::Stop));
        assert_eq!(result, ("aEN".to_owned(), 4, Some(End::Answered)));
    }

    #[test]
    fn the_end_of_a_turn_may_be_spelled_in_pieces() {
        let result = read(&["a</assi", "stant>b"], None);
        assert_eq!(result, ("a".to_owned(), 13, Some(End::Answered)));
    }

    #[test]
    fn a_nan_is_an_error() {
        let error = choice(0).read(&encode(&["a"]), Some(Finish::NotFinite)).unwrap_err();
        assert!(error.contains("NaN"));
    }

    #[test]
    fn an_engine_that_is_gone_gives_one_error() {
        let events: Vec<_> = pollster::block_on(choice(0).follow().collect());
        assert!(matches!(&events[..], [Err(message)] if message.contains("engine stopped")));
    }
}
