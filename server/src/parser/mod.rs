//! Splits what Laguna writes into reasoning, content and tool calls (the `poolside_v1` format).
//!
//! ```text
//! turn = [ reasoning "</think>" ] { text | call }
//! call = head { pair } ws "</tool_call>"
//! head = "<tool_call>" ws name ws        only if "<arg_key>" or "</tool_call>" comes next
//! pair = ws "<arg_key>" key "</arg_key>" ws "<arg_value>" value "</arg_value>"
//! ```
//!
//! Text passes three stages: `reasoning` takes the think block off, the request's stop strings are
//! looked for in the rest, and `answer` finds the calls. Each holds back just what it cannot decide
//! yet, so the result does not depend on how the text was cut into pieces.

mod answer;
mod python_literal;
mod reasoning;
mod schema;
mod tags;
#[cfg(test)]
mod tests;
mod turn;
mod value;

use std::sync::Arc;

use crate::text::{Released, StopStrings};
use answer::Answer;
use reasoning::Reasoning;
pub(crate) use schema::Schemas;
pub(crate) use tags::{CALL, CALL_END, KEY, KEY_END, THINK, THINK_END, VALUE, VALUE_END};
pub(crate) use tags::{element_gap, is_callable, leaves_think_open};
pub(crate) use turn::Turn;

/// A stretch of a turn. No text in it is empty.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Piece {
    Reasoning(String),
    Content(String),
    /// The tool's name. `Arguments` follow, and then `CallEnd` or `CallDropped`.
    CallStart(String),
    /// A call's fragments add up to a JSON object if, and only if, `CallEnd` follows.
    Arguments(String),
    CallEnd,
    /// The call was cut off or broke the grammar, and must not run.
    CallDropped,
}

/// What to look for in a turn. The default is nothing: all text is content.
#[derive(Clone, Default)]
pub(crate) struct Markup {
    /// Whether the prompt ends inside a think block. `None` makes think tags plain text.
    pub(crate) prompt_opens_think: Option<bool>,
    /// The tools that may be called. `None` makes calls plain text.
    pub(crate) tools: Option<Arc<Schemas>>,
    /// Ends the turn after its first call.
    pub(crate) single_call: bool,
    /// An answer that does not start with a tag has no calls: it is JSON, which may quote one.
    pub(crate) calls_come_first: bool,
}

/// Why the text ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Close {
    /// The model ended its turn.
    EndToken,
    /// Something else did, so whatever was being written is unfinished.
    Cut,
}

/// Why the parser wants no more text.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Halt {
    StopString(String),
    /// The one call that the turn may have is complete.
    SingleCall,
}

pub(crate) struct Parser {
    reasoning: Reasoning,
    stop_strings: StopStrings,
    /// While it is false, which it may be at first, stop strings are plain text.
    pub(crate) may_stop: bool,
    answer: Answer,
    halt: Option<Halt>,
}

impl Parser {
    pub(crate) fn new(markup: &Markup, stop_strings: Arc<[String]>) -> Self {
        Self {
            reasoning: Reasoning::new(markup.prompt_opens_think, markup.tools.is_some()),
            stop_strings: StopStrings::new(stop_strings),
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

    /// Complete calls so far.
    pub(crate) fn calls(&self) -> usize {
        self.answer.calls
    }

    /// Calls that broke the grammar, and became content.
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

/// Appends text of one kind, joining it to the last piece if that has the same kind.
fn emit(out: &mut Vec<Piece>, kind: fn(String) -> Piece, text: &str) {
    use Piece::{Arguments, Content, Reasoning};
    match (out.last_mut(), kind(String::new())) {
        _ if text.is_empty() => {}
        (Some(Reasoning(last)), Reasoning(_))
        | (Some(Content(last)), Content(_))
        | (Some(Arguments(last)), Arguments(_)) => *last += text,
        _ => out.push(kind(text.to_owned())),
    }
}
