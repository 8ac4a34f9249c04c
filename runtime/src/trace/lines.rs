//! Events as lines, and back.

use std::io::{self, BufRead, Read};

use serde::{Deserialize, Serialize};

use super::{Header, Step, VERSION};

/// Far above a real line, so that a file that is no trace cannot fill the memory.
const LONGEST_LINE: u64 = 256 << 20;

/// One line of a trace: an object whose only key names the kind of event.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// Comes first. A later one starts another run.
    Header(Box<Header>),
    /// A step.
    Step(Step),
    /// Stands for steps that were dropped.
    Lost(Lost),
}

/// Steps that the reader was too slow for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lost {
    /// How many.
    pub steps: u64,
}

impl Event {
    /// The event as JSON, with its newline.
    pub fn to_line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).expect("events have only string keys");
        line.push(b'\n');
        line
    }
}

/// Why the rest of a trace cannot be read.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message is its variant's documentation")]
pub enum ReadError {
    #[error("this is not a laguna-rt trace: it does not start with a header")]
    NotATrace,
    #[error("the trace has version {0} of the format, and this laguna-rt reads up to {VERSION}")]
    NewerVersion(u32),
    #[error("the trace is cut short in line {line}")]
    Truncated { line: u64 },
    #[error("line {line} of the trace is damaged: {problem}")]
    Damaged { line: u64, problem: String },
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// A line of an unknown kind has none of these.
#[derive(Deserialize)]
struct Line<H> {
    header: Option<H>,
    step: Option<Step>,
    lost: Option<Lost>,
}

/// The one field that a header has in every version.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// Reads a trace from pieces of any length, for a caller that cannot block.
#[derive(Default)]
pub struct Parser {
    /// The start of a line.
    buffer: Vec<u8>,
    line: u64,
    has_header: bool,
}

impl Parser {
    /// Calls `take` with the event of each line that `bytes` complete.
    pub fn push(&mut self, mut bytes: &[u8], mut take: impl FnMut(Event)) -> Result<(), ReadError> {
        while self.fill(&mut bytes)? > 0 {
            if self.buffer.ends_with(b"\n") || self.buffer.len() as u64 == LONGEST_LINE {
                self.end_line()?.into_iter().for_each(&mut take);
            }
        }
        Ok(())
    }

    /// The event of a last line that has no newline.
    pub fn finish(&mut self) -> Result<Option<Event>, ReadError> {
        let event = self.end_line()?;
        if self.has_header { Ok(event) } else { Err(ReadError::NotATrace) }
    }

    fn fill(&mut self, source: &mut impl BufRead) -> io::Result<usize> {
        source.take(LONGEST_LINE - self.buffer.len() as u64).read_until(b'\n', &mut self.buffer)
    }

    fn end_line(&mut self) -> Result<Option<Event>, ReadError> {
        self.line += 1;
        // An idle server sends empty lines, to show that it is still there.
        let event = if self.buffer.trim_ascii().is_empty() { Ok(None) } else { self.parse() };
        self.buffer.clear();
        event
    }

    fn parse(&mut self) -> Result<Option<Event>, ReadError> {
        let parsed = serde_json::from_slice::<Line<Box<Header>>>(&self.buffer);
        if !matches!(parsed, Ok(Line { header: None, .. })) {
            self.check_version()?;
        }
        match parsed {
            Ok(Line { header: Some(header), .. }) => {
                self.has_header = true;
                Ok(Some(Event::Header(header)))
            }
            Err(error) if error.is_eof() && !self.buffer.ends_with(b"\n") => {
                Err(ReadError::Truncated { line: self.line })
            }
            _ if !self.has_header => Err(ReadError::NotATrace),
            Ok(Line { step, lost, .. }) => Ok(step.map(Event::Step).or(lost.map(Event::Lost))),
            Err(error) => Err(ReadError::Damaged { line: self.line, problem: error.to_string() }),
        }
    }

    /// Looks at nothing else, since a newer header need not parse as ours.
    fn check_version(&self) -> Result<(), ReadError> {
        match serde_json::from_slice(&self.buffer) {
            Ok(Line { header: Some(Versioned { version }), .. }) if version > VERSION => {
                Err(ReadError::NewerVersion(version))
            }
            _ => Ok(()),
        }
    }
}

/// The events of a file or a stream, as far as it goes. An error is the last item.
pub struct Reader<R> {
    source: R,
    parser: Parser,
    has_failed: bool,
}

impl<R: BufRead> Reader<R> {
    /// Reads nothing yet.
    pub fn new(source: R) -> Self {
        Self { source, parser: Parser::default(), has_failed: false }
    }

