//! What a session is given by the program around it.

use std::sync::Arc;
use std::time::Duration;

use jiff::ZonedDateTime;

use crate::guide::Compiled;

/// The time, the date, and a place to do work that cannot be interrupted.
pub trait Host: Send + Sync {
    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// The local date, which some chat templates put in the prompt.
    fn date(&self) -> ZonedDateTime;

    /// Compiling recurses deeply and has no bound on its time. A host that takes schemas from
    /// strangers should do it on a large stack, and give it up at a deadline.
    fn compile(&self, compilation: Compilation) -> Result<Grammar, GrammarError> {
        compilation()
    }
}

/// The work of compiling one grammar.
pub type Compilation = Box<dyn FnOnce() -> Result<Grammar, GrammarError> + Send>;

/// What an answer's text must follow.
pub struct Grammar(pub(crate) Arc<Compiled>);

#[derive(Debug)]
pub enum GrammarError {
    /// With the reason.
    Invalid(String),
    /// The host gave it up after this long, which may say more about the load than the schema.
    TooSlow(Duration),
    /// Other requests' grammars take all the room that the host has.
    Busy,
}

impl From<String> for GrammarError {
    fn from(reason: String) -> Self {
        Self::Invalid(reason)
    }
}
