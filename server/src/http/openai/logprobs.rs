//! Logprobs, as chat and completions ask for them and show them.

use std::borrow::Cow;

use laguna_chat::{Generation, LogprobsRequest, Model, Score, Vocabulary};
use serde::{Serialize, Serializer};

use crate::http::error::ApiError;
use crate::http::limits::{MAX_LOGPROBS, MAX_TOP_LOGPROBS, MIN_SCORED_TOKENS, at_most};

/// `param` is the field that gave `top`.
pub(super) fn request(model: &Model, param: &str, top: usize) -> Result<LogprobsRequest, ApiError> {
    if top > MAX_TOP_LOGPROBS {
        let message = format!("{param} must be from 0 to {MAX_TOP_LOGPROBS}, but is {top}.");
        return Err(ApiError::invalid(param, message));
    }
    Ok(LogprobsRequest { top, vocabulary: model.vocabulary("logprobs")? })
}

/// Keeps a generation within the limit on logprobs, or refuses it.
pub(super) fn bound(generation: &mut Generation, model: &Model) -> Result<(), ApiError> {
    let Some(asked) = &generation.logprobs else { return Ok(()) };
    let per_token = generation.choices_per_prompt * (1 + asked.top);
    let lengths = generation.prompts.iter().map(Vec::len);
    if !generation.echoes.is_empty() {
        let count = lengths.clone().sum::<usize>() * per_token;
        at_most("logprobs", "logprobs of prompt tokens", count, MAX_LOGPROBS)?;
    }
    let max_tokens = generation.max_tokens.or(model.text.default_max_tokens());
    generation.max_tokens =
        length_within_limit(lengths, per_token, max_tokens, model.limits.max_model_len)?;
    Ok(())
}

/// The `max_tokens` for prompts of these lengths, when each token after one gives `per_token`
/// logprobs. An answer without a length nearly always stops long before the end of the `context`,
/// so it is given one rather than refused.
fn length_within_limit(
    prompts: impl ExactSizeIterator<Item = usize>,
    per_token: usize,
    max_tokens: Option<usize>,
    context: usize,
) -> Result<Option<usize>, ApiError> {
    let (share, most) = (MAX_LOGPROBS / (per_token * prompts.len()), max_tokens.unwrap_or(context));
    let tokens: usize = prompts.map(|prompt| context.saturating_sub(prompt).min(most)).sum();
    let count = tokens.saturating_mul(per_token);
    if count <= MAX_LOGPROBS {
        return Ok(max_tokens);
    }
    if max_tokens.is_none() && share >= MIN_SCORED_TOKENS {
        return Ok(Some(share));
    }
    let message = format!(
        "A request may have {MAX_LOGPROBS} logprobs of generated tokens, but this one could have \
         {count}. Ask for fewer choices or fewer of the likeliest tokens, or set `max_tokens` to \
         at most {share}."
    );
    Err(ApiError::invalid("logprobs", message))
}

/// A list whose items are made while it is written, so that no more than its text is in memory.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

pub(super) fn of_chat<'a>(scores: &'a [Score], vocabulary: &'a Vocabulary) -> impl Serialize {
    #[derive(Serialize)]
    struct Entry<'a> {
        token: Cow<'a, str>,
        logprob: f32,
        bytes: &'a [u8],
    }
    #[derive(Serialize)]
    struct Chosen<'a, T> {
        #[serde(flatten)]
        entry: Entry<'a>,
        top_logprobs: T,
    }
    #[derive(Serialize)]
    struct Logprobs<T> {
        content: T,
    }
    let entry = move |(token, logprob): (u32, f32)| {
        let bytes = vocabulary.bytes(token);
        Entry { token: spelling(bytes), logprob, bytes }
    };
    let content = scores.iter().filter_map(move |score| {
        let logprobs = score.logprobs.as_ref()?;
        let top_logprobs = List(logprobs.top.iter().copied().map(entry));
        Some(Chosen { entry: entry((score.token, logprobs.logprob)), top_logprobs })
    });
    Logprobs { content: List(content) }
}

pub(super) fn of_completion<'a>(scores: &'a [Score], vocabulary: &'a Vocabulary) -> impl Serialize {
    #[derive(Serialize)]
    struct Logprobs<A, B, C, D> {
        tokens: A,
        token_logprobs: B,
        top_logprobs: C,
        text_offset: D,
    }
    let all = scores.iter();
    Logprobs {
        tokens: List(all.clone().map(move |score| spelling(vocabulary.bytes(score.token)))),
        token_logprobs: List(all.clone().map(|it| it.logprobs.as_ref().map(|it| it.logprob))),
        top_logprobs: List(all.clone().map(move |score| Likeliest { score, vocabulary })),
        text_offset: List(all.map(|score| score.offset)),
    }
}

/// An object of the likeliest tokens at one place. The token that stands there is among them.
struct Likeliest<'a> {
    score: &'a Score,
    vocabulary: &'a Vocabulary,
}

impl Serialize for Likeliest<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(logprobs) = &self.score.logprobs else { return serializer.serialize_none() };
        let mut members: Vec<(&[u8], f32)> = Vec::new();
        for &(token, logprob) in logprobs.top.iter().chain([&(self.score.token, logprobs.logprob)])
        {
            let bytes = self.vocabulary.bytes(token);
            match members.iter_mut().find(|(known, _)| *known == bytes) {
                Some(member) => member.1 = logprob,
                None => members.push((bytes, logprob)),
            }
        }
        serializer.collect_map(members.iter().map(|&(bytes, logprob)| (spelling(bytes), logprob)))
    }
}

/// A token that is not whole characters is written as OpenAI does, so that no two look alike.
fn spelling(bytes: &[u8]) -> Cow<'_, str> {
    let escaped = |all, byte| format!("{all}\\x{byte:02x}");
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".to_owned(), escaped).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_without_a_length_is_cut_to_the_limit() {
        let length = |choices: usize, most| {
            length_within_limit([10].into_iter(), 21 * choices, most, 1 << 18).ok()
        };
        assert_eq!(length(1, None), Some(Some(99_864)));
        assert_eq!(length(3, Some(32_000)), Some(Some(32_000)));
        assert_eq!([length(4, Some(32_000)), length(25, None)], [None, None]);
        assert_eq!(length_within_limit([10].into_iter(), 1, None, 1 << 18).ok(), Some(None));
    }
}
