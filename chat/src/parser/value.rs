//! From the text of an argument to its JSON.

use serde::de::IgnoredAny;

use super::piece::{Piece, emit};
use super::python_literal;
use super::quoting::{escape, quote};
use super::schema::Types;
use super::tags::SPACE;

/// A value that is being written.
#[derive(Clone)]
pub(super) enum Value {
    /// It can only be a string, so it is sent as it comes.
    Streamed,
    /// Its type depends on all its text.
    Collected(Types, String),
    /// Its key has a value already.
    Ignored,
}

impl Value {
    pub(super) fn open(types: Types, out: &mut Vec<Piece>) -> Self {
        if types != Types::STRING {
            return Self::Collected(types, String::new());
        }
        emit(out, Piece::Arguments, "\"");
        Self::Streamed
    }

    pub(super) fn extend(&mut self, text: &str, out: &mut Vec<Piece>) {
        match self {
            Self::Streamed => emit(out, Piece::Arguments, &escape(text)),
            Self::Collected(_, collected) => *collected += text,
            Self::Ignored => {}
        }
    }

    pub(super) fn close(&self, out: &mut Vec<Piece>) {
        match self {
            Self::Streamed => emit(out, Piece::Arguments, "\""),
            Self::Collected(types, text) => emit(out, Piece::Arguments, &to_json(text, *types)),
            Self::Ignored => {}
        }
    }
}

/// Text that fits none of `types` is passed on, and the client tells the model what was wrong.
fn to_json(text: &str, types: Types) -> String {
    let json = strict_json(text);
    let typed = if types == Types::UNKNOWN {
        json
    } else if types.admits(Types::STRING) {
        json.filter(|json| {
            let found = Types::of_json(json);
            found != Types::STRING && types.admits(found)
        })
    } else {
        json.or_else(|| python_literal::to_json(text))
    };
    typed.unwrap_or_else(|| quote(text))
}

/// Valid JSON again, with `", "`, `": "` and no needless escape. Numbers keep their digits.
pub(super) fn strict_json(text: &str) -> Option<String> {
    serde_json::from_str::<IgnoredAny>(text).ok()?;
    let (mut json, mut rest) = (String::new(), text);
    while let Some(character) = rest.chars().next() {
        let mut length = character.len_utf8();
        match character {
            '"' => {
                let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
                json += &quote(&strings.next()?.ok()?);
                length = strings.byte_offset();
            }
            ',' | ':' => json.extend([character, ' ']),
            _ if SPACE.contains(&character) => {}
            _ => json.push(character),
        }
        rest = &rest[length..];
    }
    Some(json)
}
