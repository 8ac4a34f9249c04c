//! A generation on its way to the session, and the channels on which its updates come back.

use std::time::Duration;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use laguna_runtime::{Request, Update};

use super::event::Timings;
use crate::queue::Place;

/// An error is the last thing sent. Closing it is what cancels a sequence.
pub(crate) type Inbox = UnboundedReceiver<Result<(Update, Timings), String>>;

/// The sequences of one generation, which enter the engine together. If it is dropped instead, its
/// choices fail.
pub struct Submission {
    pub(crate) sequences: Vec<Sequence>,
    /// The host's time when it was made.
    pub(crate) opened: Duration,
}

/// One choice, as the engine is to run it.
pub(crate) struct Sequence {
    pub(crate) request: Request,
    pub(crate) place: Place,
    pub(crate) outbox: Outbox,
}

impl Submission {
    pub(crate) fn new(opened: Duration) -> Self {
        Self { sequences: Vec::new(), opened }
    }

    pub(crate) fn add(&mut self, request: Request, place: Place, max_unread: usize) -> Inbox {
        let (sender, inbox) = unbounded();
        self.sequences.push(Sequence { request, place, outbox: Outbox { sender, max_unread } });
        inbox
    }
}

/// The session's end of a choice's channel.
pub(crate) struct Outbox {
    sender: UnboundedSender<Result<(Update, Timings), String>>,
    max_unread: usize,
}

impl Outbox {
    pub(crate) fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    /// Whether the reader is as far behind as it may be.
    pub(crate) fn is_full(&self) -> bool {
        self.sender.len() >= self.max_unread
    }

    pub(crate) fn send(&self, message: Result<(Update, Timings), String>) {
        // A reader that is gone is noticed before the next step.
        self.sender.unbounded_send(message).ok();
    }
}
