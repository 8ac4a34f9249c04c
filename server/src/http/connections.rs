//! Accepts connections, up to a bound. At the bound, the one that has longest waited for its client
//! makes way.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{self, JoinError, JoinSet};
use tokio::time::{Instant, timeout};

use super::access;
use super::activity::{Activity, Timeouts};
use super::connection::Connection;
use super::error::ApiError;
use super::throttle::Throttle;

const USUAL_BOUND: usize = 4096;
/// The soft limit of most systems.
const USUAL_DESCRIPTORS: u64 = 1024;
/// One connection in so many is kept from running requests, for monitors and for refusals.
const SPARE_SHARE: usize = 16;
/// How often a full server looks for a connection that can make way.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Connections {
    bound: usize,
    open: Mutex<HashMap<task::Id, Arc<Activity>>>,
}

impl Connections {
    /// Raises the process's limit on descriptors, and leaves a quarter of them to files and drivers.
    pub(super) fn new(max_queued_requests: usize) -> Arc<Self> {
        let descriptors = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(USUAL_DESCRIPTORS);
        let possible = usize::try_from(descriptors / 4 * 3).unwrap_or(usize::MAX);
        let bound = USUAL_BOUND.max(max_queued_requests.saturating_mul(2)).min(possible);
        Arc::new(Self { bound, open: Mutex::default() })
    }

    /// Once `is_closing` is true it closes the port, and ends when all connections have.
    pub(super) async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        router: Router,
        is_closing: watch::Receiver<bool>,
    ) {
        let mut tasks = JoinSet::new();
        let mut closing = is_closing.clone();
        tokio::select! {
            () = self.accept(listener, router, is_closing, &mut tasks) => {}
            _ = closing.wait_for(|&is_closing| is_closing) => {}
        }
        while tasks.join_next().await.is_some() {}
    }

    async fn accept(
        &self,
        listener: TcpListener,
        router: Router,
        is_closing: watch::Receiver<bool>,
        tasks: &mut JoinSet<()>,
    ) {
        let mut warning = Throttle::default();
        loop {
            let accepted = tokio::select! {
                biased;
                Some(ended) = tasks.join_next_with_id() => {
                    self.forget(ended);
                    continue;
                }
                accepted = listener.accept() => accepted,
            };
            let cause = match accepted {
                Ok((stream, peer)) => {
                    let activity = Arc::<Activity>::default();
                    let connection = Connection { stream, peer, activity: activity.clone() };
                    let served =
                        connection.serve(router.clone(), Timeouts::USUAL, is_closing.clone());
                    self.open().insert(tasks.spawn(served).id(), activity);
                    if tasks.len() <= self.bound {
                        continue;
                    }
                    format!("the limit of {} connections is reached", self.bound)
                }
                Err(error) => match error.kind() {
                    ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset => continue,
                    _ => format!("cannot accept a connection: {error}"),
                },
            };
            if warning.is_due() {
                tracing::warn!("{cause}; idle connections are closed to make way");
            }
            self.make_way(tasks).await;
        }
    }

    /// Waits until a connection has ended, or for a moment if there is none.
    async fn make_way(&self, tasks: &mut JoinSet<()>) {
        loop {
            let open = self.open().values().filter_map(dispensable).min_by_key(|(at, _)| *at);
            if let Some((_, activity)) = open {
                activity.dismissal.notify_one();
            }
            match timeout(RETRY_INTERVAL, tasks.join_next_with_id()).await {
                Ok(Some(ended)) => return self.forget(ended),
                Ok(None) => return tokio::time::sleep(RETRY_INTERVAL).await,
                Err(_) => {}
            }
        }
    }

    fn forget(&self, ended: Result<(task::Id, ()), JoinError>) {
        self.open().remove(&ended.map_or_else(|panicked| panicked.id(), |(id, ())| id));
    }

    fn open(&self) -> MutexGuard<'_, HashMap<task::Id, Arc<Activity>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_crowded(&self) -> bool {
        let (open, most) = (self.open(), self.bound - self.bound / SPARE_SHARE);
        open.len() > most && open.values().filter(|it| it.dispensable_at().is_none()).count() > most
    }
}

fn dispensable(activity: &Arc<Activity>) -> Option<(Instant, Arc<Activity>)> {
    activity.dispensable_at().filter(|&at| at <= Instant::now()).map(|at| (at, activity.clone()))
}

/// Running requests never make way, so they must not take all connections.
pub(super) async fn keep_spare(
    State(connections): State<Arc<Connections>>,
    request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    if access::is_open(path) || !connections.is_crowded() {
        return next.run(request).await;
    }
    let message = format!("Nearly all of the server's {} connections are busy.", connections.bound);
    access::refuse(path, ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message))
}
