//! Where a value ends. Values have no escapes, so what follows a tag decides whether it is data.

use super::ahead::{Ahead, Found, Otherwise, require};
use super::head::{after_a_call, goes_on, plain_name};
use super::tags::{CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END};
use super::tools::Schemas;

/// How a value is read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// Just as `guide::text_value` has it, which the model was held to.
    Held,
    /// Only its own closing tag ends it.
    Plain,
    /// It belongs to a known key of an offered tool, so its closing tag may have slipped.
    Forgiving,
}

/// What is known of the call round a value.
pub(super) struct Around<'a> {
    pub(super) tools: &'a Schemas,
    /// Whether this is a key of the tool that has no value yet.
    pub(super) is_next_key: &'a dyn Fn(&str) -> bool,
}

/// A tag in a value.
pub(super) enum Mark {
    End,
    Data { tag: &'static str, starts_a_head: bool },
}

/// Follows the calls that a value opens, as a file with examples of them does.
#[derive(Clone)]
pub(super) struct ValueEnd {
    reading: Reading,
    pub(super) has_opened_a_call: bool,
    example: Option<Example>,
    /// Examples in whose values `example` is.
    depth: usize,
}

#[derive(Clone, Copy, Default)]
struct Example {
    /// Without a well-formed head, it may be just a mention of the tag.
    has_head: bool,
    has_key: bool,
    is_in_value: bool,
}

impl ValueEnd {
    pub(super) fn new(reading: Reading) -> Self {
        Self { reading, has_opened_a_call: false, example: None, depth: 0 }
    }

    /// Whether the closing tag may be missing.
    pub(super) fn is_forgiving(&self) -> bool {
        self.reading == Reading::Forgiving && !self.has_opened_a_call
    }

    pub(super) fn mark<'a>(&self, at: Ahead<'a>, around: &Around<'_>) -> Found<(Mark, Ahead<'a>)> {
        self.end(at, around).map(|rest| (Mark::End, rest)).otherwise(|| {
            let (tag, rest) = at.one_of(&[CALL, CALL_END, KEY_END, VALUE, VALUE_END])?;
            let may_be_head = tag == CALL && self.reading != Reading::Held;
            let starts_a_head = may_be_head && plain_name(rest).optional()?.is_some();
            Ok((Mark::Data { tag, starts_a_head }, rest))
        })
    }

    /// Takes note of a tag that is data.
    pub(super) fn pass(&mut self, tag: &str, starts_a_head: bool) {
        self.has_opened_a_call |= tag == CALL;
        let fresh = Example { has_head: starts_a_head, ..Example::default() };
        match (tag, &mut self.example) {
            (CALL, None) => self.example = Some(fresh),
            (CALL, Some(example)) if starts_a_head => {
                self.depth += usize::from(example.has_head && example.is_in_value);
                *example = fresh;
            }
            (CALL_END, Some(example)) if self.depth > 0 => {
                self.depth -= 1;
                *example = Example { has_head: true, has_key: true, is_in_value: true };
            }
            (CALL_END, _) => self.example = None,
            (KEY_END, Some(example)) => example.has_key = true,
            (VALUE, Some(example)) => example.is_in_value = example.has_key,
            (VALUE_END, Some(example)) => example.is_in_value = false,
            _ => {}
        }
    }

    fn end<'a>(&self, at: Ahead<'a>, around: &Around<'_>) -> Found<Ahead<'a>> {
        let Example { has_head, has_key, is_in_value } = self.example.unwrap_or_default();
        let closed = at.tag(VALUE_END).and_then(|rest| {
            let next = rest.space();
            let last_call = || next.maybe(CALL_END)?.end_of_turn();
            match (self.reading, is_in_value) {
                (Reading::Held, _) => require(!is_in_value).map(|()| next),
                (_, true) => require(!has_head).and_then(|()| last_call()),
                // The example may have slips of its own.
                _ if has_head && has_key => last_call().otherwise(|| next_pair(next, around)),
                _ => next.end_of_turn().otherwise(|| Ok(next.one_of(&[KEY, CALL_END])?.1)),
            }?;
            Ok(rest)
        });
        closed.otherwise(|| require(self.is_forgiving()).and_then(|()| slipped_end(at, around)))
    }
}

fn slipped_end<'a>(at: Ahead<'a>, around: &Around<'_>) -> Found<Ahead<'a>> {
    let unclosed =
        |at: Ahead<'a>| next_pair(at, around).otherwise(|| call_end(at, around.tools)).map(|_| at);
    unclosed(at).otherwise(|| match at.argument_tag()? {
        // The value is closed, and what follows has slipped.
        (VALUE_END, rest) => goes_on(rest, around.is_next_key)
            .otherwise(|| after_a_call(rest.argument_tags()?, around.tools))
            .map(|_| rest),
        (_, rest) => unclosed(rest.space()),
    })
}

fn next_pair<'a>(at: Ahead<'a>, around: &Around<'_>) -> Found<Ahead<'a>> {
    let (key, rest) = at.tag(KEY)?.space().key()?;
    require((around.is_next_key)(key))?;
    rest.maybe(KEY_END)?.space().tag(VALUE)
}

/// The call's closing tag, which may be doubled or come before the value's.
fn call_end<'a>(at: Ahead<'a>, tools: &Schemas) -> Found<Ahead<'a>> {
    let rest = at.tag(CALL_END)?.space();
    after_a_call(rest.tag(VALUE_END).otherwise(|| rest.strays(|at| at.tag(CALL_END)))?, tools)
}
