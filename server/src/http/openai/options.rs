//! The request fields that chat and completions share.

use serde::Deserialize;
use serde_json::Value;

use super::{ApiError, Endpoint, Fields};
use crate::ReasoningField;
use crate::generation::Job;
use crate::http::limits::{MAX_CHOICES, MAX_PROMPT_TOKENS, MAX_STOPS, at_most};
use crate::http::options::{positive, read_sampling, read_stop_strings};
use crate::http::routes::App;

/// Fields that would change the result, each with the JSON of the value that does not, if any.
const UNSUPPORTED: [(&str, Option<&str>); 27] = [
    ("presence_penalty", Some("0")),
    ("frequency_penalty", Some("0")),
    ("repetition_penalty", Some("1")),
    ("logit_bias", Some("{}")),
    ("bad_words", Some("[]")),
    ("allowed_token_ids", None),
    ("min_tokens", Some("0")),
    ("logprobs", Some("false")),
    ("top_logprobs", Some("0")),
    ("prompt_logprobs", None),
    ("echo", Some("false")),
    ("suffix", Some(r#""""#)),
    ("best_of", Some("1")),
    ("use_beam_search", Some("false")),
    ("include_stop_str_in_output", Some("false")),
    ("truncate_prompt_tokens", None),
    ("response_format", Some(r#"{"type": "text"}"#)),
    ("structured_outputs", None),
    ("guided_json", None),
    ("guided_regex", None),
    ("guided_choice", None),
    ("guided_grammar", None),
    ("include_reasoning", Some("true")),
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
            reasoning_field: app.options.reasoning_field,
            names_tool: fields.get::<Value>("tool_choice")?.is_some_and(|it| it.is_object()),
        })
    }
}

pub(super) fn read_job<E: Endpoint>(fields: &Fields<'_>, app: &App) -> Result<Job, ApiError> {
    refuse_unsupported(fields)?;
    let job = Job {
        choices_per_prompt: positive(fields, "n")?.unwrap_or(1),
        max_tokens: positive(fields, "max_completion_tokens")?
            .or(positive(fields, "max_tokens")?)
            .or(E::DEFAULT_MAX_TOKENS),
        sampling: read_sampling(fields)?,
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
