//! `GET /trace`: the engine's steps as JSON Lines, for as long as the client stays.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};

use super::access::asks_for_localhost;
use super::app::App;
use super::error::ApiError;
use super::limits::PING_INTERVAL;

pub(super) async fn follow(
    State(app): State<Arc<App>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, ApiError> {
    let Some(recorder) = app.recorder.as_ref().filter(|_| app.options.trace) else {
        let message = "This server offers no trace; start it with --trace.";
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    };
    if app.options.api_key.is_none() && !is_from_this_machine(peer.ip(), &headers) {
        let message = "The trace holds users' text, so without --api-key it is only for localhost.";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    app.model()?;

    let lines = stream::unfold(recorder.listen(), |mut listener| async move {
        let lines = tokio::time::timeout(PING_INTERVAL, listener.next()).await;
        Some((Ok::<_, Infallible>(lines.unwrap_or(Some(Bytes::from_static(b"\n")))?), listener))
    });
    // A server that is shutting down waits for its connections, and this one would never end.
    let mut closing = app.is_closing.subscribe();
    let lines =
        lines.take_until(async move { _ = closing.wait_for(|&is_closing| is_closing).await });
    let headers =
        [(header::CONTENT_TYPE, "application/jsonl"), (header::CACHE_CONTROL, "no-store")];
    Ok((headers, Body::from_stream(lines)))
}

/// A loopback peer is not enough: it may be a proxy, or a web page whose name was rebound to here.
fn is_from_this_machine(peer: IpAddr, headers: &HeaderMap) -> bool {
    let is_forwarded = ["forwarded", "x-forwarded-for", "x-real-ip"]
        .iter()
        .any(|&name| headers.contains_key(name));
    peer.to_canonical().is_loopback() && asks_for_localhost(headers) && !is_forwarded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_direct_loopback_client_is_from_this_machine() {
        let is_local = |peer: &str, host: &str, extra: Option<&'static str>| {
            let mut headers = HeaderMap::new();
            headers.insert(header::HOST, host.parse().unwrap());
            extra.map(|name| headers.insert(name, "192.0.2.1".parse().unwrap()));
            is_from_this_machine(peer.parse().unwrap(), &headers)
        };
        assert!(is_local("127.0.0.1", "localhost:8000", None));
        assert!(is_local("::1", "[::1]:8000", None));
        assert!(is_local("::ffff:127.0.0.1", "127.0.0.1", None));
        assert!(!is_local("192.0.2.1", "localhost:8000", None));
        assert!(!is_local("127.0.0.1", "localhost.example:8000", None));
        assert!(!is_local("127.0.0.1", "localhost:8000", Some("x-forwarded-for")));
    }
}
