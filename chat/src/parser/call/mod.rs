//! Reads one call, from its head on, and repairs its slips where the names are offered ones.

mod values;

use std::collections::HashSet;

use super::ahead::{Ahead, Found, Miss, Otherwise, require};
use super::head::{Head, after_a_call, known_key};
use super::piece::{Piece, emit};
use super::quoting::Quotes;
use super::tags::{CALL, CALL_END, KEY, KEY_END, SPACE, VALUE, VALUE_END};
use super::tools::Schemas;
use values::OpenValue;

#[derive(Clone)]
pub(super) struct Call {
    /// Empty until it is found in a call that is all JSON.
    pub(super) name: String,
    /// All its text so far, which becomes content if it cannot be read.
    pub(super) source: String,
    /// Whether a newline follows each element, as in the older templates.
    has_gaps: bool,
    keys: HashSet<String>,
    /// Whether a tag slipped since the last key, so that the next must be a known one.
    has_slipped: bool,
    /// A known key whose value has not come. It is dropped, unless that comes in a key's tags.
    orphan: Option<String>,
    place: Place,
}

#[derive(Clone, Default)]
enum Place {
    #[default]
    BeforePair,
    InKey(String),
    AfterKey {
        key: String,
        space: String,
    },
    InValue(OpenValue),
    /// Nothing of the call has been sent yet.
    InObject(String, Quotes),
}

/// What a step inside a call came to.
pub(super) enum Outcome {
    Moved,
    NeedsText,
    Complete,
    Malformed,
}

type Step<'a> = (Outcome, Ahead<'a>);

impl Call {
    pub(super) fn new(head: Head<'_>, source: &str, out: &mut Vec<Piece>) -> Self {
        let (name, place) = match head {
            Head::Markup(name) => (name, Place::BeforePair),
            Head::Json(name) => {
                (name.unwrap_or_default(), Place::InObject(String::new(), Quotes::default()))
            }
        };
        let call = Self {
            name: name.to_owned(),
            source: source.to_owned(),
            has_gaps: source.ends_with('\n'),
            keys: HashSet::new(),
            has_slipped: false,
            orphan: None,
            place,
        };
        if call.has_started() {
            call.start(out);
        }
        call
    }

    /// Whether its name has been sent.
    pub(super) fn has_started(&self) -> bool {
        !matches!(self.place, Place::InObject(..))
    }

    fn start(&self, out: &mut Vec<Piece>) {
        out.push(Piece::CallStart(self.name.clone()));
        emit(out, Piece::Arguments, "{");
    }

    /// Reads up to the next tag, and returns the text after it.
    pub(super) fn advance<'a>(
        &mut self,
        at: Ahead<'a>,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> Step<'a> {
        match std::mem::take(&mut self.place) {
            Place::BeforePair => {
                self.before_pair(at.space(), tools).unwrap_or_else(|miss| stuck(miss, at.space()))
            }
            Place::InKey(key) => self.in_key(key, at, tools, out),
            Place::AfterKey { key, mut space } => {
                space += at.up_to(at.space());
                self.after_key(&key, &space, at.space(), tools, out).unwrap_or_else(|miss| {
                    self.place = Place::AfterKey { key, space };
                    stuck(miss, at.space())
                })
            }
            Place::InValue(open) => self.in_value(open, at, tools, out),
            Place::InObject(text, quotes) => self.in_object(text, quotes, at, tools, out),
        }
    }

