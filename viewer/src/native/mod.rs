//! The viewer as a program: its sources, its window and its terminal.

mod local;
mod remote;
mod sources;
pub(crate) mod terminal;
mod window;

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::Path;
use std::thread;

use laguna_chat::{BoxError, ModelSource};
use laguna_runtime::trace::{ReadError, Reader};
use local::LocalModel;
use remote::Remote;

use crate::feed::{Feed, Status};
use crate::playback::Pace;
use crate::prompt::Prompt;
use crate::prompter::Prompter;
use crate::ui;

/// Writes a recording to a new file in Chrome's trace format.
pub fn export(recording: &Path, out: &Path) -> Result<(), BoxError> {
    let (feed, at) = (Feed::default(), recording.display());
    let file = File::open(recording).map_err(|error| format!("{at}: {error}"))?;
    let read =
        Reader::new(BufReader::new(file)).try_for_each(|event| event.map(|it| feed.push(it)));
    let state = feed.lock();
    let Some(recording) = &state.recording else {
        return Err(format!("{at}: {}", read.err().unwrap_or(ReadError::NotATrace)).into());
    };
    let written =
        File::create_new(out).and_then(|out| crate::export::write(recording, BufWriter::new(out)));
    written.map_err(|error| format!("{}: {error}", out.display()))?;
    if let Err(fault) = read {
        eprintln!("The rest is missing: {}", laguna_chat::visible(&fault.to_string()));
    }
    if let dropped @ 1.. = recording.numbers().start {
        eprintln!("The first {dropped} steps are left out, since the viewer keeps only so many.");
    }
    Ok(())
}

/// A source of trace events, ready to be shown.
pub struct Viewer {
    pub(crate) feed: Feed,
    /// Absent for a file.
    pub(crate) prompter: Option<Prompter>,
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
        Ok(Self::of(feed))
    }

    pub(crate) fn of(feed: Feed) -> Self {
        Self { feed, prompter: None, local: None, pace: Pace::READABLE }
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
        match window::open(self.app(), self.feed.clone()) {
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

    pub(crate) fn app(&self) -> ui::App {
        ui::App::new(self.feed.clone(), self.prompter.clone(), self.pace)
    }

    pub(crate) fn outcome(&self) -> Result<(), BoxError> {
        match &self.feed.lock().status {
            Status::Stopped(error) => Err(error.as_str().into()),
            _ => Ok(()),
        }
    }
}
