//! The client's own name for a request, by which it finds the request in the log.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName};
use axum::middleware::Next;
use axum::response::Response;

pub(super) const HEADER: HeaderName = HeaderName::from_static("x-request-id");
const LOGGED_BYTES: usize = 128;

pub(super) async fn echo(request: Request, next: Next) -> Response {
    let id = request.headers().get(HEADER).cloned();
    let mut response = next.run(request).await;
    response.headers_mut().extend(id.map(|id| (HEADER, id)));
    response
}

/// Its start, in printable ASCII.
pub(super) fn for_the_log(headers: &HeaderMap) -> Option<String> {
    let id = headers.get(HEADER)?.as_bytes();
    Some(id[..id.len().min(LOGGED_BYTES)].escape_ascii().to_string())
}
