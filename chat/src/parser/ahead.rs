//! Looks ahead in text that may not be complete.
//!
//! Apart from white space, no pattern reads more than a few tags and names, or a bounded rest of
//! the turn, so that parsing is linear in the text.

use super::markup::Close;
use super::tags::{KEY, KEY_END, MAX_NAME_BYTES, SPACE, VALUE, VALUE_END};
use super::tags::{name_length, skip_space};

/// How many tags in a row may be one slip.
const MAX_STRAY_TAGS: usize = 4;

/// Why a pattern does not match at the start of a text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Miss {
    Never,
    /// More text could make it match.
    NotYet,
}

pub(super) type Found<T> = Result<T, Miss>;

pub(super) trait Otherwise<T> {
    /// The next pattern has its turn only once this one can no longer match.
    fn otherwise(self, next: impl FnOnce() -> Found<T>) -> Found<T>;
    fn optional(self) -> Found<Option<T>>;
}

impl<T> Otherwise<T> for Found<T> {
    fn otherwise(self, next: impl FnOnce() -> Found<T>) -> Found<T> {
        if matches!(self, Err(Miss::Never)) { next() } else { self }
    }

    fn optional(self) -> Found<Option<T>> {
        self.map(Some).otherwise(|| Ok(None))
    }
}

pub(super) fn require(condition: bool) -> Found<()> {
    if condition { Ok(()) } else { Err(Miss::Never) }
}

/// The text from some place on. Each pattern gives what follows its match.
#[derive(Clone, Copy)]
pub(super) struct Ahead<'a> {
    pub(super) text: &'a str,
    /// Set if no more text will come.
    pub(super) close: Option<Close>,
}

impl<'a> Ahead<'a> {
    pub(super) fn skip(self, bytes: usize) -> Self {
        Self { text: &self.text[bytes..], ..self }
    }

    pub(super) fn space(self) -> Self {
        Self { text: skip_space(self.text), ..self }
    }

    /// The text from here to `later`.
    pub(super) fn up_to(self, later: Self) -> &'a str {
        &self.text[..self.text.len() - later.text.len()]
    }

    /// The text from the first match of a pattern that starts with `<`, and that match. Without
    /// one, the text from where there may yet be one.
    pub(super) fn find<T>(self, pattern: impl Fn(Self) -> Found<T>) -> (Self, Option<T>) {
        for (start, _) in self.text.match_indices('<') {
            if let found @ (Ok(_) | Err(Miss::NotYet)) = pattern(self.skip(start)) {
                return (self.skip(start), found.ok());
            }
        }
        (self.skip(self.text.len()), None)
    }

    fn ran_out(self) -> Miss {
        if self.close.is_none() { Miss::NotYet } else { Miss::Never }
    }

    pub(super) fn tag(self, tag: &str) -> Found<Self> {
        match self.text.starts_with(tag) {
            true => Ok(self.skip(tag.len())),
            false if tag.starts_with(self.text) => Err(self.ran_out()),
            false => Err(Miss::Never),
        }
    }

    pub(super) fn one_of(self, tags: &[&'static str]) -> Found<(&'static str, Self)> {
        let mut found = tags.iter().map(|&tag| Ok((tag, self.tag(tag)?)));
        found.find(|it| !matches!(it, Err(Miss::Never))).unwrap_or(Err(Miss::Never))
    }

    pub(super) fn maybe(self, tag: &str) -> Found<Self> {
        self.tag(tag).otherwise(|| Ok(self))
    }

    /// Skips white space, and any few matches of `pattern` in it.
    pub(super) fn strays(self, pattern: impl Fn(Self) -> Found<Self>) -> Found<Self> {
        let mut rest = self.space();
        for _ in 0..MAX_STRAY_TAGS {
            let Some(after) = pattern(rest).optional()? else { break };
            rest = after.space();
        }
        Ok(rest)
    }

    pub(super) fn argument_tags(self) -> Found<Self> {
        self.strays(|at| Ok(at.argument_tag()?.1))
    }

    /// One of the four tags of a pair, even with spaces in it or without its `>`.
    pub(super) fn argument_tag(self) -> Found<(&'static str, Self)> {
        let rest = self.tag("<")?.maybe(" ")?;
        let closer = rest.tag("/").optional()?;
        let rest = closer.unwrap_or(rest).maybe(" ")?.tag("arg_")?;
        let (name, rest) = rest.one_of(&["key", "value"])?;
        let unclosed = || rest.one_of(&["<", "\n"]).map(|_| rest);
        let rest = rest.maybe(" ")?.tag(">").otherwise(unclosed)?;
        let [opening, closing] = if name == "key" { [KEY, KEY_END] } else { [VALUE, VALUE_END] };
        Ok((if closer.is_some() { closing } else { opening }, rest))
    }

    /// Only white space is left, and then the model ended its turn.
    pub(super) fn end_of_turn(self) -> Found<Self> {
        let rest = self.space();
        require(rest.text.is_empty())?;
        if self.close == Some(Close::EndToken) { Ok(rest) } else { Err(self.ran_out()) }
    }

    /// What could be a tool's name, and the text after any white space that follows it.
    pub(super) fn name(self) -> Found<(&'a str, Self)> {
        self.word(name_length(self.window()))
    }

    /// The same for a key that may lack its tags, and so cannot hold white space.
    pub(super) fn key(self) -> Found<(&'a str, Self)> {
        let window = self.window();
        self.word(window.find(|it| it == '<' || SPACE.contains(&it)).unwrap_or(window.len()))
    }

    /// Enough to show that a word is too long.
    fn window(self) -> &'a str {
        &self.text[..self.text.ceil_char_boundary(MAX_NAME_BYTES + 1)]
    }

    fn word(self, length: usize) -> Found<(&'a str, Self)> {
        require(length <= MAX_NAME_BYTES)?;
        if length == self.text.len() {
            return Err(self.ran_out());
        }
        require(length > 0)?;
        Ok((&self.text[..length], self.skip(length).space()))
    }
}

/// Text that a stage could not decide yet.
#[derive(Clone, Default)]
pub(super) struct Pending(pub(super) String);

impl Pending {
    /// All the text to read with `new`. More white space after white space decides nothing, so that
    /// gives `None`, and a long run of it is not read again for each token.
    pub(super) fn with(&mut self, new: &str, close: Option<Close>) -> Option<String> {
        let is_idle = close.is_none() && self.0.ends_with(SPACE) && skip_space(new).is_empty();
        self.0 += new;
        (!is_idle).then(|| std::mem::take(&mut self.0))
    }
}
