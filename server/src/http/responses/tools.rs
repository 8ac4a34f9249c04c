//! The tools of a Responses request, as the plain functions that the model knows.

use std::collections::HashMap;

use laguna_chat::Tool;

use crate::http::error::ApiError;
use crate::http::fields::Fields;

/// The one argument of a custom tool, which takes free text.
pub(super) const CUSTOM_ARGUMENT: &str = "input";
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
pub(super) struct Toolbox(pub(super) HashMap<String, Declared>);

impl Toolbox {
    pub(super) fn read(fields: &Fields<'_>) -> Result<(Self, Vec<Tool>), ApiError> {
        let (mut toolbox, mut tools) = (Self::default(), Vec::new());
        for sent in fields.list("tools")? {
            if sent.require::<String>("type")? != "namespace" {
                tools.extend(toolbox.add(&sent, None)?);
                continue;
            }
            for member in sent.list("tools")? {
                tools.extend(toolbox.add(&member, Some(sent.require("name")?))?);
            }
        }
        Ok((toolbox, tools))
    }

    /// `None` for a tool that OpenAI would run itself, such as `web_search`.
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
            _ => return Ok(None),
        };
        let name: String = sent.require("name")?;
        let flat = flat_name(namespace.as_deref(), &name);
        self.0.insert(flat.clone(), Declared { name, namespace, is_custom });
        Ok(Some(Tool::new(flat, sent.get("description")?, parameters)))
    }

    /// A name that the model made up counts as a function's.
    pub(super) fn find(&self, flat: &str) -> Declared {
        let unknown = || Declared { name: flat.to_owned(), ..Declared::default() };
        self.0.get(flat).cloned().unwrap_or_else(unknown)
    }
}

/// The model's name for the tool of an object that has a `name` and perhaps a `namespace`.
pub(super) fn read_name(fields: &Fields<'_>) -> Result<String, ApiError> {
    Ok(flat_name(fields.get::<String>("namespace")?.as_deref(), &fields.require::<String>("name")?))
}

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}
