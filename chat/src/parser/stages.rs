//! The parser, which passes text through its three stages.

use super::answer::Answer;
use super::markup::{Close, Markup};
use super::piece::Piece;
use super::reasoning::Reasoning;
use crate::text::{Released, StopStrings};

/// Why the parser wants no more text.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Halt {
    StopString(String),
    /// The one call that the turn may have is complete.
    SingleCall,
}

#[derive(Clone)]
pub(crate) struct Parser {
    reasoning: Reasoning,
    stop_strings: StopStrings,
    /// While it is false, which it may be at first, stop strings are plain text.
    pub(crate) may_stop: bool,
    answer: Answer,
    halt: Option<Halt>,
}

impl Parser {
    pub(crate) fn new(markup: &Markup, stop_strings: StopStrings) -> Self {
        Self {
            reasoning: Reasoning::new(markup),
            stop_strings,
            may_stop: true,
            answer: Answer::new(markup),
            halt: None,
        }
    }

    /// Appends to `out` what `text` settles.
    pub(crate) fn push(&mut self, text: &str, out: &mut Vec<Piece>) {
        let answer = self.reasoning.push(text, None, out);
        self.push_answer(&answer, out);
    }

    /// Appends to `out` what is still held.
    pub(crate) fn finish(&mut self, close: Close, out: &mut Vec<Piece>) {
        let answer = self.reasoning.push("", Some(close), out);
        self.push_answer(&answer, out);
        if self.halt.is_none() {
            self.answer.push(&self.stop_strings.finish(), Some(close), out);
        }
    }

    /// Once this is set, further text is ignored.
    pub(crate) fn halt(&self) -> Option<&Halt> {
        self.halt.as_ref()
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        self.reasoning.is_open()
    }

    /// Whether the text so far ends inside a call, or in what begins like one.
    pub(super) fn is_calling(&self) -> bool {
        self.answer.is_calling()
    }

    /// Complete calls so far.
    pub(crate) fn calls(&self) -> usize {
        self.answer.calls
    }

    /// Calls that could not be read, and became content.
    pub(crate) fn malformed_calls(&self) -> usize {
        self.answer.malformed_calls
    }

    fn push_answer(&mut self, text: &str, out: &mut Vec<Piece>) {
        if self.halt.is_some() {
            return;
        }
        let Released { text, stop } = match self.may_stop {
            true => self.stop_strings.push(text),
            false => Released { text: text.to_owned(), stop: None },
        };
        self.answer.push(&text, stop.as_ref().map(|_| Close::Cut), out);
        self.halt = match self.answer.is_full() {
            true => Some(Halt::SingleCall),
            false => stop.map(Halt::StopString),
        };
    }
}
