//! Messages and tools as clients send them, and the plainer form that templates expect.
//!
//! Laguna's templates render content that is not a string, and roles that they do not know, as
//! nothing at all. So everything is either converted here or refused.

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Deserialize;

use super::json::Json;
use crate::error::ChatError;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// One message in OpenAI's form.
#[derive(Clone, Default, Deserialize)]
#[serde(expecting = "a message object")]
pub struct Message {
    role: String,
    /// A string, a list of parts, or null.
    #[serde(default)]
    content: serde_json::Value,
    pub reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    tool_call_id: Option<String>,
    name: Option<String>,
}

impl Message {
    pub fn text(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.into(), ..Self::default() }
    }

    pub fn tool_result(call_id: Option<String>, content: &str) -> Self {
        Self { tool_call_id: call_id, ..Self::text("tool", content) }
    }

    pub fn is_assistant(&self) -> bool {
        self.role == "assistant"
    }

    pub(crate) fn has_reasoning(&self) -> bool {
        self.reasoning.as_ref().or(self.reasoning_content.as_ref()).is_some_and(|it| !it.is_empty())
    }

    /// Adds to content that is a string.
    pub fn append_text(&mut self, text: &str) {
        if let serde_json::Value::String(content) = &mut self.content {
            *content += text;
        }
    }

    /// `arguments` is an object, or its JSON text.
    pub fn append_call(&mut self, id: Option<String>, name: String, arguments: Option<Json>) {
        let call = ToolCall { id, function: FunctionCall { name, arguments } };
        self.tool_calls.get_or_insert_default().push(call);
    }

    fn content_text(&self, index: usize) -> Result<String, ChatError> {
        let param = format!("messages[{index}].content");
        match &self.content {
            serde_json::Value::Null => Ok(String::new()),
            serde_json::Value::String(text) => Ok(text.clone()),
            serde_json::Value::Array(parts) => {
                let texts = parts.iter().enumerate().map(|(index, part)| {
                    part_text(part).map_err(|why| ChatError::new(format!("{param}[{index}]"), why))
                });
                Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
            }
            _ => Err(ChatError::new(param, "Content must be a string or a list of text parts.")),
        }
    }
}

fn part_text(part: &serde_json::Value) -> Result<&str, String> {
    match (part["type"].as_str(), part.as_str().or(part["text"].as_str())) {
        (None | Some("text" | "input_text" | "output_text"), text) => {
            text.ok_or_else(|| "A text part needs a `text` that is a string.".to_owned())
        }
        (Some(kind), _) => {
            Err(format!("This model is text-only; it cannot read a part of type `{kind}`."))
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(expecting = "a tool call object")]
struct ToolCall {
    id: Option<String>,
    function: FunctionCall,
}

#[derive(Clone, Deserialize)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct FunctionCall {
    name: String,
    /// An object, or usually its JSON text.
    arguments: Option<Json>,
}

impl ToolCall {
    fn to_value(&self) -> Value {
        let parsed = self.function.arguments.as_ref().and_then(|sent| match sent.0.as_str() {
            Some(text) => serde_json::from_str::<Json>(text).ok(),
            None => Some(sent.clone()),
        });
        // Refusing broken arguments would fail every later turn of the conversation too.
        let arguments = match parsed {
            Some(Json(object)) if object.kind() == ValueKind::Map => object,
            _ => object([]),
        };
        let name = Value::from(&self.function.name);
        object([
            ("id", self.id.as_ref().map(Value::from)),
            ("type", Some("function".into())),
            ("function", Some(object([("name", Some(name)), ("arguments", Some(arguments))]))),
        ])
    }
}

/// A function that the model may call.
#[derive(Deserialize)]
#[serde(expecting = "a tool object")]
pub struct Tool {
    function: Function,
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
        Self { function: Function { name, description, parameters, strict: None } }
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

/// A message with a role that templates know, and plain text.
pub(super) struct Turn<'a> {
    role: &'a str,
    pub(super) content: String,
    sent: &'a Message,
}

impl Turn<'_> {
    pub(super) fn into_value(self) -> Value {
        let Message { reasoning, reasoning_content, tool_calls, tool_call_id, name, .. } =
            self.sent;
        let reasoning = reasoning.as_ref().or(reasoning_content.as_ref()).map(Value::from);
        let calls = tool_calls.as_ref().filter(|calls| !calls.is_empty());
        object([
            ("role", Some(self.role.into())),
            ("content", Some(self.content.into())),
            ("reasoning", reasoning.clone()),
            ("reasoning_content", reasoning),
            ("tool_calls", calls.map(|calls| calls.iter().map(ToolCall::to_value).collect())),
            ("tool_call_id", tool_call_id.as_ref().map(Value::from)),
            ("name", name.as_ref().map(Value::from)),
        ])
    }
}

pub(super) fn normalise(messages: &[Message]) -> Result<Vec<Turn<'_>>, ChatError> {
    if messages.is_empty() {
        return Err(ChatError::new("messages", "There must be at least one message."));
    }
    let mut turns = Vec::new();
    for (index, sent) in messages.iter().enumerate() {
        if !ROLES.contains(&sent.role.as_str()) {
            let why = format!("Unknown role `{}`; the roles are {}.", sent.role, ROLES.join(", "));
            return Err(ChatError::new(format!("messages[{index}].role"), why));
        }
        let role = if sent.role == "developer" { "system" } else { &sent.role };
        turns.push(Turn { role, content: sent.content_text(index)?, sent });
    }

    // Leading instructions become one system message. Later ones stay where they are, so that the
    // prompt before them does not change.
    let leading = turns.iter().take_while(|turn| turn.role == "system").count();
    if messages[..leading].iter().any(|message| message.role == "developer") {
        let texts = turns[..leading].iter().map(|turn| turn.content.as_str());
        turns[0].content = texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n");
        turns.drain(1..leading);
    }
    Ok(turns)
}

/// A map of the members that are present, in order.
fn object<const N: usize>(members: [(&str, Option<Value>); N]) -> Value {
    Value::from_pairs(members.into_iter().filter_map(|(key, value)| Some((key, value?))))
}
