//! Which part of its turn a model is writing, for a reader that has only the text.

use std::sync::Arc;

use super::markup::Markup;
use super::stages::Parser;
use super::tags::leaves_think_open;
use super::tools::Schemas;
use crate::text::StopStrings;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Section {
    Reasoning,
    Content,
    ToolCall,
}

impl Section {
    /// In the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Reasoning, Self::Content, Self::ToolCall];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning",
            Self::Content => "content",
            Self::ToolCall => "tool call",
        }
    }
}

/// Follows a turn without knowing its request, so it takes a call of any tool.
pub struct SectionReader(Parser);

impl SectionReader {
    /// For the turn that follows `prompt`, of which the last message is enough.
    pub fn after(prompt: &str) -> Self {
        let is_thinking = leaves_think_open(prompt, false) || leaves_think_open(prompt, true);
        let tools = Some(Arc::new(Schemas::new(&[])));
        let markup = Markup { prompt_opens_think: Some(is_thinking), tools, ..Markup::default() };
        Self(Parser::new(&markup, StopStrings::default()))
    }

    pub fn push(&mut self, text: &str) {
        self.0.push(text, &mut Vec::new());
    }

    /// Of the text that comes next.
    pub fn section(&self) -> Section {
        match (self.0.is_reasoning(), self.0.is_calling()) {
            (true, _) => Section::Reasoning,
            (false, true) => Section::ToolCall,
            (false, false) => Section::Content,
        }
    }
}
