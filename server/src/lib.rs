//! Text in, text out: the part of laguna-rt between a client and the engine.
//!
//! [`Server`] answers HTTP requests and [`Conversation`] chats without a network. Both only
//! translate: they turn their input into a `generation::Job` of token ids, and read back one stream
//! of `generation::Event`s. Under them, `chat` renders prompts, `text` maps between text and tokens,
//! `parser` finds reasoning and tool calls, `guide` holds the model to a budget or a grammar, and
//! `worker` drives the engine on a thread of its own.

mod chat;
mod conversation;
mod error;
mod generation;
mod guide;
mod http;
mod metrics;
mod model;
mod pairing;
mod parser;
mod queue;
mod recorder;
mod sampling;
#[cfg(test)]
mod test_data;
mod text;
mod vocabulary;
mod watchdog;
mod worker;

pub use conversation::{Conversation, ConversationOptions, Reply};
pub use error::{BoxError, Error};
pub use http::{ReasoningField, Server, ServerOptions};
pub use model::ModelSource;
pub use sampling::SamplingOptions;
#[doc(hidden)]
pub use text::TextSummary;
