//! The tools of a Responses request, as the plain functions that the model knows.

use std::collections::HashMap;

use laguna_chat::Tool;

use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::limits::{MAX_NAMESPACE_BYTES, at_most};
use crate::http::options::flat_name;
use crate::http::remarks::{say_once, say_skipped_tool};

const CUSTOM_SCHEMA: &str =
    r#"{"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}"#;

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub(super) struct Declared {
    pub(super) name: String,
    pub(super) namespace: Option<String>,
    pub(super) is_custom: bool,
}

/// The client's tools, by the names that the model sees.
#[derive(Default)]
pub(in crate::http) struct Toolbox(pub(super) HashMap<String, Declared>);

/// Where a tool is declared.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Request,
    /// An item comes back with every later request, so nothing in it is refused.
    History,
}

impl Origin {
    fn tolerate(self, read: Result<(), ApiError>) -> Result<(), ApiError> {
        if self == Self::History && read.is_err() {
            say_once(format_args!("a tool in a history cannot be read, and is skipped"));
            return Ok(());
        }
        read
    }

    fn type_of(self, tool: &Fields<'_>) -> Result<String, ApiError> {
        match self {
            Self::Request => tool.require("type"),
            Self::History => Ok(tool.text("type").unwrap_or_else(|| "function".to_owned())),
        }
    }

    /// Calls `read` with each of the holder's `tools`.
    fn each_tool(
        self,
        holder: &Fields<'_>,
        mut read: impl FnMut(&Fields<'_>) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        self.tolerate(holder.list("tools").and_then(|mut tools| {
            tools.try_for_each(|tool| self.tolerate(tool.and_then(|tool| read(&tool))))
        }))
    }
}

impl Toolbox {
    /// Adds the `tools` of a request or an item to this, and their functions to `functions`.
    pub(super) fn read(
        &mut self,
        holder: &Fields<'_>,
        origin: Origin,
        functions: &mut Vec<Tool>,
    ) -> Result<(), ApiError> {
        origin.each_tool(holder, |sent| {
            if origin.type_of(sent)? != "namespace" {
                functions.extend(self.add(sent, origin, None)?);
                return Ok(());
            }
            let namespace: String = sent.require("name")?;
            let (param, bytes) = (sent.param("name"), namespace.len());
            at_most(&param, "bytes in a namespace's name", bytes, MAX_NAMESPACE_BYTES)?;
            origin.each_tool(sent, |member| {
                functions.extend(self.add(member, origin, Some(namespace.clone()))?);
                Ok(())
            })
        })
    }

    /// `None` for a tool that is here already, or that OpenAI would run, such as `web_search`.
    fn add(
        &mut self,
        sent: &Fields<'_>,
        origin: Origin,
        namespace: Option<String>,
    ) -> Result<Option<Tool>, ApiError> {
        let (is_custom, parameters) = match origin.type_of(sent)?.as_str() {
            "function" => (false, sent.get("parameters")?),
            "custom" => {
                (true, Some(serde_json::from_str(CUSTOM_SCHEMA).expect("it is valid JSON")))
            }
            other => {
                say_skipped_tool(other);
                return Ok(None);
            }
        };
        let name: String = sent.require("name")?;
        let flat = flat_name(namespace.as_deref(), &name);
        if self.0.contains_key(&flat) {
            return Ok(None);
        }
        let function = Tool::new(flat.clone(), read_description(sent)?, parameters)
            .with_strictness(sent.get("strict")? == Some(true));
        self.0.insert(flat, Declared { name, namespace, is_custom });
        Ok(Some(if origin == Origin::History { function.relaxed_if_need_be() } else { function }))
    }

    /// A name that the model made up counts as a function's.
    pub(super) fn find(&self, flat: &str) -> Declared {
        let unknown = || Declared { name: flat.to_owned(), ..Declared::default() };
        self.0.get(flat).cloned().unwrap_or_else(unknown)
    }
}

/// A custom tool's grammar is all that tells the model how to write its input.
fn read_description(tool: &Fields<'_>) -> Result<Option<String>, ApiError> {
    let description: Option<String> = tool.get("description")?;
    let grammar = tool.object("format")?.and_then(|format| {
        let (syntax, definition) = (format.text("syntax")?, format.text("definition")?);
        Some(format!("The input must follow this {syntax} grammar:\n{definition}"))
    });
    Ok(description.into_iter().chain(grammar).reduce(|text, grammar| text + "\n\n" + &grammar))
}
