//! Takes out of a tool's schema just what cannot be enforced.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::arguments::NOT_AT_THE_TOP;
use super::disjoint::overlaps;
use super::schema::{Keywords, each_schema, oversized, resolve};

/// What was given up, in our own words, for the log.
pub(super) type Losses = BTreeSet<&'static str>;

const UNIMPLEMENTED: [&str; 18] = [
    "$dynamicAnchor",
    "$dynamicRef",
    "$recursiveAnchor",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];
/// Whether one of these compiles depends on its value, and on no other schema.
const DOUBTFUL: [&str; 12] = [
    "type",
    "required",
    "pattern",
    "format",
    "multipleOf",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minItems",
    "maxItems",
    "maxLength",
];

/// Each step gives up more than the one before.
pub(super) struct Relaxing<'a> {
    pub(super) schema: Value,
    pub(super) losses: Losses,
    /// Whether JSON can be held to a schema.
    pub(super) compiles: &'a dyn Fn(Value) -> bool,
}

impl Relaxing<'_> {
    pub(super) fn drop_keywords(&mut self) {
        let (root, mut steps) = (self.schema.clone(), 0);
        let Self { schema, losses, compiles } = self;
        each_schema(schema, &mut |keywords| {
            while let Some((keyword, _)) = oversized(keywords) {
                remove(keywords, keyword, losses);
            }
            let alone = |keyword: &str| Some(json!({keyword: keywords.get(keyword)?}));
            let mut lost = Vec::from(UNIMPLEMENTED);
            lost.extend(DOUBTFUL.iter().filter(|it| alone(it).is_some_and(|it| !compiles(it))));
            if keywords.get("$ref").is_some_and(|it| resolve(&root, it).is_none()) {
                lost.push("$ref");
            }
            if keywords.contains_key("properties") {
                lost.extend(["minProperties", "maxProperties"]);
            }
            lost.into_iter().for_each(|keyword| remove(keywords, keyword, losses));
            if overlaps(keywords, &root, &mut steps)
                && let Some(branches) = keywords.shift_remove("oneOf")
            {
                keywords.entry("anyOf").or_insert(branches);
                losses.insert("oneOf");
            }
        });
        if let Some(top) = schema.as_object_mut() {
            NOT_AT_THE_TOP.into_iter().for_each(|keyword| remove(top, keyword, losses));
        }
    }

    /// Lets each argument have any value for which `holds` fails, given a schema with only that one.
    pub(super) fn drop_arguments(&mut self, holds: impl Fn(&Value) -> bool) {
        let Some(listed) = self.schema["properties"].as_object().cloned() else { return };
        let mut trial = self.schema.clone();
        trial["properties"] = listed.keys().map(|key| (key, true)).collect();
        for (key, property) in listed {
            (trial["properties"][&key], trial["required"]) = (property, json!([key]));
            if !holds(&trial) {
                self.schema["properties"][&key] = true.into();
                self.losses.insert("an argument's whole schema");
            }
            trial["properties"][&key] = true.into();
        }
    }

    pub(super) fn drop_all(&mut self) {
        self.schema = json!({"additionalProperties": true});
        self.losses = ["its whole schema"].into();
    }
}

fn remove(keywords: &mut Keywords, keyword: &'static str, losses: &mut Losses) {
    if keywords.shift_remove(keyword).is_none() {
        return;
    }
    losses.insert(keyword);
    // The keys that it allowed must stay possible.
    if ["properties", "patternProperties", "$ref"].contains(&keyword) {
        keywords.insert("additionalProperties".to_owned(), true.into());
    }
}
