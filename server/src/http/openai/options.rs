//! The request fields that chat and completions share.

use std::collections::BTreeMap;

use laguna_chat::Generation;
use serde_json::Value;

use super::endpoint::Endpoint;
use crate::http::app::App;
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::limits::{
    MAX_BIASES, MAX_CHOICES, MAX_PROMPT_LOGPROBS, MAX_PROMPT_TOKENS, MAX_STOPS, at_most, check_ids,
};
use crate::http::options::{positive, read_sampling, read_stop_strings};

/// Fields that would change the result, each with the JSON of the value that does not, if any.
const UNSUPPORTED: [(&str, Option<&str>); 18] = [
    ("bad_words", Some("[]")),
    ("allowed_token_ids", None),
    ("prompt_logprobs", None),
    ("return_tokens_as_token_ids", Some("false")),
    ("suffix", Some(r#""""#)),
    ("best_of", Some("1")),
    ("use_beam_search", Some("false")),
    ("include_stop_str_in_output", Some("false")),
    ("truncate_prompt_tokens", None),
    ("structured_outputs", None),
    ("guided_json", None),
    ("guided_regex", None),
    ("guided_choice", None),
    ("guided_grammar", None),
    ("functions", Some("[]")),
    ("chat_template", None),
    ("documents", Some("[]")),
    ("modalities", Some(r#"["text"]"#)),
];

pub(super) fn read_max_tokens(fields: &Fields<'_>) -> Result<Option<usize>, ApiError> {
    Ok(positive(fields, "max_completion_tokens")?.or(positive(fields, "max_tokens")?))
}

pub(super) fn read_generation<E: Endpoint>(
    fields: &Fields<'_>,
    app: &App,
) -> Result<Generation, ApiError> {
    refuse_unsupported(fields)?;
    let logit_bias: BTreeMap<u32, f32> = fields.get("logit_bias")?.unwrap_or_default();
    let generation = Generation {
        choices_per_prompt: positive(fields, "n")?.unwrap_or(1),
        min_tokens: fields.get("min_tokens")?.unwrap_or(0),
        sampling: read_sampling(fields)?,
        logit_bias: logit_bias.into_iter().collect(),
        draft_count: fields.get("num_speculative_tokens")?,
        stop_strings: read_stop_strings(fields, "stop")?,
        stop_tokens: fields.get("stop_token_ids")?.unwrap_or_default(),
        ignore_eos: fields.get("ignore_eos")?.unwrap_or(false),
        skip_special_tokens: fields.get("skip_special_tokens")?.unwrap_or(true),
        ..E::generation(fields, app)?
    };
    let choices = generation.prompts.len().saturating_mul(generation.choices_per_prompt);
    let choices_param = if generation.choices_per_prompt > 1 { "n" } else { E::PROMPT_FIELD };
    at_most(choices_param, "choices", choices, MAX_CHOICES)?;
    let prompt_tokens =
        generation.prompts.iter().map(Vec::len).sum::<usize>() * generation.choices_per_prompt;
    at_most(choices_param, "prompt tokens over all choices", prompt_tokens, MAX_PROMPT_TOKENS)?;
    at_most("stop_token_ids", "stop tokens", generation.stop_tokens.len(), MAX_STOPS)?;
    at_most("logit_bias", "biases", generation.logit_bias.len(), MAX_BIASES)?;
    if let Some(asked) = generation.logprobs.as_ref().filter(|_| !generation.echoes.is_empty()) {
        let count = prompt_tokens * (1 + asked.top);
        at_most("logprobs", "logprobs of prompt tokens", count, MAX_PROMPT_LOGPROBS)?;
    }
    check_ids(app.model()?, "stop_token_ids", generation.stop_tokens.iter().copied())?;
    check_ids(app.model()?, "logit_bias", generation.logit_bias.iter().map(|&(token, _)| token))?;
    if let Some(most) = generation.max_tokens.filter(|&most| most < generation.min_tokens) {
        let message =
            format!("min_tokens is {}, more than max_tokens, {most}.", generation.min_tokens);
        return Err(ApiError::invalid("min_tokens", message));
    }
    Ok(generation)
}

fn refuse_unsupported(fields: &Fields<'_>) -> Result<(), ApiError> {
    for (name, harmless) in UNSUPPORTED {
        let Some(sent) = fields.get::<Value>(name)? else { continue };
        let is_harmless = harmless.is_some_and(|harmless| {
            let harmless: Value = harmless.parse().expect("the table holds valid JSON");
            // 0 and 0.0 differ as JSON values.
            sent == harmless || (sent.is_number() && sent.as_f64() == harmless.as_f64())
        });
        if !is_harmless {
            let or_else =
                harmless.map(|value| format!(", or set it to {value}")).unwrap_or_default();
            let message = format!("`{name}` is not implemented. Leave it out{or_else}.");
            return Err(ApiError::unsupported(name, message));
        }
    }
    Ok(())
}
