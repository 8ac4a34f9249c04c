//! GET requests that follow redirects, and show the token to the hub alone.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{HeaderValue, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Error, ResponseExt};

use super::environment::Environment;
use super::retry::Patience;
use crate::LoadError;

/// How long an answer, or the next piece of one, may take. A mirror may first fetch the whole file.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
const CONNECT_TIME: Duration = Duration::from_secs(30);
/// How long a cached model waits for a hub that does not answer.
const BRIEF_TIME: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

pub(super) struct Http {
    agent: Agent,
    hub: Uri,
    authorization: Option<HeaderValue>,
}

impl Http {
    pub(super) fn new(environment: &Environment) -> Result<Self, LoadError> {
        let hub = parse(&environment.endpoint).ok_or_else(|| {
            LoadError(
                "HF_ENDPOINT is not a valid URL; it must start with https:// or http://".into(),
            )
        })?;
        let authorization = environment.token().map(|token| {
            let problem = "HF_TOKEN, or the saved token, has characters that no token has";
            let value = HeaderValue::try_from(format!("Bearer {token}")).ok();
            let mut value = value.filter(|_| token.is_ascii()).ok_or(LoadError(problem.into()))?;
            value.set_sensitive(true);
            Ok::<_, LoadError>(value)
        });
        #[expect(deprecated, reason = "only for lacking post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        // Proxies come from the environment by default. Redirects are followed here, since ureq
        // would pass the token to another port of the same host, which may be someone else's.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("laguna-rt/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIME))
            .timeout_per_read(Some(LONGEST_SILENCE));
        Ok(Self { agent: config.build().into(), hub, authorization: authorization.transpose()? })
    }

    pub(super) fn has_token(&self) -> bool {
        self.authorization.is_some()
    }

    pub(super) fn is_from_hub(&self, response: &Response<Body>) -> bool {
        is_same_server(&self.hub, response.get_uri())
    }

    /// The first answer that is not a redirect, whatever its status.
    pub(super) fn get(
        &self,
        url: &str,
        range: Option<&Range<u64>>,
        patience: Patience,
    ) -> Result<Response<Body>, Error> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let uri =
                parse(&url).ok_or_else(|| Error::BadUri("a link is not an HTTP URL".into()))?;
            // A range counts the file's own bytes, not those of a compressed copy.
            let mut request = self.agent.get(&uri).header("accept-encoding", "identity");
            if let Some(range) = range {
                request =
                    request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(authorization) = &self.authorization
                && is_same_server(&self.hub, &uri)
            {
                request = request.header("authorization", authorization);
            }
            if patience == Patience::Brief {
                request = request.config().timeout_global(Some(BRIEF_TIME)).build();
            }
            let response = request.call()?;
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => url = join(&uri, location),
                _ => return Ok(response),
            }
        }
        Err(Error::TooManyRedirects)
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Where a listing goes on, by `Link: <URL>; rel="next"`.
pub(super) fn next_page(response: &Response<Body>) -> Option<String> {
    let values = response.headers().get_all("link").into_iter().filter_map(|all| all.to_str().ok());
    let mut links = values.flat_map(|all| all.split('<')).filter_map(|link| link.split_once('>'));
    let is_next = |field: &str| matches!(field.trim(), "rel=\"next\"" | "rel=next");
    let (next, _) = links.find(|(_, fields)| fields.split([';', ',']).any(is_next))?;
    Some(join(response.get_uri(), next))
}

fn parse(url: &str) -> Option<Uri> {
    let uri: Uri = url.parse().ok()?;
    (matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some()).then_some(uri)
}

/// The URL that `link` means in an answer from `base`.
fn join(base: &Uri, link: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let server = base.authority().map_or("", |authority| authority.as_str());
    let has_scheme = link.split(['/', '?']).next().is_some_and(|start| start.ends_with(':'));
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    match link.as_bytes() {
        _ if has_scheme => link.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{link}"),
        [b'/', ..] => format!("{scheme}://{server}{link}"),
        [b'?', ..] => format!("{scheme}://{server}{}{link}", base.path()),
        _ => format!("{scheme}://{server}{folder}/{link}"),
    }
}

/// The same host, scheme and port, or the same host after a move up to TLS on the usual ports.
fn is_same_server(hub: &Uri, other: &Uri) -> bool {
    let [from, to] = [hub, other].map(|uri| {
        let has_tls = uri.scheme_str() == Some("https");
        (has_tls, uri.port_u16().unwrap_or(if has_tls { 443 } else { 80 }))
    });
    hub.host().zip(other.host()).is_some_and(|(hub, other)| hub.eq_ignore_ascii_case(other))
        && (from == to || (from, to) == ((false, 80), (true, 443)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_the_hubs_only_on_the_same_server() {
        let hub = parse("https://hub.example/a/b?c").unwrap();
        for (link, url, is_same) in [
            ("/d?u=https://e", "https://hub.example/d?u=https://e", true),
            ("d", "https://hub.example/a/d", true),
            ("?d", "https://hub.example/a/b?d", true),
            ("https://HUB.example:443/d", "https://HUB.example:443/d", true),
            ("//cdn.hub.example/d", "https://cdn.hub.example/d", false),
            ("https://hub.example:444/d", "https://hub.example:444/d", false),
            ("http://hub.example/d", "http://hub.example/d", false),
            ("https://hub.example@other.example/", "https://hub.example@other.example/", false),
        ] {
            assert_eq!(join(&hub, link), url);
            assert_eq!(is_same_server(&hub, &parse(url).unwrap()), is_same, "{url}");
        }
        assert!(is_same_server(&parse("http://hub.example").unwrap(), &hub));
    }
}
