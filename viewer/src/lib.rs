//! The viewer: draft acceptance, expert routing and each request's time, drawn from trace events.
//!
//! A `feed` takes events into a `recording`, `playback` is a place in that recording, and `ui` shows
//! it. `native` gets events from a file, a server or a model, for a window or a terminal. `web` is the
//! same for the page in `page/`.

mod clock;
mod export;
mod feed;
#[cfg(not(target_arch = "wasm32"))]
mod native;
mod playback;
mod prompt;
mod prompter;
mod recording;
mod summary;
#[cfg(test)]
mod synthetic;
#[cfg(test)]
mod tests;
mod ui;
#[cfg(target_arch = "wasm32")]
mod web;
mod words;

#[cfg(not(target_arch = "wasm32"))]
pub use native::{Viewer, export};
#[cfg(target_arch = "wasm32")]
pub use web::{Model, Page};

pub use prompt::demo_prompts;
