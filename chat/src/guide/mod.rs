//! Holds the model to a thinking budget, and its answer to a grammar.
//!
//! The engine asks for a mask of the allowed tokens at every position, drafted ones too. A mask
//! depends only on the tokens before it, so drafting changes nothing.

mod compiler;
mod grammar;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use laguna_runtime::Constraint;
use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokenizerEnv};

use crate::host::{Grammar, Host};
use crate::parser::{THINK, THINK_END};
use crate::vocabulary::Vocabulary;
pub(crate) use compiler::Compiler;
pub(crate) use grammar::Calls;
pub use grammar::Format;

/// All requests wait for a mask. A usual one takes less than a millisecond.
const MASK_TIME_LIMIT: Duration = Duration::from_secs(1);

/// Where in its turn the model is. It agrees with `parser`, which reads the same text later.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Only white space so far, so the model may still open a think block.
    Start,
    Reasoning {
        tokens: usize,
        /// How many bytes of the closing tag the text ends with.
        spelled: usize,
    },
    Answer,
}

/// Which tokens a choice may draw next.
#[derive(Clone)]
pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    host: Arc<dyn Host>,
    /// Reasoning tokens after which the think block is closed for the model.
    thinking_budget: Option<usize>,
    /// For what follows the reasoning.
    grammar: Option<Matcher>,
    phase: Phase,
    /// The phase before each token.
    history: Vec<Phase>,
    mask: SimpleVob,
}

impl Guide {
    pub(crate) fn new(
        vocabulary: Arc<Vocabulary>,
        host: Arc<dyn Host>,
        prompt_opens_think: bool,
        thinking_budget: Option<usize>,
        grammar: Option<Grammar>,
    ) -> Self {
        let grammar = grammar.map(|Grammar(matcher)| matcher);
        let phase = match (prompt_opens_think, &grammar) {
            (true, _) => Phase::Reasoning { tokens: 0, spelled: 0 },
            (false, None) => Phase::Start,
            (false, Some(_)) => Phase::Answer,
        };
        let (history, mask) = (Vec::new(), SimpleVob::new());
        Self { vocabulary, host, thinking_budget, grammar, phase, history, mask }
    }

    /// A grammar decides where the turn ends.
    pub(crate) fn has_grammar(&self) -> bool {
        self.grammar.is_some()
    }

    fn closing_token(&self) -> Result<SimpleVob, String> {
        let trie = self.vocabulary.tok_trie();
        let token = trie.token_id(THINK_END.as_bytes());
        Ok(trie.singleton_token_set(token.ok_or("the tokenizer has no token for </think>")?))
    }

    /// All but the tokens that would get round the grammar: the end of the turn, and those that
    /// finish the closing tag and go on after it.
    fn thoughts(&self, spelled: usize) -> SimpleVob {
        let trie = self.vocabulary.tok_trie();
        let mut mask = SimpleVob::alloc_ones(trie.vocab_size());
        trie.eos_tokens().iter().for_each(|&token| mask.disallow_token(token));
        let rest = &THINK_END.as_bytes()[spelled..];
        if trie.has_extensions(rest) {
            let overruns = |&token: &u32| {
                trie.token(token).strip_prefix(rest).is_some_and(|after| !after.is_empty())
            };
            (0..trie.vocab_size() as u32).filter(overruns).for_each(|it| mask.disallow_token(it));
        }
        mask
    }
}

impl Constraint for Guide {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        self.mask = match (self.phase, &mut self.grammar) {
            (Phase::Reasoning { tokens, .. }, _)
                if self.thinking_budget.is_some_and(|budget| tokens >= budget) =>
            {
                self.closing_token()?
            }
            (_, None) => return Ok(None),
            (Phase::Reasoning { spelled, .. }, Some(_)) => self.thoughts(spelled),
            (_, Some(grammar)) => {
                let started = self.host.now();
                let mask = grammar.compute_mask_or_eos().map_err(compiler::reason)?;
                if self.host.now().saturating_sub(started) > MASK_TIME_LIMIT {
                    // A matcher in error fails the next call, whether or not this was for a draft.
                    let reason = format!("one token took more than {MASK_TIME_LIMIT:?} to check");
                    *grammar = Matcher::new(Err(std::io::Error::other(reason).into()));
                }
                mask
            }
        };
        Ok(Some(self.mask.as_slice()))
    }

    fn push(&mut self, token: u32) -> Result<(), String> {
        let text = self.vocabulary.text(token);
        let next = match (self.phase, &mut self.grammar) {
            (Phase::Start, _) if text.trim_ascii().is_empty() => Phase::Start,
            (Phase::Start, _) if text == THINK.as_bytes() => {
                Phase::Reasoning { tokens: 1, spelled: 0 }
            }
            (Phase::Reasoning { tokens, spelled }, _) => match spell(spelled, text) {
                Some(spelled) => Phase::Reasoning { tokens: tokens + 1, spelled },
                None => Phase::Answer,
            },
            (_, Some(grammar)) => {
                grammar.consume_token(token).map_err(compiler::reason)?;
                Phase::Answer
            }
            (_, None) => Phase::Answer,
        };
        self.history.push(std::mem::replace(&mut self.phase, next));
        Ok(())
    }

    fn pop(&mut self, count: usize) {
        let undone = self.history.split_off(self.history.len() - count);
        self.phase = undone.first().copied().unwrap_or(self.phase);
        if let Some(grammar) = &mut self.grammar {
            // A matcher that fails keeps its error for the next call.
            grammar.rollback(undone.iter().filter(|&&phase| phase == Phase::Answer).count()).ok();
            // Its last mask is kept under a position, which other tokens may now reach.
            grammar.invalidate_bias_cache();
        }
    }

    fn boxed_clone(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

/// How much of the closing tag is spelled after `text`, or `None` if all of it has been.
fn spell(spelled: usize, text: &[u8]) -> Option<usize> {
    let tag = THINK_END.as_bytes();
    text.iter().try_fold(spelled, |spelled, &byte| {
        // The tag has its first byte only once.
        let spelled = if byte == tag[spelled] { spelled + 1 } else { usize::from(byte == tag[0]) };
        (spelled < tag.len()).then_some(spelled)
    })
}
