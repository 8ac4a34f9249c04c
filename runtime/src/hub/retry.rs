//! When, and for how long, a request that failed is made again.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use ureq::http::HeaderMap;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// How much a request may cost the caller.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Patience {
    /// One short try, since there is a cached copy to fall back on.
    Brief,
    /// A busy hub and an outage are waited out.
    Full,
}

/// A run of failures with no progress between them.
#[derive(Default)]
pub(super) struct Backoff {
    since: Option<Instant>,
    pause: Duration,
}

impl Backoff {
    /// Sleeps for twice as long as the last time, or longer if the server `asked` for that.
    /// Gives `false` at once if the run would then have lasted beyond `limit`.
    pub(super) fn wait(&mut self, problem: &str, asked: Option<Duration>, limit: Duration) -> bool {
        self.pause = (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        let pause = self.pause.max(asked.unwrap_or_default());
        if self.since.get_or_insert_with(Instant::now).elapsed().saturating_add(pause) > limit {
            return false;
        }
        // Not a warning, since it says nothing of the model.
        tracing::info!("{problem}; trying again in {pause:.1?}");
        thread::sleep(pause);
        true
    }
}

/// The pause that `Retry-After` asks for, or else a used-up quota in `RateLimit`.
pub(super) fn asked_pause(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let values = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until =
        |date| Some(httpdate::parse_http_date(date).ok()?.duration_since(now).unwrap_or_default());
    // Such as `"api";r=0;t=55`: the requests that remain, and the seconds until there are more.
    let refill = |quota: &str| {
        let field = |key| quota.split(';').find_map(|field| field.trim().strip_prefix(key));
        field("t=").filter(|_| field("r=") == Some("0")).and_then(seconds)
    };
    let retry_after =
        values("retry-after").find_map(|value| seconds(value).or_else(|| until(value)));
    retry_after
        .or_else(|| values("ratelimit").flat_map(|all| all.split(',')).filter_map(refill).max())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_asked_for_in_seconds_by_a_date_or_by_a_quota() {
        let now = httpdate::parse_http_date("Tue, 01 Sep 2026 12:00:00 GMT").unwrap();
        for (name, value, seconds) in [
            ("retry-after", "7", Some(7)),
            ("retry-after", "Tue, 01 Sep 2026 12:01:30 GMT", Some(90)),
            ("retry-after", "Tue, 01 Sep 2026 11:00:00 GMT", Some(0)),
            ("retry-after", "soon", None),
            ("ratelimit", r#""api";r=0;t=55"#, Some(55)),
            ("ratelimit", r#""api"; r=9; t=200, "resolvers"; r=0; t=3"#, Some(3)),
            ("ratelimit", r#""api";r=499;t=55"#, None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(asked_pause(&headers, now), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
