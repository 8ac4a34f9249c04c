//! The tokens that may come next, in each phase of a turn.

use llguidance::toktrie::{SimpleVob, TokenizerEnv};

use super::calls::Spot;
use super::grammar::{Compiled, reason};
use super::{Guide, Phase};
use crate::parser::{CALL, THINK_END};

impl Guide {
    fn token_of(&self, tag: &str) -> Result<u32, String> {
        let token = self.vocabulary.tok_trie().token_id(tag.as_bytes());
        token.ok_or_else(|| format!("the tokenizer has no token for {tag}"))
    }

    fn tokens_where(&self, is_allowed: impl Fn(u32) -> bool) -> SimpleVob {
        let trie = self.vocabulary.tok_trie();
        let mut mask = trie.alloc_token_set();
        (0..trie.vocab_size() as u32)
            .filter(|&it| is_allowed(it))
            .for_each(|it| mask.allow_token(it));
        mask
    }

    /// All but the tokens that finish `tag` and go on after it; `None` if there are none.
    fn without_overruns(&self, tag: &str, spelled: usize) -> Option<SimpleVob> {
        let rest = &tag.as_bytes()[spelled..];
        let fits =
            |token| self.vocabulary.text(token).strip_prefix(rest).is_none_or(<[u8]>::is_empty);
        self.vocabulary.tok_trie().has_extensions(rest).then(|| self.tokens_where(fits))
    }

    /// `None` allows every token.
    pub(super) fn next_mask(&mut self) -> Result<Option<SimpleVob>, String> {
        let (trie, rules) = (self.vocabulary.tok_trie(), &*self.rules);
        let first_mask = |grammar: &Compiled| grammar.start().compute_mask_or_eos().map_err(reason);
        Ok(Some(match (self.phase, &rules.calls) {
            (Phase::Reasoning { tokens, .. }, _)
                if rules.thinking_budget.is_some_and(|budget| tokens >= budget) =>
            {
                trie.singleton_token_set(self.token_of(THINK_END)?)
            }
            (Phase::Inside { .. }, _) => self.matcher().compute_mask_or_eos().map_err(reason)?,
            (Phase::Start, _) | (Phase::Outside(_), None) => return Ok(None),
            (_, None) if rules.format.is_none() => return Ok(None),
            (Phase::Reasoning { spelled, call, .. }, _) => {
                let mask = self.without_overruns(THINK_END, spelled);
                // A call in the block is only a thought, so the turn cannot end on it.
                if !rules.decides_the_end() && call.is_some() {
                    return Ok(mask);
                }
                let mut mask = mask.unwrap_or_else(|| SimpleVob::alloc_ones(trie.vocab_size()));
                trie.eos_tokens().iter().for_each(|&token| mask.disallow_token(token));
                mask
            }
            (Phase::Between { has_calls }, calls) => {
                let mut mask = match (has_calls, &rules.format) {
                    (true, _) => trie.eos_token_set(),
                    (false, Some(format)) => first_mask(format)?,
                    (false, None) => trie.alloc_token_set(),
                };
                if calls.is_some() {
                    mask.allow_token(self.token_of(CALL)?);
                }
                mask
            }
            (Phase::Outside(Spot::Text(spelled)), _) => {
                return Ok(self.without_overruns(CALL, spelled));
            }
            (Phase::Outside(spot), Some(calls)) => {
                let firsts: Vec<_> = (0..=u8::MAX).map(|byte| calls.after(spot, &[byte])).collect();
                // A special token's bytes start with one that is in no name.
                let mut mask = self.tokens_where(|token| {
                    let bytes = trie.token(token).split_first();
                    bytes
                        .and_then(|(&it, rest)| calls.after(firsts[usize::from(it)]?, rest))
                        .is_some()
                });
                if let Some(grammar) = calls.grammar_at(spot) {
                    mask.or(&first_mask(grammar)?);
                }
                mask
            }
        }))
    }
}
