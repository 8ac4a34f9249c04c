//! Turns the engine's updates for one sequence into events.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use laguna_runtime::{Finish, Request, Update};

use super::record::Record;
use super::steering::Steering;
use super::{End, Event, Job};
use crate::model::{Events, Model};
use crate::parser::{Close, Halt, Parser};
use crate::text::{Detokenizer, StopStrings};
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
    reasoning_tokens: usize,
    /// Present while tokens may have to be forced.
    steering: Option<Steering>,
    record: Record,
}

impl Choice {
    pub(crate) fn new(
        index: usize,
        model: &Model,
        job: &Job,
        stop_strings: Arc<[String]>,
        request: &Request,
        updates: Updates,
    ) -> Self {
        let end_text = model.text.end_text.filter(|_| !job.ignore_eos);
        Self {
            index,
            updates,
            detokenizer: Detokenizer::new(model.text.tokenizer.clone(), job.skip_special_tokens),
            end_tokens: model.text.end_tokens.clone(),
            end_text: StopStrings::new(end_text.into_iter().map(str::to_owned).collect()),
            parser: Parser::new(&job.markup, stop_strings),
            reasoning_tokens: 0,
            steering: Steering::new(model, job, request),
            record: Record::new(job, request.prompt.len(), model.metrics.clone()),
        }
    }

    pub(crate) fn follow(self) -> Events {
        let events = stream::unfold(Some(self), |choice| async move {
            let mut choice = choice?;
            let event = choice.updates.next().await.and_then(|update| choice.read_update(&update));
            choice.record.add(event.as_ref().ok(), choice.parser.malformed_calls());
            let goes_on = matches!(event, Ok(Event { end: None, .. }));
            Some((event, goes_on.then_some(choice)))
        });
        events.boxed()
    }

    fn read_update(&mut self, update: &Update) -> Result<Event, String> {
        let mut event = self.read(&update.tokens, update.finish)?;
        event.accepted_drafts = (update.drafted > 0).then_some(update.accepted);
        // A sequence that was submitted again finds its own first run in the cache.
        event.cached_tokens = *self.record.cached_tokens.get_or_insert(update.cached_tokens);
        event.has_calls = self.parser.calls() > 0;
        Ok(event)
    }

    /// Goes token by token, so that the result does not depend on how many a step delivers.
    fn read(&mut self, tokens: &[u32], finish: Option<Finish>) -> Result<Event, String> {
        let mut event = Event { choice: self.index, ..Event::default() };
        let (shown, stop_token) = match (finish, tokens) {
            (Some(Finish::Stop), [shown @ .., last]) => (shown, Some(*last)),
            _ => (tokens, None),
        };
        for &token in shown {
            if self.steer(false, &mut event)? {
                return Ok(event);
            }
            self.accept(token, &mut event)?;
            if event.end.is_some() {
                return Ok(event);
            }
        }
        let end = match (finish, stop_token) {
            (None, _) => None,
            (Some(Finish::NotFinite), _) => {
                let message = "The model produced a logit that is NaN or infinite.";
                tracing::error!("{message}");
                return Err(message.to_owned());
            }
            (_, Some(token)) if self.end_tokens.contains(&token) => Some(End::Answered),
            (_, Some(token)) => Some(End::StopToken(token)),
            (_, None) => Some(End::Length),
        };
        if !self.steer(end == Some(End::Answered), &mut event)?
            && let Some(end) = end
        {
            event.tokens.extend(stop_token);
            self.flush(end, &mut event)?;
        }
        Ok(event)
    }

