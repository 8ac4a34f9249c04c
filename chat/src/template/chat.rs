//! A conversation, and where its prompt is to end.

use minijinja::Value;

use super::messages::{Message, Tool};

/// A conversation to render. Every API translates its request into this.
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// For the template, such as `enable_thinking`. Of two with one name, the later wins.
    pub variables: Vec<(String, Value)>,
    pub ending: Ending,
}

impl Chat {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, tools: Vec::new(), variables: Vec::new(), ending: Ending::NewTurn }
    }

    /// Laguna thinks or does not, so any effort but `none` is on.
    pub fn set_effort(&mut self, effort: &str) {
        self.set_thinking(effort != "none");
    }

    pub fn set_thinking(&mut self, is_on: bool) {
        self.variables.push(("enable_thinking".to_owned(), is_on.into()));
    }
}

/// Where the prompt leaves the model.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// At the start of an assistant's turn.
    NewTurn,
    /// After the last message's closing tag.
    Closed,
    /// Right after the last message's content.
    InsideLastMessage,
}
