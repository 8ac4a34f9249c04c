//! The chat request that every API translates its own into, and the generation that it makes.

use std::collections::HashSet;
use std::sync::Arc;

use crate::error::{ChatError, ChatErrorKind};
use crate::generation::Generation;
use crate::guide::{Calls, Format, Guide, Rules};
use crate::model::Model;
use crate::parser::{Access, Markup, Schemas, element_gap, leaves_think_open};
use crate::template::{Chat, Ending, Tool};

/// Conversations of one agent share their prompt up to here.
const SYSTEM_END: &str = "</system>\n";

#[derive(PartialEq)]
pub enum ToolChoice {
    /// The tools stay in the prompt, and a call is plain text.
    None,
    Auto,
    Required,
    Named(String),
}

pub struct ResponseFormat {
    pub format: Format,
    /// The field that it came from.
    pub param: String,
}

pub struct ChatRequest {
    pub chat: Chat,
    pub tool_choice: ToolChoice,
    /// The only tools that may be called; the others stay in the prompt. `None` is all of them.
    pub allowed_tools: Option<Vec<String>>,
    pub parallel_calls: bool,
    pub format: Option<ResponseFormat>,
    /// `None` is the default of the model's [`Overrides`](crate::Overrides).
    pub thinking_budget: Option<usize>,
    pub add_special_tokens: bool,
}

impl ChatRequest {
    pub fn new(chat: Chat, tool_choice: ToolChoice) -> Self {
        Self {
            chat,
            tool_choice,
            allowed_tools: None,
            parallel_calls: true,
            format: None,
            thinking_budget: None,
            add_special_tokens: false,
        }
    }

    /// The prompt's text and its tokens.
    pub fn prompt(&self, model: &Model) -> Result<(String, Vec<u32>), ChatError> {
        let prompt = model.text.render(&self.chat, model.host.date())?;
        let tokens = model.tokenize(&prompt, self.add_special_tokens, "messages")?;
        Ok((prompt, tokens))
    }

    /// One choice, with the default sampling and no stops. A long prompt or a schema takes seconds.
    pub fn generation(&self, model: &Model) -> Result<Generation, ChatError> {
        let text = &model.text;
        let tools = self.tools()?;
        if tools.is_some() && !text.has_markup {
            let message = "Tool calls are implemented only for Laguna. With this model, `tools` \
                           needs a `tool_choice` of `none`, which puts them in the prompt.";
            return Err(ChatError::new("tools", message).of_kind(ChatErrorKind::Unsupported));
        }
        let (prompt, tokens) = self.prompt(model)?;
        let continues = self.chat.ending == Ending::InsideLastMessage;
        let markup = Markup {
            prompt_opens_think: text.has_markup.then(|| leaves_think_open(&prompt, continues)),
            tools: tools.map(Arc::new),
            single_call: !self.parallel_calls || matches!(self.tool_choice, ToolChoice::Named(_)),
            calls_come_first: self.format.is_some(),
        };
        let system = prompt.find(SYSTEM_END).map(|at| &prompt[..at + SYSTEM_END.len()]);
        let system = system.map(|it| model.tokenize(it, self.add_special_tokens, "messages"));

        let end_of_turn = text.end_text.and_then(|end| text.tokenizer.id_of(end));
        let answers = self.chat.messages.iter().filter(|message| message.is_assistant());
        let is_thinking = markup.prompt_opens_think == Some(true);
        Ok(Generation {
            guide: self.guide(model, &markup, element_gap(&prompt))?,
            markup,
            landmarks: system.transpose()?.iter().map(Vec::len).collect(),
            turns_without_reasoning: answers
                .filter(|it| is_thinking && !it.has_reasoning())
                .count(),
            answer_ends: (0..tokens.len()).filter(|&at| Some(tokens[at]) == end_of_turn).collect(),
            ..Generation::new(vec![tokens])
        })
    }

    fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// With a format, the model still chooses between an answer in that format and calls.
    fn has_free_text(&self) -> bool {
        !self.must_call() && self.format.is_none()
    }

    /// What the model may do with each tool; `None` if a call is plain text.
    fn tools(&self) -> Result<Option<Schemas>, ChatError> {
        let refuse = |message: &str| Err(ChatError::new("tool_choice", message));
        if self.chat.tools.is_empty() && self.must_call() {
            return refuse("`tool_choice` asks for a call, but there are no tools.");
        }
        let offered: HashSet<&str> = self.chat.tools.iter().map(Tool::name).collect();
        let named = match &self.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Named(name) => Some(name),
            ToolChoice::Auto | ToolChoice::Required => None,
        };
        let mut names = named.into_iter().chain(self.allowed_tools.iter().flatten());
        if let Some(name) = names.find(|name| !offered.contains(name.as_str())) {
            return refuse(&format!("`tool_choice` names `{name}`, which is not in `tools`."));
        }
        let mut allowed = match &self.allowed_tools {
            Some(names) => names.iter().map(String::as_str).collect(),
            None => offered,
        };
        allowed.retain(|&name| named.is_none_or(|named| named == name));
        match (allowed.is_empty(), self.must_call()) {
            (true, true) => return refuse("`tool_choice` asks for a call, but allows no tool."),
            (true, false) => return Ok(None),
            (false, _) => {}
        }
        Ok(Some(Schemas::with_access(&self.chat.tools, |tool| {
            match (allowed.contains(tool.name()), self.has_free_text() && !tool.is_strict()) {
                (false, _) => Access::Barred,
                (true, false) => Access::Held,
                (true, true) => Access::Free,
            }
        })))
    }

    fn guide(
        &self,
        model: &Model,
        markup: &Markup,
        gap: &'static str,
    ) -> Result<Option<Guide>, ChatError> {
        let format = self
            .format
            .as_ref()
            .filter(|_| !self.must_call())
            .map(|asked| model.compiler(&asked.param)?.format(&asked.format, &asked.param));
        let format = format.transpose()?;
        // Other names are passed on to the client, unless it has listed those that it takes.
        let is_open = self.has_free_text() && self.allowed_tools.is_none();
        let tools = markup.tools.as_ref().filter(|tools| tools.is_guided() || !is_open);
        let calls = tools.map(|tools| {
            let grammars = model.compiler("tools")?.tools(tools, gap)?;
            Calls::new(tools, grammars, is_open)
        });
        let budget = self.thinking_budget.or(model.text.default_thinking_budget);
        let rules = Rules {
            thinking_budget: budget.filter(|_| markup.prompt_opens_think.is_some()),
            format,
            calls: calls.transpose()?,
            free_text: (tools.is_some() && self.has_free_text()).then(|| markup.clone()),
        };
        if rules.thinking_budget.is_none() && rules.format.is_none() && rules.calls.is_none() {
            return Ok(None);
        }
        let vocabulary = model.vocabulary("thinking_token_budget")?;
        let is_thinking = markup.prompt_opens_think == Some(true);
        Ok(Some(Guide::new(vocabulary, model.host.clone(), is_thinking, rules)))
    }
}
