//! The trace: what the engine did, step by step, as JSON Lines.
//!
//! The format, described in `docs/reference/trace.md`, is a stable interface; these types are not. A field,
//! an event or a value of an enumeration may be added without a new [`VERSION`], so every field has
//! a default and readers skip what they do not know.

mod brief;
mod change;
mod header;
mod lines;
mod step;

pub use change::{Arrival, Change, Obstacle, Restored, State};
pub use header::{Drafter, Header, Launch, Model, Piece, Plan, VERSION};
pub use lines::{Event, Lost, Parser, ReadError, Reader};
pub use step::{
    Candidate, Choice, Decision, Draft, Ending, ExpertCache, History, Pass, Phases, Reason,
    Residents, Routes, Sequence, Stage, Step,
};
