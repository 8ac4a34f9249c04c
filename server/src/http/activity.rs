//! What a connection waits for, and since when. That decides when it times out, and which one makes
//! way when there are too many.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

/// A connection that has waited less may have its request on the way.
const IDLE_GRACE: Duration = Duration::from_millis(250);
/// In the middle of a request there is more to lose.
const REQUEST_GRACE: Duration = Duration::from_secs(2);

/// How long a client may keep a connection waiting. A body has a pace to keep instead.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// For all of a request's headers, from the connection's start or from their first byte.
    pub(super) headers: Duration,
    /// Between requests.
    pub(super) idle: Duration,
    /// For the client to take any more of its reply.
    pub(super) reply: Duration,
}

impl Timeouts {
    /// A pool should be the one to close an idle connection, or its next request may cross our
    /// closing it. Those of Go and reqwest do so after 90 s, and OkHttp's after 300 s.
    pub(super) const USUAL: Self = Self {
        headers: Duration::from_secs(30),
        idle: Duration::from_secs(310),
        reply: Duration::from_secs(60),
    };
}

#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    Headers,
    Body,
    /// The client is the one that waits.
    Server,
    NextRequest,
}

struct State {
    awaited: Awaited,
    since: Instant,
    /// Since when the socket has taken no more of the reply.
    blocked_since: Option<Instant>,
    has_unread_body: bool,
}

pub(super) struct Activity {
    state: Mutex<State>,
    /// Tells the connection to make way.
    pub(super) dismissal: Notify,
}

impl Default for Activity {
    fn default() -> Self {
        let (awaited, since) = (Awaited::Headers, Instant::now());
        let state = State { awaited, since, blocked_since: None, has_unread_body: false };
        Self { state: Mutex::new(state), dismissal: Notify::new() }
    }
}

impl State {
    fn expect(&mut self, awaited: Awaited) {
        (self.awaited, self.since) = (awaited, Instant::now());
    }
}

impl Activity {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_read(&self) {
        let mut state = self.state();
        if state.awaited == Awaited::NextRequest {
            state.expect(Awaited::Headers);
        }
    }

    pub(super) fn note_write(&self, is_blocked: bool) {
        let mut state = self.state();
        let now = Instant::now();
        state.blocked_since = is_blocked.then(|| state.blocked_since.unwrap_or(now));
        // A reply ends when its last bytes are buffered, which may be long before they are sent.
        if !is_blocked && state.awaited == Awaited::NextRequest {
            state.since = now;
        }
    }

    pub(super) fn begin_request(&self, has_body: bool) {
        let mut state = self.state();
        state.expect(Awaited::Server);
        state.has_unread_body = has_body;
    }

    pub(super) fn expect_body(&self) {
        self.state().expect(Awaited::Body);
    }

    pub(super) fn end_body(&self) {
        self.begin_request(false);
    }

    pub(super) fn end_reply(&self) {
        self.state().expect(Awaited::NextRequest);
    }

    pub(super) fn has_unread_body(&self) -> bool {
        self.state().has_unread_body
    }

    pub(super) fn awaits_headers(&self) -> bool {
        self.state().awaited == Awaited::Headers
    }

    /// From when it may be closed to make room. `None` while the server is at work for it.
    pub(super) fn dispensable_at(&self) -> Option<Instant> {
        let state = self.state();
        match (state.blocked_since, state.awaited) {
            (Some(since), _) => Some(since + REQUEST_GRACE),
            (None, Awaited::Body) => Some(state.since + REQUEST_GRACE),
            (None, Awaited::Headers | Awaited::NextRequest) => Some(state.since + IDLE_GRACE),
            (None, Awaited::Server) => None,
        }
    }

    /// Resolves when the client has kept the connection waiting for too long.
    pub(super) async fn expiry(&self, timeouts: Timeouts) {
        // No deadline that is set during so short a sleep can fall within it.
        let shortest = timeouts.headers.min(timeouts.idle).min(timeouts.reply);
        loop {
            let now = Instant::now();
            let wake = self.deadline(timeouts).unwrap_or(now + shortest).min(now + shortest);
            if wake <= now {
                return;
            }
            tokio::time::sleep_until(wake).await;
        }
    }

    fn deadline(&self, timeouts: Timeouts) -> Option<Instant> {
        let state = self.state();
        match (state.blocked_since, state.awaited) {
            (Some(since), _) => Some(since + timeouts.reply),
            (None, Awaited::Headers) => Some(state.since + timeouts.headers),
            (None, Awaited::NextRequest) => Some(state.since + timeouts.idle),
            (None, Awaited::Body | Awaited::Server) => None,
        }
    }
}
