//! The grammar of one tool's calls from after its name, in llguidance's Lark syntax.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::forms::{Expansion, Form};
use super::schema::{MAX_PROPERTIES, MAX_SCHEMA_BYTES, json_rule, literal, standalone};
use super::text_value::{self, ANY_TEXT};
use crate::parser::{CALL_END, KEY, KEY_END, SPACE, Types, VALUE, VALUE_END};

/// Each argument has its own copy of the definitions that it uses.
const MAX_GRAMMAR_BYTES: usize = 4 * MAX_SCHEMA_BYTES;
/// What cannot be said of the arguments as a whole.
pub(super) const NOT_AT_THE_TOP: [&str; 5] =
    ["patternProperties", "minProperties", "maxProperties", "const", "enum"];

/// A type that is written as JSON: its names, how its text starts, and the keywords that narrow it.
const STRUCTURED: [(&str, &str, &[&str]); 3] = [
    (
        "number",
        "/[-0-9]/",
        &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    ),
    ("array", "\"[\"", &["items", "prefixItems", "minItems", "maxItems"]),
    (
        "object",
        "\"{\"",
        &[
            "properties",
            "required",
            "additionalProperties",
            "patternProperties",
            "minProperties",
            "maxProperties",
        ],
    ),
];

pub(super) struct Arguments<'a> {
    pub(super) schema: &'a Value,
    /// The schema as it was sent, by which the parser gives each value its type.
    pub(super) sent: &'a minijinja::Value,
    /// What the model's template puts after each element: a newline, or nothing.
    pub(super) gap: &'static str,
}

#[derive(Default)]
struct Rules {
    lark: String,
    values: usize,
    /// Of finding the values' forms.
    steps: usize,
}

impl Arguments<'_> {
    /// It passes over keywords that llguidance does not know, so the schema must compile as JSON.
    pub(super) fn lark(&self) -> Result<String, String> {
        let mut rules = Rules::default();
        let mut steps = 0;
        let mut forms = Expansion::new(self.schema, &mut steps).forms(&[self.schema])?;
        forms.retain(|form| form.types().admits(Types::OBJECT));
        let mut lists = Vec::new();
        for form in &forms {
            lists.extend(self.pairs(form, &mut rules)?);
        }
        if lists.is_empty() {
            return Err("no object satisfies it".to_owned());
        }
        let (gap, end) = (literal([self.gap]), literal([CALL_END, self.gap]));
        let calls: Vec<String> = lists.iter().map(|pairs| format!("{gap} {pairs} {end}")).collect();
        Ok(format!("start: {}\n{}{}", calls.join(" | "), rules.lark, text_value::terminals()))
    }

    /// The form's own arguments in its order, and then any others that it asks for. `None` if no
    /// call has this form.
    fn pairs(&self, form: &Form<'_>, rules: &mut Rules) -> Result<Option<String>, String> {
        if let Some(keyword) = NOT_AT_THE_TOP.into_iter().find(|it| form.has_any(&[it])) {
            return Err(format!("`{keyword}` is not supported at the top of a tool's schema"));
        }
        let required: HashSet<&str> = form.required().collect();
        let listed = form.all("properties").filter_map(Value::as_object).flat_map(|it| it.keys());
        let (mut keys, mut seen) = (Vec::new(), HashSet::new());
        keys.extend(
            listed.map(String::as_str).chain(form.required()).filter(|&it| seen.insert(it)),
        );

        let mut pairs = String::new();
        for &key in &keys {
            if key.contains('<') || key.trim_matches(SPACE) != key {
                return Err("an argument's name cannot hold `<`, or start or end in a space".into());
            }
            let opening = literal([KEY, key, KEY_END, self.gap, VALUE]);
            match (self.value(key, &form.property(key), rules)?, required.contains(key)) {
                (Some(value), true) => pairs += &format!("{opening} {value} "),
                (Some(value), false) => pairs += &format!("({opening} {value})? "),
                (None, true) => return Ok(None),
                (None, false) => {}
            }
        }
        // `KEY` stands for any other key, because no listed one can have a tag in it.
        let others: Vec<&Value> = form.all("additionalProperties").collect();
        if !others.is_empty()
            && let Some(value) = self.value(KEY, &others, rules)?
        {
            let taken: Vec<String> = keys.iter().chain(&[KEY]).map(|key| literal([key])).collect();
            let taken = taken.join(" | ");
            let (name, open) = (format!("KEY{}", rules.values), literal([KEY]));
            let close = literal([KEY_END, self.gap, VALUE]);
            rules.lark += &format!("{name}: {open} (/[^<>\\s]{{1,128}}/ & ~({taken})) {close}\n");
            pairs += &format!("({name} {value})*");
        }
        Ok(Some(pairs))
    }

    /// A value that satisfies `schemas`, with its closing tag; `None` if there is none.
    fn value(
        &self,
        key: &str,
        schemas: &[&Value],
        rules: &mut Rules,
    ) -> Result<Option<String>, String> {
        rules.values += 1;
        if rules.values > MAX_PROPERTIES + 1 || rules.lark.len() > MAX_GRAMMAR_BYTES {
            return Err("its arguments are too many, or too large".to_owned());
        }
        let mut forms = Expansion::new(self.schema, &mut rules.steps).forms(schemas)?;
        forms.retain(|form| form.types() != Types::NONE);
        if forms.is_empty() {
            return Ok(None);
        }
        let (name, read_as) =
            (format!("value{}", rules.values), Types::of_argument(self.sent, key));
        let json = |mut schemas: Vec<Value>, types: Option<Vec<&str>>| {
            schemas.push(types.map_or(json!({}), |types| json!({"type": types})));
            let rule = json_rule(standalone(json!({"allOf": schemas}), self.schema)?, false)?;
            Ok::<_, String>(format!("{rule} {}", literal([VALUE_END, self.gap])))
        };
        let schemas = schemas.iter().map(|&schema| schema.clone()).collect();
        let rule = match text(&forms, read_as)? {
            None => json(schemas, None)?,
            Some((text, json_types)) => {
                rules.lark += &format!("{name}_text[lazy]: {text}\n");
                let text = format!("{name}_text {}", literal([self.gap]));
                match json_types.is_empty() {
                    true => text,
                    false => format!("{text} | {}", json(schemas, Some(json_types))?),
                }
            }
        };
        rules.lark += &format!("{name}: {rule}\n");
        Ok(Some(name))
    }
}

