//! The tools of a Responses request, as the plain functions that the model knows.

use std::collections::HashMap;

use laguna_chat::Tool;

use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::limits::{MAX_NAMESPACE_BYTES, at_most};
use crate::http::options::flat_name;
use crate::http::remarks::say_skipped_tool;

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

impl Toolbox {
    /// Adds the `tools` of a request or an item to this, and their functions to `functions`.
    pub(super) fn read(
        &mut self,
        holder: &Fields<'_>,
        functions: &mut Vec<Tool>,
    ) -> Result<(), ApiError> {
        for sent in holder.list("tools")? {
            let sent = sent?;
            if sent.require::<String>("type")? != "namespace" {
                functions.extend(self.add(&sent, None)?);
                continue;
            }
            let namespace: String = sent.require("name")?;
            let (param, bytes) = (sent.param("name"), namespace.len());
            at_most(&param, "bytes in a namespace's name", bytes, MAX_NAMESPACE_BYTES)?;
            for member in sent.list("tools")? {
                functions.extend(self.add(&member?, Some(namespace.clone()))?);
            }
        }
        Ok(())
    }

    /// `None` for a tool that is here already, or that OpenAI would run, such as `web_search`.
    fn add(
        &mut self,
        sent: &Fields<'_>,
        namespace: Option<String>,
    ) -> Result<Option<Tool>, ApiError> {
        let (is_custom, parameters) = match sent.require::<String>("type")?.as_str() {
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
        self.0.insert(flat.clone(), Declared { name, namespace, is_custom });
        let function = Tool::new(flat, read_description(sent)?, parameters);
        Ok(Some(function.with_strictness(sent.get("strict")? == Some(true))))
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
