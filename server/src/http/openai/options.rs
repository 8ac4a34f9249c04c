//! The request fields that chat and completions share.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{ApiError, Endpoint, Fields};
use crate::ReasoningField;
use crate::generation::Job;
use crate::http::limits::{
    MAX_BIASES, MAX_CHOICES, MAX_PROMPT_LOGPROBS, MAX_PROMPT_TOKENS, MAX_STOPS, at_most, check_ids,
};
use crate::http::options::{positive, read_penalties, read_sampling, read_stop_strings};
use crate::http::routes::App;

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

/// How the reply is sent.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub(super) stream: bool,
    /// Whether a stream ends with a chunk that holds `usage`.
    pub(super) include_usage: bool,
    pub(super) token_ids: bool,
    pub(super) include_reasoning: bool,
    pub(super) reasoning_field: ReasoningField,
    /// Whether the request names the tool to call, in which case a call finishes with `stop`.
    pub(super) names_tool: bool,
}

impl Delivery {
    pub(super) fn read(fields: &Fields<'_>, app: &App) -> Result<Self, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(expecting = "an object")]
        struct StreamOptions {
            include_usage: Option<bool>,
        }
        let options: StreamOptions = fields.get("stream_options")?.unwrap_or_default();
        Ok(Self {
            stream: fields.get("stream")?.unwrap_or(false),
            include_usage: options.include_usage.unwrap_or(false),
            token_ids: fields.get("return_token_ids")?.unwrap_or(false),
            include_reasoning: fields.get("include_reasoning")?.unwrap_or(true),
            reasoning_field: app.options.reasoning_field,
            names_tool: fields.get::<Value>("tool_choice")?.is_some_and(|it| it.is_object()),
        })
    }
}

pub(super) fn read_max_tokens(fields: &Fields<'_>) -> Result<Option<usize>, ApiError> {
    Ok(positive(fields, "max_completion_tokens")?.or(positive(fields, "max_tokens")?))
}

pub(super) fn read_job<E: Endpoint>(fields: &Fields<'_>, app: &App) -> Result<Job, ApiError> {
    refuse_unsupported(fields)?;
    let logit_bias: BTreeMap<u32, f32> = fields.get("logit_bias")?.unwrap_or_default();
    let job = Job {
        choices_per_prompt: positive(fields, "n")?.unwrap_or(1),
        min_tokens: fields.get("min_tokens")?.unwrap_or(0),
        sampling: read_sampling(fields)?,
        penalties: read_penalties(fields)?,
        logit_bias: logit_bias.into_iter().collect(),
        draft_width: fields.get("num_speculative_tokens")?,
        stop_strings: read_stop_strings(fields, "stop")?,
        stop_tokens: fields.get("stop_token_ids")?.unwrap_or_default(),
        ignore_eos: fields.get("ignore_eos")?.unwrap_or(false),
        skip_special_tokens: fields.get("skip_special_tokens")?.unwrap_or(true),
        ..E::job(fields, app)?
    };
    let choices = job.prompts.len().saturating_mul(job.choices_per_prompt);
    let choices_param = if job.choices_per_prompt > 1 { "n" } else { E::PROMPT_FIELD };
    at_most(choices_param, "choices", choices, MAX_CHOICES)?;
    let prompt_tokens = job.prompts.iter().map(Vec::len).sum::<usize>() * job.choices_per_prompt;
    at_most(choices_param, "prompt tokens over all choices", prompt_tokens, MAX_PROMPT_TOKENS)?;
    at_most("stop_token_ids", "stop tokens", job.stop_tokens.len(), MAX_STOPS)?;
    at_most("logit_bias", "biases", job.logit_bias.len(), MAX_BIASES)?;
    if let Some(asked) = job.logprobs.as_ref().filter(|_| !job.echoes.is_empty()) {
        let count = prompt_tokens * (1 + asked.top);
        at_most("logprobs", "logprobs of prompt tokens", count, MAX_PROMPT_LOGPROBS)?;
    }
    check_ids(app.model()?, "stop_token_ids", job.stop_tokens.iter().copied())?;
    check_ids(app.model()?, "logit_bias", job.logit_bias.iter().map(|&(token, _)| token))?;
    if let Some(most) = job.max_tokens.filter(|&most| most < job.min_tokens) {
        let message = format!("min_tokens is {}, more than max_tokens, {most}.", job.min_tokens);
        return Err(ApiError::invalid("min_tokens", message));
    }
    Ok(job)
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
