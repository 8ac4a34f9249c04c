//! Errors in the shape that OpenAI's clients read.

use axum::Json;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use laguna_chat::{ChatError, ChatErrorKind, Failure};
use laguna_runtime::RequestError;
use serde_json::{Value, json};

const RETRY_AFTER_SECONDS: HeaderValue = HeaderValue::from_static("5");

/// Tells the official clients not to send a request again.
pub(super) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

#[derive(Debug)]
pub(super) struct ApiError {
    pub(super) status: StatusCode,
    pub(super) message: String,
    /// The field at fault, such as `messages[1].role`.
    param: Option<String>,
    code: Option<&'static str>,
    /// The lengths of a prompt that does not fit and of the context, which each API words its own way.
    pub(super) overflow: Option<(usize, usize)>,
    /// Whether this is a 500 that the same request would get again.
    would_recur: bool,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message, param: None, code: None, overflow: None, would_recur: false }
    }

    pub(super) fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// A field that would change the result, were it implemented.
    pub(super) fn unsupported(param: &str, message: impl Into<String>) -> Self {
        Self { code: Some("unsupported_parameter"), ..Self::invalid(param, message) }
    }

    pub(super) fn wrong_key() -> Self {
        let message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.";
        Self { code: Some("invalid_api_key"), ..Self::new(StatusCode::UNAUTHORIZED, message) }
    }

    pub(super) fn unknown_model(asked: &str, served: &[String]) -> Self {
        let served = served.join("`, `");
        let message = format!("The model `{asked}` does not exist. This server has `{served}`.");
        let code = Some("model_not_found");
        Self { status: StatusCode::NOT_FOUND, code, ..Self::invalid("model", message) }
    }

    /// A bug of ours that the request has run into.
    pub(super) fn internal(message: impl Into<String>) -> Self {
        Self { would_recur: true, ..Self::new(StatusCode::INTERNAL_SERVER_ERROR, message) }
    }

    /// The error that ended a generation's events.
    pub(super) fn failed(Failure { message, would_recur }: Failure) -> Self {
        Self { would_recur, ..Self::internal(message) }
    }

    /// `prompt_param` is the field that the prompt came from.
    pub(super) fn refused(error: &RequestError, prompt_param: &str) -> Self {
        let invalid = |param| Self::invalid(param, error.to_string());
        match *error {
            RequestError::PromptTooLong { prompt, limit } => Self {
                code: Some("context_length_exceeded"),
                overflow: Some((prompt, limit)),
                ..invalid(prompt_param)
            },
            RequestError::NoTokensAsked => invalid("max_tokens"),
            RequestError::Sampling { name, .. } => invalid(name),
            _ => invalid(prompt_param),
        }
    }

    /// This error's status and headers, around a body in any API's shape.
    pub(super) fn respond_with(&self, body: Value) -> Response {
        let mut response = (self.status, Json(body)).into_response();
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS);
        }
        if self.would_recur {
            response.headers_mut().insert(SHOULD_RETRY, HeaderValue::from_static("false"));
        }
        response
    }

    pub(super) fn body(&self) -> Value {
        let Self { status, message, param, code, .. } = self;
        let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<ChatError> for ApiError {
    fn from(ChatError { param, message, kind }: ChatError) -> Self {
        match kind {
            ChatErrorKind::Invalid => Self::invalid(param, message),
            ChatErrorKind::Unsupported => Self::unsupported(&param, message),
            ChatErrorKind::Engine(error) => Self::refused(&error, &param),
            ChatErrorKind::Busy => Self::new(StatusCode::SERVICE_UNAVAILABLE, message),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.respond_with(self.body())
    }
}
