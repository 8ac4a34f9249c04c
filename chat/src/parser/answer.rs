//! Finds the tool calls in the text that follows the reasoning.

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use super::markup::{Close, Markup};
use super::piece::{Piece, emit};
use super::quoting::escape;
use super::schema::{Schemas, Types};
use super::tags::{
    CALL, CALL_END, KEY, KEY_END, Miss, SPACE, VALUE, VALUE_END, find, head, one_of, skip_space,
};
use super::value::to_json;

/// The text that a step left unread. `Break` waits for more.
type Unread<'a> = ControlFlow<&'a str, &'a str>;

pub(super) struct Answer {
    tools: Option<Arc<Schemas>>,
    single_call: bool,
    /// Whether the first character, which is yet to come, decides if there are calls.
    is_undecided: bool,
    /// Text that may start a tag.
    pending: String,
    /// The text since the last call, while it is all white space. Next to a call, that is dropped.
    blank: Option<String>,
    call: Option<Call>,
    pub(super) calls: usize,
    pub(super) malformed_calls: usize,
}

struct Call {
    name: String,
    /// All its text so far, which becomes content if it breaks the grammar.
    source: String,
    keys: HashSet<String>,
    place: Place,
}

enum Place {
    /// After the head, or after a key, which is dropped unless its value comes next.
    BeforeTag {
        key: Option<String>,
    },
    InKey(String),
    InValue(Value),
}

enum Value {
    /// It can only be a string, so it is sent as it comes.
    Streamed,
    /// Its type depends on all its text.
    Collected(Types, String),
    /// Its key has a value already.
    Ignored,
}

/// What a step inside a call came to.
enum Outcome {
    Moved,
    NeedsText,
    Complete,
    Malformed,
}

impl Answer {
    pub(super) fn new(markup: &Markup) -> Self {
        Self {
            tools: markup.tools.clone(),
            single_call: markup.single_call,
            is_undecided: markup.calls_come_first,
            pending: String::new(),
            blank: Some(String::new()),
            call: None,
            calls: 0,
            malformed_calls: 0,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.single_call && self.calls > 0
    }

    pub(super) fn is_calling(&self) -> bool {
        self.call.is_some() || self.pending.starts_with(CALL)
    }

    pub(super) fn push(&mut self, text: &str, close: Option<Close>, out: &mut Vec<Piece>) {
        if !text.is_empty() && std::mem::take(&mut self.is_undecided) && !text.starts_with('<') {
            self.tools = None;
        }
        let Some(tools) = self.tools.clone() else { return emit(out, Piece::Content, text) };
        let text = std::mem::take(&mut self.pending) + text;
        let mut step = Continue(text.as_str());
        while let Continue(rest) = step {
            step = match self.call.take() {
                _ if self.is_full() => Break(""),
                Some(call) => self.read_call(call, rest, &tools, close, out),
                None => self.read_text(rest, close.is_some(), out),
            };
        }
        self.pending = step.break_value().unwrap_or_default().to_owned();
    }

    fn read_text<'a>(&mut self, text: &'a str, is_last: bool, out: &mut Vec<Piece>) -> Unread<'a> {
        let (before, found) = find(text, is_last, head);
        self.content(before, out);
        let Some((name, rest)) = found else {
            if is_last && self.calls == 0 {
                emit(out, Piece::Content, &self.blank.take().unwrap_or_default());
            }
            return Break(&text[before.len()..]);
        };
        out.push(Piece::CallStart(name.to_owned()));
        emit(out, Piece::Arguments, "{");
        self.call = Some(Call {
            name: name.to_owned(),
            source: text[before.len()..text.len() - rest.len()].to_owned(),
            keys: HashSet::new(),
            place: Place::BeforeTag { key: None },
        });
        Continue(rest)
    }

    fn content(&mut self, text: &str, out: &mut Vec<Piece>) {
        match &mut self.blank {
            Some(blank) if skip_space(text).is_empty() => *blank += text,
            blank => emit(out, Piece::Content, &(blank.take().unwrap_or_default() + text)),
        }
    }

    fn read_call<'a>(
        &mut self,
        mut call: Call,
        text: &'a str,
        tools: &Schemas,
        close: Option<Close>,
        out: &mut Vec<Piece>,
    ) -> Unread<'a> {
        let (outcome, rest) = call.advance(text, tools, close, out);
        call.source += &text[..text.len() - rest.len()];
        match (outcome, close) {
            (Outcome::Moved, _) => self.call = Some(call),
            (Outcome::NeedsText, None) => {
                self.call = Some(call);
                return Break(rest);
            }
            (Outcome::NeedsText, Some(Close::Cut)) => {
                out.push(Piece::CallDropped);
                return Break("");
            }
            (Outcome::Complete, _) => {
                emit(out, Piece::Arguments, "}");
                out.push(Piece::CallEnd);
                self.calls += 1;
                self.blank = Some(String::new());
            }
            (Outcome::Malformed, _) | (Outcome::NeedsText, Some(Close::EndToken)) => {
                out.push(Piece::CallDropped);
                self.malformed_calls += 1;
                self.content(&call.source, out);
            }
        }
        Continue(rest)
    }
}

