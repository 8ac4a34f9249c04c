//! A JSON request body, read one field at a time so that every error names its field.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;

use axum::http::StatusCode;
use laguna_chat::mend_surrogates;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::error::ApiError;
use super::limits::check_shape;
use super::remarks::{quoted, say_once};

type RawMembers<'a> = HashMap<String, &'a RawValue>;

/// The members of the body's object, or of one inside it. Null is the same as absent. It keeps
/// track of which have been asked for, so that the others can be refused or logged.
pub(super) struct Fields<'a> {
    /// The way to this object, such as `messages[1].`.
    prefix: String,
    members: HashMap<String, Member<'a>>,
}

struct Member<'a> {
    raw: Cow<'a, RawValue>,
    is_read: Cell<bool>,
}

impl<'a> Fields<'a> {
    fn new(prefix: String, members: impl Iterator<Item = (String, Cow<'a, RawValue>)>) -> Self {
        let members = members.filter(|(_, raw)| raw.get() != "null");
        let members = members.map(|(name, raw)| (name, Member { raw, is_read: false.into() }));
        Self { prefix, members: members.collect() }
    }

    fn borrowing(prefix: String, members: RawMembers<'a>) -> Self {
        Self::new(prefix, members.into_iter().map(|(name, raw)| (name, Cow::Borrowed(raw))))
    }

    pub(super) fn parse(body: &'a [u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        check_shape(body)?;
        let text = str::from_utf8(body).map_err(|error| not_json(&error))?;
        Ok(match mend_surrogates(text) {
            Cow::Borrowed(text) => Self::borrowing(String::new(), top_members(text)?),
            Cow::Owned(text) => {
                let members = top_members(&text)?.into_iter();
                Self::new(
                    String::new(),
                    members.map(|(name, it)| (name, Cow::Owned(it.to_owned()))),
                )
            }
        })
    }

    /// `None` if `raw` is not an object. `param` is the way to it.
    pub(super) fn of(raw: &'a RawValue, param: &str) -> Option<Self> {
        let members = raw.get().starts_with('{').then(|| serde_json::from_str(raw.get()))?;
        Some(Self::borrowing(format!("{param}."), members.ok()?))
    }

    /// These fields, with the members of each object in `holders` in that object's place. A holder
    /// that has no object anywhere in it stays as a field.
    pub(super) fn unwrapping(&self, holders: &[&str]) -> Result<Fields<'_>, ApiError> {
        let mut all = RawMembers::new();
        let is_filled = |name: &&str| self.raw(name).is_some_and(|raw| raw.get().contains('{'));
        let holders: Vec<_> = holders.iter().copied().filter(is_filled).collect();
        for holder in &holders {
            all.extend(self.get::<RawMembers<'_>>(holder)?.unwrap_or_default());
        }
        for (name, member) in self.members.iter().filter(|it| !holders.contains(&it.0.as_str())) {
            let inner = all.insert(name.clone(), &member.raw);
            if inner.is_some_and(|inner| inner.get() != member.raw.get()) {
                say_once(format_args!("a request has {} twice; the outer one wins", quoted(name)));
            }
        }
        Ok(Fields::borrowing(self.prefix.clone(), all))
    }

    pub(super) fn raw(&self, name: &str) -> Option<&RawValue> {
        let member = self.members.get(name)?;
        member.is_read.set(true);
        Some(&member.raw)
    }

    /// Which of several names for one setting to read: the first that is there.
    pub(super) fn first<'n>(&self, names: &[&'n str]) -> &'n str {
        let mut sent = names.iter().filter_map(|&name| Some((name, self.raw(name)?.get())));
        let Some((first, value)) = sent.next() else { return names[0] };
        for (other, _) in sent.filter(|&(_, other)| other != value) {
            say_once(format_args!("a request has `{first}`, which wins over its `{other}`"));
        }
        first
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.members.remove(name);
    }

    /// In no order.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.members.keys().map(String::as_str)
    }

    /// As [`Self::raw`], but the member does not count as asked for.
    pub(super) fn peek(&self, name: &str) -> Option<&RawValue> {
        self.members.get(name).map(|member| &*member.raw)
    }

    /// The members that nobody has asked for, in no order.
    pub(super) fn unread(&self) -> impl Iterator<Item = &str> {
        self.members.iter().filter(|(_, it)| !it.is_read.get()).map(|(name, _)| name.as_str())
    }

    pub(super) fn get<'s, T: Deserialize<'s>>(&'s self, name: &str) -> Result<Option<T>, ApiError> {
        self.raw(name).map(|raw| decode(raw, &self.param(name))).transpose()
    }

    pub(super) fn require<'s, T: Deserialize<'s>>(&'s self, name: &str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| self.missing(name))
    }

    pub(super) fn object(&self, name: &str) -> Result<Option<Fields<'_>>, ApiError> {
        Ok(self.get(name)?.map(|members| Fields::borrowing(self.param(name) + ".", members)))
    }

    /// The objects of a list, which is empty if it is absent. Each is parsed when it is reached.
    pub(super) fn list(
        &self,
        name: &str,
    ) -> Result<impl ExactSizeIterator<Item = Result<Fields<'_>, ApiError>>, ApiError> {
        let (items, list) = (self.get::<Vec<&RawValue>>(name)?, self.param(name));
        Ok(items.unwrap_or_default().into_iter().enumerate().map(move |(index, raw)| {
            let param = format!("{list}[{index}]");
            Ok(Fields::borrowing(format!("{param}."), decode(raw, &param)?))
        }))
    }

    /// `None` if the field is anything but a string.
    pub(super) fn text(&self, name: &str) -> Option<String> {
        as_text(self.raw(name)?)
    }

    pub(super) fn missing(&self, name: &str) -> ApiError {
        let param = self.param(name);
        ApiError::invalid(&param, format!("`{param}` is required."))
    }

    /// `expected` lists what the field may be, such as "`a` or `b`".
    pub(super) fn unknown(&self, name: &str, found: &str, expected: &str) -> ApiError {
        let param = self.param(name);
        ApiError::invalid(&param, format!("`{param}` must be {expected}, but is `{found}`."))
    }

    pub(super) fn param(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// `None` for anything but a string.
pub(super) fn as_text(raw: &RawValue) -> Option<String> {
    raw.get().starts_with('"').then(|| serde_json::from_str(raw.get()).ok())?
}

fn not_json(error: &impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("The body is not valid JSON: {error}."))
}

