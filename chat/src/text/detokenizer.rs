//! Turns tokens into text as they arrive.

use encoding_rs::{Decoder, UTF_8};

use super::tokenizer::Tokenizer;

/// Decodes one sequence. Bytes that are not UTF-8 become U+FFFD as soon as that is certain.
pub(crate) struct Detokenizer {
    tokenizer: Tokenizer,
    skip_special_tokens: bool,
    /// The last token that had text.
    previous: Option<u32>,
    /// Holds the start of a character.
    utf8: Decoder,
}

impl Detokenizer {
    pub(crate) fn new(tokenizer: Tokenizer, skip_special_tokens: bool) -> Self {
        let utf8 = UTF_8.new_decoder_without_bom_handling();
        Self { tokenizer, skip_special_tokens, previous: None, utf8 }
    }

    /// The text that `token` completes.
    pub(crate) fn push(&mut self, token: u32) -> Result<String, String> {
        if !self.tokenizer.has_text(token, self.skip_special_tokens) {
            return Ok(String::new());
        }
        let bytes = self.tokenizer.bytes_after(self.previous.replace(token), token)?;
        Ok(self.decode(&bytes, false))
    }

    /// An unfinished character at the end of the sequence, as U+FFFD. Nothing may follow.
    pub(crate) fn finish(&mut self) -> String {
        self.decode(&[], true)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        let room = self.utf8.max_utf8_buffer_length(bytes.len()).expect("a token is short");
        let mut text = String::with_capacity(room);
        let (_, read, _) = self.utf8.decode_to_string(bytes, &mut text, is_last);
        debug_assert_eq!(read, bytes.len());
        text
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::test_data::golden;

    fn tokenizer() -> Tokenizer {
        crate::text::TextModel::load(&golden()).unwrap().tokenizer
    }

    fn pieces(tokenizer: &Tokenizer, tokens: &[u32], skip_special_tokens: bool) -> Vec<String> {
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), skip_special_tokens);
        let mut pieces: Vec<_> = tokens.iter().map(|&id| detokenizer.push(id).unwrap()).collect();
        pieces.push(detokenizer.finish());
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
    fn a_lone_continuation_byte_is_not_held() {
        let tokenizer = tokenizer();
        let lone = tokenizer.encode("é", false).unwrap()[1];
        assert_eq!(pieces(&tokenizer, &[lone; 3], true), ["\u{fffd}", "\u{fffd}", "\u{fffd}", ""]);
    }

    #[test]
    fn other_kinds_of_tokenizer_stream_to_their_whole_decoding() {
        let names =
            ["▁", "▁a", "b", "##c", "d</w>", "<0x20>", "<0x0A>", "<0xC3>", "<0xA9>", "\u{fffd}"];
        let words: [&[u32]; 9] = [&[0], &[1], &[2], &[3], &[4], &[5], &[6], &[7, 8], &[9]];
        let vocab: serde_json::Value = names.into_iter().zip(0..).collect();
        let space = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
        let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
        let (bytes, fuse) = (json!({"type": "ByteFallback"}), json!({"type": "Fuse"}));
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
        let mut random = fastrand::Rng::with_seed(1);
        for decoder in [
            json!({"type": "Sequence", "decoders": [space, bytes, fuse, strip]}),
            json!({"type": "Sequence", "decoders": [space, bytes, fuse]}),
            json!({"type": "Sequence", "decoders": [byte_level]}),
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}),
            json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
            json!({"type": "BPEDecoder", "suffix": "</w>"}),
            json!(null),
        ] {
            let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
            let json = json!({"decoder": decoder, "model": model}).to_string();
            let tokenizer = Tokenizer::parse(&json, None).unwrap();
            for _ in 0..100 {
                let tokens = [(); 6].map(|()| random.choice(words).unwrap()).concat();
                let whole = tokenizer.decode(&tokens).unwrap();
                assert_eq!(
                    pieces(&tokenizer, &tokens, false).concat(),
                    whole,
                    "{decoder} {tokens:?}"
                );
            }
        }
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
