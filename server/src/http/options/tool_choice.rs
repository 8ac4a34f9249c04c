//! `tool_choice`, as OpenAI's two APIs write it.

use std::collections::HashSet;

use laguna_chat::{Tool, ToolChoice};

use crate::http::error::ApiError;
use crate::http::fields::Fields;

/// The choice among `tools`, and the only ones that may be called if it lists those.
pub(in crate::http) fn read_tool_choice(
    fields: &Fields<'_>,
    tools: &[Tool],
) -> Result<(ToolChoice, Option<Vec<String>>), ApiError> {
    if fields.text("tool_choice").is_some() {
        return Ok((read_mode(fields, "tool_choice")?, None));
    }
    let Some(choice) = fields.object("tool_choice")? else { return Ok((ToolChoice::Auto, None)) };
    if choice.text("type").as_deref() != Some("allowed_tools") {
        let name = read_tool_name(&choice)?.ok_or_else(|| choice.missing("name"))?;
        return Ok((ToolChoice::Named(name), None));
    }
    // Chat wraps the list, and Responses has it beside the `type`.
    let wrapped = choice.object("allowed_tools")?;
    let holder = wrapped.as_ref().unwrap_or(&choice);
    let (mode, allowed) = (read_mode(holder, "mode")?, read_allowed(holder, tools)?);
    match mode {
        _ if !allowed.is_empty() => Ok((mode, Some(allowed))),
        ToolChoice::Required => {
            Err(ApiError::invalid("tool_choice", "`tool_choice` asks for a call, but allows none."))
        }
        _ => Ok((ToolChoice::None, None)),
    }
}

fn read_mode(fields: &Fields<'_>, name: &str) -> Result<ToolChoice, ApiError> {
    match fields.get::<String>(name)?.as_deref() {
        Some("none") => Ok(ToolChoice::None),
        Some("auto") | None => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        Some(other) => Err(fields.unknown(name, other, "`none`, `auto`, `required` or a tool")),
    }
}

/// The names of the listed tools, each once. Hosted tools have none, and are never called.
fn read_allowed(holder: &Fields<'_>, tools: &[Tool]) -> Result<Vec<String>, ApiError> {
    let offered: HashSet<_> = tools.iter().map(Tool::name).collect();
    let (mut names, mut namespaces) = (HashSet::new(), HashSet::new());
    for listed in holder.list("tools")? {
        let listed = listed?;
        match (listed.text("type").as_deref(), read_tool_name(&listed)?) {
            (Some("namespace"), Some(name)) => _ = namespaces.insert(name),
            (Some("function" | "custom") | None, Some(name)) => {
                if !offered.contains(name.as_str()) {
                    let message =
                        format!("`tool_choice` allows `{name}`, which is not in `tools`.");
                    return Err(ApiError::invalid("tool_choice", message));
                }
                names.insert(name);
            }
            _ => {}
        }
    }
    let allowed = tools.iter().map(Tool::name).filter(|&name| {
        names.contains(name) || name.split_once('.').is_some_and(|it| namespaces.contains(it.0))
    });
    Ok(allowed.map(str::to_owned).collect())
}

/// The model's name for the tool that an object names, itself or in a member as chat has it.
pub(in crate::http) fn read_tool_name(sent: &Fields<'_>) -> Result<Option<String>, ApiError> {
    let wrapped = sent.object(sent.first(&["function", "custom"]))?;
    let holder = wrapped.as_ref().unwrap_or(sent);
    let namespace = holder.text("namespace");
    Ok(holder.text("name").map(|name| flat_name(namespace.as_deref(), &name)))
}

pub(in crate::http) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    let namespace = namespace.filter(|namespace| !namespace.is_empty());
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}
