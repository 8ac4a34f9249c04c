//! Text to token ids and back.

use std::sync::Arc;

use llguidance::toktrie::TokTrie;

/// A model's tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    bos: Option<Arc<str>>,
}

impl Tokenizer {
    /// From the text of a `tokenizer.json`.
    pub(super) fn parse(json: &str, bos: Option<&str>) -> Result<Self, String> {
        let mut inner: tokenizers::Tokenizer =
            json.parse().map_err(|error| format!("not a tokenizer: {error}"))?;
        // Settings left over from training would silently cut or pad prompts.
        inner.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
        Ok(Self { inner: Arc::new(inner), bos: bos.map(Arc::from) })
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
        match self.inner.encode_fast(text, add_special_tokens && !has_bos) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => Err(format!("The text cannot be tokenised: {error}")),
        }
    }

    /// False for a special token that is skipped, and for the ids that pad a model's vocabulary.
    pub(super) fn has_text(&self, id: u32, skip_special_tokens: bool) -> bool {
        self.inner.id_to_token(id).is_some_and(|token| {
            !(skip_special_tokens && self.inner.get_added_vocabulary().is_special_token(&token))
        })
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