    fn go<'a>(&mut self, place: Place, rest: Ahead<'a>) -> Step<'a> {
        self.place = place;
        (Outcome::Moved, rest)
    }

    /// Whether slips round `key` are repaired.
    fn knows(&self, key: &str, tools: &Schemas) -> bool {
        tools.repairable(&self.name).is_some_and(|tool| tool.has_key(key.trim_matches(SPACE)))
    }

    fn before_pair<'a>(&mut self, at: Ahead<'a>, tools: &Schemas) -> Found<Step<'a>> {
        if let Some(rest) = at.tag(KEY).optional()? {
            return Ok(self.go(Place::InKey(String::new()), rest));
        }
        if let Some(rest) = at.tag(CALL_END).otherwise(|| at.end_of_turn()).optional()? {
            return Ok((Outcome::Complete, rest));
        }
        require(tools.repairable(&self.name).is_some())?;
        if let Some(rest) = after_a_call(at, tools).optional()? {
            return Ok((Outcome::Complete, rest));
        }
        if let Some((_, rest)) = at.argument_tag().optional()? {
            self.has_slipped = true;
            return Ok((Outcome::Moved, rest));
        }
        known_key(at, |key| self.knows(key, tools))?;
        Ok(self.go(Place::InKey(String::new()), at))
    }

    fn in_key<'a>(
        &mut self,
        mut key: String,
        from: Ahead<'a>,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> Step<'a> {
        // A key that lacks its closing tag must not swallow the calls that follow.
        let (at, found) =
            from.find(|at| at.argument_tag().otherwise(|| at.one_of(&[CALL, CALL_END])));
        key += from.up_to(at);
        let Some((tag, rest)) = found else {
            self.place = Place::InKey(key);
            return (Outcome::NeedsText, at);
        };
        let is_plain = at.text.starts_with(KEY_END) && !self.has_slipped;
        let is_blank = key.trim_matches(SPACE).is_empty();
        let (key, rest) = match tag {
            CALL | CALL_END => return (Outcome::Malformed, at),
            VALUE if self.knows(&key, tools) => (key, at),
            _ if is_plain || self.knows(&key, tools) => (key, rest),
            VALUE if is_blank && let Some(orphan) = self.orphan.take() => (orphan, at),
            VALUE_END if self.adopt(&key, tools, out) => return (Outcome::Moved, rest),
            _ if is_blank && tools.repairable(&self.name).is_some() => {
                self.has_slipped = true;
                return self.go(Place::InKey(String::new()), rest);
            }
            _ => return (Outcome::Malformed, at),
        };
        self.has_slipped = false;
        self.go(Place::AfterKey { key, space: String::new() }, rest)
    }

    /// Makes `text` the value of the key that has none, if there is one.
    fn adopt(&mut self, text: &str, tools: &Schemas, out: &mut Vec<Piece>) -> bool {
        let Some(key) = self.orphan.take() else { return false };
        let mut value = self.open_value(&key, tools, out).value;
        value.extend(text, out);
        value.close(out);
        true
    }

    fn after_key<'a>(
        &mut self,
        key: &str,
        space: &str,
        at: Ahead<'a>,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> Found<Step<'a>> {
        let is_known = self.knows(key, tools);
        if at.one_of(&[KEY, CALL_END]).optional()?.is_some() {
            if is_known {
                self.orphan = Some(key.to_owned());
            } else {
                self.adopt(key, tools, out);
            }
            return Ok((Outcome::Moved, at));
        }
        let opened = match is_known {
            true => at.argument_tag().optional()?,
            false => Some((VALUE, at.tag(VALUE)?)),
        };
        let rest = match opened {
            Some((VALUE, rest)) if is_known => {
                let second = rest.tag(VALUE).optional()?;
                // A value may be just that tag.
                let is_data = second.map_or(Ok(None), |it| it.tag(VALUE_END).optional())?.is_some();
                second.filter(|_| !is_data).unwrap_or(rest)
            }
            Some((VALUE, rest)) => rest,
            // An empty value that lacks its opening tag.
            Some((VALUE_END, rest)) if ends_pair(rest)? => at,
            Some((_, rest)) => {
                let place = Place::AfterKey { key: key.to_owned(), space: String::new() };
                return Ok(self.go(place, rest));
            }
            None => require(!at.text.is_empty()).map(|()| at)?,
        };
        let mut open = self.open_value(key, tools, out);
        if opened.is_none() {
            open.lacks_opener = true;
            // Indentation is the value's own, but not what only parts it from the key.
            let own = if space == " " { "" } else { space.strip_prefix('\n').unwrap_or(space) };
            open.value.extend(own, out);
        }
        Ok(self.go(Place::InValue(open), rest))
    }
}

fn ends_pair(at: Ahead<'_>) -> Found<bool> {
    Ok(at.space().one_of(&[KEY, CALL_END]).optional()?.is_some())
}

fn stuck(miss: Miss, at: Ahead<'_>) -> Step<'_> {
    // At the end of the turn, the start of a tag is what is left of a call that was cut short.
    let is_cut = [KEY, VALUE, CALL_END].iter().any(|tag| tag.starts_with(at.text));
    let needs_text = miss == Miss::NotYet || is_cut;
    (if needs_text { Outcome::NeedsText } else { Outcome::Malformed }, at)
}
