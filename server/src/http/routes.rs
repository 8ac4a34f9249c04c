//! The routes, the state that they share, and the endpoints that belong to no API.

use std::sync::{Arc, OnceLock};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::error::ApiError;
use super::fields::Fields;
use super::limits::MAX_BODY_BYTES;
use super::{ServerOptions, access, anthropic, openai, responses, trace, utilities, welcome};
use crate::Error;
use crate::metrics::Metrics;
use crate::model::Model;
use crate::recorder::Recorder;

pub(super) struct App {
    /// The model as it was named for loading.
    pub(super) root: String,
    /// What clients may call the model. There is at least one.
    pub(super) names: Vec<String>,
    pub(super) options: ServerOptions,
    /// When the server started, in seconds since 1970.
    pub(super) started: i64,
    pub(super) metrics: Arc<Metrics>,
    /// Present with a trace of either kind.
    pub(super) recorder: Option<Arc<Recorder>>,
    /// Turns true when the server takes no more connections.
    pub(super) is_closing: watch::Sender<bool>,
    model: OnceLock<Model>,
}

impl App {
    pub(super) fn new(root: &str, options: ServerOptions) -> Result<Self, Error> {
        let names = match &options.model_names[..] {
            [] => vec![root.to_owned()],
            names => names.to_vec(),
        };
        let file = options.trace_file.as_deref();
        let recorder =
            (options.trace || file.is_some()).then(|| Recorder::new(file)).transpose()?;
        Ok(Self {
            root: root.to_owned(),
            recorder,
            is_closing: watch::Sender::new(false),
            started: jiff::Timestamp::now().as_second(),
            metrics: Arc::new(Metrics::new(&names[0])),
            model: OnceLock::new(),
            names,
            options,
        })
    }

    /// The name in replies and metrics.
    pub(super) fn name(&self) -> &str {
        &self.names[0]
    }

    pub(super) fn check_model_name(&self, fields: &Fields<'_>) -> Result<(), ApiError> {
        match fields.get::<String>("model")? {
            Some(asked) if !self.names.contains(&asked) => {
                Err(ApiError::unknown_model(&asked, &self.names))
            }
            _ => Ok(()),
        }
    }

    /// Reads a request on a thread that may block: a long prompt takes seconds to tokenise, which
    /// would stall other requests' streams.
    pub(super) async fn read<T: Send + 'static>(
        self: Arc<Self>,
        body: Bytes,
        read: impl FnOnce(&Fields<'_>, &Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let limit = self.options.max_queued_requests.get();
        let place = self.model()?.intake.queue.join_within(limit).ok_or_else(|| {
            let message = format!("The queue is full: {limit} requests are waiting already.");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })?;
        let reading = tokio::task::spawn_blocking(move || {
            let _place = place;
            read(&Fields::parse(&body)?, &self)
        });
        let failed = |error| ApiError::internal(format!("Reading the request failed: {error}"));
        reading.await.map_err(failed)?
    }

    pub(super) fn set_model(&self, model: Model) {
        self.model.get_or_init(|| model);
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.model.get().is_some()
    }

    pub(super) fn model(&self) -> Result<&Model, ApiError> {
        self.model.get().ok_or_else(|| {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "The model is still loading.")
        })
    }
}

pub(super) fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(openai::chat_completions))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/models", get(openai::models))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/responses", post(responses::create))
        .route("/tokenize", post(utilities::tokenize))
        .route("/detokenize", post(utilities::detokenize))
        .route("/parse", post(utilities::parse))
        .route("/", get(welcome::page))
        .route("/version", get(version))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/trace", get(trace::follow))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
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
