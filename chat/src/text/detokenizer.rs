//! Turns tokens into text as they arrive.

use super::tokenizer::Tokenizer;

/// Decodes one sequence. The pieces add up to what decoding all its tokens at once gives.
///
/// The `tokenizers` crate has a stream too, but it cannot release what it holds at the end.
pub(crate) struct Detokenizer {
    tokenizer: Tokenizer,
    skip_special_tokens: bool,
    /// Tokens that are already out, then those that end in an unfinished character. The former are
    /// there because some decoders drop a space from the first token that they see.
    window: Vec<u32>,
    /// How many tokens of `window` are entirely out.
    settled_tokens: usize,
    /// How many bytes of the window's text are out.
    released_bytes: usize,
}

impl Detokenizer {
    pub(crate) fn new(tokenizer: Tokenizer, skip_special_tokens: bool) -> Self {
        let window = Vec::new();
        Self { tokenizer, skip_special_tokens, window, settled_tokens: 0, released_bytes: 0 }
    }

    /// The text that `token` completes; the start of a character is held back.
    pub(crate) fn push(&mut self, token: u32) -> Result<String, String> {
        if !self.tokenizer.has_text(token, self.skip_special_tokens) {
            return Ok(String::new());
        }
        self.window.push(token);
        let text = self.tokenizer.decode(&self.window)?;
        let finished = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let new = finished.get(self.released_bytes..).unwrap_or_default().to_owned();
        self.released_bytes += new.len();
        if finished.len() == text.len() {
            self.window.drain(..self.settled_tokens);
            self.settled_tokens = self.window.len();
            self.released_bytes = self.tokenizer.decode(&self.window)?.len();
        }
        Ok(new)
    }

    /// What is still held at the end of the sequence, as U+FFFD.
    pub(crate) fn finish(&self) -> Result<String, String> {
        let text = self.tokenizer.decode(&self.window)?;
        Ok(text.get(self.released_bytes..).unwrap_or_default().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_data::golden;

    fn tokenizer() -> Tokenizer {
        crate::text::TextModel::load(&golden()).unwrap().tokenizer
    }

    fn pieces(tokenizer: &Tokenizer, tokens: &[u32], skip_special_tokens: bool) -> Vec<String> {
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), skip_special_tokens);
        let mut pieces: Vec<_> = tokens.iter().map(|&id| detokenizer.push(id).unwrap()).collect();
        pieces.push(detokenizer.finish().unwrap());
        pieces
    }

    #[test]
    fn a_character_comes_out_with_its_last_byte() {
        let tokenizer = tokenizer();
        let tokens = tokenizer.encode("a🌊b", false).unwrap();
        assert_eq!(pieces(&tokenizer, &tokens, true), ["a", "", "", "", "🌊", "b", ""]);
        assert_eq!(pieces(&tokenizer, &tokens[..3], true), ["a", "", "", "\u{fffd}"]);
    }

    #[test]
    fn special_tokens_and_ids_beyond_the_tokenizer_have_no_text() {
        let tokenizer = tokenizer();
        assert_eq!(pieces(&tokenizer, &[18, 24, 5000, 19], true).concat(), "<think></think>");
        assert_eq!(pieces(&tokenizer, &[24, 5000], false).concat(), "</assistant>");
    }

    #[test]
    fn random_tokens_stream_to_their_whole_decoding() {
        let tokenizer = tokenizer();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let tokens: Vec<u32> = (0..40).map(|_| random.u32(..400)).collect();
            let whole = tokenizer.decode(&tokens).unwrap();
            assert_eq!(pieces(&tokenizer, &tokens, false).concat(), whole, "{tokens:?}");
        }
    }
}