fn top_members(body: &str) -> Result<RawMembers<'_>, ApiError> {
    serde_json::from_str(body).map_err(|error| match error.is_data() {
        true => ApiError::new(StatusCode::BAD_REQUEST, "The body must be a JSON object."),
        false => not_json(&error),
    })
}

/// `name` is the way to `raw`.
fn decode<'a, T: Deserialize<'a>>(raw: &'a RawValue, name: &str) -> Result<T, ApiError> {
    let mut deserializer = serde_json::Deserializer::from_str(raw.get());
    serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        let param = match error.path().to_string() {
            path if path == "." => name.to_owned(),
            path if path.starts_with('[') => format!("{name}{path}"),
            path => format!("{name}.{path}"),
        };
        // The position counts from the start of the field, and would mislead.
        let reason = error.inner().to_string();
        let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
        ApiError::invalid(&param, format!("Invalid `{param}`: {}.", in_json_terms(reason)))
    })
}

/// Replaces the Rust type at the end of one of serde's messages.
fn in_json_terms(reason: &str) -> String {
    let Some((found, expected)) = reason.rsplit_once(", expected ") else {
        return reason.to_owned();
    };
    let expected = match expected {
        "f32" => "a number",
        "i64" => "an integer",
        "usize" => "an integer that is not negative",
        "u32" => "a token id",
        "a sequence" => "a list",
        "a map" => "an object",
        other => other,
    };
    format!("{found}, expected {expected}")
}
