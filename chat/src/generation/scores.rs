//! The logprobs of a choice's tokens, with each token's place in its text.

use std::sync::Arc;

use laguna_runtime::Logprobs;

use crate::vocabulary::Vocabulary;

#[derive(Clone, Debug)]
pub struct Score {
    pub token: u32,
    /// Characters of the choice's text before it.
    pub offset: usize,
    /// A prompt's first token has none.
    pub logprobs: Option<Logprobs>,
}

pub(super) struct Scorer {
    vocabulary: Arc<Vocabulary>,
    skip_special_tokens: bool,
    offset: usize,
}

impl Scorer {
    pub(super) fn new(vocabulary: Arc<Vocabulary>, skip_special_tokens: bool) -> Self {
        Self { vocabulary, skip_special_tokens, offset: 0 }
    }

    /// `logprobs` are those of all but the first of `tokens`.
    pub(super) fn echo(
        &mut self,
        text: &str,
        tokens: &[u32],
        logprobs: Vec<Logprobs>,
    ) -> Vec<Score> {
        self.offset = text.chars().count();
        // Counted from the end, because a BOS that the tokenizer added is not in the text.
        let (mut offset, mut logprobs) = (self.offset, logprobs.into_iter().rev());
        let scores = tokens.iter().rev().map(|&token| {
            offset = offset.saturating_sub(characters(self.vocabulary.bytes(token)));
            Score { token, offset, logprobs: logprobs.next() }
        });
        let mut scores: Vec<Score> = scores.collect();
        scores.reverse();
        scores
    }

    pub(super) fn next(&mut self, token: u32, logprobs: Logprobs) -> Score {
        let score = Score { token, offset: self.offset, logprobs: Some(logprobs) };
        self.offset += characters(match self.skip_special_tokens {
            true => self.vocabulary.text(token),
            false => self.vocabulary.bytes(token),
        });
        score
    }
}

/// A character that spans tokens counts for the one with its first byte.
fn characters(utf8: &[u8]) -> usize {
    utf8.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}
