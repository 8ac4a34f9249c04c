//! A request's text, token by token.

use laguna_chat::{Section, SectionReader};
use laguna_runtime::trace::{History, Piece};

use super::step::{Mark, Part};

/// An agent's prompt can be a hundred thousand tokens, of which only the end is kept.
const PROMPT_TOKENS: usize = 512;

#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub(crate) mark: Mark,
    /// The step that brought it.
    pub(crate) step: usize,
    /// Its index among that step's choices.
    pub(crate) column: usize,
    /// Where its text ends. A character belongs to the token with its last byte.
    end: usize,
}

#[derive(Default)]
pub(crate) struct Text {
    pub(crate) tokens: Vec<Token>,
    text: String,
    /// The start of a character.
    unfinished: Vec<u8>,
    prompt_length: usize,
    /// From the end of the prompt to that of the answer.
    sections: Option<SectionReader>,
    /// The position of the token that is to follow.
    next_position: usize,
}

impl Text {
    /// The tokens after the prompt, with any that are not known.
    pub(crate) fn generated(&self) -> usize {
        self.next_position.saturating_sub(self.prompt_length)
    }

    /// It has no control characters but newlines and tabs.
    pub(crate) fn text_of(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |before| self.tokens[before].end);
        &self.text[start..self.tokens[index].end]
    }

    /// A few words to know it by: the user's last message if the text shows one, else its start.
    pub(crate) fn title(&self) -> String {
        let given = self.tokens.iter().take_while(|it| !it.mark.is_traced());
        let prompt = &self.text[..given.last().map_or(0, |token| token.end)];
        let message = prompt.rsplit_once("<user>").and_then(|(_, it)| it.split("</user>").next());
        let words = message.unwrap_or(&self.text).split_whitespace();
        words.flat_map(|word| word.chars().chain([' '])).take(80).collect()
    }

    /// Of the next token.
    pub(super) fn section(&self) -> Section {
        self.sections.as_ref().map_or(Section::Content, SectionReader::section)
    }

    pub(super) fn bytes(&self) -> usize {
        self.text.capacity() + self.tokens.capacity() * size_of::<Token>()
    }

    /// Adds what the history has beyond the tokens that are known.
    pub(super) fn recall(&mut self, history: &History, step: usize, vocabulary: &[Piece]) {
        self.prompt_length = history.prompt_length as usize;
        self.skip_to(self.prompt_length.saturating_sub(PROMPT_TOKENS), step);
        for &id in history.tokens.iter().skip(self.next_position) {
            self.add(id, Mark::Given, (step, 0), vocabulary);
        }
    }

    pub(super) fn extend(&mut self, part: &Part, step: usize, vocabulary: &[Piece]) {
        let event = &part.event;
        if event.emitted > 0 {
            self.skip_to(part.first_position(), step);
        }
        for (column, choice) in event.choices.iter().enumerate() {
            let Some(mark) = part.mark(column) else { break };
            self.add(choice.token, mark, (step, column), vocabulary);
        }
        if event.finish.is_some() {
            self.sections = None;
        }
    }

    fn skip_to(&mut self, position: usize, step: usize) {
        if position > self.next_position {
            self.next_position = position;
            self.unfinished.clear();
            self.text += "[…]";
            self.tokens.push(Token { mark: Mark::Gap, step, column: 0, end: self.text.len() });
        }
    }

    fn add(&mut self, id: u32, mark: Mark, (step, column): (usize, usize), vocabulary: &[Piece]) {
        let mut bytes = std::mem::take(&mut self.unfinished);
        match vocabulary.get(id as usize) {
            Some(piece) => bytes.extend(piece.as_bytes()),
            None => bytes.extend(format!("[{id}]").bytes()),
        }
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            self.unfinished = bytes.split_off(bytes.len() - tail.len());
        }
        let text = String::from_utf8_lossy(&bytes);
        for character in text.chars() {
            // A terminal would obey them.
            let is_hidden = character.is_control() && !matches!(character, '\n' | '\t');
            self.text.push(if is_hidden { '¤' } else { character });
        }
        self.tokens.push(Token { mark, step, column, end: self.text.len() });
        self.next_position += 1;
        match &mut self.sections {
            Some(sections) => sections.push(&text),
            None if self.next_position >= self.prompt_length => {
                self.sections = Some(SectionReader::after(&self.text));
            }
            None => {}
        }
    }
}

/// A token by itself, on one line and with its white space visible.
pub(crate) fn token_label(id: u32, vocabulary: &[Piece]) -> String {
    let piece = vocabulary.get(id as usize).map(Piece::as_bytes).filter(|bytes| !bytes.is_empty());
    let Some(bytes) = piece else { return format!("[{id}]") };
    let mut label = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                ' ' => label.push('·'),
                '\n' => label.push('↵'),
                _ if character.is_control() => label.extend(character.escape_default()),
                _ => label.push(character),
            }
        }
        label.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    label
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text of each piece, and the section that follows it. The first is the prompt.
    fn follow(pieces: &[&[u8]]) -> (Vec<String>, Vec<Section>) {
        let vocabulary: Vec<Piece> = pieces.iter().map(|piece| piece.to_vec().into()).collect();
        let mut text = Text::default();
        let add = |index| {
            text.add(index as u32, Mark::Plain, (0, 0), &vocabulary);
            (text.text_of(index).to_owned(), text.section())
        };
        (0..pieces.len()).map(add).unzip()
    }

    #[test]
    fn a_character_belongs_to_the_token_that_ends_it() {
        let (texts, _) = follow(&[b"a\xe3", b"\x80", b"\x88b", b"\xe3", b"c\xff", b"\x1b[2J\n"]);
        assert_eq!(texts, ["a", "", "\u{3008}b", "", "\u{fffd}c\u{fffd}", "¤[2J\n"]);
        assert_eq!(token_label(0, &[b" a\n\xe3".to_vec().into()]), "·a↵\\xe3");
    }

    #[test]
    fn tags_change_the_section_however_they_are_cut() {
        use Section::*;
        let pieces = ["<think>", "<tool_call>", "</th", "ink>Hi", "<tool_call>f", "</tool_call>"];
        let (_, sections) = follow(&pieces.map(str::as_bytes));
        assert_eq!(sections, [Reasoning, Reasoning, Reasoning, Content, ToolCall, Content]);
    }
}
