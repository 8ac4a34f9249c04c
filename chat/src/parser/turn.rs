//! A turn's pieces, added up.

use super::markup::{Close, Markup};
use super::piece::Piece;
use super::stages::Parser;
use super::tags::leaves_think_open;
use crate::template::Message;
use crate::text::StopStrings;

#[derive(Debug, Default, PartialEq)]
pub struct Turn {
    pub reasoning: Option<String>,
    pub content: Option<String>,
    /// Those that are complete.
    pub calls: Vec<Call>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl Turn {
    /// Parses a text that is all there.
    pub fn parse(markup: &Markup, text: &str, close: Close) -> Self {
        let (mut parser, mut pieces) = (Parser::new(markup, StopStrings::default()), Vec::new());
        parser.push(text, &mut pieces);
        parser.finish(close, &mut pieces);
        Self::new(&pieces)
    }

    /// The message that puts `answer`, the plain text that followed `prompt`, in a chat's history.
    /// Templates write the think tags themselves, so the reasoning goes in a field of its own.
    pub fn message(prompt: &str, answer: &str) -> Message {
        let prompt_opens_think = leaves_think_open(prompt, false).then_some(true);
        let markup = Markup { prompt_opens_think, ..Markup::default() };
        let Self { reasoning, content, .. } = Self::parse(&markup, answer, Close::EndToken);
        let mut message = Message::text("assistant", &content.unwrap_or_default());
        message.reasoning = prompt_opens_think.map(|_| reasoning.unwrap_or_default());
        message
    }

    pub fn new(pieces: &[Piece]) -> Self {
        let (mut turn, mut call) = (Self::default(), Call::default());
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => *turn.reasoning.get_or_insert_default() += text,
                Piece::Content(text) => *turn.content.get_or_insert_default() += text,
                Piece::CallStart(name) => call.name.clone_from(name),
                Piece::Arguments(text) => call.arguments += text,
                Piece::CallEnd => turn.calls.push(std::mem::take(&mut call)),
                Piece::CallDropped => call = Call::default(),
            }
        }
        turn
    }
}