    fn read(&mut self) -> Result<Option<Event>, ReadError> {
        while self.parser.fill(&mut self.source)? > 0 {
            if let Some(event) = self.parser.end_line()? {
                return Ok(Some(event));
            }
        }
        self.parser.finish()
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Event, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        let item = self.read().transpose();
        self.has_failed = matches!(item, Some(Err(_)));
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Choice, Draft, Ending, Piece, Reason, Sequence};

    /// Never rewrite this file: it stands for the recordings that users have.
    const VERSION_1: &str = include_str!("version-1.jsonl");

    fn read(text: &[u8]) -> (Vec<Event>, Option<ReadError>) {
        let (mut events, mut error) = (Vec::new(), None);
        for item in Reader::new(text) {
            match item {
                Ok(event) => events.push(event),
                Err(found) => error = Some(found),
            }
        }
        (events, error)
    }

    #[test]
    fn a_version_1_recording_is_read_and_written_back_unchanged() {
        let (events, error) = read(VERSION_1.as_bytes());
        assert!(error.is_none(), "{error:?}");
        let written: Vec<u8> = events.iter().flat_map(Event::to_line).collect();
        assert_eq!(String::from_utf8(written).unwrap(), VERSION_1);

        let [Event::Header(header), _, Event::Lost(lost), Event::Step(step)] = &events[..] else {
            panic!("{events:?}");
        };
        assert_eq!(header.vocabulary[3], Piece::from(vec![0xe3, 0x80]));
        assert_eq!(lost.steps, 2);
        assert_eq!(step.sequences[0].choices[1].rank, Some(3));
        assert_eq!(step.sequences[0].finish, Some(Ending::Length));
    }

    #[test]
    fn a_recording_cut_anywhere_gives_its_whole_lines() {
        for length in 1..VERSION_1.len() {
            let (kept, rest) = VERSION_1.as_bytes().split_at(length);
            let lacks_only_newline = rest[0] == b'\n';
            let whole = kept.iter().filter(|&&byte| byte == b'\n').count();
            let (events, error) = read(kept);
            assert_eq!(events.len(), whole + usize::from(lacks_only_newline), "{length}");
            match error {
                None => assert!(lacks_only_newline || kept.ends_with(b"\n"), "{length}"),
                Some(ReadError::Truncated { line }) => assert_eq!(line, whole as u64 + 1),
                Some(other) => panic!("at {length}: {other}"),
            }
        }
    }

    #[test]
    fn pieces_of_any_length_give_the_same_events() {
        for length in [1, 7, 700, VERSION_1.len()] {
            let (mut parser, mut events) = (Parser::default(), Vec::new());
            for piece in VERSION_1.trim_end().as_bytes().chunks(length) {
                parser.push(piece, |event| events.push(event)).unwrap();
            }
            events.extend(parser.finish().unwrap());
            assert_eq!(events, read(VERSION_1.as_bytes()).0);
        }
    }

    #[test]
    fn what_a_later_release_adds_is_skipped() {
        let text = br#"{"header":{"version":1,"mood":"calm"}}

            {"weather":{"rain":true}}
            {"step":{"index":7,"joules":2,"sequences":[{"width":{"reason":"whim"}}]}}"#;
        let (events, error) = read(text);
        assert!(error.is_none(), "{error:?}");
        let [Event::Header(_), Event::Step(step)] = &events[..] else { panic!("{events:?}") };
        assert_eq!(step.sequences[0].decision.as_ref().unwrap().reason, Reason::Other);
    }

    #[test]
    fn other_files_are_refused_with_the_cause() {
        let error = |text: &str| read(text.as_bytes()).1.unwrap().to_string();
        for text in ["", "hello\n", "{\"step\":{}}\n", "{\"model_type\":\"laguna\"}"] {
            assert!(error(text).contains("not a laguna-rt trace"), "{text}");
        }
        for text in [r#"{"header":{"version":2}}"#, r#"{"header":{"version":2,"target":[[]]}}"#] {
            assert!(error(text).contains("version 2 of the format"), "{text}");
        }
        assert!(error("{\"header\":{}}\n{\"step\":3}\n").starts_with("line 2 of the trace"));
    }

    #[test]
    fn numbers_are_short_and_always_readable() {
        let sequence = Sequence {
            drafts: vec![Draft { token: 1, probability: 0.000_123_456_7, matched: None }],
            choices: vec![Choice { token: 1, probability: f32::NAN, rank: None }],
            ..Sequence::default()
        };
        let line = Event::Step(Step { sequences: vec![sequence], ..Step::default() }).to_line();
        let line = String::from_utf8(line).unwrap();
        assert!(line.contains(r#""p":0.0001235}"#) && line.contains(r#""p":0.0}"#), "{line}");
    }
}
