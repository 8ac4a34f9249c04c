//! Notices a step that does not end. A hung driver blocks the engine's thread for ever, and
//! reports nothing.

use std::sync::Mutex;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
const SHORTEST_DEFAULT: Duration = Duration::from_secs(300);
/// On a CPU, a prefill step at the end of a long context costs some thousand decode steps.
const SLOWEST_TO_QUICKEST: u32 = 5000;
/// Stands for the quickest step until there is one.
const SLOW_DEVICE_STEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Watchdog(Mutex<State>);

#[derive(Default)]
struct State {
    /// How long the running step has been watched. Counting ticks leaves out the time for which
    /// the whole process was suspended.
    watched: Option<Duration>,
    /// Of the steps that gave a token, and so have waited for the device.
    quickest: Option<Duration>,
}

impl State {
    fn default_timeout(&self) -> Duration {
        (self.quickest.unwrap_or(SLOW_DEVICE_STEP) * SLOWEST_TO_QUICKEST).max(SHORTEST_DEFAULT)
    }
}

impl Watchdog {
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.0.lock().expect("nothing panics under this lock"))
    }

    /// Runs a step, which gives how many sequences have gained tokens.
    pub(crate) fn watch<E>(&self, step: impl FnOnce() -> Result<usize, E>) -> Result<usize, E> {
        self.with(|state| state.watched = Some(Duration::ZERO));
        let started = Instant::now();
        let result = step();
        let (took, gave_tokens) =
            (started.elapsed(), result.as_ref().is_ok_and(|&count| count > 0));
        self.with(|state| {
            state.watched = None;
            if gave_tokens {
                state.quickest = Some(state.quickest.map_or(took, |before| before.min(took)));
            }
        });
        result
    }

    /// Resolves, with the timeout, when a step outlasts it. `None` follows the device's speed.
    pub(crate) async fn expiry(&self, timeout: Option<Duration>) -> Duration {
        loop {
            tokio::time::sleep(TICK).await;
            let expired = self.with(|state| {
                let timeout = timeout.unwrap_or(state.default_timeout());
                let watched = state.watched?;
                state.watched = Some(watched + TICK);
                (watched >= timeout).then_some(timeout)
            });
            if let Some(timeout) = expired {
                return timeout;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_minutes_on_a_fast_device_and_longer_on_a_slow_or_unknown_one() {
        let seconds = |quickest: Option<u64>| {
            let quickest = quickest.map(Duration::from_millis);
            State { watched: None, quickest }.default_timeout().as_secs()
        };
        assert_eq!([Some(10), Some(2000), None].map(seconds), [300, 10_000, 5000]);
    }
}
