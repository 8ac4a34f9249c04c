//! Reads events into the recording, on a thread of its own.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use eframe::egui;
use laguna_runtime::trace::{Event, ReadError, Reader};

use crate::recording::Recording;
use crate::remote::Remote;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Status {
    #[default]
    Connecting,
    /// The model is not ready yet.
    Loading,
    Live,
    /// With the reason. Connecting is retried.
    Disconnected(String),
    Reading,
    /// The file has been read, with why not to its end.
    Read(Option<String>),
    /// The model in this process has failed, with its error. Nothing follows.
    Stopped(String),
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) status: Status,
    pub(crate) recording: Option<Recording>,
    /// Counts the recordings, since a server that restarts begins another.
    pub(crate) run: u64,
    /// Prompts that were sent and are not answered yet.
    pub(crate) unanswered: usize,
    /// Why the last prompt failed.
    pub(crate) prompt_error: Option<String>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    window: OnceLock<egui::Context>,
}

/// A handle to the state that the threads share.
#[derive(Clone, Default)]
pub(crate) struct Feed(Arc<Shared>);

impl Feed {
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// From now on, each change repaints this window.
    pub(crate) fn wake(&self, window: &egui::Context) {
        self.0.window.get_or_init(|| window.clone());
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        if let Some(window) = self.0.window.get() {
            window.request_repaint_after(Duration::from_millis(30));
        }
    }

    pub(crate) fn set_status(&self, status: Status) {
        self.update(|state| state.status = status);
    }

    pub(crate) fn push(&self, event: Event) {
        self.update(|state| match (event, &mut state.recording) {
            (Event::Header(header), Some(known)) if known.header.run == header.run => {}
            (Event::Header(header), recording) => {
                *recording = Some(Recording::new(*header));
                state.run += 1;
            }
            (Event::Step(step), Some(recording)) => recording.push(step),
            (Event::Lost(lost), Some(recording)) => recording.miss(lost.steps),
            (_, None) => unreachable!("a trace has its header first"),
        });
    }

    /// Fails if the header cannot be read. A later fault only ends the recording.
    pub(crate) fn read_file(&self, path: &Path) -> Result<(), ReadError> {
        let mut events = Reader::new(BufReader::new(File::open(path)?));
        self.push(events.next().ok_or(ReadError::NotATrace)??);
        self.set_status(Status::Reading);
        let feed = self.clone();
        thread::spawn(move || {
            let fault = events.try_for_each(|event| event.map(|event| feed.push(event))).err();
            feed.set_status(Status::Read(fault.map(|fault| fault.to_string())));
        });
        Ok(())
    }

    /// Follows a server's trace, across its absences, for as long as the feed is in use.
    pub(crate) fn follow(&self, remote: Remote) {
        let feed = Arc::downgrade(&self.0);
        thread::spawn(move || {
            while follow_once(&feed, &remote).is_some() {
                thread::sleep(RETRY_INTERVAL);
            }
        });
    }
}

/// Reads one connection to its end. `None` once the feed has been dropped.
fn follow_once(feed: &Weak<Shared>, remote: &Remote) -> Option<()> {
    let feed = || feed.upgrade().map(Feed);
    let status = match remote.trace() {
        Ok(stream) => {
            let mut reason = "the server closed the connection".to_owned();
            for event in Reader::new(stream) {
                match event {
                    Ok(event) => {
                        feed()?.push(event);
                        feed()?.set_status(Status::Live);
                    }
                    Err(error) => reason = error.to_string(),
                }
            }
            Status::Disconnected(reason)
        }
        Err(refusal) if refusal.is_temporary => Status::Loading,
        Err(refusal) => Status::Disconnected(refusal.reason),
    };
    feed().map(|feed| feed.set_status(status))
}
