//! Where a value ends. Values have no escapes, so what follows a tag decides whether it is data.

use super::ahead::{Ahead, Found, Otherwise, require};
use super::head::{after_a_call, plain_name};
use super::slipped_end::{Around, next_pair, slipped_end};
use super::tags::{CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END};

/// How much of a turn is held back to see whether a value is ever closed.
const MAX_HELD_BYTES: usize = 8192;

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

/// A tag in a value.
pub(super) enum Mark {
    End,
    /// The value is not closed here, and may have been at an earlier tag.
    Unclear,
    Data {
        tag: &'static str,
        starts_a_head: bool,
    },
}

/// Follows the calls that a value opens, as a file with examples of them does.
#[derive(Clone)]
pub(super) struct ValueEnd {
    reading: Reading,
    pub(super) has_opened_a_call: bool,
    has_passed_a_closer: bool,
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
        Self {
            reading,
            has_opened_a_call: false,
            has_passed_a_closer: false,
            example: None,
            depth: 0,
        }
    }

    /// Whether the closing tag may be missing.
    pub(super) fn is_forgiving(&self) -> bool {
        self.reading == Reading::Forgiving && !self.has_opened_a_call
    }

    pub(super) fn mark<'a>(&self, at: Ahead<'a>, around: &Around<'_>) -> Found<(Mark, Ahead<'a>)> {
        let end = self.end(at, around).otherwise(|| self.never_closed(at, around));
        let end = end.map(|rest| match at.argument_tag() {
            Ok((VALUE_END, _)) => (Mark::End, rest),
            _ if self.has_passed_a_closer => (Mark::Unclear, at),
            _ => (Mark::End, rest),
        });
        end.otherwise(|| self.data(at))
    }

    fn data<'a>(&self, at: Ahead<'a>) -> Found<(Mark, Ahead<'a>)> {
        let (tag, rest) = at.one_of(&[CALL, CALL_END, KEY_END, VALUE, VALUE_END])?;
        let may_be_head = tag == CALL && self.reading != Reading::Held;
        let starts_a_head = may_be_head && plain_name(rest).optional()?.is_some();
        Ok((Mark::Data { tag, starts_a_head }, rest))
    }

    /// The call's closing tag ends a line, and text and other calls follow. All that could be data,
    /// so it counts only once the turn has ended without an end for this value.
    fn never_closed<'a>(&self, at: Ahead<'a>, around: &Around<'_>) -> Found<Ahead<'a>> {
        require(self.is_forgiving())?;
        let (_, text) = at.tag(CALL_END)?.one_of(&["\n", "\r\n"])?;
        require(text.text.len() <= MAX_HELD_BYTES)?;
        let (mut rest, tag) =
            text.find(|at| at.argument_tag().otherwise(|| at.one_of(&[CALL, CALL_END])));
        if let Some((tag, _)) = tag {
            // A guide has taken those calls for data, and has not held them to their schemas.
            require(tag == CALL && !around.tools.is_guided())?;
            after_a_call(rest, around.tools)?;
        }
        let mut as_data = self.clone();
        loop {
            let end = |at| as_data.end(at, around).map(|rest| (Mark::End, rest));
            match rest.find(|at| end(at).otherwise(|| as_data.data(at))) {
                (_, Some((Mark::Data { tag, starts_a_head }, after))) => {
                    as_data.pass(tag, starts_a_head);
                    rest = after;
                }
                (_, found) => {
                    require(found.is_none())?;
                    return rest.skip(rest.text.len()).end_of_turn().map(|_| at);
                }
            }
        }
    }

    /// Takes note of a tag that is data.
    pub(super) fn pass(&mut self, tag: &str, starts_a_head: bool) {
        self.has_opened_a_call |= tag == CALL;
        self.has_passed_a_closer |= tag == VALUE_END;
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
