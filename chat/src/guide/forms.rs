//! A schema as a list of alternatives.

use std::collections::HashSet;

use serde_json::Value;

use super::schema::{Keywords, dangling, resolve};
use crate::parser::Types;

/// References let a small schema describe an exponentially large one.
const MAX_STEPS: usize = 1 << 20;
const MAX_DEPTH: usize = 32;

/// One alternative. A value fits if it satisfies the plain keywords of all the parts.
#[derive(Clone, Default)]
pub(super) struct Form<'a>(pub(super) Vec<&'a Keywords>);

/// Finds forms in one schema, within a limit on all its work.
pub(super) struct Expansion<'a> {
    root: &'a Value,
    steps: &'a mut usize,
}

impl<'a> Expansion<'a> {
    pub(super) fn new(root: &'a Value, steps: &'a mut usize) -> Self {
        Self { root, steps }
    }

    /// The forms of a value that satisfies all of `schemas`. `oneOf` counts as `anyOf`.
    pub(super) fn forms(&mut self, schemas: &[&'a Value]) -> Result<Vec<Form<'a>>, String> {
        schemas.iter().try_fold(vec![Form::default()], |forms, it| self.narrow(forms, it, 0))
    }

    /// False once the limit is passed.
    pub(super) fn spend(&mut self, steps: usize) -> bool {
        *self.steps = self.steps.saturating_add(steps);
        *self.steps <= MAX_STEPS
    }

    fn narrow(
        &mut self,
        mut forms: Vec<Form<'a>>,
        schema: &'a Value,
        depth: usize,
    ) -> Result<Vec<Form<'a>>, String> {
        let parts: usize = forms.iter().map(|form| 1 + form.0.len()).sum();
        if !self.spend(1 + parts) || depth > MAX_DEPTH {
            return Err("its alternatives are too many, or refer to themselves".to_owned());
        }
        let Some(keywords) = schema.as_object() else {
            return Ok(if *schema == false { Vec::new() } else { forms });
        };
        forms.iter_mut().for_each(|form| form.0.push(keywords));
        let target = |reference| resolve(self.root, reference).ok_or_else(|| dangling(reference));
        let target = keywords.get("$ref").map(target).transpose()?;
        for part in target.into_iter().chain(list(keywords, "allOf")) {
            forms = self.narrow(forms, part, depth + 1)?;
        }
        for keyword in ["anyOf", "oneOf"].into_iter().filter(|it| keywords.contains_key(*it)) {
            let branches =
                list(keywords, keyword).map(|it| self.narrow(forms.clone(), it, depth + 1));
            forms = branches.collect::<Result<Vec<_>, _>>()?.concat();
        }
        Ok(forms)
    }
}

impl<'a> Form<'a> {
    /// The keyword's value in each part that has it.
    pub(super) fn all(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |part| part.get(keyword))
    }

    pub(super) fn has_any(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.all(keyword).next().is_some())
    }

    fn stated_types(&self) -> Types {
        let named = |types, name: &Value| types | Types::named(name.as_str());
        let stated = |names: &Value| as_list(names).iter().fold(Types::NONE, named);
        self.all("type").map(stated).fold(Types::UNKNOWN, |all, types| all & types)
    }

    pub(super) fn types(&self) -> Types {
        let listed =
            |values: Vec<&Value>| values.into_iter().fold(Types::NONE, |all, it| all | type_of(it));
        self.stated_types() & self.values().map_or(Types::UNKNOWN, listed)
    }

    /// All that `const` and `enum` leave, if it has either.
    pub(super) fn values(&self) -> Option<Vec<&'a Value>> {
        let mut lists =
            self.all("const").map(std::slice::from_ref).chain(self.all("enum").map(as_list));
        let (first, types) = (lists.next()?, self.stated_types());
        let others: Vec<HashSet<&Value>> = lists.map(HashSet::from_iter).collect();
        let fits = |value: &&Value| {
            types.admits(type_of(value)) && others.iter().all(|list| list.contains(value))
        };
        Some(first.iter().filter(fits).collect())
    }

    pub(super) fn required(&self) -> impl Iterator<Item = &'a str> {
        self.all("required").flat_map(as_list).filter_map(Value::as_str)
    }

    /// The schemas that the member `key` must satisfy, as far as no pattern has a say.
    pub(super) fn property(&self, key: &str) -> Vec<&'a Value> {
        let of_part = |part: &&'a Keywords| {
            let other = || {
                part.get("additionalProperties").filter(|_| !part.contains_key("patternProperties"))
            };
            part.get("properties").and_then(|listed| listed.get(key)).or_else(other)
        };
        self.0.iter().filter_map(of_part).collect()
    }
}

fn type_of(value: &Value) -> Types {
    Types::named(Some(match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }))
}

pub(super) fn list<'a>(keywords: &'a Keywords, keyword: &str) -> std::slice::Iter<'a, Value> {
    keywords.get(keyword).map_or(&[][..], as_list).iter()
}

pub(super) fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
