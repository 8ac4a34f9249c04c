//! Tokenises a long text in pieces, with the same result.
//!
//! The tokenizer takes some hundred bytes for each byte of text. In pieces, that stays in the
//! processor's cache, and does not grow with the prompt.

/// Tokenises a text, with or without the special tokens that go round it.
pub(super) trait Encode: Fn(&str, bool) -> Result<Vec<u32>, String> {}

impl<F: Fn(&str, bool) -> Result<Vec<u32>, String>> Encode for F {}

pub(super) const PIECE_BYTES: usize = 16 << 10;
/// On each side of a cut. It is longer than an added token, and than the reach of a merge.
const CHECKED_BYTES: usize = 128;

pub(super) fn encode_in_pieces(
    encode: impl Encode,
    text: &str,
    add_special_tokens: bool,
    piece_bytes: usize,
) -> Result<Vec<u32>, String> {
    let adds_an_end = || Ok::<_, String>(!encode("a", true)?.ends_with(&encode("a", false)?));
    if text.len() <= piece_bytes || (add_special_tokens && adds_an_end()?) {
        return encode(text, add_special_tokens);
    }
    let (mut tokens, mut start, mut from) = (Vec::new(), 0, piece_bytes);
    while let Some(cut) = next_lone_space(text, from) {
        if changes_nothing(&encode, text, cut)? {
            tokens.extend(encode(&text[start..cut], add_special_tokens && start == 0)?);
            start = cut;
        }
        from = cut + piece_bytes;
    }
    tokens.extend(encode(&text[start..], add_special_tokens && start == 0)?);
    Ok(tokens)
}

/// The usual pre-tokenizers all start a word at a space between two visible characters.
fn next_lone_space(text: &str, from: usize) -> Option<usize> {
    let is_lone = |three: &[u8]| {
        three[0].is_ascii_graphic() && three[1] == b' ' && three[2].is_ascii_graphic()
    };
    Some(from + 1 + text.as_bytes().get(from..)?.windows(3).position(is_lone)?)
}

/// It would if the tokenizer puts a space before each text, or has a token that spans the cut.
fn changes_nothing(encode: &impl Encode, text: &str, cut: usize) -> Result<bool, String> {
    let start = text.floor_char_boundary(cut.saturating_sub(CHECKED_BYTES));
    let end = text.ceil_char_boundary(cut + CHECKED_BYTES);
    let apart = [encode(&text[start..cut], false)?, encode(&text[cut..end], false)?];
    Ok(apart.concat() == encode(&text[start..end], false)?)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use serde_json::{Value, json};

    use super::*;

    /// The longest text that a tokenizer with merges was given at once, after these changes to it.
    fn longest_piece(changes: &Value, add_special_tokens: bool) -> usize {
        let mut config: Value =
            include_str!("../../../runtime/builtin/target/tokenizer.json").parse().unwrap();
        for (pointer, value) in changes.as_object().unwrap() {
            *config.pointer_mut(pointer).unwrap() = value.clone();
        }
        let tokenizer: tokenizers::Tokenizer = config.to_string().parse().unwrap();
        let longest = Cell::new(0);
        let encode = |text: &str, add_special_tokens| {
            longest.set(longest.get().max(text.len()));
            Ok(tokenizer.encode_fast(text, add_special_tokens).unwrap().get_ids().to_vec())
        };
        let text =
            [include_str!("pieces.rs"), "é 🌊 <think> a  b \n c 12345 6's"].concat().repeat(2);
        let pieces = encode_in_pieces(encode, &text, add_special_tokens, 40).unwrap();
        let longest_piece = longest.get();
        assert_eq!(pieces, encode(&text, add_special_tokens).unwrap(), "{changes}");
        longest_piece
    }

    #[test]
    fn pieces_give_the_tokens_of_the_whole_text_whatever_the_tokenizer() {
        for add_special_tokens in [false, true] {
            assert!(longest_piece(&json!({}), add_special_tokens) < 300);
        }
        assert!(longest_piece(&json!({"/added_tokens/30/content": "let mut"}), false) < 400);
        let prepending = json!({"/normalizer": {"type": "Prepend", "prepend": "x"}});
        let ending = json!({"type": "BertProcessing", "cls": ["a", 2], "sep": ["b", 24]});
        assert!(longest_piece(&prepending, false) > 4000);
        assert!(longest_piece(&json!({"/post_processor": ending}), true) > 4000);
    }
}