impl Call {
    /// Reads up to the next tag, and returns the text after it.
    fn advance<'a>(
        &mut self,
        text: &'a str,
        tools: &Schemas,
        close: Option<Close>,
        out: &mut Vec<Piece>,
    ) -> (Outcome, &'a str) {
        match &mut self.place {
            Place::BeforeTag { key } => {
                let text = skip_space(text);
                match (one_of(text, &[KEY, VALUE, CALL_END]), key.clone()) {
                    (Ok((KEY, rest)), _) => self.go(Place::InKey(String::new()), rest),
                    (Ok((CALL_END, rest)), _) => (Outcome::Complete, rest),
                    (Ok((_, rest)), Some(key)) => {
                        let value = self.open_value(key, tools, out);
                        self.go(Place::InValue(value), rest)
                    }
                    (Err(Miss::NotYet), _) => (Outcome::NeedsText, text),
                    _ => (Outcome::Malformed, text),
                }
            }
            Place::InKey(key) => {
                // A key that lacks its closing tag must not swallow the calls that follow.
                let tags = [KEY_END, KEY, VALUE, VALUE_END, CALL, CALL_END];
                let (before, tag) = find(text, close.is_some(), |text| one_of(text, &tags));
                *key += before;
                match tag {
                    Some((KEY_END, rest)) => {
                        let key = Some(key.trim_matches(SPACE).to_owned());
                        self.go(Place::BeforeTag { key }, rest)
                    }
                    Some(_) => (Outcome::Malformed, &text[before.len()..]),
                    None => (Outcome::NeedsText, &text[before.len()..]),
                }
            }
            Place::InValue(value) => {
                let (before, end) = find(text, close.is_some(), |text| value_end(text, close));
                value.extend(before, out);
                let Some(rest) = end else { return (Outcome::NeedsText, &text[before.len()..]) };
                value.close(out);
                match rest {
                    "" => (Outcome::Complete, rest),
                    _ => self.go(Place::BeforeTag { key: None }, rest),
                }
            }
        }
    }

    fn go<'a>(&mut self, place: Place, rest: &'a str) -> (Outcome, &'a str) {
        self.place = place;
        (Outcome::Moved, rest)
    }

    fn open_value(&mut self, key: String, tools: &Schemas, out: &mut Vec<Piece>) -> Value {
        if self.keys.contains(&key) {
            return Value::Ignored;
        }
        let comma = if self.keys.is_empty() { "" } else { ", " };
        emit(out, Piece::Arguments, &format!("{comma}\"{}\": ", escape(&key)));
        let types = tools.types_of(&self.name, &key);
        self.keys.insert(key);
        if types != Types::STRING {
            return Value::Collected(types, String::new());
        }
        emit(out, Piece::Arguments, "\"");
        Value::Streamed
    }
}

impl Value {
    fn extend(&mut self, text: &str, out: &mut Vec<Piece>) {
        match self {
            Self::Streamed => emit(out, Piece::Arguments, &escape(text)),
            Self::Collected(_, collected) => *collected += text,
            Self::Ignored => {}
        }
    }

    fn close(&self, out: &mut Vec<Piece>) {
        match self {
            Self::Streamed => emit(out, Piece::Arguments, "\""),
            Self::Collected(types, text) => emit(out, Piece::Arguments, &to_json(text, *types)),
            Self::Ignored => {}
        }
    }
}

/// Values have no escapes, so the closing tag counts only where the call can go on after it.
/// Returns the text from the next tag, which is empty if the model ended its turn here.
fn value_end(text: &str, close: Option<Close>) -> Result<&str, Miss> {
    let rest = skip_space(one_of(text, &[VALUE_END])?.1);
    if rest.is_empty() && close == Some(Close::EndToken) {
        return Ok(rest);
    }
    one_of(rest, &[KEY, CALL_END]).map(|_| rest)
}
