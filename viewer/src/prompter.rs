//! Queues the user's prompts, for one to be answered after another. The answers come back through
//! the trace.

use std::io::BufRead;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::feed::{Feed, Status};
use crate::prompt::Prompt;
use crate::remote::{Remote, error_message};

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
    feed: Feed,
    prompts: mpsc::Receiver<Asked>,
    stops: Arc<AtomicU64>,
}

impl Inbox {
    /// Waits for a prompt, which must then be settled. `None` once all prompters are gone.
    pub(crate) fn next(&self) -> Option<Asked> {
        loop {
            let asked = self.prompts.recv().ok()?;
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

    /// Has a server answer all the prompts.
    pub(crate) fn forward_to(self, remote: &Remote) {
        while let Some(asked) = self.next() {
            self.settle(self.forward(&asked, remote).err());
        }
    }

    /// Hanging up is what cancels the request.
    fn forward(&self, asked: &Asked, remote: &Remote) -> Result<(), String> {
        // Steps that run before the trace is connected would never be seen.
        while self.is_wanted(asked) && self.feed.lock().status != Status::Live {
            thread::sleep(Duration::from_millis(20));
        }
        if !self.is_wanted(asked) {
            return Ok(());
        }
        let max_drafts = self.feed.lock().recording.as_ref().and_then(|it| it.max_drafts());
        let reply = remote.chat(&asked.prompt.body(max_drafts)).map_err(|it| it.reason)?;
        for line in reply.lines().take_while(|_| self.is_wanted(asked)) {
            let line = line.map_err(|error| error.to_string())?;
            if let Some(message) = line.strip_prefix("data: ").and_then(error_message) {
                return Err(message);
            }
        }
        Ok(())
    }
}
