//! The grammar of an answer, in llguidance's Lark syntax: JSON, tool calls, or either.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use crate::parser::{CALL, CALL_END, KEY, KEY_END, Schemas, VALUE, VALUE_END};
use crate::template::Tool;

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// llguidance's work grows with the square of these sizes, outside its own limits.
const KEYWORD_LIMITS: [(&str, usize, &str); 5] = [
    ("pattern", 2048, "bytes"),
    ("patternProperties", 32, "members"),
    ("properties", 1000, "members"),
    ("const", 4096, "bytes"),
    ("enum", 4096, "bytes in one string"),
];
/// Each optional argument adds to the parser's work at all the others.
const MAX_TYPED_ARGUMENTS: usize = 128;
/// Bounded, because a model that does not want to go on would write spaces up to its limit.
const JSON_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

/// What the content must be.
pub struct Format {
    pub schema: Map<String, Value>,
    /// Whether a keyword that cannot be enforced is an error, rather than ignored.
    pub is_strict: bool,
}

/// The calls that the model may write.
pub(crate) struct Calls<'a> {
    /// At least one, each with a name that the format can spell.
    pub(crate) tools: Vec<&'a Tool>,
    pub(crate) schemas: &'a Schemas,
    /// What the model's template puts after each element: a newline, or nothing.
    pub(crate) gap: &'static str,
}

/// The grammar of content in `format`, or of calls by `call_rules`, whichever are given.
pub(super) fn lark(format: Option<&Format>, call_rules: Option<&str>) -> Result<String, String> {
    let content = format.map(|it| json_rule(it.schema.clone(), it.is_strict)).transpose()?;
    let forms = [content.as_deref(), call_rules.map(|_| "call+")].into_iter().flatten();
    let start = forms.collect::<Vec<_>>().join(" | ");
    let lark = format!("start: {start}\n{}", call_rules.unwrap_or_default());
    if lark.len() > MAX_GRAMMAR_BYTES {
        return Err(format!("it is larger than {} KiB", MAX_GRAMMAR_BYTES >> 10));
    }
    Ok(lark)
}

