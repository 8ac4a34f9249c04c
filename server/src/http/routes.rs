//! The routes, and the endpoints that belong to no API.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};

use super::app::App;
use super::error::ApiError;
use super::{access, anthropic, models, openai, page, responses, trace, utilities, welcome};
use crate::error::Error;
use crate::metrics::Metrics;

pub(super) fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(openai::chat_completions))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/responses", post(responses::create))
        .route("/tokenize", post(utilities::tokenize))
        .route("/tokenizer_info", get(utilities::tokenizer_info))
        .route("/detokenize", post(utilities::detokenize))
        .route("/parse", post(utilities::parse))
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        .route("/", get(welcome::page))
        .route("/version", get(version))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/trace", get(trace::follow))
        .route("/viewer", get(page::redirect))
        .route("/viewer/", get(page::file))
        .route("/viewer/{name}", get(page::file))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(app.clone(), access::guard))
        .layer(access::cors(app.clone()))
        .with_state(app)
}

async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

async fn health(State(app): State<Arc<App>>) -> Result<(), ApiError> {
    app.model().map(|_| ())
}

async fn reset_prefix_cache(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let stopped = |error: Error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string());
    app.intake()?.reset_prefix_cache().await.map_err(stopped)?;
    Ok(Json(json!({"success": true})))
}

async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, Metrics::CONTENT_TYPE)], app.metrics.encode())
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("There is no endpoint {method} {}.", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take the method {method}.", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
