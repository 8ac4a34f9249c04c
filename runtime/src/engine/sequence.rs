//! One request's tokens, and the rule by which it accepts drafts.

use laguna_compiler::step::NOT_FINITE;

use super::cache::Prefix;
use super::look_up::{Index, Match};
use super::policy::{Bets, Draft, Evidence};
use super::runner::Drawn;
use super::shaping::Shaper;
use super::tracer::Traced;
use super::{Finish, Limits, Logprobs, PerRow, Request, RequestId, Restored, Sampling, Update};

pub(super) struct Sequence {
    pub id: RequestId,
    /// The prompt, then what was generated.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// How many of `tokens` have their keys and values in the cache; always fewer than all.
    pub cached: usize,
    /// How many of the prompt's were there already when it first started.
    pub cached_tokens: Option<usize>,
    /// What of those came from lower tiers.
    pub restored: Restored,
    pub prefix: Prefix,
    /// Whether it may start from pages that are in the cache.
    reuses: bool,
    /// The length of the last prefix that it waited for another to compute.
    pub awaited: usize,
    /// Whether it still did when it was last passed over.
    pub awaits_prefix: bool,
    pub landmarks: Vec<usize>,
    pub sampling: Sampling,
    pub shaper: Shaper,
    /// `None` leaves it to the policy.
    pub fixed_drafts: Option<usize>,
    pub bets: Bets,
    /// Only kept if the policy chooses the drafts.
    index: Index,
    /// Where its last tokens have come before.
    pub found: Option<Match>,
    pub traced: Traced,
    /// The length at which it ends.
    max_len: usize,
    logprobs: Option<usize>,
    /// Those so far, from the request for them until they are handed over.
    prompt_logprobs: Option<Vec<Logprobs>>,
}

impl Sequence {
    pub(super) fn new(id: RequestId, mut request: Request, limits: Limits) -> Self {
        let prompt_len = request.prompt.len();
        Self {
            id,
            shaper: Shaper::new(&mut request, limits.vocab_size),
            traced: Traced::new(&mut request),
            tokens: request.prompt,
            prompt_len,
            cached: 0,
            cached_tokens: None,
            restored: Restored::default(),
            prefix: Prefix::salted(request.cache_salt),
            reuses: request.cache_prompt,
            awaited: 0,
            awaits_prefix: false,
            landmarks: request.landmarks,
            sampling: request.sampling,
            fixed_drafts: request.draft_width,
            bets: Bets::default(),
            index: Index::default(),
            found: None,
            max_len: prompt_len.saturating_add(request.max_tokens).min(limits.max_model_len),
            logprobs: request.logprobs.map(|ranked| ranked.min(limits.vocab_size)),
            prompt_logprobs: request.prompt_logprobs.then(Vec::new),
        }
    }

    /// The tokens that the model has yet to process.
    pub(super) fn pending(&self) -> &[u32] {
        &self.tokens[self.cached..]
    }

    /// Whether all that is pending is the token that the last step chose: the anchor of a draft.
    pub(super) fn is_generating(&self) -> bool {
        self.pending().len() == 1 && self.tokens.len() > self.prompt_len
    }

    /// The most tokens that it may still gain.
    pub(super) fn room(&self) -> usize {
        self.max_len - self.tokens.len()
    }

    /// Whether every row of its prompt needs logits.
    pub(super) fn scores_its_prompt(&self) -> bool {
        self.prompt_logprobs.is_some()
    }

    /// How many of its first tokens may be taken from the cache. The last is always computed, for
    /// its logits.
    pub(super) fn reusable(&self) -> usize {
        let known = self.prompt_logprobs.as_ref().map_or(self.tokens.len() - 1, Vec::len);
        if self.reuses { known } else { 0 }
    }

    /// Whether a pass gave it a NaN in place of its first token, which may be the fault of the pages
    /// that it found. If so, it takes none from the cache when it next starts.
    pub(super) fn blames_the_cache(&mut self, reused: usize, drawn: &[Drawn]) -> bool {
        let is_first = self.tokens.len() == self.prompt_len && !self.scores_its_prompt();
        let blames = reused > 0 && is_first && drawn.iter().any(|it| it.token == NOT_FINITE);
        if blames {
            (self.reuses, self.cached_tokens, self.restored) = (false, None, Restored::default());
        }
        blames
    }

    /// The tokens of the prompt that the last of its next `rows` rows are to score.
    pub(super) fn unscored(&self, rows: usize) -> &[u32] {
        let Some(scored) = &self.prompt_logprobs else { return &[] };
        let end = (self.cached + rows + 1).min(self.prompt_len);
        &self.tokens[end.min(scored.len() + 1)..end]
    }

    /// How many of the likeliest tokens its rows list, if they are scored.
    pub(super) fn ranked(&self) -> Option<usize> {
        self.logprobs.or(self.scores_its_prompt().then_some(0))
    }

