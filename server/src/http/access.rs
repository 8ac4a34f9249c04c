//! Who may ask: the API key, and the web pages that are let in.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::app::App;
use super::error::{ApiError, SHOULD_RETRY};
use super::{anthropic, page, request_id};

/// Routers and monitors call these without a key. Every other path needs it, known or not.
pub(super) fn is_open(path: &str) -> bool {
    matches!(path, "/" | "/health" | "/metrics" | "/version") || page::has_path(path)
}

pub(super) async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    match check(&app, &request) {
        Ok(()) => next.run(request).await,
        Err(error) => refuse(request.uri().path(), error),
    }
}

/// In the shape of the API that the path belongs to.
pub(super) fn refuse(path: &str, error: ApiError) -> Response {
    match path.starts_with("/v1/messages") {
        true => anthropic::Error::from(error).into_response(),
        false => error.into_response(),
    }
}

/// Answers preflights, and lets the allowed pages read their replies.
pub(super) fn cors(app: Arc<App>) -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| is_allowed(&app, origin)))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::RETRY_AFTER, request_id::HEADER, SHOULD_RETRY])
}

fn check(app: &App, request: &Request) -> Result<(), ApiError> {
    // CORS alone would only hide the reply to a form's POST, which would still run. A browser names
    // the page's origin when it asks for the page's own scripts, too.
    let is_foreign =
        |origin| !is_allowed(app, origin) && !is_own_page(app, origin, request.headers());
    if !page::has_path(request.uri().path())
        && request.headers().get(header::ORIGIN).is_some_and(is_foreign)
    {
        let message = "Requests from this web page are refused; see --allowed-origins.";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let is_guarded = !is_open(request.uri().path());
    match &app.options.api_key {
        Some(key) if is_guarded && !has_key(request.headers(), key) => Err(ApiError::wrong_key()),
        _ => Ok(()),
    }
}

fn is_allowed(app: &App, origin: &HeaderValue) -> bool {
    let mut allowed = app.options.allowed_origins.iter();
    allowed.any(|it| it == "*" || it.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
}

/// An origin that looks like the server's own may be a name that was rebound to here. Such a page
/// has no key, and is not called localhost.
fn is_own_page(app: &App, origin: &HeaderValue, headers: &HeaderMap) -> bool {
    let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    let is_same =
        authority.zip(headers.get(header::HOST)).is_some_and(|((_, it), host)| host == it);
    app.page.is_some() && is_same && (app.options.api_key.is_some() || asks_for_localhost(headers))
}

pub(super) fn asks_for_localhost(headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    host.is_some_and(|host| {
        let name = host.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
    })
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let text = |name| headers.get(name)?.to_str().ok();
    let bearer = text(header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let sent = [bearer.map(|(_, token)| token), text("x-api-key")];
    sent.into_iter().flatten().any(|sent| is_same(sent, key))
}

/// Takes as long wherever the first difference is, so that timing does not give the key away.
fn is_same(sent: &str, key: &str) -> bool {
    let differences = sent.bytes().zip(key.bytes()).map(|(sent, key)| sent ^ key);
    sent.len() == key.len() && differences.fold(0, |all, one| std::hint::black_box(all | one)) == 0
}
