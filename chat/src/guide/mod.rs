//! Holds the model to a thinking budget, its content to a format, and its calls to their tools.
//!
//! The engine asks for a mask of the allowed tokens at every position, drafted ones too. A mask
//! depends only on the tokens before it, so drafting changes nothing.
//!
//! Each tool has a grammar of its own, which starts once a call has named it. So no tool's schema
//! affects another's, and their number does not add to the work for a token.

mod arguments;
mod calls;
mod compiler;
mod disjoint;
mod forms;
mod grammar;
mod masks;
mod reader;
mod relax;
mod schema;
#[cfg(test)]
mod schema_tests;
#[cfg(test)]
mod tests;
mod text_value;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use laguna_runtime::Constraint;
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use crate::host::Host;
use crate::parser::{CALL, Markup, THINK, THINK_END, is_name_byte};
use crate::vocabulary::Vocabulary;
pub(crate) use calls::Calls;
use calls::Spot;
pub(crate) use compiler::Compiler;
pub(crate) use grammar::Compiled;
pub use grammar::Format;
use grammar::reason;
use reader::Reader;

/// All requests wait for a mask. A usual one takes less than a millisecond.
const MASK_TIME_LIMIT: Duration = Duration::from_secs(1);
/// A call has at least three tokens, so the drafts of one step cannot reach back past more.
const KEPT_MATCHERS: usize = 8;

/// What a turn is held to.
#[derive(Default)]
pub(crate) struct Rules {
    /// Reasoning tokens after which the think block is closed for the model.
    pub(crate) thinking_budget: Option<usize>,
    /// For the content.
    pub(crate) format: Option<Arc<Compiled>>,
    pub(crate) calls: Option<Calls>,
    /// Set if there may be any text round `calls`: how the parser will read the turn.
    pub(crate) free_text: Option<Markup>,
}

/// Where in its turn the model is. It agrees with `parser`, which reads the same text later.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Only white space so far, so the model may still open a think block.
    Start,
    Reasoning {
        tokens: usize,
        /// How many bytes of the closing tag the text ends with.
        spelled: usize,
        /// The same for a call's opening tag; `None` once the block has one.
        call: Option<usize>,
    },
    /// In an answer with no free text: at its start, or after a call.
    Between {
        has_calls: bool,
    },
    Outside(Spot),
    /// The last matcher is at work, on the content or on a call's arguments.
    Inside {
        is_call: bool,
    },
}

/// Which tokens a choice may draw next.
#[derive(Clone)]
pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    host: Arc<dyn Host>,
    rules: Arc<Rules>,
    phase: Phase,
    /// The phase before each token, and whether the token started a matcher.
    history: Vec<(Phase, bool)>,
    matchers: VecDeque<Matcher>,
    reader: Option<Reader>,
    /// It fails the next token, whether or not the slow mask was for a draft.
    is_too_slow: bool,
    mask: SimpleVob,
}

impl Guide {
    pub(crate) fn new(
        vocabulary: Arc<Vocabulary>,
        host: Arc<dyn Host>,
        prompt_opens_think: bool,
        rules: Rules,
    ) -> Self {
        let phase = match (prompt_opens_think, rules.decides_the_end()) {
            (true, _) => Phase::Reasoning { tokens: 0, spelled: 0, call: Some(0) },
            (false, false) => Phase::Start,
            (false, true) => rules.answer(false),
        };
        Self {
            vocabulary,
            host,
            phase,
            history: Vec::new(),
            matchers: VecDeque::new(),
            reader: rules.free_text.as_ref().map(Reader::new),
            is_too_slow: false,
            mask: SimpleVob::new(),
            rules: Arc::new(rules),
        }
    }

    /// A grammar decides where the turn ends.
    pub(crate) fn has_grammar(&self) -> bool {
        self.rules.decides_the_end()
    }

    fn matcher(&mut self) -> &mut Matcher {
        self.matchers.back_mut().expect("a matcher was started")
    }

