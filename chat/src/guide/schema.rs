//! A JSON schema on its way to llguidance: its limits, its references, and its rule in a grammar.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::disjoint::overlaps;

pub(super) type Keywords = Map<String, Value>;

pub(super) const MAX_SCHEMA_BYTES: usize = 256 << 10;
pub(super) const MAX_PROPERTIES: usize = 1000;
/// llguidance's work grows with the square of these sizes, outside its own limits.
const KEYWORD_LIMITS: [(&str, usize, &str); 5] = [
    ("pattern", 2048, "bytes"),
    ("patternProperties", 32, "members"),
    ("properties", MAX_PROPERTIES, "members"),
    ("const", 4096, "bytes"),
    ("enum", 4096, "bytes in one string"),
];
/// Bounded, because a model that does not want to go on would write spaces up to its limit.
const JSON_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

/// Calls `visit` on a schema and then on all inside it. A reference can point anywhere, so that is
/// every object but those that are data or lists of names.
pub(super) fn each_schema(schema: &mut Value, visit: &mut impl FnMut(&mut Keywords)) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| each_schema(item, visit)),
        Value::Object(keywords) => {
            visit(keywords);
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("const" | "enum" | "default" | "examples", _) => {}
                    (
                        "properties" | "patternProperties" | "$defs" | "definitions",
                        Value::Object(named),
                    ) => {
                        named.values_mut().for_each(|inner| each_schema(inner, visit));
                    }
                    (_, inner) => each_schema(inner, visit),
                }
            }
        }
        _ => {}
    }
}

/// Takes out what would make llguidance pass over other keywords without a word.
pub(super) fn prepare(schema: &mut Value) {
    each_schema(schema, &mut |keywords| {
        // It ignores the keywords of later drafts than this one.
        keywords.shift_remove("$schema");
        // Only those drafts allow this, which names a place.
        if keywords.get("$id").and_then(Value::as_str).is_some_and(|id| id.starts_with('#')) {
            keywords.shift_remove("$id");
        }
        // Here it means nothing, but hides `prefixItems`.
        if !keywords.get("items").is_some_and(Value::is_array) {
            keywords.shift_remove("additionalItems");
        }
    });
}

/// The first keyword that is past its limit, and a message that says so.
pub(super) fn oversized(keywords: &Keywords) -> Option<(&'static str, String)> {
    KEYWORD_LIMITS.into_iter().find_map(|(keyword, limit, unit)| {
        let size = match keywords.get(keyword)? {
            Value::Object(members) if unit == "members" => members.len(),
            value => longest_string(value),
        };
        let message = || format!("`{keyword}` may have {limit} {unit}, but has {size}");
        (size > limit).then(|| (keyword, message()))
    })
}

fn longest_string(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(longest_string).max().unwrap_or(0),
        Value::Object(members) => {
            members.iter().map(|(key, it)| key.len().max(longest_string(it))).max().unwrap_or(0)
        }
        _ => 0,
    }
}

/// The target of a JSON pointer into `root`.
pub(super) fn resolve<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8().ok()?)
}

/// `part` of `root`, with copies of just what it refers to.
pub(super) fn standalone(part: Value, root: &Value) -> Result<Value, String> {
    let (mut references, mut copies, mut bytes) = (Vec::<Value>::new(), Vec::new(), 0);
    let mut next = Some(part);
    while let Some(mut copy) = next {
        each_schema(&mut copy, &mut |keywords| {
            for keyword in ["$id", "$anchor", "$defs", "definitions"] {
                keywords.shift_remove(keyword);
            }
            if let Some(reference) = keywords.get_mut("$ref") {
                let index = references.iter().position(|it| it == reference).unwrap_or_else(|| {
                    references.push(reference.clone());
                    references.len() - 1
                });
                *reference = format!("#/$defs/{index}").into();
            }
        });
        bytes += copy.to_string().len();
        check_bytes(bytes)?;
        copies.push(copy);
        let target =
            |reference| resolve(root, reference).cloned().ok_or_else(|| dangling(reference));
        next = references.get(copies.len() - 1).map(target).transpose()?;
    }
    let part = copies.remove(0);
    let definitions = copies.into_iter().enumerate().map(|(index, it)| (index.to_string(), it));
    Ok(json!({"allOf": [part], "$defs": definitions.collect::<Value>()}))
}

pub(super) fn dangling(reference: &Value) -> String {
    format!("`$ref` is {reference}, which is no pointer to a part of the same schema")
}

pub(super) fn check_bytes(bytes: usize) -> Result<(), String> {
    let message = || format!("it is larger than {} KiB", MAX_SCHEMA_BYTES >> 10);
    (bytes <= MAX_SCHEMA_BYTES).then_some(()).ok_or_else(message)
}

/// JSON of `schema`, an object, in llguidance's Lark syntax. Unless `is_lenient`, it compiles only
/// if all of it is enforced.
pub(super) fn json_rule(mut schema: Value, is_lenient: bool) -> Result<String, String> {
    let (root, mut too_large, mut may_overlap, mut steps) = (schema.clone(), None, false, 0);
    each_schema(&mut schema, &mut |keywords| {
        too_large = too_large.take().or_else(|| oversized(keywords));
        may_overlap = may_overlap || overlaps(keywords, &root, &mut steps);
    });
    if let Some((_, message)) = too_large {
        return Err(message);
    }
    // llguidance can show for itself that some branches are disjoint, but not through a `$ref`.
    schema["x-guidance"] = json!({
        "whitespace_pattern": JSON_SPACE, "lenient": is_lenient, "coerce_one_of": !may_overlap,
    });
    Ok(format!("%json {schema}"))
}

/// Lark's strings are JSON's.
pub(super) fn literal<const N: usize>(parts: [&str; N]) -> String {
    Value::from(parts.concat()).to_string()
}
