//! Messages of plain text, and the form in which templates expect them.
//!
//! Laguna's templates render roles that they do not know as nothing at all, so those are refused.

use std::borrow::Cow;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::json::{Json, mend_surrogates, object};
use super::results::in_order_of_calls;
use crate::error::ChatError;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// The key under which a call shows arguments that are not an object.
const LOOSE_ARGUMENTS: &str = "arguments";

/// In the argument strings of one conversation, which is more than any context holds. A value
/// takes about a hundred bytes once it is parsed, so strings past this are shown as text.
const MAX_ARGUMENT_VALUES: usize = 1 << 21;

#[derive(Clone, Default)]
pub struct Message {
    pub(super) role: String,
    pub(super) content: String,
    pub reasoning: Option<String>,
    /// Of the speaker, or of the tool whose result this is.
    pub name: Option<String>,
    pub(super) calls: Vec<ToolCall>,
    /// Of the call whose result this is.
    pub(super) call_id: Option<String>,
}

impl Message {
    pub fn text(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.to_owned(), ..Self::default() }
    }

    pub fn tool_result(call_id: Option<String>, content: &str) -> Self {
        Self { call_id, ..Self::text("tool", content) }
    }

    pub fn is_assistant(&self) -> bool {
        self.role == "assistant"
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.content.is_empty() && !self.has_reasoning() && !self.has_calls()
    }

    pub(crate) fn has_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(|it| !it.is_empty())
    }

    pub fn append_text(&mut self, text: &str) {
        self.content += text;
    }

    pub fn append_reasoning(&mut self, text: &str) {
        *self.reasoning.get_or_insert_default() += text;
    }

    /// `arguments` should be an object, or its JSON text.
    pub fn append_call(&mut self, id: Option<String>, name: String, arguments: Option<Json>) {
        self.calls.push(ToolCall { id, name, arguments });
    }

    fn to_value(&self, values_left: &mut usize) -> Value {
        let reasoning = self.reasoning.as_ref().map(Value::from);
        let calls = self.calls.iter().map(|call| call.to_value(values_left));
        object([
            ("role", Some(self.role.as_str().into())),
            ("content", Some(self.content.as_str().into())),
            ("reasoning", reasoning.clone()),
            ("reasoning_content", reasoning),
            ("tool_calls", self.has_calls().then(|| calls.collect())),
            ("tool_call_id", self.call_id.as_ref().map(Value::from)),
            ("name", self.name.as_ref().map(Value::from)),
        ])
    }
}

#[derive(Clone)]
pub(super) struct ToolCall {
    pub(super) id: Option<String>,
    pub(super) name: String,
    arguments: Option<Json>,
}

impl ToolCall {
    fn to_value(&self, values_left: &mut usize) -> Value {
        let (name, arguments) = (Value::from(&self.name), self.arguments(values_left));
        object([
            ("id", self.id.as_ref().map(Value::from)),
            ("type", Some("function".into())),
            ("function", Some(object([("name", Some(name)), ("arguments", Some(arguments))]))),
        ])
    }

    /// Templates need an object. Refusing anything else would fail every later turn too, and
    /// dropping it would hide from the model what the tool complained about.
    fn arguments(&self, values_left: &mut usize) -> Value {
        let Some(Json(sent)) = &self.arguments else { return object([]) };
        let parsed = match sent.as_str() {
            Some(text) if matches!(text.trim(), "" | "null") => return object([]),
            Some(text) => parse_within(text, values_left),
            None => Some(sent.clone()),
        };
        let parsed = parsed.filter(|value| value.kind() == ValueKind::Map);
        parsed.unwrap_or_else(|| object([(LOOSE_ARGUMENTS, Some(sent.clone()))]))
    }
}

fn parse_within(text: &str, values_left: &mut usize) -> Option<Value> {
    let most_values = text.bytes().filter(|byte| b",[{".contains(byte)).count();
    *values_left = values_left.checked_sub(most_values)?;
    serde_json::from_str(&mend_surrogates(text)).ok().map(|Json(value)| value)
}

/// The messages as a template should see them.
pub(super) fn normalise(sent: &[Message]) -> Result<Vec<Cow<'_, Message>>, ChatError> {
    if sent.is_empty() {
        return Err(ChatError::new("messages", "There must be at least one message."));
    }
    if let Some(index) = sent.iter().position(|it| !ROLES.contains(&it.role.as_str())) {
        let (role, roles) = (&sent[index].role, ROLES.join(", "));
        let why = format!("Unknown role `{role}`; the roles are {roles}.");
        return Err(ChatError::new(format!("messages[{index}].role"), why));
    }
    let mut messages = in_order_of_calls(sent);
    for message in messages.iter_mut().filter(|it| it.role == "developer") {
        "system".clone_into(&mut message.to_mut().role);
    }

    // Leading instructions become one system message. Later ones stay where they are, so that the
    // prompt before them does not change.
    let leading = messages.iter().take_while(|it| it.role == "system").count();
    if sent[..leading].iter().any(|it| it.role == "developer") {
        let texts = sent[..leading].iter().map(|it| it.content.as_str());
        let texts: Vec<_> = texts.filter(|text| !text.is_empty()).collect();
        messages[0].to_mut().content = texts.join("\n\n");
        messages.drain(1..leading);
    }
    Ok(messages)
}

/// The template's variable `messages`.
pub(super) fn to_value(messages: &[Cow<'_, Message>]) -> Value {
    let mut values_left = MAX_ARGUMENT_VALUES;
    messages.iter().map(|message| message.to_value(&mut values_left)).collect()
}
