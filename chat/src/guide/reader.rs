//! Asks the parser whether a tag in free text opens a call. In another call's value, it is data.

use crate::parser::{KEY, Markup, Parser, Piece};
use crate::text::StopStrings;

/// The engine takes back fewer tokens than this at once.
const UNSETTLED_TOKENS: usize = 16;

#[derive(Clone)]
pub(super) struct Reader {
    /// It has read the turn up to `text`. It cannot go back, so it stays behind any drafts.
    parser: Parser,
    text: Vec<u8>,
    /// Of the last tokens in `text`.
    lengths: Vec<usize>,
}

impl Reader {
    pub(super) fn new(markup: &Markup) -> Self {
        let parser = Parser::new(markup, StopStrings::default());
        Self { parser, text: Vec::new(), lengths: Vec::new() }
    }

    pub(super) fn push(&mut self, token: &[u8]) {
        self.text.extend(token);
        self.lengths.push(token.len());
    }

    pub(super) fn pop(&mut self, count: usize) {
        let bytes: usize = self.lengths.drain(self.lengths.len() - count..).sum();
        self.text.truncate(self.text.len() - bytes);
    }

    /// Whether the tag that the text ends with would open a call of the tool `name`.
    pub(super) fn opens_a_call(&mut self, name: &str) -> bool {
        self.lengths.drain(..self.lengths.len().saturating_sub(UNSETTLED_TOKENS));
        let settled = self.text.len() - self.lengths.iter().sum::<usize>();
        let starts_a_character = |&at: &usize| self.text[at] & 0xc0 != 0x80;
        let settled = (0..=settled).rfind(starts_a_character).unwrap_or(0);
        let read = |parser: &mut Parser, text: &[u8]| {
            let mut pieces = Vec::new();
            parser.push(&String::from_utf8_lossy(text), &mut pieces);
            pieces
        };
        read(&mut self.parser, self.text.drain(..settled).as_slice());
        let mut trial = self.parser.clone();
        read(&mut trial, &self.text);
        let pieces = read(&mut trial, [name, KEY].concat().as_bytes());
        pieces.iter().any(|piece| matches!(piece, Piece::CallStart(_)))
    }
}
