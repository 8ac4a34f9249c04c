//! What to generate, its way to the engine, and the events that come back.

mod choice;
mod engine_request;
mod event;
mod figures;
mod request;
mod scores;
mod submission;
mod suppression;

pub use choice::Choice;
pub(crate) use engine_request::engine_request;
pub use event::{End, Event, Failure, Timings};
pub use figures::Figures;
pub use request::{Generation, LogprobsRequest};
pub use scores::Score;
pub use submission::Submission;
pub(crate) use submission::{Outbox, Sequence};
