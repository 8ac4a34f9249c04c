//! Text to token ids and back.

use std::sync::Arc;

use llguidance::toktrie::TokTrie;
use tokenizers::DecoderWrapper;

use super::pieces::{PIECE_BYTES, encode_in_pieces};

/// A model's tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    bos: Option<Arc<str>>,
    raw_bytes: Option<RawBytes>,
}

/// How a vocabulary spells bytes that are not whole characters.
#[derive(Clone, Copy)]
enum RawBytes {
    /// Each byte of each token is a printable character.
    Everywhere,
    /// Each has a token such as `<0xC3>`.
    InOwnTokens,
}

impl RawBytes {
    fn of(decoder: &DecoderWrapper) -> Option<Self> {
        match decoder {
            DecoderWrapper::ByteLevel(_) => Some(Self::Everywhere),
            DecoderWrapper::ByteFallback(_) => Some(Self::InOwnTokens),
            DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().find_map(Self::of),
            _ => None,
        }
    }

    /// `None` if `token` is whole characters, which are the decoder's business.
    fn read(self, token: &str) -> Option<Vec<u8>> {
        match self {
            Self::Everywhere => Some(
                token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into()),
            ),
            Self::InOwnTokens => {
                let digits =
                    token.strip_prefix("<0x")?.strip_suffix('>').filter(|it| it.len() == 2);
                u8::from_str_radix(digits?, 16).ok().filter(|it| !it.is_ascii()).map(|it| vec![it])
            }
        }
    }
}

/// GPT-2's alphabet: a printable byte stands for itself, and the others count up from U+0100.
fn byte_of(character: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|it| !is_printable(it)).nth(character as usize - 0x100),
    }
}

impl Tokenizer {
    /// From the text of a `tokenizer.json`.
    pub(super) fn parse(json: &str, bos: Option<&str>) -> Result<Self, String> {
        let mut inner: tokenizers::Tokenizer =
            json.parse().map_err(|error| format!("not a tokenizer: {error}"))?;
        // Settings left over from training would silently cut or pad prompts.
        inner.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
        let raw_bytes = inner.get_decoder().and_then(RawBytes::of);
        Ok(Self { inner: Arc::new(inner), bos: bos.map(Arc::from), raw_bytes })
    }

    pub(crate) fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// A token as the vocabulary spells it.
    pub fn token_of(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The bytes of each token, by id. Those of a special token start with 0xFF.
    pub(crate) fn token_bytes(&self) -> Result<Vec<Vec<u8>>, String> {
        let json = serde_json::to_value(&*self.inner).map_err(|error| error.to_string())?;
        llguidance::token_bytes_from_tokenizer_json(&json).map_err(|error| error.to_string())
    }

    /// The bytes of each token, by id. Those of a special token are its name's.
    pub(crate) fn unmarked_token_bytes(&self) -> Result<Vec<Vec<u8>>, String> {
        let unmarked = |bytes: Vec<u8>| match bytes[..] {
            [TokTrie::SPECIAL_TOKEN_MARKER, _, ..] => bytes[1..].to_vec(),
            _ => bytes,
        };
        Ok(self.token_bytes()?.into_iter().map(unmarked).collect())
    }

    /// With `add_special_tokens`, adds the model's BOS unless the text already starts with it.
    pub(crate) fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, String> {
        let has_bos = self.bos.as_deref().is_some_and(|bos| text.starts_with(bos));
        let encode = |text: &str, adds| match self.inner.encode_fast(text, adds) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => Err(format!("The text cannot be tokenised: {error}")),
        };
        encode_in_pieces(encode, text, add_special_tokens && !has_bos, PIECE_BYTES)
    }

    /// False for a special token that is skipped, and for the ids that pad a model's vocabulary.
    pub(super) fn has_text(&self, id: u32, skip_special_tokens: bool) -> bool {
        self.inner.id_to_token(id).is_some_and(|token| {
            !(skip_special_tokens && self.inner.get_added_vocabulary().is_special_token(&token))
        })
    }

    /// The bytes that the token `id` adds to a text. Some decoders drop a space at the start of the
    /// text, or put one between tokens, so `previous` counts too.
    pub(super) fn bytes_after(&self, previous: Option<u32>, id: u32) -> Result<Vec<u8>, String> {
        let raw = |id| self.raw_bytes?.read(&self.inner.id_to_token(id)?);
        if let Some(bytes) = raw(id) {
            return Ok(bytes);
        }
        let Some(previous) = previous else { return self.decode(&[id]).map(String::into_bytes) };
        // Part of a character cannot be decoded, but any other token serves as well.
        let previous = if raw(previous).is_some() { id } else { previous };
        let (before, both) = (self.decode(&[previous])?, self.decode(&[previous, id])?);
        Ok(both.get(before.len()..).unwrap_or_default().into())
    }

    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String, String> {
        self.inner.decode(ids, false).map_err(|error| format!("Tokens cannot be decoded: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use crate::test_data::{folder_with, golden};
    use crate::text::TextModel;

    const BOS: &str = "\u{3008}|EOS|\u{3009}";

    #[test]
    fn a_prompt_gets_exactly_one_bos() {
        let tokenizer = TextModel::load(&golden()).unwrap().tokenizer;
        let x = tokenizer.id_of("x").unwrap();
        assert_eq!(tokenizer.encode("x", true).unwrap(), [2, x]);
        assert_eq!(tokenizer.encode(&format!("{BOS}x"), true).unwrap(), [2, x]);
        assert_eq!(tokenizer.encode(&format!("{BOS}x"), false).unwrap(), [2, x]);
        assert_eq!(tokenizer.encode("x", false).unwrap(), [x]);
    }

    #[test]
    fn a_missing_file_is_named() {
        let folder = folder_with(&[]);
        std::fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
        let error = TextModel::load(folder.path()).err().unwrap().to_string();
        assert!(error.contains("tokenizer.json: the file is missing"), "{error}");
    }
}
