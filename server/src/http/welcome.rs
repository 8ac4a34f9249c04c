//! What a new user is told, in the log and at `/`: the model, and a request to try.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use laguna_runtime::builtin;
use serde_json::json;

use super::app::App;

const TOY: &str = "\
This is the built-in model, a toy. It writes a few small functions and knows nothing else.
To serve a real Laguna model, which is downloaded first:

  laguna-rt serve poolside/Laguna-XS-2.1-INT4 --draft poolside/Laguna-XS-2.1-DFlash-INT4

";

/// The client's own name for this server is the one that works from where it is.
pub(super) async fn page(State(app): State<Arc<App>>, headers: HeaderMap) -> String {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let version = env!("CARGO_PKG_VERSION");
    format!("laguna-rt {version}\n\n{}\n", text(&app, host.unwrap_or("localhost:8000")))
}

pub(super) fn log(app: &App, address: SocketAddr) {
    let host = match address.ip().is_unspecified() {
        true => format!("localhost:{}", address.port()),
        false => address.to_string(),
    };
    tracing::info!("{}\n", text(app, &host));
}

fn text(app: &App, host: &str) -> String {
    let toy = if app.root == builtin::NAME { TOY } else { "" };
    let key = match app.options.api_key {
        Some(_) => r#" -H "Authorization: Bearer $LAGUNA_API_KEY""#,
        None => "",
    };
    let body = json!({"messages": [{"role": "user", "content": builtin::EXAMPLES[0]}]});
    format!(
        "{toy}Try this server with:\n\n  curl http://{host}/v1/chat/completions{key} -d '{body}'"
    )
}
