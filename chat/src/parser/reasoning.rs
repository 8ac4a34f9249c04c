//! Takes the think block off the front of a turn.

use std::sync::Arc;

use super::ahead::{Ahead, Found, Miss, Otherwise, Pending};
use super::head::head;
use super::markup::{Close, Markup};
use super::piece::{Piece, emit};
use super::tags::{THINK, THINK_END};
use super::tools::Schemas;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Nothing but white space so far, so a think tag may still come first.
    Start {
        is_open: bool,
    },
    Open,
    /// A call began in the block. It is only a thought if the block is closed later, and real if
    /// the turn ends first.
    InDoubt,
    Closed,
}

#[derive(Clone)]
pub(super) struct Reasoning {
    state: State,
    /// The tools whose calls may be real inside the block.
    tools: Option<Arc<Schemas>>,
    pending: Pending,
    /// The text from that call on.
    doubtful: String,
}

impl Reasoning {
    pub(super) fn new(markup: &Markup) -> Self {
        let start = |is_open| State::Start { is_open };
        Self {
            state: markup.prompt_opens_think.map_or(State::Closed, start),
            // A guide does not hold a call in the block to its rules, so that is only a thought.
            tools: markup.tools.clone().filter(|tools| !tools.is_guided()),
            pending: Pending::default(),
            doubtful: String::new(),
        }
    }

    pub(super) fn is_open(&self) -> bool {
        !matches!(self.state, State::Closed | State::Start { is_open: false })
    }

    /// Appends reasoning to `out`, and returns the text that comes after the block.
    pub(super) fn push(
        &mut self,
        text: &str,
        close: Option<Close>,
        out: &mut Vec<Piece>,
    ) -> String {
        let Some(text) = self.pending.with(text, close) else { return String::new() };
        let mut rest = Ahead { text: &text, close };
        loop {
            match self.state {
                State::Start { is_open } => {
                    let tags: &[_] = if is_open { &[THINK] } else { &[THINK, THINK_END] };
                    (self.state, rest) = match rest.space().one_of(tags) {
                        Ok((THINK, after)) => (State::Open, after),
                        Ok((_, after)) => (State::Closed, after),
                        Err(Miss::NotYet) => break,
                        Err(_) => (if is_open { State::Open } else { State::Closed }, rest),
                    };
                }
                State::Open => {
                    let (at, next) = rest.find(|at| self.leave_block(at));
                    emit(out, Piece::Reasoning, rest.up_to(at));
                    rest = at;
                    let Some(next) = next else { break };
                    (self.state, rest) = next;
                }
                State::InDoubt => {
                    let (at, end) = rest.find(|at| at.tag(THINK_END));
                    self.doubtful += rest.up_to(at);
                    rest = end.unwrap_or(at);
                    if end.is_none() && close.is_none() {
                        break;
                    }
                    self.state = State::Closed;
                    let doubtful = std::mem::take(&mut self.doubtful);
                    if end.is_none() && close == Some(Close::EndToken) {
                        return doubtful;
                    }
                    emit(out, Piece::Reasoning, &doubtful);
                }
                State::Closed => return rest.text.to_owned(),
            }
        }
        self.pending.0 = rest.text.to_owned();
        String::new()
    }

    /// The state that the text at `at` leads to, and the text that is left for it.
    fn leave_block<'a>(&self, at: Ahead<'a>) -> Found<(State, Ahead<'a>)> {
        let call =
            || head(at, self.tools.as_ref().ok_or(Miss::Never)?).map(|_| (State::InDoubt, at));
        at.tag(THINK_END).map(|after| (State::Closed, after)).otherwise(call)
    }
}
