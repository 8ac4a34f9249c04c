//! A request's body, on its way in.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;

use super::activity::Activity;
use super::body_store::{BodyStore, StoredBody};
use super::error::ApiError;
use super::pace::Pace;
use super::request_id;

/// Room for a context of a million tokens, as text or as ids.
const MAX_BODY_BYTES: usize = 64 << 20;
/// Below what a modem sends.
const SLOWEST: Pace = Pace { bytes_per_second: 4 << 10, slack: Duration::from_secs(30) };

/// A body of which nothing has been received yet.
pub(super) struct Body {
    /// As the log shows it.
    pub(super) request_id: Option<String>,
    content: axum::body::Body,
    connection: Arc<Activity>,
    slowest: Pace,
}

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = Infallible;

    async fn from_request(request: Request, _: &S) -> Result<Self, Infallible> {
        Ok(Self {
            request_id: request_id::for_the_log(request.headers()),
            connection: request.extensions().get().cloned().unwrap_or_default(),
            content: request.into_body(),
            slowest: SLOWEST,
        })
    }
}

impl Body {
    /// 0 for a body that comes in chunks.
    pub(super) fn declared_length(&self) -> Result<usize, ApiError> {
        within_limit(usize::try_from(self.content.size_hint().lower()).unwrap_or(usize::MAX))
    }

    pub(super) async fn receive(self, store: &BodyStore) -> Result<StoredBody, ApiError> {
        let mut stored = store.begin(self.declared_length()?)?;
        let mut chunks = self.content.into_data_stream();
        let (mut length, mut deadline) = (0, self.slowest.first_deadline());
        loop {
            self.connection.expect_body();
            let chunk = tokio::select! {
                biased;
                error = stored.eviction() => return Err(error),
                chunk = tokio::time::timeout_at(deadline, chunks.next()) => chunk,
            };
            let Some(chunk) = chunk.map_err(|_| too_slow(self.slowest, length))? else { break };
            let chunk = chunk.map_err(|error| {
                ApiError::new(StatusCode::BAD_REQUEST, format!("The body is broken: {error}."))
            })?;
            length = within_limit(length + chunk.len())?;
            deadline = self.slowest.extend(deadline, chunk.len());
            stored.append(&chunk)?;
        }
        self.connection.end_body();
        Ok(stored)
    }
}

fn within_limit(length: usize) -> Result<usize, ApiError> {
    if length <= MAX_BODY_BYTES {
        return Ok(length);
    }
    let message = format!("The body is larger than the limit of {} MiB.", MAX_BODY_BYTES >> 20);
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
}

fn too_slow(Pace { bytes_per_second, slack }: Pace, length: usize) -> ApiError {
    let message = format!(
        "The body came too slowly: after {length} bytes it was {slack:?} behind a rate of \
         {bytes_per_second} bytes a second."
    );
    ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    /// The length of a body whose chunks each come after a pause of so many milliseconds.
    async fn receive(chunks: Vec<(u64, usize)>) -> Result<usize, StatusCode> {
        let chunks = stream::iter(chunks).then(|(pause, bytes)| async move {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            Ok::<_, Infallible>(vec![b' '; bytes])
        });
        let body = Body {
            request_id: None,
            content: axum::body::Body::from_stream(chunks),
            connection: Arc::default(),
            slowest: Pace { slack: Duration::from_secs(1), ..SLOWEST },
        };
        let stored = body.receive(&BodyStore::default()).await;
        stored.and_then(|it| it.finish()).map_err(|error| error.status)
    }

    #[tokio::test]
    async fn a_body_that_stalls_or_trickles_times_out_and_a_steady_one_does_not() {
        let (stalled, trickling, steady) = tokio::join!(
            receive(vec![(0, 1 << 20), (3_600_000, 1)]),
            receive([(0, 1 << 20)].into_iter().chain([(20, 1); 1000]).collect()),
            receive(vec![(20, 4096); 75]),
        );
        assert_eq!([stalled, trickling], [Err(StatusCode::REQUEST_TIMEOUT); 2]);
        assert_eq!(steady, Ok(75 * 4096));
    }
}
