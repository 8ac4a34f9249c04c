//! Runs tasks on rayon's threads, one after another, while the thread that gave them goes on.
//!
//! A thread of its own would only pass each task on to those, at two more wake-ups a step.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::Deadline;

#[derive(Clone, Default)]
pub(super) struct Worker(Arc<Mutex<Backlog>>);

#[derive(Default)]
struct Backlog {
    tasks: VecDeque<Box<dyn FnOnce() + Send>>,
    is_worked_on: bool,
}

/// What a task will give.
pub(super) struct Outcome<T>(Receiver<std::thread::Result<T>>);

impl Worker {
    pub(super) fn start<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Outcome<T> {
        let (sender, receiver) = sync_channel(1);
        let mut backlog = self.backlog();
        backlog.tasks.push_back(Box::new(move || {
            // Whoever waited may have given up.
            _ = sender.send(catch_unwind(AssertUnwindSafe(task)));
        }));
        if !std::mem::replace(&mut backlog.is_worked_on, true) {
            let worker = self.clone();
            rayon::spawn(move || std::iter::from_fn(|| worker.next()).for_each(|task| task()));
        }
        Outcome(receiver)
    }

    fn next(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let mut backlog = self.backlog();
        let task = backlog.tasks.pop_front();
        backlog.is_worked_on = task.is_some();
        task
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.0.lock().expect("no task runs while it is locked")
    }
}

impl<T> Outcome<T> {
    /// `None` if the task has not ended by the deadline. If it panicked, so does this.
    pub(super) fn wait(self, deadline: &Deadline) -> Option<T> {
        // A caller that is itself one of rayon's threads may be the only one, as in a browser.
        let outcome = deadline.wait(|timeout| match rayon::yield_now() {
            Some(rayon::Yield::Executed) => self.0.try_recv().ok(),
            // `recv_timeout` reads a clock at once, which a browser's standard library lacks.
            _ => self.0.try_recv().or_else(|_| self.0.recv_timeout(timeout)).ok(),
        })?;
        Some(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
