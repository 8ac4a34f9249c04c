//! The tokens as bytes, which grammars and logprobs need.

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::text::Tokenizer;

/// Text that a grammar forces is tokenised in every step, so much of it is cut up more cheaply.
const MOST_CANONICAL_BYTES: usize = 1024;

pub struct Vocabulary {
    trie: TokTrie,
    tokenizer: Tokenizer,
}

impl Vocabulary {
    /// `size` is the model's, which may have more or fewer ids than the tokenizer.
    pub(crate) fn new(
        tokenizer: &Tokenizer,
        end_tokens: &[u32],
        size: usize,
    ) -> Result<Self, String> {
        let mut tokens = tokenizer.token_bytes()?;
        tokens.resize(size, Vec::new());
        let ends: Vec<u32> =
            end_tokens.iter().copied().filter(|&id| (id as usize) < size).collect();
        let first_end = *ends.first().ok_or("it has no end token")?;
        // An end token has no text, whether or not the tokenizer calls it special.
        for &id in &ends {
            if !tokens[id as usize].starts_with(&[TokTrie::SPECIAL_TOKEN_MARKER]) {
                tokens[id as usize].insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(size as u32, first_end), &tokens);
        Ok(Self { trie: trie.with_eos_tokens(&ends), tokenizer: tokenizer.clone() })
    }

    /// A special token's bytes are those of its name.
    pub fn bytes(&self, token: u32) -> &[u8] {
        &self.trie.token(token)[usize::from(self.is_special(token))..]
    }

    /// A special token has none.
    pub(crate) fn text(&self, token: u32) -> &[u8] {
        if self.is_special(token) { &[] } else { self.trie.token(token) }
    }

    fn is_special(&self, token: u32) -> bool {
        matches!(self.trie.token(token), [TokTrie::SPECIAL_TOKEN_MARKER, _, ..])
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokens that the model is used to, where the tokenizer gives just these bytes. It does
    /// not if it adds a space in front, or finds a special token's name.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MOST_CANONICAL_BYTES);
        text.and_then(|text| self.tokenizer.encode(text, false).ok())
            .filter(|tokens| self.trie.decode_raw(tokens) == bytes)
            .unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
