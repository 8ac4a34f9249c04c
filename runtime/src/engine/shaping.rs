//! What a request does to the model's logits before a token is drawn: biases, penalties and masks.
//!
//! A row of a verify is shaped as if the drafts before it had been generated, by the same
//! arithmetic, so drafting changes no token here either.

use std::collections::BTreeMap;

use laguna_compiler::step::Edit;

use super::{Constraint, Penalties, PerRow, Request};
use crate::trace::Reason;

/// For the rows of one segment that draw a token.
#[derive(Default)]
pub(super) struct Shaping {
    pub repetition: f32,
    /// For all rows.
    pub edits: Vec<Edit>,
    /// For the first rows; any others have nothing of their own.
    pub rows: Vec<RowShaping>,
}

#[derive(Default)]
pub(super) struct RowShaping {
    pub mask: Option<Vec<u32>>,
    pub edits: Vec<Edit>,
}

/// What is known of a token that has an edit.
#[derive(Clone, Copy, Default)]
struct Tally {
    bias: f32,
    in_prompt: bool,
    generated: u32,
}

/// The state behind one request's [`Shaping`].
pub(super) struct Shaper {
    /// Sorted.
    stop_tokens: Vec<u32>,
    penalties: Penalties,
    tallies: BTreeMap<u32, Tally>,
    constraint: Option<Box<dyn Constraint>>,
    /// Drafts that the constraint holds during a step.
    pushed_drafts: usize,
    /// Tokens still to generate before one of `stop_tokens` may come.
    owed_tokens: usize,
    vocab_size: usize,
}

impl Shaper {
    /// Takes what it needs out of `request`.
    pub(super) fn new(request: &mut Request, vocab_size: usize) -> Self {
        let mut tallies: BTreeMap<u32, Tally> = BTreeMap::new();
        for &(token, bias) in &request.logit_bias {
            tallies.entry(token).or_default().bias = bias;
        }
        if request.penalties.repetition != 1.0 {
            for &token in &request.prompt {
                tallies.entry(token).or_default().in_prompt = true;
            }
        }
        let mut stop_tokens = std::mem::take(&mut request.stop_tokens);
        stop_tokens.retain(|&token| (token as usize) < vocab_size);
        stop_tokens.sort_unstable();
        Self {
            owed_tokens: if stop_tokens.is_empty() { 0 } else { request.min_tokens },
            stop_tokens,
            penalties: request.penalties,
            tallies,
            constraint: request.constraint.take(),
            pushed_drafts: 0,
            vocab_size,
        }
    }

    pub(super) fn stops_at(&self, token: u32) -> bool {
        self.stop_tokens.binary_search(&token).is_ok()
    }

    /// The length of [`Shaping::edits`].
    pub(super) fn edit_count(&self) -> usize {
        self.tallies.len()
    }

    /// The shaping of the next token.
    pub(super) fn next(&mut self) -> Result<Shaping, String> {
        let mut rows = Vec::new();
        if self.rows_differ() {
            rows.push(RowShaping { mask: self.mask(0)?, edits: Vec::new() });
        }
        Ok(Shaping {
            repetition: self.penalties.repetition,
            edits: self.tallies.iter().map(|(&token, &tally)| self.edit(token, tally)).collect(),
            rows,
        })
    }

    /// Adds a row to `shaping` for each draft, and drops the drafts from the first that the
    /// target could not draw.
    /// Gives the reason if it cuts any.
    pub(super) fn follow(
        &mut self,
        shaping: &mut Shaping,
        drafts: &mut PerRow<u32>,
    ) -> Option<Reason> {
        if !self.rows_differ() {
            return None;
        }
        let (mut tallies, mut reason) = (BTreeMap::new(), Reason::Forbidden);
        for (index, &draft) in drafts.iter().enumerate() {
            if shaping.rows[index].mask.as_ref().is_some_and(|mask| !allows(mask, draft)) {
                break;
            }
            let is_end = self.stops_at(draft);
            if let Some(constraint) = &mut self.constraint {
                // The target can draw the end without a draft. A failure here shows again if the
                // draft turns out right.
                if is_end || constraint.push(draft).is_err() {
                    reason = if is_end { Reason::End } else { reason };
                    break;
                }
                self.pushed_drafts += 1;
            }
            let Ok(mask) = self.mask(index + 1) else { break };
            if self.penalties != Penalties::NONE {
                let known = || self.tallies.get(&draft).copied().unwrap_or_default();
                tallies.entry(draft).or_insert_with(known).generated += 1;
            }
            let edits = tallies.iter().map(|(&token, &tally)| self.edit(token, tally)).collect();
            shaping.rows.push(RowShaping { mask, edits });
        }
        let is_cut = drafts.len() >= shaping.rows.len();
        drafts.truncate(shaping.rows.len() - 1);
        is_cut.then_some(reason)
    }

    /// Ends a step that generated `tokens`, all but the last of them drafts.
    pub(super) fn advance(&mut self, tokens: &[u32]) -> Result<(), String> {
        self.owed_tokens = self.owed_tokens.saturating_sub(tokens.len());
        if self.penalties != Penalties::NONE {
            tokens.iter().for_each(|&token| self.tallies.entry(token).or_default().generated += 1);
        }
        let (Some(constraint), Some((&last, accepted))) =
            (&mut self.constraint, tokens.split_last())
        else {
            return Ok(());
        };
        let refused = std::mem::take(&mut self.pushed_drafts) - accepted.len();
        if refused > 0 {
            constraint.pop(refused);
        }
        constraint.push(last)
    }

    /// Whether a row can have anything of its own. For most requests none does.
    fn rows_differ(&self) -> bool {
        self.constraint.is_some() || self.owed_tokens > 0 || self.penalties != Penalties::NONE
    }

    fn edit(&self, token: u32, Tally { bias, in_prompt, generated }: Tally) -> Edit {
        let Penalties { presence, frequency, .. } = self.penalties;
        let penalty = if generated > 0 { presence + frequency * generated as f32 } else { 0.0 };
        Edit::new(token, in_prompt || generated > 0, bias - penalty)
    }

    /// The tokens that may come after so many drafts, or `None` for all.
    fn mask(&mut self, drafts: usize) -> Result<Option<Vec<u32>>, String> {
        let (words, may_stop) = (self.vocab_size.div_ceil(32), drafts >= self.owed_tokens);
        let allowed = self.constraint.as_mut().map(|constraint| constraint.allowed());
        let mut mask = match allowed.transpose()?.flatten() {
            Some(allowed) => allowed.to_vec(),
            None if may_stop => return Ok(None),
            None => vec![u32::MAX; words],
        };
        mask.resize(words, 0);
        mask[words - 1] &= u32::MAX >> (32 * words - self.vocab_size);
        let is_empty = |mask: &[u32]| mask.iter().all(|&word| word == 0);
        if is_empty(&mask) {
            return Err("the constraint allows no token".into());
        }
        if may_stop {
            return Ok(Some(mask));
        }
        let mut going_on = mask.clone();
        for &token in &self.stop_tokens {
            going_on[token as usize / 32] &= !(1 << (token % 32));
        }
        Ok(Some(if is_empty(&going_on) { mask } else { going_on }))
    }
}

fn allows(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}
