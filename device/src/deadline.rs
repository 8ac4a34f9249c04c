//! How long the host waits for a device.

use std::cell::Cell;
use std::time::Duration;

use web_time::Instant;

/// The wait for work that is small or of no known size. A driver may compile kernels in it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);
/// The longest that the host blocks at a time.
const SLICE: Duration = Duration::from_millis(500);

/// The time that is left for all the waits that share it.
///
/// It is counted off in slices and not read from a clock, so that a process that was stopped for an
/// hour, by Ctrl-Z or with its container, does not take its device for dead when it goes on.
pub struct Deadline(Cell<Duration>);

impl Deadline {
    pub fn after(patience: Duration) -> Self {
        Self(Cell::new(patience))
    }

    pub fn usual() -> Self {
        Self::after(PATIENCE)
    }

    /// Calls `attempt`, at least once, until it gives something or the time is up. It may block for
    /// as long as it is told.
    pub fn wait<T>(&self, mut attempt: impl FnMut(Duration) -> Option<T>) -> Option<T> {
        loop {
            let started = Instant::now();
            let outcome = attempt(self.0.get().min(SLICE));
            self.0.update(|left| left.saturating_sub(started.elapsed().min(2 * SLICE)));
            if outcome.is_some() || self.0.get().is_zero() {
                return outcome;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_for_which_the_process_was_stopped_does_not_count() {
        let (deadline, mut attempts) = (Deadline::after(3 * SLICE), 0);
        let outcome = deadline.wait(|_| {
            attempts += 1;
            if attempts == 1 {
                std::thread::sleep(4 * SLICE);
            }
            (attempts == 2).then_some("done")
        });
        assert_eq!(outcome, Some("done"));
    }
}