/// For a value that may be a string: its text with the closing tag, and the types that are left for
/// JSON. No text is allowed that the parser would read as a value of another type that does not fit.
fn text(forms: &[Form<'_>], read_as: Types) -> Result<Option<(String, Vec<&'static str>)>, String> {
    let strings = forms.iter().filter(|form| (form.types() & read_as).admits(Types::STRING));
    let mut options = strings.map(text_value::strings).collect::<Result<Vec<_>, _>>()?;
    if options.is_empty() {
        return Ok(None);
    }
    let is_any_text = options.iter().any(|option| option == ANY_TEXT);
    let (end, mut barred, mut json_types) = (literal([VALUE_END]), Vec::new(), Vec::new());
    for word in [Value::Null, true.into(), false.into()] {
        let (types, text) = (Types::of_json(&word.to_string()), literal([&word.to_string()]));
        let fits = |form: &Form<'_>| {
            form.types().admits(types) && form.values().is_none_or(|all| all.contains(&&word))
        };
        match (read_as.admits(types), forms.iter().any(fits)) {
            (true, true) => options.push(text),
            (true, false) => barred.push(format!("{text} SPACE {end}")),
            (false, _) => {}
        }
    }
    for (name, start, keywords) in STRUCTURED {
        let types = Types::named(Some(name)) & read_as;
        let is_free = |form: &Form<'_>| {
            form.types() & types == types && form.values().is_none() && !form.has_any(keywords)
        };
        if types != Types::NONE && !(is_any_text && forms.iter().any(is_free)) {
            barred.push(start.to_owned());
            json_types.extend(forms.iter().any(|form| form.types().admits(types)).then_some(name));
        }
    }
    let mut text = format!("({}) {end}", options.join(" | "));
    if !barred.is_empty() {
        text = format!("({text}) & ~(SPACE ({}) BYTES)", barred.join(" | "));
    }
    Ok(Some((text, json_types)))
}
