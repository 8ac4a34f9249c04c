//! The viewer: draft acceptance and expert routing, drawn from trace events.
//!
//! A `feed` reads events from a file or a server into a `recording`, `playback` is a place in that
//! recording, and `ui` or `terminal` shows it. A local model is a server like any other.

mod feed;
mod local;
mod playback;
mod prompts;
mod recording;
mod remote;
#[cfg(test)]
mod synthetic;
mod terminal;
#[cfg(test)]
mod tests;
mod ui;

use std::path::Path;

use feed::{Feed, Status};
use laguna_server::{BoxError, ModelSource};
use playback::Pace;
use prompts::{Prompt, Prompter};
use remote::Remote;

/// A source of trace events, ready to be shown.
pub struct Viewer {
    feed: Feed,
    /// Absent for a file.
    prompter: Option<Prompter>,
    /// Whether the server is this process's own, so that no other client will give it work.
    owns_server: bool,
    pace: Pace,
}

impl Viewer {
    /// Replays a file that `serve --trace-file` wrote, as far as it goes.
    pub fn replay(path: &Path) -> Result<Self, BoxError> {
        let feed = Feed::default();
        feed.read_file(path).map_err(|error| format!("{}: {error}", path.display()))?;
        Ok(Self { feed, prompter: None, owns_server: false, pace: Pace::READABLE })
    }

    /// Follows a server that runs with `--trace`, and keeps trying while it is away.
    pub fn attach(url: &str, api_key: Option<String>) -> Result<Self, BoxError> {
        let (feed, remote) = (Feed::default(), Remote::new(url, api_key)?);
        feed.follow(remote.clone());
        let prompter = Some(Prompter::start(remote, feed.clone()));
        Ok(Self { feed, prompter, owns_server: false, pace: Pace::RealTime })
    }

    /// Loads a model into this process.
    pub fn run(model: impl ModelSource) -> Result<Self, BoxError> {
        local::run(model)
    }

    /// Sends a chat message, at the full width, once the earlier ones have been answered.
    /// With `offers_tools`, the model may call a few typical tools, which are never run.
    pub fn ask(&self, text: &str, offers_tools: bool) -> Result<(), BoxError> {
        let prompter = self.prompter.as_ref().ok_or("a recording cannot answer a prompt")?;
        prompter.send(Prompt { text: text.to_owned(), offers_tools, ..Prompt::default() });
        Ok(())
    }

    /// Shows a few steps a second, however fast the model is.
    pub fn slow_down(&mut self) {
        self.pace = Pace::READABLE;
    }

    /// Opens a window, or uses the terminal if there can be none. Blocks until the user leaves.
    pub fn show(self) -> Result<(), BoxError> {
        match ui::open_window(&self) {
            Ok(()) => self.outcome(),
            Err(reason) => {
                eprintln!("There is no window ({reason}), so this is the terminal's view.");
                self.show_in_terminal()
            }
        }
    }

    /// Prints the text with coloured tokens.
    pub fn show_in_terminal(self) -> Result<(), BoxError> {
        terminal::run(&self)?;
        self.outcome()
    }

    fn outcome(&self) -> Result<(), BoxError> {
        match &self.feed.lock().status {
            Status::Stopped(Some(error)) => Err(error.as_str().into()),
            _ => Ok(()),
        }
    }
}
