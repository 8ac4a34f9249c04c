//! A tool, in the form that OpenAI's chat API and the templates share.

use minijinja::Value;
use serde::Deserialize;

use super::json::{Json, object};

/// A function that the model may call.
#[derive(Deserialize)]
#[serde(expecting = "a tool object")]
pub struct Tool {
    function: Function,
    #[serde(skip)]
    may_be_relaxed: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a function object")]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Json>,
    strict: Option<bool>,
}

impl Tool {
    pub fn new(name: String, description: Option<String>, parameters: Option<Json>) -> Self {
        Self {
            function: Function { name, description, parameters, strict: None },
            may_be_relaxed: false,
        }
    }

    /// A tool that is not strict says nothing about it in the prompt.
    pub fn with_strictness(mut self, is_strict: bool) -> Self {
        self.function.strict = is_strict.then_some(true);
        self
    }

    /// If the tool is strict, what cannot be enforced of its schema is left out, and not refused.
    pub fn relaxed_if_need_be(self) -> Self {
        Self { may_be_relaxed: true, ..self }
    }

    pub(crate) fn needs_its_whole_schema(&self) -> bool {
        self.is_strict() && !self.may_be_relaxed
    }

    /// Whether a call's arguments must follow the schema, even if the call is not forced.
    pub fn is_strict(&self) -> bool {
        self.function.strict == Some(true)
    }

    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// The schema of the arguments, or none.
    pub(crate) fn parameters(&self) -> Value {
        self.function.parameters.as_ref().map(|schema| schema.0.clone()).into()
    }

    /// The keys come in vLLM's order whatever the client's was, because they end up in the prompt.
    pub(super) fn to_value(&self) -> Value {
        let Function { name, description, parameters, strict } = &self.function;
        let function = object([
            ("name", Some(name.into())),
            ("description", Some(description.as_deref().into())),
            ("parameters", Some(parameters.as_ref().map(|schema| schema.0.clone()).into())),
            ("strict", strict.map(Value::from)),
        ]);
        object([("type", Some("function".into())), ("function", Some(function))])
    }
}
