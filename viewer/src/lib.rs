//! The viewer: draft acceptance and expert routing, drawn from trace events.
//!
//! A `feed` takes events from a file, a `remote` server or a `local` chat session into a
//! `recording`, `playback` is a place in that recording, and `ui` or `terminal` shows it.

mod feed;
mod local;
mod playback;
mod prompt;
mod prompter;
mod recording;
mod remote;
#[cfg(test)]
mod synthetic;
mod terminal;
#[cfg(test)]
mod tests;
mod ui;

use std::path::Path;
use std::thread;

use feed::{Feed, Status};
use laguna_chat::{BoxError, ModelSource};
use local::LocalModel;
use playback::Pace;
use prompt::Prompt;
use prompter::Prompter;
use remote::Remote;

/// A source of trace events, ready to be shown.
pub struct Viewer {
    feed: Feed,
    /// Absent for a file.
    prompter: Option<Prompter>,
    /// A model in this process, to which no other client can give work. It comes after `prompter`,
    /// because dropping it waits for a thread that ends with the last prompter.
    local: Option<LocalModel>,
    pace: Pace,
}

impl Viewer {
    /// Replays a file that `serve --trace-file` wrote, as far as it goes.
    pub fn replay(path: &Path) -> Result<Self, BoxError> {
        let feed = Feed::default();
        feed.read_file(path).map_err(|error| format!("{}: {error}", path.display()))?;
        Ok(Self { feed, prompter: None, local: None, pace: Pace::READABLE })
    }

    /// Follows a server that runs with `--trace`, and keeps trying while it is away.
    pub fn attach(url: &str, api_key: Option<String>) -> Result<Self, BoxError> {
        let (feed, remote) = (Feed::default(), Remote::new(url, api_key)?);
        feed.follow(remote.clone());
        let (prompter, inbox) = Prompter::new(feed.clone());
        thread::spawn(move || inbox.forward_to(&remote));
        Ok(Self { feed, prompter: Some(prompter), local: None, pace: Pace::RealTime })
    }

    /// Loads a model into this process.
    pub fn run(model: impl ModelSource) -> Result<Self, BoxError> {
        let feed = Feed::default();
        let (prompter, inbox) = Prompter::new(feed.clone());
        let local = Some(LocalModel::start(model, feed.clone(), prompter.clone(), inbox)?);
        Ok(Self { feed, prompter: Some(prompter), local, pace: Pace::RealTime })
    }

    /// Sends a chat message, with all the drafts there are, once the earlier ones have been
    /// answered. With `offers_tools`, the model may call a few typical tools, which are never run.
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
        match ui::open_window(self.app()) {
            Ok(()) => self.outcome(),
            Err(reason) => {
                eprintln!("There is no window ({reason}), so this is the terminal's view.");
                self.show_in_terminal()
            }
        }
    }

    /// Prints the text with coloured tokens.
    pub fn show_in_terminal(self) -> Result<(), BoxError> {
        terminal::run(&self.feed, self.prompter.as_ref(), self.local.is_some())?;
        self.outcome()
    }

    fn app(&self) -> ui::App {
        ui::App::new(self.feed.clone(), self.prompter.clone(), self.pace)
    }

    fn outcome(&self) -> Result<(), BoxError> {
        match &self.feed.lock().status {
            Status::Stopped(error) => Err(error.as_str().into()),
            _ => Ok(()),
        }
    }
}