    /// The grammar that starts with a token of these `bytes`, and whether it is a call's.
    fn started_by(&self, bytes: &[u8]) -> Option<(&Compiled, bool)> {
        match (self.phase, bytes) {
            // No JSON starts like a tag.
            (Phase::Between { .. }, [b'<', ..]) => None,
            (Phase::Between { .. }, _) => Some((self.rules.format.as_ref()?, false)),
            (Phase::Outside(spot), &[first, ..]) if !is_name_byte(first) => {
                Some((self.rules.calls.as_ref()?.grammar_at(spot)?, true))
            }
            _ => None,
        }
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        let vocabulary = self.vocabulary.clone();
        let text = vocabulary.text(token);
        let started = self.started_by(text).map(|(grammar, is_call)| (grammar.start(), is_call));
        let phase = started.as_ref().map_or(self.phase, |&(_, is_call)| Phase::Inside { is_call });
        self.history.push((self.phase, started.is_some()));
        self.matchers.extend(started.map(|(matcher, _)| matcher));
        self.matchers.drain(..self.matchers.len().saturating_sub(KEPT_MATCHERS));
        self.reader.iter_mut().for_each(|reader| reader.push(text));
        self.phase = match phase {
            Phase::Start if text.trim_ascii().is_empty() => Phase::Start,
            Phase::Start if text == THINK.as_bytes() => {
                Phase::Reasoning { tokens: 1, spelled: 0, call: Some(0) }
            }
            Phase::Reasoning { tokens, spelled, call } => match spell(THINK_END, spelled, text) {
                Some(spelled) => {
                    let call = call.and_then(|spelled| spell(CALL, spelled, text));
                    Phase::Reasoning { tokens: tokens + 1, spelled, call }
                }
                None => self.rules.answer(false),
            },
            Phase::Start | Phase::Between { .. } => self.after_text(Spot::Text(0), text)?,
            Phase::Outside(spot) => self.after_text(spot, text)?,
            Phase::Inside { is_call } => {
                let matcher = self.matcher();
                matcher.consume_token(token).map_err(reason)?;
                let is_over = is_call && matcher.is_accepting().map_err(reason)?;
                if is_over { self.rules.answer(true) } else { phase }
            }
        };
        Ok(())
    }

    fn after_text(&mut self, spot: Spot, text: &[u8]) -> Result<Phase, String> {
        let Some(calls) = &self.rules.calls else { return Ok(Phase::Outside(spot)) };
        let spot = calls.after(spot, text).ok_or("a token runs on into a call")?;
        let mut opens_a_call =
            || self.reader.as_mut().is_none_or(|it| it.opens_a_call(calls.any_name()));
        Ok(Phase::Outside(match spot {
            Spot::Tag if opens_a_call() => calls.before_name(),
            Spot::Tag => Spot::Text(0),
            spot => spot,
        }))
    }
}

impl Rules {
    fn decides_the_end(&self) -> bool {
        self.free_text.is_none() && (self.format.is_some() || self.calls.is_some())
    }

    /// The phase after the reasoning, or after a call that was held to its grammar.
    fn answer(&self, has_calls: bool) -> Phase {
        match self.decides_the_end() {
            true => Phase::Between { has_calls },
            false => Phase::Outside(Spot::Text(0)),
        }
    }
}

impl Constraint for Guide {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        let started = self.host.now();
        let Some(mask) = self.next_mask()? else { return Ok(None) };
        // Only a grammar's masks can be slow through the request's own fault.
        self.is_too_slow |= matches!(self.phase, Phase::Between { .. } | Phase::Inside { .. })
            && self.host.now().saturating_sub(started) > MASK_TIME_LIMIT;
        self.mask = mask;
        Ok(Some(self.mask.as_slice()))
    }

    fn push(&mut self, token: u32) -> Result<(), String> {
        if self.is_too_slow {
            return Err(format!("one token took more than {MASK_TIME_LIMIT:?} to check"));
        }
        // The engine does not take back a draft that fails.
        self.advance(token).inspect_err(|_| self.pop(1))
    }

    fn pop(&mut self, count: usize) {
        self.reader.iter_mut().for_each(|reader| reader.pop(count));
        for (phase, has_started) in
            self.history.split_off(self.history.len() - count).into_iter().rev()
        {
            self.phase = phase;
            if has_started {
                self.matchers.pop_back();
            } else if matches!(phase, Phase::Inside { .. }) {
                // A matcher that fails keeps its error for the next call.
                self.matcher().rollback(1).ok();
                // Its last mask is kept under a position, which other tokens may now reach.
                self.matcher().invalidate_bias_cache();
            }
        }
    }

    fn boxed_clone(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

/// How much of `tag` is spelled after `text`, or `None` if all of it has been.
fn spell(tag: &str, spelled: usize, text: &[u8]) -> Option<usize> {
    let tag = tag.as_bytes();
    text.iter().try_fold(spelled, |spelled, &byte| {
        // A tag has its first byte only once.
        let spelled = if byte == tag[spelled] { spelled + 1 } else { usize::from(byte == tag[0]) };
        (spelled < tag.len()).then_some(spelled)
    })
}
