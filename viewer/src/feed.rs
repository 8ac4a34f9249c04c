//! The recording, and how its source is doing.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use eframe::egui;
use laguna_runtime::trace::Event;

use crate::recording::Recording;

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

    /// Gives the feed for as long as others hold it.
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) fn weakly(&self) -> impl Fn() -> Option<Self> + use<> {
        let shared = Arc::downgrade(&self.0);
        move || shared.upgrade().map(Self)
    }
}
