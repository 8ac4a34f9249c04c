//! Tells when bytes come too slowly.

use std::time::Duration;

use tokio::time::Instant;

/// A rate to keep up, and how far a sender may fall behind it.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) bytes_per_second: u32,
    pub(super) slack: Duration,
}

impl Pace {
    /// When a sender that starts now has fallen behind, if nothing comes.
    pub(super) fn first_deadline(self) -> Instant {
        Instant::now() + self.slack
    }

    /// A quick start earns no more than the slack, so it does not pay for a trickle later.
    pub(super) fn extend(self, deadline: Instant, bytes: usize) -> Instant {
        let earned = Duration::from_secs(bytes as u64) / self.bytes_per_second;
        (deadline + earned).min(self.first_deadline())
    }
}
