//! Shares out the threads that read requests, so that a small one does not wait behind large ones.

use std::num::NonZero;
use std::sync::Arc;

use futures_util::future::select_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::body_store::SMALL_BODY_BYTES;

/// Each has one thread, for bodies of up to so many bytes.
const EXPRESS_LANES: [usize; 2] = [64 << 10, SMALL_BODY_BYTES];

/// The longest body that each lane takes, and the lane's threads.
pub(crate) struct Readers(Vec<(usize, Arc<Semaphore>)>);

/// Tokenising is bound by the CPU, and can take a hundred times the prompt's size in memory.
fn threads_for_any_body() -> usize {
    std::thread::available_parallelism().map_or(2, NonZero::get)
}

impl Readers {
    pub(crate) fn threads() -> usize {
        threads_for_any_body() + EXPRESS_LANES.len()
    }

    pub(super) fn new() -> Self {
        let lanes = [(usize::MAX, threads_for_any_body())].into_iter();
        let lanes = lanes.chain(EXPRESS_LANES.map(|longest| (longest, 1)));
        Self(lanes.map(|(longest, threads)| (longest, Arc::new(Semaphore::new(threads)))).collect())
    }

    /// Waits in every lane that takes a body of this length, for the first thread to be free.
    pub(super) async fn turn(&self, length: usize) -> OwnedSemaphorePermit {
        let lanes = self.0.iter().filter(|(longest, _)| length <= *longest);
        let turns = lanes.map(|(_, threads)| Box::pin(threads.clone().acquire_owned()));
        select_all(turns).await.0.expect("no lane is ever closed")
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn larger_bodies_leave_a_thread_for_smaller_ones() {
        let readers = Readers::new();
        let take_all = |length| -> Vec<_> {
            std::iter::from_fn(|| readers.turn(length).now_or_never()).collect()
        };
        let turns = [60 << 20, 1 << 20, 100].map(take_all);
        assert_eq!(turns.each_ref().map(Vec::len), [threads_for_any_body(), 1, 1]);
        drop(turns);
        assert_eq!(take_all(100).len(), Readers::threads());
    }
}
