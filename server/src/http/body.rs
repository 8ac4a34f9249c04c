//! A request's body, on its way in.

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;

use super::error::ApiError;

/// Room for a context of a million tokens, as text or as ids.
pub(super) const MAX_BODY_BYTES: usize = 64 << 20;

pub(super) type Body = Result<Bytes, BytesRejection>;

impl From<BytesRejection> for ApiError {
    fn from(rejection: BytesRejection) -> Self {
        let message = match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                format!("The body is larger than the limit of {} MiB.", MAX_BODY_BYTES >> 20)
            }
            _ => rejection.body_text(),
        };
        Self::new(rejection.status(), message)
    }
}
