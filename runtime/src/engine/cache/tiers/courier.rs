//! The thread of a tier.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use laguna_device::DeviceError;

use super::{Carrier, Reports};

/// When it is dropped, it first does what it has been ordered.
pub(super) struct Courier<O> {
    orders: Option<Sender<O>>,
    thread: Option<JoinHandle<()>>,
}

impl<O: Send + 'static> Courier<O> {
    pub(super) fn spawn(
        name: &str,
        mut carrier: Carrier,
        reports: Reports,
        work: impl FnOnce(&mut Carrier, Receiver<O>, &Reports) -> Result<(), DeviceError>
        + Send
        + 'static,
    ) -> Result<Self, String> {
        let (orders, inbox) = mpsc::channel();
        let run = move || {
            if let Err(failure) = work(&mut carrier, inbox, &reports) {
                // Freeing its staging would wait for work that may never end.
                std::mem::forget(carrier);
                reports.send(Err(failure)).ok();
            }
        };
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(run);
        Ok(Self { orders: Some(orders), thread: Some(thread.map_err(|error| error.to_string())?) })
    }

    /// If the thread has failed, its report says so.
    pub(super) fn send(&self, order: O) {
        self.orders.as_ref().and_then(|orders| orders.send(order).ok());
    }

    pub(super) fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl<O> Drop for Courier<O> {
    fn drop(&mut self) {
        self.orders = None;
        self.thread.take().map(JoinHandle::join);
    }
}
