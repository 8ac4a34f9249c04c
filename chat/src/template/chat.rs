//! A conversation, and where its prompt is to end.

use minijinja::Value;

use super::messages::Message;
use super::tool::Tool;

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

    pub fn set_thinking(&mut self, is_on: bool) {
        self.set_switch("enable_thinking", is_on);
    }

    pub fn set_switch(&mut self, variable: &str, is_on: bool) {
        self.variables.push((variable.to_owned(), is_on.into()));
    }
}

/// Whether a word that stands for a boolean means on.
pub fn switch_from_word(word: &str) -> Option<bool> {
    let is_among = |words: [&str; 5]| words.iter().any(|it| it.eq_ignore_ascii_case(word));
    match is_among(["true", "on", "yes", "1", "enabled"]) {
        true => Some(true),
        false => is_among(["false", "off", "no", "0", "disabled"]).then_some(false),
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
