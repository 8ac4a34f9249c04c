//! The part of laguna-rt between a client and a chat session.
//!
//! [`Server`] answers HTTP requests and [`Conversation`] chats without a network. Both only
//! translate: they turn their input into a request of `laguna-chat`, and read back one stream of
//! its events. Under them, `worker` polls the session on a thread of its own, and `host` gives it
//! the time.

mod conversation;
mod error;
mod events;
mod host;
mod http;
mod metrics;
mod record;
mod recorder;
mod shield;
#[cfg(test)]
mod test_data;
mod trace_file;
mod watchdog;
mod worker;

pub use conversation::{Conversation, ConversationOptions, Reply};
pub use error::Error;
pub use http::{ReasoningField, Server, ServerOptions};
pub use laguna_chat::{BoxError, ModelSource, SamplingOptions};
