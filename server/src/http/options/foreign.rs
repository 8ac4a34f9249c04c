//! Other servers' fields, with values of a shape that we do not know.
//!
//! Clients use such common names as `format` and `usage` for ends of their own. Such a value is
//! logged and dropped. One that plainly asks for something stays, so that its reader refuses it.

use laguna_chat::switch_from_word;
use serde_json::value::RawValue;

use crate::http::fields::{Fields, as_text};
use crate::http::remarks::say_no_effect;

#[derive(Clone, Copy)]
enum Shape {
    Number,
    /// With the value that it has when it is absent.
    Boolean(bool),
    /// A boolean, a number or a word.
    Switch,
    SwitchOrObject,
    Object,
    /// An object or a word that names a format.
    Format,
    /// Anything but a boolean and an empty list.
    Filled,
}

type Shapes = [(&'static str, Shape)];

const AT_THE_TOP: &Shapes = &[
    ("max_new_tokens n_predict num_predict max_tokens_to_sample min_new_tokens", Shape::Number),
    ("n_cmpl repeat_penalty rep_pen sampling_seed random_seed speculative.n_max", Shape::Number),
    ("thinking_budget thinking_budget_tokens", Shape::Number),
    ("reasoning_budget reasoning_budget_tokens", Shape::Number),
    ("do_sample include_reasoning", Shape::Boolean(true)),
    ("preserve_thinking", Shape::Switch),
    ("reasoning think thinking enable_thinking", Shape::SwitchOrObject),
    ("usage text output_config structured_outputs", Shape::Object),
    ("format output_format", Shape::Format),
    ("json_schema guided_json stop_strings extra_key", Shape::Filled),
];

/// In `thinking`, `reasoning`, `output_config` and `usage`.
const INSIDE: &Shapes = &[
    ("budget_tokens max_tokens", Shape::Number),
    ("exclude include", Shape::Boolean(false)),
    ("type enabled effort", Shape::Switch),
];

pub(super) fn sift(fields: Fields<'_>) -> Fields<'_> {
    keep_meant(fields, AT_THE_TOP)
}

/// The member `name`, if it is an object.
pub(in crate::http) fn sifted_object<'a>(fields: &'a Fields<'_>, name: &str) -> Option<Fields<'a>> {
    Some(keep_meant(Fields::of(fields.raw(name)?, name)?, INSIDE))
}

fn keep_meant<'a>(mut fields: Fields<'a>, shapes: &Shapes) -> Fields<'a> {
    for &(names, shape) in shapes {
        for name in names.split(' ') {
            if fields.peek(name).is_some_and(|raw| !shape.is_meant_by(raw)) {
                say_no_effect(&fields, name);
                fields.remove(name);
            }
        }
    }
    fields
}

impl Shape {
    fn is_meant_by(self, raw: &RawValue) -> bool {
        let (json, word) = (raw.get(), as_text(raw));
        let is_boolean = matches!(json, "true" | "false");
        let asks_for_json = || {
            word.as_ref()
                .is_some_and(|it| it.contains('{') || it.to_lowercase().starts_with("json"))
        };
        match self {
            Self::Number => json.contains(|it: char| it.is_ascii_digit()),
            Self::Boolean(usual) => {
                is_boolean || switch_from_word(word.as_deref().unwrap_or(json)) == Some(!usual)
            }
            Self::Switch => !json.starts_with(['[', '{']),
            Self::SwitchOrObject => !json.starts_with('['),
            Self::Object => json.starts_with('{') || asks_for_json(),
            Self::Format => match Fields::of(raw, "") {
                Some(it) => it.names().count() > 0 && it.text("type").as_deref() != Some("text"),
                None => asks_for_json(),
            },
            Self::Filled => !is_boolean && json != "[]",
        }
    }
}
