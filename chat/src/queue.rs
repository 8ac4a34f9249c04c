//! Counts what is waiting or under way, so that it can be bounded.

use std::sync::Arc;

/// Its length is the number of [`Place`]s that exist.
#[derive(Default)]
pub struct Queue(Arc<()>);

/// Dropping it leaves the queue.
pub struct Place {
    _counted: Arc<()>,
}

impl Queue {
    pub fn join(&self) -> Place {
        Place { _counted: self.0.clone() }
    }

    /// `None` if `limit` places are taken.
    pub fn join_within(&self, limit: usize) -> Option<Place> {
        Some(self.join()).filter(|_| Arc::strong_count(&self.0) - 1 <= limit)
    }
}
