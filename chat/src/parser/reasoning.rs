//! Takes the think block off the front of a turn.

use super::markup::Close;
use super::piece::{Piece, emit};
use super::tags::{Miss, THINK, THINK_END, find, head, one_of, skip_space};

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

pub(super) struct Reasoning {
    state: State,
    has_tools: bool,
    /// Text that may start a tag.
    pending: String,
    /// The text from that call on.
    doubtful: String,
}

impl Reasoning {
    pub(super) fn new(prompt_opens_think: Option<bool>, has_tools: bool) -> Self {
        let state = prompt_opens_think.map_or(State::Closed, |is_open| State::Start { is_open });
        Self { state, has_tools, pending: String::new(), doubtful: String::new() }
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
        let text = std::mem::take(&mut self.pending) + text;
        let (mut rest, is_last) = (text.as_str(), close.is_some());
        loop {
            match self.state {
                State::Start { is_open } => {
                    let tags: &[_] = if is_open { &[THINK] } else { &[THINK, THINK_END] };
                    (self.state, rest) = match one_of(skip_space(rest), tags) {
                        Ok((THINK, after)) => (State::Open, after),
                        Ok((_, after)) => (State::Closed, after),
                        Err(Miss::NotYet) if !is_last => break,
                        Err(_) => (if is_open { State::Open } else { State::Closed }, rest),
                    };
                }
                State::Open => {
                    let (thought, next) = find(rest, is_last, |text| self.leave_block(text));
                    emit(out, Piece::Reasoning, thought);
                    rest = &rest[thought.len()..];
                    let Some(next) = next else { break };
                    (self.state, rest) = next;
                }
                State::InDoubt => {
                    let (before, end) = find(rest, is_last, |text| one_of(text, &[THINK_END]));
                    self.doubtful += before;
                    rest = end.map_or(&rest[before.len()..], |(_, after)| after);
                    if end.is_none() && !is_last {
                        break;
                    }
                    self.state = State::Closed;
                    let doubtful = std::mem::take(&mut self.doubtful);
                    if end.is_none() && close == Some(Close::EndToken) {
                        return doubtful;
                    }
                    emit(out, Piece::Reasoning, &doubtful);
                }
                State::Closed => return rest.to_owned(),
            }
        }
        self.pending = rest.to_owned();
        String::new()
    }

    /// The state that the start of `text` leads to, and the text that is left for it.
    fn leave_block<'a>(&self, text: &'a str) -> Result<(State, &'a str), Miss> {
        match one_of(text, &[THINK_END]) {
            Ok((_, after)) => Ok((State::Closed, after)),
            Err(Miss::Never) if self.has_tools => head(text).map(|_| (State::InDoubt, text)),
            Err(miss) => Err(miss),
        }
    }
}
