//! Keeps banned tokens from being drawn, within what a choice's guide allows.

use std::sync::Arc;

use laguna_runtime::Constraint;
use llguidance::toktrie::TokenizerEnv;

use crate::model::Model;
use crate::parser::THINK_END;
use crate::text::Bans;
use crate::vocabulary::Vocabulary;

#[derive(Clone)]
pub(super) struct Suppression {
    bans: Arc<Bans>,
    guide: Option<Box<dyn Constraint>>,
    /// Only with a guide.
    vocabulary: Option<Arc<Vocabulary>>,
    /// As much of the prompt as a banned sequence can reach, and then the answer.
    tokens: Vec<u32>,
    prompt_tokens: usize,
    /// Every token of the vocabulary, in the form of `mask`.
    all: Arc<[u32]>,
    mask: Vec<u32>,
}

impl Suppression {
    pub(super) fn new(
        model: &Model,
        bans: &Arc<Bans>,
        prompt: &[u32],
        guide: Option<Box<dyn Constraint>>,
    ) -> Self {
        let reach = bans.sequences.iter().map(Vec::len).max().unwrap_or(0);
        let tokens = prompt[prompt.len().saturating_sub(reach)..].to_vec();
        let size = model.limits.vocab_size;
        let word = |first: usize| u32::MAX >> (first + 32).saturating_sub(size);
        Self {
            bans: bans.clone(),
            // A guide has been built from it, so it is there.
            vocabulary: guide.as_ref().and_then(|_| model.vocabulary("suppress_tokens").ok()),
            guide,
            prompt_tokens: tokens.len(),
            tokens,
            all: (0..size).step_by(32).map(word).collect(),
            mask: Vec::new(),
        }
    }

    /// Those that may not come next.
    fn banned(&self) -> Vec<u32> {
        let Bans { always, at_first, sequences } = &*self.bans;
        let at_first = at_first.iter().filter(|_| self.tokens.len() == self.prompt_tokens);
        let endings = sequences.iter().filter_map(|tokens| {
            let (last, start) = tokens.split_last()?;
            self.tokens.ends_with(start).then_some(last)
        });
        always.iter().chain(at_first).chain(endings).copied().collect()
    }

    /// A grammar allows only the usual token for text that it forces, but takes any spelling. This
    /// gives the longest token that starts the text of a `forced` one, and is not `banned`.
    fn respelled(&self, forced: &[u32], banned: &[u32]) -> Option<u32> {
        let (vocabulary, guide) = self.vocabulary.as_ref().zip(self.guide.as_ref())?;
        // A spent thinking budget asks for its one token until it has come.
        let texts = forced.iter().map(|&token| vocabulary.text(token));
        let texts = texts.filter(|&text| text != THINK_END.as_bytes());
        let starts = texts.flat_map(|text| (1..text.len()).rev().map(|length| &text[..length]));
        starts
            .filter_map(|start| vocabulary.tok_trie().token_id(start))
            .find(|&token| !banned.contains(&token) && guide.boxed_clone().push(token).is_ok())
    }

    /// Says whether that changed the mask.
    fn set(&mut self, token: u32, is_allowed: bool) -> bool {
        let Some(word) = self.mask.get_mut(token as usize / 32) else { return false };
        let (before, bit) = (*word, 1 << (token % 32));
        *word = if is_allowed { before | bit } else { before & !bit };
        *word != before
    }
}

impl Constraint for Suppression {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        let banned = self.banned();
        let guided = self.guide.as_mut().map(|guide| guide.allowed()).transpose()?.flatten();
        if banned.is_empty() && guided.is_none() {
            return Ok(None);
        }
        guided.unwrap_or(&self.all).clone_into(&mut self.mask);
        let removed: Vec<u32> =
            banned.iter().copied().filter(|&token| self.set(token, false)).collect();
        if self.mask.iter().all(|&word| word == 0) {
            // Where no other token can keep to the grammar, the grammar wins.
            for token in self.respelled(&removed, &banned).map_or(removed, |token| vec![token]) {
                self.set(token, true);
            }
        }
        Ok(Some(&self.mask))
    }

    fn push(&mut self, token: u32) -> Result<(), String> {
        self.guide.iter_mut().try_for_each(|guide| guide.push(token))?;
        self.tokens.push(token);
        Ok(())
    }

    fn pop(&mut self, count: usize) {
        self.guide.iter_mut().for_each(|guide| guide.pop(count));
        self.tokens.truncate(self.tokens.len() - count);
    }

    fn boxed_clone(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}
