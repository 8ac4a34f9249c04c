//! From a conversation to a prompt, byte for byte as transformers renders it.

mod chat;
mod json;
mod messages;
mod python;
mod render;
#[cfg(test)]
mod tests;
mod tojson;

pub use chat::{Chat, Ending};
pub use json::Json;
pub use messages::{Message, Tool};
pub use render::ChatTemplate;