    /// Writes the tokens that are due, if any. They replace whatever the engine has generated past
    /// this point, which is what a result of true says.
    fn steer(&mut self, wants_to_end: bool, event: &mut Event) -> Result<bool, String> {
        let reasoning = self.parser.is_reasoning().then_some(self.reasoning_tokens);
        let Some(steering) = self.steering.take_if(|it| it.is_due(reasoning, wants_to_end)) else {
            return Ok(false);
        };
        let forced = steering.tokens(reasoning.is_some())?;
        for &token in &forced {
            self.accept(token, event)?;
            if event.end.is_some() {
                return Ok(true);
            }
        }
        match steering.resume(&forced) {
            Some(updates) => self.updates = updates,
            None => self.flush(End::Length, event)?,
        }
        Ok(true)
    }

    fn accept(&mut self, token: u32, event: &mut Event) -> Result<(), String> {
        event.tokens.push(token);
        if let Some(steering) = &mut self.steering {
            steering.advance(token);
        }
        let released = self.end_text.push(&self.detokenizer.push(token)?);
        self.parser.push(&released.text, &mut event.pieces);
        if released.stop.is_some() || self.parser.halt().is_some() {
            self.close(End::Answered, event);
        } else if self.parser.is_reasoning() {
            self.reasoning_tokens += 1;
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
    use super::*;
    use crate::metrics::Metrics;
    use crate::parser::{Markup, Piece};
    use crate::test_data::golden;
    use crate::text::TextModel;
    use crate::worker::Intake;

    fn encode(pieces: &[&str]) -> Vec<u32> {
        let tokenizer = TextModel::load(&golden()).unwrap().tokenizer;
        pieces.iter().flat_map(|text| tokenizer.encode(text, false).unwrap()).collect()
    }

    /// A choice of the golden model that also stops at "END", and has lost its engine.
    fn choice(markup: &Markup) -> Choice {
        let TextModel { tokenizer, end_tokens, end_text, .. } = TextModel::load(&golden()).unwrap();
        Choice {
            index: 0,
            updates: Intake::abandoned().prepare(Request::new(vec![2], 1), 1).1,
            detokenizer: Detokenizer::new(tokenizer, false),
            end_tokens,
            end_text: StopStrings::new([end_text.unwrap().to_owned()].into()),
            parser: Parser::new(markup, ["END".to_owned()].into()),
            reasoning_tokens: 0,
            steering: None,
            record: Record::new(&Job::new(Vec::new()), 1, Arc::new(Metrics::new("model"))),
        }
    }

    fn choice_and_tokens(pieces: &[&str]) -> (Choice, Vec<u32>) {
        (choice(&Markup::default()), encode(pieces))
    }

    #[test]
    fn a_forced_call_replaces_what_follows_the_reasoning() {
        let cases = [("</think>prose", None), ("</assistant>", Some(Finish::Stop))];
        for (rest, finish) in cases {
            let mut choice =
                choice(&Markup { prompt_opens_think: Some(true), ..Markup::default() });
            choice.steering = Some(Steering {
                thinking_budget: None,
                forced_call: Some("<tool_call>".to_owned()),
                request: Request::new(vec![2], 10),
                tokenizer: TextModel::load(&golden()).unwrap().tokenizer,
                intake: Intake::abandoned(),
                max_unread_steps: 1,
            });
            let event = choice.read(&encode(&["Hm", rest]), finish).unwrap();
            assert_eq!(event.tokens, encode(&["Hm</think><tool_call>"]));
            assert_eq!((&event.pieces[0], event.end), (&Piece::Reasoning("Hm".into()), None));
        }
    }

    fn read(pieces: &[&str], finish: Option<Finish>) -> (String, usize, Option<End>) {
        let (mut choice, tokens) = choice_and_tokens(pieces);
        let event = choice.read(&tokens, finish).unwrap();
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
        let (mut choice, tokens) = choice_and_tokens(&["a"]);
        assert!(choice.read(&tokens, Some(Finish::NotFinite)).unwrap_err().contains("NaN"));
    }

    #[test]
    fn an_engine_that_is_gone_gives_one_error() {
        let events: Vec<_> = pollster::block_on(choice(&Markup::default()).follow().collect());
        assert!(matches!(&events[..], [Err(message)] if message.contains("engine stopped")));
    }
}
