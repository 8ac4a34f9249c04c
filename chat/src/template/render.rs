//! A compiled chat template.

use jiff::ZonedDateTime;
use minijinja::{Environment, ErrorKind, Value};

use super::chat::{Chat, Ending, switch_from_word};
use super::tool::Tool;
use super::{messages, python};
use crate::error::ChatError;

/// Has no file ending, which keeps HTML escaping off.
const NAME: &str = "chat_template";

/// Stands after the last content in order to find it in the prompt. The space shows whether the
/// template strips that content.
const END_MARK: &str = "LAGUNA_RT_END_OF_LAST_MESSAGE ";

/// Bounds the time and the memory of one rendering. A unit pays for an instruction or for 64 bytes.
const FUEL: u64 = 10_000_000;

pub struct ChatTemplate {
    source: String,
    environment: Environment<'static>,
    /// The checkpoint's variables, which a chat's own override.
    defaults: Vec<(String, Value)>,
}

impl ChatTemplate {
    /// For a Laguna checkpoint that comes without a template.
    pub const LAGUNA: &str = include_str!("laguna.jinja");

    pub fn new(source: &str, defaults: Vec<(String, Value)>) -> Result<Self, minijinja::Error> {
        let mut environment = python::environment()?;
        environment.set_fuel(Some(FUEL));
        environment.add_template_owned(NAME, python::translate(source))?;
        Ok(Self { source: source.to_owned(), environment, defaults })
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    /// The checkpoint's text for a variable such as `eos_token`.
    pub(crate) fn default_text(&self, variable: &str) -> Option<&str> {
        self.defaults.iter().rfind(|(name, _)| name == variable)?.1.as_str()
    }

    /// `date` is what the template's `strftime_now` writes.
    pub fn render(&self, chat: &Chat, date: ZonedDateTime) -> Result<String, ChatError> {
        let mut messages = messages::normalise(&chat.messages)?;
        let continues = chat.ending == Ending::InsideLastMessage;
        if continues && let Some(last) = messages.last_mut() {
            last.to_mut().content += END_MARK;
        }
        let tools: Option<Value> =
            (!chat.tools.is_empty()).then(|| chat.tools.iter().map(Tool::to_value).collect());
        let conversation = [
            ("messages", messages::to_value(&messages)),
            ("tools", Value::from(tools)),
            ("add_generation_prompt", Value::from(chat.ending == Ending::NewTurn)),
        ];
        let chosen = self.defaults.iter().chain(&chat.variables);
        let variables = [("documents", Value::from(())), ("strftime_now", python::strftime(date))]
            .into_iter()
            .chain(chosen.filter_map(|(name, value)| Some((name.as_str(), meant(name, value)?))))
            .chain(conversation);

        let template = self.environment.get_template(NAME).expect("`new` added the template");
        let prompt = template.render(Value::from_pairs(variables)).map_err(|error| {
            let message = match error.kind() {
                ErrorKind::OutOfFuel => {
                    format!("The chat template needs more than its limit of {FUEL} steps.")
                }
                _ => format!("The chat template failed: {error}"),
            };
            ChatError::new("messages", message)
        })?;
        if continues { cut_at_mark(&prompt) } else { Ok(prompt) }
    }
}

/// A template would take `"false"` for true and null for false, so the switches for thinking are
/// given as their writer meant them. `None` leaves a switch as it was.
fn meant(name: &str, value: &Value) -> Option<Value> {
    match value.as_str().and_then(switch_from_word) {
        _ if !name.ends_with("_thinking") => Some(value.clone()),
        Some(is_on) => Some(is_on.into()),
        None => (!value.is_none()).then(|| value.clone()),
    }
}

fn cut_at_mark(prompt: &str) -> Result<String, ChatError> {
    match prompt.rsplit_once(END_MARK.trim_end()) {
        Some((before, after)) if after.starts_with(' ') => Ok(before.to_owned()),
        Some((before, _)) => Ok(before.trim_end().to_owned()),
        None => Err(ChatError::new(
            "continue_final_message",
            "The chat template leaves out the last message, so it cannot be continued.",
        )),
    }
}
