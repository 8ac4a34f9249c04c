//! Text in, text out: a chat request goes into a [`Session`], and events come out.
//!
//! The crate has no thread, socket or clock. The time and the date come from a [`Host`], and
//! nothing happens unless the session is polled, so the same code serves a server and a browser.
//!
//! A request passes four stages. Only the third needs the engine, so a caller that has threads can
//! keep the others out of the way of the running answers.
//!
//! 1. [`ChatRequest::generation`] renders the prompt (`template`), tokenises it (`text`) and
//!    compiles its grammar (`guide`). A caller that has token ids makes the [`Generation`] itself.
//! 2. [`Model::open`] checks it, and gives a [`Submission`] and one [`Choice`] for each answer.
//! 3. [`Session::submit`] queues the submission, and each [`Session::poll`] runs one step.
//! 4. A [`Choice`] turns its new tokens into text, finds reasoning and tool calls in it (`parser`),
//!    and gives an [`Event`]. Dropping it cancels the answer.
//!
//! [`Session::start`] is the second stage and the submitting in one, for a caller without threads.

mod chat_request;
mod error;
mod generation;
mod guide;
mod host;
mod model;
mod pairing;
mod parser;
mod queue;
mod sampling;
mod session;
mod source;
mod template;
#[cfg(test)]
mod test_data;
mod text;
mod vocabulary;

pub use chat_request::{ChatRequest, ResponseFormat, ToolChoice};
pub use error::{BoxError, ChatError, ChatErrorKind, SetupError};
pub use generation::{
    Choice, End, Event, Failure, Figures, Generation, LogprobsRequest, Score, Submission, Timings,
};
pub use guide::{Format, Guide};
pub use host::{Compilation, Grammar, GrammarError, Host};
pub use model::Model;
pub use parser::{Call, Close, Markup, Piece, Schemas, Section, SectionReader, Turn};
pub use queue::{Place, Queue};
pub use sampling::{SamplingOptions, top_k_from_signed};
pub use session::{Notice, Session};
pub use source::ModelSource;
pub use template::{
    Chat, ChatTemplate, Ending, Json, Message, Tool, mend_surrogates, switch_from_word,
};
pub use text::{Overrides, TextModel, TextSummary, Tokenizer, visible};
pub use vocabulary::Vocabulary;
