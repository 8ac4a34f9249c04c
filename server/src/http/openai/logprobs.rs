//! Logprobs, as chat and completions ask for them and show them.

use laguna_chat::{LogprobsRequest, Model, Score, Vocabulary};
use serde_json::{Map, Value, json};

use crate::http::error::ApiError;
use crate::http::limits::MAX_TOP_LOGPROBS;

/// `param` is the field that gave `top`.
pub(super) fn request(model: &Model, param: &str, top: usize) -> Result<LogprobsRequest, ApiError> {
    if top > MAX_TOP_LOGPROBS {
        let message = format!("{param} must be from 0 to {MAX_TOP_LOGPROBS}, but is {top}.");
        return Err(ApiError::invalid(param, message));
    }
    Ok(LogprobsRequest { top, vocabulary: model.vocabulary("logprobs")? })
}

pub(super) fn of_chat(scores: &[Score], vocabulary: &Vocabulary) -> Value {
    let entry = |&(token, logprob): &(u32, f32)| {
        let bytes = vocabulary.bytes(token);
        json!({"token": spelling(bytes), "logprob": logprob, "bytes": bytes})
    };
    let content = scores.iter().filter_map(|Score { token, logprobs, .. }| {
        let logprobs = logprobs.as_ref()?;
        let mut chosen = entry(&(*token, logprobs.logprob));
        chosen["top_logprobs"] = logprobs.top.iter().map(entry).collect();
        Some(chosen)
    });
    object([("content", content.collect())])
}

pub(super) fn of_completion(scores: &[Score], vocabulary: &Vocabulary) -> Value {
    let name = |token| spelling(vocabulary.bytes(token));
    // The token that stands there is always among them.
    let likeliest = |score: &Score| {
        let logprobs = score.logprobs.as_ref()?;
        let all = logprobs.top.iter().copied().chain([(score.token, logprobs.logprob)]);
        Some(all.map(|(token, logprob)| (name(token), logprob.into())).collect::<Map<_, _>>())
    };
    let logprob = |score: &Score| score.logprobs.as_ref().map(|logprobs| logprobs.logprob);
    object([
        ("tokens", scores.iter().map(|score| name(score.token)).collect()),
        ("token_logprobs", scores.iter().map(logprob).collect()),
        ("top_logprobs", scores.iter().map(likeliest).collect()),
        ("text_offset", scores.iter().map(|score| score.offset).collect()),
    ])
}

/// Unlike `json!`, it does not copy the values, which may be large.
fn object<const N: usize>(members: [(&str, Value); N]) -> Value {
    members.into_iter().collect()
}

/// A token that is not whole characters is written as OpenAI does, so that no two look alike.
fn spelling(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => bytes.iter().fold("bytes:".to_owned(), |all, byte| format!("{all}\\x{byte:02x}")),
    }
}
