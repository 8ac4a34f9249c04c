//! The chat request that every API translates its own into, and the generation that it makes.

use std::sync::Arc;

use crate::error::{ChatError, ChatErrorKind};
use crate::generation::Generation;
use crate::guide::{Calls, Format, Guide};
use crate::model::Model;
use crate::parser::{Markup, Schemas, element_gap, is_callable, leaves_think_open};
use crate::template::{Chat, Ending};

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
        let has_tools = !self.chat.tools.is_empty() && self.tool_choice != ToolChoice::None;
        if has_tools && !text.has_markup {
            let message = "Tool calls are implemented only for Laguna. With this model, `tools` \
                           needs a `tool_choice` of `none`, which puts them in the prompt.";
            return Err(ChatError::new("tools", message).of_kind(ChatErrorKind::Unsupported));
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

    fn guide(
        &self,
        model: &Model,
        markup: &Markup,
        gap: &'static str,
    ) -> Result<Option<Guide>, ChatError> {
        let must_call = matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let format = self.format.as_ref().filter(|_| !must_call);
        // With a format, the model still chooses between an answer in that format and calls.
        let calls = match markup.tools.as_deref() {
            Some(schemas) if must_call || format.is_some() => Some(self.calls(schemas, gap)?),
            None if must_call => {
                let message = "`tool_choice` asks for a call, but there are no tools.";
                return Err(ChatError::new("tool_choice", message));
            }
            _ => None,
        };
        let param = format.map_or("tool_choice", |asked| &asked.param);
        let compile = || model.grammar(format.map(|asked| &asked.format), calls.as_ref(), param);
        let grammar = (format.is_some() || calls.is_some()).then(compile).transpose()?;
        let budget = self.thinking_budget.or(model.text.default_thinking_budget);
        let budget = budget.filter(|_| markup.prompt_opens_think.is_some());
        if grammar.is_none() && budget.is_none() {
            return Ok(None);
        }
        let vocabulary = model.vocabulary("thinking_token_budget")?;
        let is_thinking = markup.prompt_opens_think == Some(true);
        Ok(Some(Guide::new(vocabulary, model.host.clone(), is_thinking, budget, grammar)))
    }

    fn calls<'a>(
        &'a self,
        schemas: &'a Schemas,
        gap: &'static str,
    ) -> Result<Calls<'a>, ChatError> {
        let mut tools: Vec<_> = self.chat.tools.iter().collect();
        if let ToolChoice::Named(name) = &self.tool_choice {
            tools.retain(|tool| tool.name() == name);
            if tools.is_empty() {
                let message = format!("`tool_choice` names `{name}`, which is not in `tools`.");
                return Err(ChatError::new("tool_choice", message));
            }
        }
        tools.retain(|tool| is_callable(tool.name()));
        if tools.is_empty() {
            let message =
                "To be called, a tool needs a name of 1 to 128 letters, digits and `_.:/-`.";
            return Err(ChatError::new("tools", message));
        }
        Ok(Calls { tools, schemas, gap })
    }
}
