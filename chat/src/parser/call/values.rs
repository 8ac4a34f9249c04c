//! Reads a call's values, between their tags or in an object, and sends them as JSON.

use super::{Call, Outcome, Place, Step};
use crate::parser::ahead::Ahead;
use crate::parser::json_call;
use crate::parser::piece::{Piece, emit};
use crate::parser::quoting::{Quotes, escape};
use crate::parser::schema::Types;
use crate::parser::slipped_end::Around;
use crate::parser::tags::{SPACE, VALUE};
use crate::parser::tools::{Access, Schemas};
use crate::parser::value::Value;
use crate::parser::value_end::{Mark, Reading, ValueEnd};

#[derive(Clone)]
pub(super) struct OpenValue {
    pub(super) value: Value,
    end: ValueEnd,
    /// For a value that a grammar holds to JSON.
    quotes: Option<Quotes>,
    pub(super) lacks_opener: bool,
}

impl Call {
    /// Sends the key. False if it has a value already.
    fn write_key(&mut self, key: &str, out: &mut Vec<Piece>) -> bool {
        let comma = if self.keys.is_empty() { "" } else { ", " };
        let is_new = self.keys.insert(key.to_owned());
        if is_new {
            emit(out, Piece::Arguments, &format!("{comma}\"{}\": ", escape(key)));
        }
        is_new
    }

    pub(super) fn open_value(
        &mut self,
        key: &str,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> OpenValue {
        let (key, tool) = (key.trim_matches(SPACE), tools.get(&self.name));
        let types = tool.map_or(Types::UNKNOWN, |tool| tool.types_of(key));
        let reading = match tool.map(|tool| tool.access) {
            Some(Access::Held) => Reading::Held,
            _ if self.knows(key, tools) => Reading::Forgiving,
            _ => Reading::Plain,
        };
        let is_json = reading == Reading::Held && !types.admits(Types::STRING);
        self.orphan = None;
        OpenValue {
            value: if self.write_key(key, out) { Value::open(types, out) } else { Value::Ignored },
            end: ValueEnd::new(reading),
            quotes: is_json.then(Quotes::default),
            lacks_opener: false,
        }
    }

    pub(super) fn in_value<'a>(
        &mut self,
        mut open: OpenValue,
        from: Ahead<'a>,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> Step<'a> {
        let next_key = |key: &str| {
            let is_next = self.knows(key, tools) && !self.keys.contains(key);
            tools.get(&self.name).filter(|_| is_next).map(|tool| tool.types_of(key))
        };
        let around = Around { tools, next_key: &next_key };
        let quoted = open.quotes.as_mut().map_or(0, |quotes| quotes.until_tag(from.text));
        let (at, found) = from.skip(quoted).find(|at| open.end.mark(at, &around));
        let text = from.up_to(at);
        // Where the closing tag is missing, the newline before the next tag is not the value's.
        let gap = text.strip_suffix('\n').filter(|_| self.has_gaps && open.end.is_forgiving());
        let (outcome, rest) = match found {
            Some((Mark::End, rest)) => {
                let is_unclosed = rest.text.len() == at.text.len();
                open.value.extend(gap.filter(|_| is_unclosed).unwrap_or(text), out);
                open.value.close(out);
                return (Outcome::Moved, rest);
            }
            Some((Mark::Unclear, rest)) => (Outcome::Malformed, rest),
            Some((Mark::Data { tag, starts_a_head }, rest)) => {
                open.end.pass(tag, starts_a_head);
                // Then the text so far was not the value.
                let is_opener = tag == VALUE && open.lacks_opener && !open.end.has_opened_a_call;
                let is_next_value = tag == VALUE
                    && open.end.is_forgiving()
                    && around.ends_with_a_key(&self.source, text);
                (if is_opener || is_next_value { Outcome::Malformed } else { Outcome::Moved }, rest)
            }
            None => {
                let settled = gap.filter(|_| from.close.is_none()).unwrap_or(text);
                (Outcome::NeedsText, from.skip(settled.len()))
            }
        };
        open.value.extend(from.up_to(rest), out);
        self.place = Place::InValue(open);
        (outcome, rest)
    }

    pub(super) fn in_object<'a>(
        &mut self,
        mut text: String,
        mut quotes: Quotes,
        from: Ahead<'a>,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> Step<'a> {
        let rest = from.skip(quotes.until_tag(from.text));
        text += from.up_to(rest);
        let is_over = !rest.text.is_empty() || rest.end_of_turn().is_ok();
        let name = Some(self.name.as_str()).filter(|name| !name.is_empty());
        let read = is_over.then(|| json_call::read(name, &text, tools));
        let Some(Some((name, arguments))) = read else {
            self.place = Place::InObject(text, quotes);
            return (if is_over { Outcome::Malformed } else { Outcome::NeedsText }, rest);
        };
        self.name = name;
        self.start(out);
        for (key, json) in arguments {
            if self.write_key(&key, out) {
                emit(out, Piece::Arguments, &json);
            }
        }
        (Outcome::Moved, rest)
    }
}
