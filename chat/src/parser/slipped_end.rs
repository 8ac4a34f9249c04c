//! What shows that a value is over, although its closing tag or what follows that has slipped.

use super::ahead::{Ahead, Found, Miss, Otherwise, require};
use super::head::{after_a_call, goes_on};
use super::schema::Types;
use super::tags::{CALL_END, KEY, KEY_END, MAX_NAME_BYTES, SPACE, VALUE, VALUE_END};
use super::tools::Schemas;

/// What a model may put after a pair. Quotes and brackets are more likely round a tag that is data.
const PUNCTUATION: [&str; 8] = [",", ";", ".", ":", ">", "|", "&", "\\n"];
/// Besides letters and digits, what starts a text and does not follow a tag in a sentence.
const TEXT_STARTS: [&str; 5] = ["/", "./", "../", "~", "#"];

/// What is known of the call round a value.
pub(super) struct Around<'a> {
    pub(super) tools: &'a Schemas,
    /// The types of a key of the tool that has no value yet.
    pub(super) next_key: &'a dyn Fn(&str) -> Option<Types>,
}

impl Around<'_> {
    fn is_next_key(&self, key: &str) -> bool {
        (self.next_key)(key).is_some()
    }

    /// Whether a value's text, which is `earlier` and `latest`, has run on into a key that lacks its
    /// opening tag. Where the value ended is then not known.
    pub(super) fn ends_with_a_key(&self, earlier: &str, latest: &str) -> bool {
        fn tail(text: &str) -> &str {
            &text[text.ceil_char_boundary(text.len().saturating_sub(MAX_NAME_BYTES))..]
        }
        let text = [tail(earlier), latest].concat();
        let Some(text) = tail(&text).trim_end_matches(SPACE).strip_suffix(KEY_END) else {
            return false;
        };
        let is_opened = text.rfind('<').is_some_and(|at| text[at..].starts_with(KEY));
        !is_opened && text.char_indices().any(|(at, _)| self.is_next_key(&text[at..]))
    }
}

pub(super) fn slipped_end<'a>(at: Ahead<'a>, around: &Around<'_>) -> Found<Ahead<'a>> {
    let more = |at: Ahead<'a>| {
        let pair = next_pair(at, around).otherwise(|| slipped_pair(at, around));
        pair.otherwise(|| call_end(at, around.tools)).map(|_| at)
    };
    more(at).otherwise(|| match at.argument_tag()? {
        // The value is closed, and what follows has slipped.
        (VALUE_END, rest) => goes_on(rest, |key| around.is_next_key(key))
            .otherwise(|| after_a_call(rest.argument_tags()?, around.tools))
            .map(|_| rest)
            .otherwise(|| more(rest.strays(|at| Ok(at.one_of(&PUNCTUATION)?.1))?)),
        (_, rest) => more(rest.space()),
    })
}

pub(super) fn next_pair<'a>(at: Ahead<'a>, around: &Around<'_>) -> Found<Ahead<'a>> {
    let (key, rest) = at.tag(KEY)?.space().key()?;
    require(around.is_next_key(key))?;
    rest.maybe(KEY_END)?.space().tag(VALUE)
}

/// A pair whose value's opening tag comes late, or not at all. In the second case only the look of
/// the value tells it from a mention of the key.
fn slipped_pair<'a>(at: Ahead<'a>, around: &Around<'_>) -> Found<Ahead<'a>> {
    let (key, rest) = at.tag(KEY)?.space().key()?;
    let types = (around.next_key)(key).ok_or(Miss::Never)?;
    let (_, rest) = rest.argument_tag()?;
    let opener = rest.strays(|at| at.tag(KEY_END))?.tag(VALUE);
    opener.otherwise(|| match types.admits(Types::STRING) {
        true => text_start(rest.maybe(KEY)?),
        false => literal(rest.maybe(KEY)?.space()),
    })
}

fn text_start(at: Ahead<'_>) -> Found<Ahead<'_>> {
    match at.text.starts_with(char::is_alphanumeric) {
        true => Ok(at),
        false => at.one_of(&TEXT_STARTS).map(|_| at),
    }
}

/// The start of a list or an object, or a number or a constant with a closing tag after it.
fn literal(at: Ahead<'_>) -> Found<Ahead<'_>> {
    at.one_of(&["[", "{"]).map(|_| at).otherwise(|| {
        let (word, rest) = at.key()?;
        let is_constant = ["true", "false", "null", "none"].contains(&&*word.to_lowercase());
        require(is_constant || word.parse::<serde_json::Number>().is_ok())?;
        rest.one_of(&[VALUE_END, CALL_END, KEY]).map(|_| at)
    })
}

/// The call's closing tag, which may be doubled or come before the value's.
fn call_end<'a>(at: Ahead<'a>, tools: &Schemas) -> Found<Ahead<'a>> {
    let rest = at.tag(CALL_END)?.space();
    after_a_call(rest.tag(VALUE_END).otherwise(|| rest.strays(|at| at.tag(CALL_END)))?, tools)
}
