//! Queues the user's prompts, for one to be answered after another. The answers come back through
//! the trace.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use crate::feed::Feed;
use crate::prompt::Prompt;

/// The user's end of the queue.
#[derive(Clone)]
pub(crate) struct Prompter {
    feed: Feed,
    queue: mpsc::Sender<Asked>,
    /// Counts the calls of `stop`. A prompt from before the last one is given up.
    stops: Arc<AtomicU64>,
}

pub(crate) struct Asked {
    pub(crate) prompt: Prompt,
    stops_before: u64,
}

impl Prompter {
    pub(crate) fn new(feed: Feed) -> (Self, Inbox) {
        let ((queue, prompts), stops) = (mpsc::channel(), Arc::<AtomicU64>::default());
        (Self { feed: feed.clone(), queue, stops: stops.clone() }, Inbox { feed, prompts, stops })
    }

    /// Takes the feed's lock.
    pub(crate) fn send(&self, prompt: Prompt) {
        self.feed.update(|state| {
            state.unanswered += 1;
            state.prompt_error = None;
        });
        let stops_before = self.stops.load(Ordering::Relaxed);
        // Only a model that has failed drops its inbox, and the feed's status says why.
        self.queue.send(Asked { prompt, stops_before }).ok();
    }

    /// Cancels the running prompt, and forgets those that wait.
    pub(crate) fn stop(&self) {
        self.stops.fetch_add(1, Ordering::Relaxed);
    }
}

/// The answering end of the queue.
pub(crate) struct Inbox {
    pub(crate) feed: Feed,
    prompts: mpsc::Receiver<Asked>,
    stops: Arc<AtomicU64>,
}

impl Inbox {
    /// Waits for a prompt, which must then be settled. `None` once all prompters are gone; and at
    /// once if there is none in a browser, where nothing can wait.
    pub(crate) fn next(&self) -> Option<Asked> {
        loop {
            let can_wait = !cfg!(target_arch = "wasm32");
            let asked =
                if can_wait { self.prompts.recv().ok() } else { self.prompts.try_recv().ok() }?;
            if self.is_wanted(&asked) {
                return Some(asked);
            }
            self.settle(None);
        }
    }

    pub(crate) fn is_wanted(&self, asked: &Asked) -> bool {
        self.stops.load(Ordering::Relaxed) == asked.stops_before
    }

    /// Reports that a prompt is over, with why it failed.
    pub(crate) fn settle(&self, error: Option<String>) {
        self.feed.update(|state| {
            state.unanswered -= 1;
            state.prompt_error = error.or(state.prompt_error.take());
        });
    }
}