impl Calls<'_> {
    /// Calls whose arguments follow their tool's schema; `None` if that is too much to write.
    pub(super) fn typed_rules(&self) -> Option<String> {
        let mut rules = self.shared_rules();
        for (index, tool) in self.tools.iter().enumerate() {
            let head = literal([CALL, tool.name(), self.gap]);
            let arguments = self.arguments(tool)?;
            writeln!(rules, "call{index}: {head} {arguments} end").ok()?;
            if rules.len() > MAX_GRAMMAR_BYTES {
                return None;
            }
        }
        let calls: Vec<_> = (0..self.tools.len()).map(|index| format!("call{index}")).collect();
        Some(format!("{rules}call: {}\n", calls.join(" | ")))
    }

    pub(super) fn untyped_rules(&self) -> String {
        let heads = self.tools.iter().map(|tool| literal([CALL, tool.name(), self.gap]));
        let heads = heads.collect::<Vec<_>>().join(" | ");
        format!("{}HEAD: {heads}\ncall: HEAD pair* end\n", self.shared_rules())
    }

    fn shared_rules(&self) -> String {
        let (key, key_end) = (literal([KEY]), literal([KEY_END, self.gap, VALUE]));
        let (value_end, end) = (literal([VALUE_END]), literal([CALL_END, self.gap]));
        let gap = if self.gap.is_empty() { String::new() } else { literal([self.gap]) };
        format!(
            "KEY: {key} /[^<>\\s]{{1,128}}/ {key_end}\n\
             value[lazy]: /(?s:.*)/ {value_end}\n\
             text: value {gap}\n\
             pair: KEY text\n\
             end: {end}\n"
        )
    }

    /// The schema's own arguments in its order, and then any others that it allows.
    fn arguments(&self, tool: &Tool) -> Option<String> {
        let schema = serde_json::to_value(tool.parameters()).ok()?;
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let listed = schema["properties"].as_object().into_iter().flat_map(Map::keys);
        let unlisted = required.iter().filter_map(Value::as_str);
        let unlisted = unlisted.filter(|key| schema["properties"].get(key).is_none());
        let keys: Vec<&str> = listed.map(String::as_str).chain(unlisted).collect();
        let is_composed = ["$ref", "allOf", "anyOf", "oneOf", "patternProperties"]
            .into_iter()
            .any(|keyword| schema.get(keyword).is_some());
        if is_composed || keys.len() > MAX_TYPED_ARGUMENTS || keys.iter().any(|it| it.contains('<'))
        {
            return Some("pair*".to_owned());
        }

        let mut rule = String::new();
        for key in keys {
            let opening = literal([KEY, key, KEY_END, self.gap, VALUE]);
            let count = if required.iter().any(|name| name == key) { "" } else { "?" };
            write!(
                rule,
                "({opening} {}){count} ",
                self.value(tool, key, &schema).as_deref().unwrap_or("text")
            )
            .ok()?;
            if rule.len() > MAX_GRAMMAR_BYTES {
                return None;
            }
        }
        let is_open = !matches!(schema["additionalProperties"], Value::Null | Value::Bool(false));
        Some(rule + if is_open { "pair*" } else { "" })
    }

    /// An argument's value, with its closing tag; `None` is any text.
    fn value(&self, tool: &Tool, key: &str, schema: &Value) -> Option<String> {
        let property = schema["properties"][key].as_object()?;
        check_sizes(property).ok()?;
        if !self.schemas.admits_text(tool.name(), key) {
            let mut property = property.clone();
            for name in ["$defs", "definitions"] {
                if let Some(definitions) = schema.get(name) {
                    property.entry(name).or_insert_with(|| definitions.clone());
                }
            }
            let end = literal([VALUE_END, self.gap]);
            return Some(format!("{} {end}", json_rule(property, false).ok()?));
        }
        let listed = property.get("enum").and_then(Value::as_array).map(Vec::as_slice);
        let options = listed.or(property.get("const").map(std::slice::from_ref))?;
        let spell = |option: &Value| match option {
            Value::String(text) => literal([text, VALUE_END, self.gap]),
            other => literal([&other.to_string(), VALUE_END, self.gap]),
        };
        let options: Vec<String> = options.iter().map(spell).collect();
        (!options.is_empty()).then(|| format!("({})", options.join(" | ")))
    }
}

fn json_rule(mut schema: Map<String, Value>, is_strict: bool) -> Result<String, String> {
    check_sizes(&schema)?;
    let options =
        json!({"whitespace_pattern": JSON_SPACE, "lenient": !is_strict, "coerce_one_of": true});
    schema.insert("x-guidance".to_owned(), options);
    Ok(format!("%json {}", Value::Object(schema)))
}

fn check_sizes(schema: &Map<String, Value>) -> Result<(), String> {
    for (keyword, limit, unit) in KEYWORD_LIMITS {
        let size = match schema.get(keyword) {
            Some(Value::String(text)) => text.len(),
            Some(Value::Object(members)) => members.len(),
            Some(Value::Array(items)) => {
                items.iter().filter_map(Value::as_str).map(str::len).max().unwrap_or(0)
            }
            _ => 0,
        };
        if size > limit {
            return Err(format!("`{keyword}` may have {limit} {unit}, but has {size}"));
        }
    }
    let inner = schema.values().flat_map(|value| match value {
        Value::Array(items) => items.as_slice(),
        value => std::slice::from_ref(value),
    });
    inner.filter_map(Value::as_object).try_for_each(check_sizes)
}

/// Lark's strings are JSON's.
fn literal<const N: usize>(parts: [&str; N]) -> String {
    Value::from(parts.concat()).to_string()
}
