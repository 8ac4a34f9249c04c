//! Turns the engine's updates for one sequence into events.

use futures_util::{FutureExt, StreamExt};
use laguna_runtime::{Finish, Update};

use super::event::{End, Event, Failure, Timings};
use super::request::Generation;
use super::scores::Scorer;
use super::submission::Inbox;
use crate::parser::{Close, Halt, Parser, Piece};
use crate::text::{Detokenizer, Released, StopStrings, TextModel};

/// One answer, as it is generated. The work on its text is done by whoever reads it, on any thread.
/// Dropping it cancels the answer.
pub struct Choice {
    index: usize,
    /// Until the last event. Dropping it is how an end that only the text shows reaches the engine.
    updates: Option<Inbox>,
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
}

impl Choice {
    /// `stop_strings` are the generation's.
    pub(crate) fn new(
        index: usize,
        generation: &Generation,
        stop_strings: StopStrings,
        text: &TextModel,
        updates: Inbox,
    ) -> Self {
        let end_text =
            text.end_text.filter(|_| !generation.ignore_eos && !generation.has_grammar());
        let prompt = index / generation.choices_per_prompt;
        let scorer = (generation.logprobs.as_ref())
            .map(|asked| Scorer::new(asked.vocabulary.clone(), generation.skip_special_tokens));
        Self {
            index,
            updates: Some(updates),
            detokenizer: Detokenizer::new(text.tokenizer.clone(), generation.skip_special_tokens),
            end_tokens: text.end_tokens.clone(),
            end_text: StopStrings::new(end_text.as_slice()),
            parser: Parser::new(&generation.markup, stop_strings),
            owed_tokens: generation.min_tokens,
            echo: generation
                .echoes
                .get(prompt)
                .map(|text| (text.clone(), generation.prompts[prompt].clone())),
            is_only_echo: generation.max_tokens == Some(0),
            scorer,
        }
    }

    /// Waits for the next event, which needs somebody to poll the session. The last one has an
    /// `end`, or is a failure; then come `None`s. It may be cancelled without loss.
    pub async fn event(&mut self) -> Option<Result<Event, Failure>> {
        let stopped = || Err("The engine stopped before the answer was complete.".to_owned());
        let update = self.updates.as_mut()?.next().await.unwrap_or_else(stopped);
        // What the session sends is about the engine; what is found in an update, about the request.
        let event = update.map_err(Failure::passing).and_then(|(update, timings)| {
            self.read_update(update, timings).map_err(Failure::recurring)
        });
        if !matches!(event, Ok(Event { end: None, .. })) {
            self.updates = None;
        }
        Some(event)
    }

    /// The next event, if the session has already brought it.
    pub fn ready(&mut self) -> Option<Result<Event, Failure>> {
        self.event().now_or_never().flatten()
    }

    /// Whether its last event has been read.
    pub fn has_ended(&self) -> bool {
        self.updates.is_none()
    }

    fn read_update(&mut self, update: Update, timings: Timings) -> Result<Event, String> {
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
        (event.timings, event.drafts) = (timings, update.drafted);
        event.accepted_drafts = (update.drafted > 0).then_some(update.accepted);
        (event.cached_tokens, event.restored) = (update.cached_tokens, update.restored);
        event.has_calls = self.parser.calls() > 0;
        event.malformed_calls = self.parser.malformed_calls();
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
                let message = "The model produced a logit that is NaN or infinite. If a key or a value was too \
                               large for the cache, --kv-cache-dtype f32 holds it.";
                tracing::error!("{message}");
                return Err(message.to_owned());
            }
            (_, Some(token)) if self.end_tokens.contains(&token) => End::Answered,
            (_, Some(token)) => End::StopToken(token),
            (_, None) => End::Length,
        };
        event.tokens.extend(stop_token);
        self.flush(end, &mut event);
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
    fn flush(&mut self, end: End, event: &mut Event) {
        let held = self.end_text.finish() + &self.detokenizer.finish();
        self.parser.push(&held, &mut event.pieces);
        self.close(end, event);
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
    use crate::test_data::golden;

    fn encode(pieces: &[&str]) -> Vec<u32> {
        let tokenizer = TextModel::load(&golden()).unwrap().tokenizer;
        pieces.iter().flat_map(|text| tokenizer.encode(text, false).unwrap()).collect()
    }

    /// A choice of the golden model that also stops at "END", and has lost its engine.
    fn choice(min_tokens: usize) -> Choice {
        let generation = Generation { min_tokens, ..Generation::new(vec![vec![2]]) };
        let (_, updates) = futures_channel::mpsc::unbounded();
        let text = TextModel::load(&golden()).unwrap();
        Choice::new(0, &generation, StopStrings::new(&["END"]), &text, updates)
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
        let mut choice = choice(0);
        let events: Vec<_> = std::iter::from_fn(|| choice.ready()).collect();
        assert!(
            matches!(&events[..], [Err(Failure { message, would_recur: false })] if message.contains("engine stopped"))
        );
    }
}
