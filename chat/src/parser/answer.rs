//! Finds the tool calls in the text that follows the reasoning.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use super::ahead::{Ahead, Miss, Otherwise, Pending, require};
use super::call::{Call, Outcome};
use super::head::{bare_head, head};
use super::markup::{Close, Markup};
use super::piece::{Piece, emit};
use super::tags::{CALL, CALL_END, VALUE_END, skip_space};
use super::tools::Schemas;

/// The text that a step left unread. `Break` waits for more.
type Unread<'a> = ControlFlow<&'a str, Ahead<'a>>;

#[derive(Clone)]
pub(super) struct Answer {
    tools: Option<Arc<Schemas>>,
    single_call: bool,
    /// Whether the first character, which is yet to come, decides if there are calls.
    is_undecided: bool,
    pending: Pending,
    /// The text since the last call, while it is all white space. Next to a call, that is dropped.
    blank: Option<String>,
    /// Whether the last call's closing tags are dropped if they come again.
    forgives_closers: bool,
    call: Option<Call>,
    pub(super) calls: usize,
    pub(super) malformed_calls: usize,
}

impl Answer {
    pub(super) fn new(markup: &Markup) -> Self {
        Self {
            tools: markup.tools.clone(),
            single_call: markup.single_call,
            is_undecided: markup.calls_come_first,
            pending: Pending::default(),
            blank: Some(String::new()),
            forgives_closers: false,
            call: None,
            calls: 0,
            malformed_calls: 0,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.single_call && self.calls > 0
    }

    pub(super) fn is_calling(&self) -> bool {
        self.call.is_some() || self.pending.0.starts_with(CALL)
    }

    pub(super) fn push(&mut self, text: &str, close: Option<Close>, out: &mut Vec<Piece>) {
        if !text.is_empty() && std::mem::take(&mut self.is_undecided) && !text.starts_with('<') {
            self.tools = None;
        }
        let Some(tools) = self.tools.clone() else { return emit(out, Piece::Content, text) };
        let Some(text) = self.pending.with(text, close) else { return };
        let mut step = Continue(Ahead { text: &text, close });
        while let Continue(rest) = step {
            step = match self.call.take() {
                _ if self.is_full() => Break(""),
                Some(call) => self.read_call(call, rest, &tools, out),
                None => self.read_text(rest, &tools, out),
            };
        }
        self.pending.0 = step.break_value().unwrap_or_default().to_owned();
    }

    fn read_text<'a>(
        &mut self,
        from: Ahead<'a>,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> Unread<'a> {
        if self.blank.is_some() {
            let at = from.space();
            let closer = || {
                require(self.forgives_closers)?;
                Ok((None, at.one_of(&[CALL_END, VALUE_END])?.1))
            };
            match bare_head(at, tools).map(|(head, rest)| (Some(head), rest)).otherwise(closer) {
                Ok((head, rest)) => {
                    self.content(from.up_to(at), out);
                    self.call = head.map(|head| Call::new(head, at.up_to(rest), out));
                    return Continue(rest);
                }
                Err(Miss::NotYet) => {
                    self.content(from.up_to(at), out);
                    return Break(at.text);
                }
                Err(Miss::Never) => {}
            }
        }
        let (at, found) = from.find(|at| head(at, tools));
        self.content(from.up_to(at), out);
        let Some((head, rest)) = found else {
            if from.close.is_some() && self.calls == 0 {
                emit(out, Piece::Content, &self.blank.take().unwrap_or_default());
            }
            return Break(at.text);
        };
        self.call = Some(Call::new(head, at.up_to(rest), out));
        Continue(rest)
    }

    fn content(&mut self, text: &str, out: &mut Vec<Piece>) {
        match &mut self.blank {
            Some(blank) if skip_space(text).is_empty() => *blank += text,
            blank => emit(out, Piece::Content, &(blank.take().unwrap_or_default() + text)),
        }
    }

    fn read_call<'a>(
        &mut self,
        mut call: Call,
        from: Ahead<'a>,
        tools: &Schemas,
        out: &mut Vec<Piece>,
    ) -> Unread<'a> {
        let (outcome, rest) = call.advance(from, tools, out);
        call.source += from.up_to(rest);
        match (outcome, from.close) {
            (Outcome::Moved, _) => self.call = Some(call),
            (Outcome::NeedsText, None) => {
                self.call = Some(call);
                return Break(rest.text);
            }
            (Outcome::NeedsText, Some(Close::Cut)) => {
                out.extend(call.has_started().then_some(Piece::CallDropped));
                return Break("");
            }
            (Outcome::Complete, _) => {
                emit(out, Piece::Arguments, "}");
                out.push(Piece::CallEnd);
                self.calls += 1;
                self.blank = Some(String::new());
                self.forgives_closers = tools.repairable(&call.name).is_some();
            }
            (Outcome::Malformed, _) | (Outcome::NeedsText, Some(Close::EndToken)) => {
                out.extend(call.has_started().then_some(Piece::CallDropped));
                self.malformed_calls += 1;
                self.content(&call.source, out);
            }
        }
        Continue(rest)
    }
}
