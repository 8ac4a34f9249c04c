//! The time and the date, for a session in this process.

use std::time::Duration;

use laguna_chat::Host;
use web_time::Instant;

pub(crate) struct Clock(Instant);

impl Default for Clock {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Host for Clock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn date(&self) -> jiff::ZonedDateTime {
        jiff::ZonedDateTime::now()
    }
}
