//! The bounds on what one request can make the server do, and on how long it is left in silence.

use std::time::Duration;

use axum::http::StatusCode;
use laguna_chat::Model;
use laguna_runtime::RequestError;

use super::error::ApiError;

const MAX_JSON_DEPTH: usize = 128;
/// A value of two bytes takes about a hundred once it is parsed.
const MAX_JSON_VALUES: usize = 1 << 21;

pub(super) const MAX_CHOICES: usize = 1024;
/// In the prompts of all of a request's choices, each of which has its own copy.
pub(super) const MAX_PROMPT_TOKENS: usize = 1 << 24;
pub(super) const MAX_STOPS: usize = 1024;
pub(super) const MAX_STOP_BYTES: usize = 1024;
/// Of all requests that wait or run. Their search takes up to 24 times as much.
pub(super) const ALL_STOP_BYTES: usize = 12 << 20;
/// A request with no more than this is not counted, so that a usual one is never refused.
pub(super) const FEW_STOP_BYTES: usize = 4 << 10;
pub(super) const MAX_BIASES: usize = 1024;
pub(super) const MAX_TOP_LOGPROBS: usize = 20;
/// For the echoed prompts of all choices, and again for their answers, the likeliest tokens'
/// included. Each takes about 75 bytes of the reply.
pub(super) const MAX_LOGPROBS: usize = 1 << 21;
/// A request for logprobs that names no length is cut to the limit if that leaves each choice so
/// many tokens, and refused otherwise.
pub(super) const MIN_SCORED_TOKENS: usize = 4096;
pub(super) const MAX_SALT_BYTES: usize = 1024;
/// It is repeated in the name of each of its tools.
pub(super) const MAX_NAMESPACE_BYTES: usize = 128;

/// A long prompt can take minutes, and proxies close connections that stay silent.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(10);

/// `what` names the things counted, in the plural.
pub(super) fn at_most(param: &str, what: &str, count: usize, limit: usize) -> Result<(), ApiError> {
    if count <= limit {
        return Ok(());
    }
    let message = format!("A request may have {limit} {what}, but this one has {count}.");
    Err(ApiError::invalid(param, message))
}

pub(super) fn check_ids(
    model: &Model,
    param: &str,
    mut ids: impl Iterator<Item = u32>,
) -> Result<(), ApiError> {
    let vocab_size = model.limits.vocab_size;
    match ids.find(|&id| id as usize >= vocab_size) {
        Some(token) => {
            Err(ApiError::refused(&RequestError::UnknownToken { token, vocab_size }, param))
        }
        None => Ok(()),
    }
}

/// Refuses JSON that is nested too deeply or has too many values, without parsing it.
pub(super) fn check_shape(json: &[u8]) -> Result<(), ApiError> {
    let refuse = |message| Err(ApiError::new(StatusCode::BAD_REQUEST, message));
    let (mut depth, mut values, mut is_in_string, mut is_escaped) = (0_usize, 0, false, false);
    for &byte in json {
        match (is_in_string, byte) {
            _ if is_escaped => is_escaped = false,
            (true, b'\\') => is_escaped = true,
            (_, b'"') => is_in_string = !is_in_string,
            (false, b'[' | b'{') if depth == MAX_JSON_DEPTH => {
                return refuse(format!(
                    "The body is nested more than {MAX_JSON_DEPTH} levels deep."
                ));
            }
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if values > MAX_JSON_VALUES {
            return refuse(format!("The body has more than {MAX_JSON_VALUES} values."));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_brackets_outside_strings_count_as_depth() {
        let deep = "[".repeat(MAX_JSON_DEPTH);
        assert!(check_shape(deep.as_bytes()).is_ok());
        assert!(check_shape(format!(r#"["\"{deep}"]"#).as_bytes()).is_ok());
        assert!(check_shape(format!(r#"["\\", {deep}"#).as_bytes()).is_err());
        assert!(check_shape("[]".repeat(2 * MAX_JSON_DEPTH).as_bytes()).is_ok());
    }
}
