//! The chat request that every API translates its own into, and the job that it makes.

use std::sync::Arc;

use super::error::ApiError;
use super::fields::Fields;
use super::format::{self, ResponseFormat};
use super::limits::tokenize;
use super::routes::App;
use crate::chat::{Chat, Ending};
use crate::generation::Job;
use crate::guide::{Calls, Guide};
use crate::model::Model;
use crate::parser::{Markup, Schemas, element_gap, is_callable, leaves_think_open};

/// Conversations of one agent share their prompt up to here.
const SYSTEM_END: &str = "</system>\n";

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
    pub(super) format: Option<ResponseFormat>,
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
            format: None,
            thinking_budget: None,
            add_special_tokens: false,
        }
    }

    /// The prompt's text and its tokens.
    pub(super) fn prompt(&self, model: &Model) -> Result<(String, Vec<u32>), ApiError> {
        let prompt = model.text.render(&self.chat)?;
        let tokens = tokenize(model, &prompt, self.add_special_tokens, "messages")?;
        Ok((prompt, tokens))
    }

    /// One choice, with the default sampling and no stops.
    pub(super) fn job(&self, app: &App) -> Result<Job, ApiError> {
        let model = app.model()?;
        let text = &model.text;
        let has_tools = !self.chat.tools.is_empty() && self.tool_choice != ToolChoice::None;
        if has_tools && !text.has_markup {
            let message = "Tool calls are implemented only for Laguna. With this model, `tools` \
                           needs a `tool_choice` of `none`, which puts them in the prompt.";
            return Err(ApiError::unsupported("tools", message));
        }
        let (prompt, tokens) = self.prompt(model)?;
        let continues = self.chat.ending == Ending::InsideLastMessage;
        let markup = Markup {
            prompt_opens_think: text.has_markup.then(|| leaves_think_open(&prompt, continues)),
            tools: has_tools.then(|| Arc::new(Schemas::new(&self.chat.tools))),
            single_call: !self.parallel_calls || matches!(self.tool_choice, ToolChoice::Named(_)),
            calls_come_first: self.format.is_some(),
        };
        let system = prompt.find(SYSTEM_END).map(|at| &prompt[..at + SYSTEM_END.len()]);
        let system = system.map(|it| tokenize(model, it, self.add_special_tokens, "messages"));

        let end_of_turn = text.end_text.and_then(|end| text.tokenizer.id_of(end));
        let answers = self.chat.messages.iter().filter(|message| message.is_assistant());
        let is_thinking = markup.prompt_opens_think == Some(true);
        Ok(Job {
            guide: self.guide(app, &markup, element_gap(&prompt))?,
            markup,
            landmarks: system.transpose()?.iter().map(Vec::len).collect(),
            turns_without_reasoning: answers
                .filter(|it| is_thinking && !it.has_reasoning())
                .count(),
            answer_ends: (0..tokens.len()).filter(|&at| Some(tokens[at]) == end_of_turn).collect(),
            ..Job::new(vec![tokens])
        })
    }

    fn guide(
        &self,
        app: &App,
        markup: &Markup,
        gap: &'static str,
    ) -> Result<Option<Guide>, ApiError> {
        let model = app.model()?;
        let must_call = matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let format = self.format.as_ref().filter(|_| !must_call);
        // With a format, the model still chooses between an answer in that format and calls.
        let calls = match markup.tools.as_deref() {
            Some(schemas) if must_call || format.is_some() => Some(self.calls(schemas, gap)?),
            None if must_call => {
                let message = "`tool_choice` asks for a call, but there are no tools.";
                return Err(ApiError::invalid("tool_choice", message));
            }
            _ => None,
        };
        let grammar = format::compile(model, format, calls.as_ref())?;
        let budget = self.thinking_budget.or(app.options.thinking_token_budget);
        let budget = budget.filter(|_| markup.prompt_opens_think.is_some());
        if grammar.is_none() && budget.is_none() {
            return Ok(None);
        }
        let vocabulary = model.vocabulary();
        let vocabulary =
            vocabulary.map_err(|why| ApiError::cannot_apply("thinking_token_budget", &why))?;
        Ok(Some(Guide::new(vocabulary, markup.prompt_opens_think == Some(true), budget, grammar)))
    }

    fn calls<'a>(&'a self, schemas: &'a Schemas, gap: &'static str) -> Result<Calls<'a>, ApiError> {
        let mut tools: Vec<_> = self.chat.tools.iter().collect();
        if let ToolChoice::Named(name) = &self.tool_choice {
            tools.retain(|tool| tool.name() == name);
            if tools.is_empty() {
                let message = format!("`tool_choice` names `{name}`, which is not in `tools`.");
                return Err(ApiError::invalid("tool_choice", message));
            }
        }
        tools.retain(|tool| is_callable(tool.name()));
        if tools.is_empty() {
            let message =
                "To be called, a tool needs a name of 1 to 128 letters, digits and `_.:/-`.";
            return Err(ApiError::invalid("tools", message));
        }
        Ok(Calls { tools, schemas, gap })
    }
}
