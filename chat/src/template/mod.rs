//! From a conversation to a prompt, byte for byte as transformers renders it.

mod chat;
mod json;
mod messages;
mod python;
mod render;
mod results;
#[cfg(test)]
mod tests;
mod tojson;
mod tool;

pub use chat::{Chat, Ending, switch_from_word};
pub use json::{Json, mend_surrogates};
pub use messages::Message;
pub use render::ChatTemplate;
pub use tool::Tool;
