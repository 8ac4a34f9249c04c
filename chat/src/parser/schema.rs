//! Which JSON types a tool's schema admits for an argument.
//!
//! The model writes strings without quotes, so only the schema can tell `"7"` from `7`.

use std::collections::HashMap;
use std::ops::{BitAnd, BitOr};

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::template::Tool;

/// References let a small schema describe an exponentially large one.
const MAX_VISITS: usize = 4096;
const MAX_DEPTH: usize = 64;

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Types(u8);

impl Types {
    const NONE: Self = Self(0);
    pub(super) const STRING: Self = Self(1);
    const INTEGER: Self = Self(2);
    const FRACTION: Self = Self(4);
    const BOOLEAN: Self = Self(8);
    const NULL: Self = Self(16);
    const ARRAY: Self = Self(32);
    const OBJECT: Self = Self(64);
    /// The schema does not say. This has one bit more than a list of all the types.
    pub(super) const UNKNOWN: Self = Self(u8::MAX);

    pub(super) fn admits(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    /// The type of valid JSON that has no space around it.
    pub(super) fn of_json(json: &str) -> Self {
        match json.as_bytes().first() {
            Some(b'"') => Self::STRING,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'n') => Self::NULL,
            Some(b'[') => Self::ARRAY,
            Some(b'{') => Self::OBJECT,
            _ if json.contains(['.', 'e', 'E']) => Self::FRACTION,
            _ => Self::INTEGER,
        }
    }

    fn of_value(value: Value) -> Self {
        match value.kind() {
            ValueKind::String => Self::STRING,
            ValueKind::Bool => Self::BOOLEAN,
            ValueKind::None => Self::NULL,
            ValueKind::Seq => Self::ARRAY,
            ValueKind::Map => Self::OBJECT,
            ValueKind::Number if !value.is_integer() => Self::FRACTION | Self::INTEGER,
            _ => Self::INTEGER,
        }
    }

    fn named(name: Value) -> Self {
        match name.as_str() {
            Some("string") => Self::STRING,
            Some("integer") => Self::INTEGER,
            Some("number") => Self::FRACTION | Self::INTEGER,
            Some("boolean") => Self::BOOLEAN,
            Some("null") => Self::NULL,
            Some("array") => Self::ARRAY,
            Some("object") => Self::OBJECT,
            _ => Self::UNKNOWN,
        }
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// The `parameters` of a request's tools, by name.
pub struct Schemas(HashMap<String, Value>);

impl Schemas {
    pub fn new(tools: &[Tool]) -> Self {
        // Reversed, so that the first of two with one name wins.
        Self(tools.iter().rev().map(|tool| (tool.name().to_owned(), tool.parameters())).collect())
    }

    /// Whether an argument may be a string, which the model writes without quotes.
    pub(crate) fn admits_text(&self, tool: &str, key: &str) -> bool {
        self.types_of(tool, key).admits(Types::STRING)
    }

    pub(super) fn types_of(&self, tool: &str, key: &str) -> Types {
        let Some(root) = self.0.get(tool) else { return Types::UNKNOWN };
        let mut walk = Walk { root, references: Vec::new(), visits: 0 };
        match walk.types(root, Some(key), 0) {
            Types::NONE => Types::UNKNOWN,
            types => types,
        }
    }
}

struct Walk<'a> {
    root: &'a Value,
    /// Those being followed, each with whether that is in search of a key.
    references: Vec<(Value, bool)>,
    visits: usize,
}

impl Walk<'_> {
    /// What `schema` admits for its member `key`, or without one, for itself.
    fn types(&mut self, schema: &Value, key: Option<&str>, depth: usize) -> Types {
        self.visits += 1;
        if self.visits > MAX_VISITS || depth > MAX_DEPTH {
            return Types::UNKNOWN;
        }
        let mut types = match key {
            None => stated_types(schema),
            Some(key) => member(schema, "properties")
                .and_then(|properties| member(&properties, key))
                .or_else(|| member(schema, "additionalProperties"))
                .map_or(Types::UNKNOWN, |property| self.types(&property, None, depth + 1)),
        };
        if let Some(reference) = member(schema, "$ref") {
            types = types & self.follow(reference, key, depth);
        }
        for part in list(schema, "allOf") {
            types = types & self.types(&part, key, depth + 1);
        }
        for keyword in ["anyOf", "oneOf"] {
            let branches = list(schema, keyword).map(|branch| self.types(&branch, key, depth + 1));
            // A form of the arguments that lacks the key says nothing about it.
            let branches = branches.filter(|&branch| key.is_none() || branch != Types::UNKNOWN);
            types = types & branches.reduce(Types::bitor).unwrap_or(Types::UNKNOWN);
        }
        types
    }

    fn follow(&mut self, reference: Value, key: Option<&str>, depth: usize) -> Types {
        let Some(target) = resolve(self.root, &reference) else { return Types::UNKNOWN };
        let visit = (reference, key.is_some());
        if self.references.contains(&visit) {
            // Going round a cycle adds no type.
            return Types::NONE;
        }
        self.references.push(visit);
        let types = self.types(&target, key, depth + 1);
        self.references.pop();
        types
    }
}

fn stated_types(schema: &Value) -> Types {
    let stated = [
        member(schema, "type").filter(|name| name.as_str().is_some()).map(Types::named),
        list(schema, "type").map(Types::named).reduce(Types::bitor),
        member(schema, "const").map(Types::of_value),
        list(schema, "enum").map(Types::of_value).reduce(Types::bitor),
    ];
    stated.into_iter().flatten().fold(Types::UNKNOWN, Types::bitand)
}

/// The target of a JSON pointer into the same schema.
fn resolve(root: &Value, reference: &Value) -> Option<Value> {
    let mut steps = reference.as_str()?.split('/');
    steps.next().filter(|&first| first == "#")?;
    steps.try_fold(root.clone(), |parent, step| match parent.kind() {
        ValueKind::Seq => parent.get_item_by_index(step.parse().ok()?).ok(),
        _ => member(&parent, &step.replace("~1", "/").replace("~0", "~")),
    })
}

fn member(object: &Value, name: &str) -> Option<Value> {
    object.get_attr(name).ok().filter(|value| !value.is_undefined())
}

fn list(object: &Value, name: &str) -> impl Iterator<Item = Value> + use<> {
    let list = member(object, name).filter(|value| value.kind() == ValueKind::Seq);
    list.and_then(|list| list.try_iter().ok()).into_iter().flatten()
}
