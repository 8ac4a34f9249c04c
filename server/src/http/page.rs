//! `GET /viewer`: the viewer's page, which is the same for everybody and so needs no key.

use std::path::Path;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Redirect};

use super::app::App;
use super::error::ApiError;
use crate::error::Error;

const INDEX: &str = "index.html";

/// Each name, with the file if the binary has it. `scripts/build-web` makes them.
macro_rules! files {
    ($($name:literal),+) => {
        #[cfg(feature = "page")]
        static FILES: &[(&str, &[u8])] =
            &[$(($name, include_bytes!(concat!(env!("LAGUNA_PAGE"), "/", $name)))),+];
        #[cfg(not(feature = "page"))]
        static FILES: &[(&str, &[u8])] = &[$(($name, &[])),+];
    };
}

files!(
    "index.html",
    "page.css",
    "page.js",
    "sources.js",
    "worker.js",
    "laguna-demo.js",
    "laguna-demo_bg.wasm"
);

pub(super) struct Page(Vec<(&'static str, Bytes)>);

impl Page {
    /// The one in `folder`, or else the binary's own, if it has one.
    pub(super) fn load(folder: Option<&Path>) -> Result<Option<Self>, Error> {
        let file = |&(name, built_in): &(&'static str, &'static [u8])| {
            let bytes = match folder.map(|folder| folder.join(name)) {
                Some(path) => Bytes::from(std::fs::read(&path).map_err(|error| Error::File {
                    path,
                    reason: format!("{error}; scripts/build-web makes the page"),
                })?),
                None => Bytes::from_static(built_in),
            };
            Ok((name, if name == INDEX { attached(&bytes) } else { bytes }))
        };
        let files = || FILES.iter().map(file).collect::<Result<_, _>>().map(Self);
        (folder.is_some() || cfg!(feature = "page")).then(files).transpose()
    }
}

/// The page follows this server, in place of running a model of its own.
fn attached(index: &[u8]) -> Bytes {
    String::from_utf8_lossy(index)
        .replace(r#"data-source="builtin""#, r#"data-source="server""#)
        .into()
}

pub(super) fn has_path(path: &str) -> bool {
    path == "/viewer" || path.starts_with("/viewer/")
}

/// The page's links are relative, as this one is, so a proxy may add a prefix.
pub(super) async fn redirect() -> Redirect {
    Redirect::temporary("viewer/")
}

pub(super) async fn file(
    State(app): State<Arc<App>>,
    uri: Uri,
) -> Result<impl IntoResponse, ApiError> {
    let absent = |message: &str| ApiError::new(StatusCode::NOT_FOUND, message);
    let Some(Page(files)) = &app.page else {
        return Err(absent(match app.options.trace {
            true => "This build has no page; use a release archive, or see --viewer-page.",
            false => "This server offers no viewer; start it with --trace.",
        }));
    };
    let wanted = uri.path().strip_prefix("/viewer/").filter(|it| !it.is_empty()).unwrap_or(INDEX);
    let found = files.iter().find(|(name, _)| *name == wanted);
    let (name, bytes) = found.ok_or_else(|| absent("The viewer has no such file."))?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css",
        Some("js") => "text/javascript",
        _ => "application/wasm",
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-cache"),
        // It can send prompts, so no other site may put it under a visitor's clicks.
        (header::CONTENT_SECURITY_POLICY, "frame-ancestors 'none'"),
    ];
    Ok((headers, bytes.clone()))
}
