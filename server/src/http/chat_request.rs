//! The chat request that every API translates its own into, and the job that it makes.

use std::sync::Arc;

use super::error::ApiError;
use super::fields::Fields;
use super::limits::tokenize;
use super::routes::App;
use crate::chat::{Chat, Ending};
use crate::generation::Job;
use crate::parser::{Markup, Schemas, call_opening, leaves_think_open};

#[derive(PartialEq)]
pub(super) enum ToolChoice {
    /// The tools stay in the prompt, and a call is plain text.
    None,
    Auto,
    Required,
    Named(String),
}

impl ToolChoice {
    /// Reads `tool_choice` as OpenAI's APIs write it; `name` finds the tool in an object.
    pub(super) fn read(
        fields: &Fields<'_>,
        name: impl FnOnce(&Fields<'_>) -> Result<String, ApiError>,
    ) -> Result<Self, ApiError> {
        if !fields.is_text("tool_choice") {
            let named = fields.object("tool_choice")?.map(|choice| name(&choice)).transpose()?;
            return Ok(named.map_or(Self::Auto, Self::Named));
        }
        match fields.require::<String>("tool_choice")?.as_str() {
            "none" => Ok(Self::None),
            "auto" => Ok(Self::Auto),
            "required" => Ok(Self::Required),
            other => {
                Err(fields.unknown("tool_choice", other, "`none`, `auto`, `required` or a tool"))
            }
        }
    }
}

pub(super) struct ChatRequest {
    pub(super) chat: Chat,
    pub(super) tool_choice: ToolChoice,
    pub(super) parallel_calls: bool,
    /// `None` is the server's default.
    pub(super) thinking_budget: Option<usize>,
    pub(super) add_special_tokens: bool,
}

impl ChatRequest {
    pub(super) fn new(chat: Chat, tool_choice: ToolChoice) -> Self {
        Self {
            chat,
            tool_choice,
            parallel_calls: true,
            thinking_budget: None,
            add_special_tokens: false,
        }
    }

    /// One choice, with the default sampling and no stops.
    pub(super) fn job(&self, app: &App) -> Result<Job, ApiError> {
        let model = app.model()?;
        let text = &model.text;
        let has_tools = !self.chat.tools.is_empty() && self.tool_choice != ToolChoice::None;
        let tools = has_tools.then(|| Arc::new(Schemas::new(&self.chat.tools)));
        if has_tools && !text.has_markup {
            let message = "Tool calls are implemented only for Laguna. With this model, `tools` \
                           needs a `tool_choice` of `none`, which puts them in the prompt.";
            return Err(ApiError::unsupported("tools", message));
        }
        let forced_call = self.forced_call(tools.as_deref())?;

        let prompt = text.render(&self.chat)?;
        let continues = self.chat.ending == Ending::InsideLastMessage;
        let prompt_opens_think = text.has_markup.then(|| leaves_think_open(&prompt, continues));
        let tokens = tokenize(model, &prompt, self.add_special_tokens, "messages")?;
        let end_of_turn = text.end_text.and_then(|end| text.tokenizer.id_of(end));

        let single_call = !self.parallel_calls || matches!(self.tool_choice, ToolChoice::Named(_));
        let answers = self.chat.messages.iter().filter(|message| message.is_assistant());
        let lost =
            answers.filter(|answer| prompt_opens_think == Some(true) && !answer.has_reasoning());
        Ok(Job {
            markup: Markup { prompt_opens_think, tools, single_call },
            thinking_budget: self.thinking_budget.or(app.options.thinking_token_budget),
            forced_call,
            turns_without_reasoning: lost.count(),
            answer_ends: (0..tokens.len()).filter(|&at| Some(tokens[at]) == end_of_turn).collect(),
            ..Job::new(vec![tokens])
        })
    }

    fn forced_call(&self, tools: Option<&Schemas>) -> Result<Option<String>, ApiError> {
        let refuse = |message: &str| ApiError::invalid("tool_choice", message);
        let name = match &self.tool_choice {
            ToolChoice::None | ToolChoice::Auto => return Ok(None),
            ToolChoice::Required => None,
            ToolChoice::Named(name) if self.chat.tools.iter().any(|tool| tool.name() == name) => {
                Some(name.as_str())
            }
            ToolChoice::Named(name) => {
                return Err(refuse(&format!(
                    "`tool_choice` names `{name}`, which is not in `tools`."
                )));
            }
        };
        let tools = tools
            .ok_or_else(|| refuse("`tool_choice` asks for a call, but there are no tools."))?;
        let unspellable =
            "A tool that must be called needs a name of 1 to 128 letters, digits and `_.:/-`.";
        call_opening(tools, name).map(Some).ok_or_else(|| refuse(unspellable))
    }
}
