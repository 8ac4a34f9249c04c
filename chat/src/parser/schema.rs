//! Which JSON types a tool's schema admits for an argument.
//!
//! The model writes strings without quotes, so only the schema can tell `"7"` from `7`.

use std::collections::HashSet;
use std::ops::{BitAnd, BitOr};

use minijinja::Value;
use minijinja::value::ValueKind;

/// References let a small schema describe an exponentially large one.
const MAX_VISITS: usize = 4096;
const MAX_DEPTH: usize = 64;
/// Reading the values of an `enum` is cheaper than a visit.
const VALUES_PER_VISIT: usize = 16;

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Types(u8);

impl Types {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const STRING: Self = Self(1);
    pub(crate) const INTEGER: Self = Self(2);
    const FRACTION: Self = Self(4);
    pub(crate) const NUMBER: Self = Self(Self::INTEGER.0 | Self::FRACTION.0);
    const BOOLEAN: Self = Self(8);
    const NULL: Self = Self(16);
    pub(crate) const ARRAY: Self = Self(32);
    pub(crate) const OBJECT: Self = Self(64);
    /// The schema does not say. This has one bit more than a list of all the types.
    pub(crate) const UNKNOWN: Self = Self(u8::MAX);

    /// What the schema of a tool's arguments admits for `key`.
    pub(crate) fn of_argument(root: &Value, key: &str) -> Self {
        let mut walk = Walk { root, references: Vec::new(), visits: 0 };
        match walk.types(root, Some(key), 0) {
            Self::NONE => Self::UNKNOWN,
            types => types,
        }
    }

    pub(crate) fn admits(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    /// The type of valid JSON that has no space around it.
    pub(crate) fn of_json(json: &str) -> Self {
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
            ValueKind::Number if !value.is_integer() => Self::NUMBER,
            _ => Self::INTEGER,
        }
    }

    pub(crate) fn named(name: Option<&str>) -> Self {
        match name {
            Some("string") => Self::STRING,
            Some("integer") => Self::INTEGER,
            Some("number") => Self::NUMBER,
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

/// The keys that the schema of a tool's arguments has among its `properties`, in any of its forms.
pub(super) fn listed_keys(root: &Value) -> Vec<String> {
    let (mut keys, mut followed, mut schemas) = (Vec::new(), HashSet::new(), vec![root.clone()]);
    for _ in 0..MAX_VISITS {
        let Some(schema) = schemas.pop() else { break };
        let properties = member(&schema, "properties").filter(|it| it.kind() == ValueKind::Map);
        let listed = properties.and_then(|it| it.try_iter().ok()).into_iter().flatten();
        keys.extend(listed.map(|key| key.to_string()));
        schemas.extend(["allOf", "anyOf", "oneOf"].into_iter().flat_map(|it| list(&schema, it)));
        let reference = member(&schema, "$ref").filter(|it| followed.insert(it.to_string()));
        schemas.extend(reference.and_then(|reference| resolve(root, &reference)));
    }
    keys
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
            None => {
                self.visits += list(schema, "enum").count() / VALUES_PER_VISIT;
                stated_types(schema)
            }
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
    let named = |name: Value| Types::named(name.as_str());
    let stated = [
        member(schema, "type").filter(|name| name.as_str().is_some()).map(named),
        list(schema, "type").map(named).reduce(Types::bitor),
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
    list.and_then(|list| list.try_iter().ok()).into_iter().flatten().take(MAX_VISITS)
}
