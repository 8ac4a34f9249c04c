//! Reads a call that the model wrote as JSON, as other models' formats have it.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::python_literal;
use super::tags::SPACE;
use super::tools::{Offered, Schemas};
use super::value::strict_json;

const NAME_KEYS: [&str; 4] = ["name", "tool", "tool_name", "function"];
const ARGUMENTS_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];
/// What OpenAI's and Anthropic's forms of a call have besides.
const IDLE_KEYS: [&str; 2] = ["id", "type"];

/// Keys, each with its value's JSON.
type Members = Vec<(String, String)>;

/// The tool and the arguments in `text`, if all their names are offered. `name` came before it.
pub(super) fn read(name: Option<&str>, text: &str, tools: &Schemas) -> Option<(String, Members)> {
    let text = text.trim_end_matches(|it| SPACE.contains(&it) || "`)".contains(it));
    let mut call = object(text)?;
    if let Some(name) = name
        && fits(tools.repairable(name)?, &call)
    {
        return Some((name.to_owned(), call));
    }
    let inner = call.iter().find(|(key, json)| key == "function" && json.starts_with('{'));
    if let Some((_, json)) = inner {
        call = object(json)?;
    }
    let name = match (name, take(&mut call, &NAME_KEYS).map(|json| string(&json))) {
        (Some(name), None) => name.to_owned(),
        (_, inner) => inner?.filter(|inner| name.is_none_or(|name| name == inner))?,
    };
    let tool = tools.repairable(&name)?;
    let is_wrapped = |(key, json): &(String, String)| {
        ARGUMENTS_KEYS.contains(&key.as_str())
            && (!tool.has_key(key) || arguments(json).is_some_and(|inner| fits(tool, &inner)))
    };
    if let Some(at) = call.iter().position(is_wrapped) {
        let (_, json) = call.remove(at);
        let is_idle = |(key, _): &(String, String)| IDLE_KEYS.contains(&key.as_str());
        call = arguments(&json).filter(|_| call.iter().all(is_idle))?;
    }
    fits(tool, &call).then_some((name, call))
}

fn fits(tool: &Offered, arguments: &Members) -> bool {
    arguments.iter().all(|(key, _)| tool.has_key(key))
}

fn take(call: &mut Members, keys: &[&str]) -> Option<String> {
    let at = keys.iter().find_map(|wanted| call.iter().position(|(key, _)| key == wanted))?;
    Some(call.remove(at).1)
}

/// An object, or its text as a string.
fn arguments(json: &str) -> Option<Members> {
    object(string(json).as_deref().unwrap_or(json))
}

fn string(json: &str) -> Option<String> {
    serde_json::from_str(json).ok()
}

fn object(text: &str) -> Option<Members> {
    let json = strict_json(text).or_else(|| python_literal::to_json(text))?;
    let mut members = Vec::from_iter(serde_json::from_str::<HashMap<_, &RawValue>>(&json).ok()?);
    // Back into the order in which they were written.
    members.sort_by_key(|(_, value)| value.get().as_ptr());
    Some(members.into_iter().map(|(key, value)| (key, value.get().to_owned())).collect())
}