    /// So many look-up drafts, or none.
    pub(super) fn look_up(&self, count: usize) -> PerRow<Draft> {
        let drafts = self.found.into_iter().flat_map(|found| {
            found.continuation(&self.tokens, count).into_iter().zip(found.length..)
        });
        drafts.map(|(token, length)| Draft { token, evidence: Evidence::Match(length) }).collect()
    }

    /// One with no news.
    pub(super) fn update(&self) -> Update {
        Update {
            id: self.id,
            tokens: Vec::new(),
            drafted: 0,
            accepted: 0,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            restored: self.restored,
            finish: None,
            error: None,
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
        }
    }

    /// Takes what the target drew in a pass over `rows` of its pending tokens and then `drafts`.
    /// There is no update in the middle of a prompt.
    pub(super) fn advance(
        &mut self,
        rows: usize,
        drafts: &[u32],
        mut drawn: Vec<Drawn>,
    ) -> Option<Update> {
        for Drawn { token, logprobs } in drawn.drain(..self.unscored(rows).len()) {
            if token == NOT_FINITE {
                return Some(Update { finish: Some(Finish::NotFinite), ..self.update() });
            }
            self.prompt_logprobs.get_or_insert_default().extend(logprobs);
        }
        if drawn.is_empty() {
            self.cached += rows;
            return None;
        }
        let update = self.accept(drafts, drawn);
        if update.finish.is_some() {
            return Some(update);
        }
        if self.fixed_drafts.is_none() {
            self.found = self.index.search(&self.tokens);
        }
        Some(match self.shaper.advance(&update.tokens) {
            Ok(()) => update,
            Err(error) => update.failed(error),
        })
    }

    /// The target drew once after the pending tokens, and once after each of `drafts`.
    ///
    /// A draw counts only if every draft before it equals the target's own draw there. So the
    /// tokens are those that plain decoding would give, at any temperature.
    fn accept(&mut self, drafts: &[u32], drawn: Vec<Drawn>) -> Update {
        let prompt_logprobs = self.prompt_logprobs.take().unwrap_or_default();
        let mut update = Update { drafted: drafts.len(), prompt_logprobs, ..self.update() };
        update.tokens.reserve(drawn.len());
        for (index, Drawn { token, logprobs }) in drawn.into_iter().enumerate() {
            if token == NOT_FINITE {
                update.finish = Some(Finish::NotFinite);
                break;
            }
            self.tokens.push(token);
            update.tokens.push(token);
            update.logprobs.extend(logprobs.filter(|_| self.logprobs.is_some()));
            let agrees = drafts.get(index) == Some(&token);
            update.accepted += usize::from(agrees);
            if self.shaper.stops_at(token) {
                update.finish = Some(Finish::Stop);
            } else if self.room() == 0 {
                update.finish = Some(Finish::Length);
            }
            if !agrees || update.finish.is_some() {
                break;
            }
        }
        self.cached = self.tokens.len() - 1;
        update
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(
        max_tokens: usize,
        drafts: &[u32],
        samples: &[u32],
    ) -> (Vec<u32>, usize, Option<Finish>) {
        let request = Request { stop_tokens: vec![9], ..Request::new(vec![1, 1], max_tokens) };
        let limits =
            Limits { max_model_len: 100, vocab_size: 10, draft_width: 3, cache_tokens: 100 };
        let mut sequence = Sequence::new(RequestId(0), request, limits);
        let drawn = samples.iter().map(|&token| Drawn { token, logprobs: None }).collect();
        let update = sequence.accept(drafts, drawn);
        assert_eq!(sequence.cached, 1 + update.tokens.len());
        (update.tokens, update.accepted, update.finish)
    }

    #[test]
    fn drafts_are_kept_up_to_the_first_that_differs() {
        assert_eq!(outcome(8, &[3, 4, 5], &[3, 7, 5, 6]), (vec![3, 7], 1, None));
        assert_eq!(outcome(8, &[3, 4], &[3, 4, 5]), (vec![3, 4, 5], 2, None));
        assert_eq!(outcome(8, &[3, 4], &[2, 4, 5]), (vec![2], 0, None));
    }

    #[test]
    fn an_end_inside_a_block_discards_what_follows() {
        assert_eq!(outcome(8, &[3, 9, 5], &[3, 9, 5, 6]), (vec![3, 9], 2, Some(Finish::Stop)));
        assert_eq!(outcome(2, &[3, 4], &[3, 4, 5]), (vec![3, 4], 2, Some(Finish::Length)));
        assert_eq!(outcome(8, &[3, 4], &[3, NOT_FINITE, 5]), (vec![3], 1, Some(Finish::NotFinite)));
    }

    #[test]
    fn a_broken_row_after_a_refused_draft_does_no_harm() {
        assert_eq!(outcome(8, &[3], &[2, NOT_FINITE]), (vec![2], 0, None));
    }
}
