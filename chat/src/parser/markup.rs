//! What the parser is told about a turn.

use std::sync::Arc;

use super::tools::Schemas;

/// What to look for in a turn. The default is nothing: all text is content.
#[derive(Clone, Default)]
pub struct Markup {
    /// Whether the prompt ends inside a think block. `None` makes think tags plain text.
    pub prompt_opens_think: Option<bool>,
    /// The tools that may be called. `None` makes calls plain text.
    pub tools: Option<Arc<Schemas>>,
    /// Ends the turn after its first call.
    pub single_call: bool,
    /// An answer that does not start with a tag has no calls: it is JSON, which may quote one.
    pub calls_come_first: bool,
}

/// Why the text ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Close {
    /// The model ended its turn.
    EndToken,
    /// Something else did, so whatever was being written is unfinished.
    Cut,
}
