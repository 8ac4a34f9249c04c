//! The fields that would change the result, for the routes that do not read them.

use std::collections::HashSet;

use serde_json::Value;

use crate::http::error::ApiError;
use crate::http::fields::Fields;

/// Each with the JSON of the values that change nothing. An empty string, list or object never does.
const CHANGING: &[(&str, &[&str])] = &[
    // Only some routes have these.
    ("n", &["1"]),
    ("n_cmpl", &["1"]),
    ("echo", &["false"]),
    ("logprobs", &["false", "0"]),
    ("top_logprobs", &["0"]),
    ("tools", &[]),
    ("tool_choice", &[r#""auto""#, r#""none""#]),
    ("system", &[]),
    ("instructions", &[]),
    ("thinking_token_budget", &["-1"]),
    // OpenAI and Anthropic.
    ("audio", &[]),
    ("best_of", &["1"]),
    ("function_call", &[r#""auto""#, r#""none""#]),
    ("functions", &[]),
    ("mcp_servers", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("previous_response_id", &[]),
    ("suffix", &[]),
    ("web_search_options", &[]),
    // vLLM.
    ("allowed_token_ids", &[]),
    ("bad_words", &[]),
    ("chat_template", &[]),
    ("documents", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("guided_regex", &[]),
    ("guided_whitespace_pattern", &[]),
    ("include_stop_str_in_output", &["false"]),
    ("length_penalty", &["1"]),
    ("logits_processors", &[]),
    ("logprob_token_ids", &[]),
    ("prompt_embeds", &[]),
    ("prompt_logprobs", &[]),
    ("repetition_detection", &[]),
    ("return_tokens_as_token_ids", &["false"]),
    ("structural_tag", &[]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
    ("vllm_xargs", &[]),
    // SGLang.
    ("custom_logit_processor", &[]),
    ("ebnf", &[]),
    ("input_ids", &[]),
    ("lora_path", &[]),
    ("no_stop_trim", &["false"]),
    ("regex", &[]),
    ("return_hidden_states", &["false"]),
    ("separate_reasoning", &["true"]),
    ("session_params", &[]),
    ("stop_regex", &[]),
    // llama-server.
    ("adaptive_target", &["-1"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("grammar", &[]),
    ("lora", &[]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("n_indent", &["0"]),
    ("n_probs", &["0"]),
    ("post_sampling_probs", &["false"]),
    ("reasoning_format", &[r#""auto""#, r#""deepseek""#]),
    ("repeat_last_n", &["-1"]),
    ("response_fields", &[]),
    ("samplers", &[]),
    ("t_max_predict_ms", &["0", "-1"]),
    ("tfs_z", &["1"]),
    ("top_n_sigma", &["-1", "0"]),
    ("typ_p", &["1"]),
    ("typical_p", &["1"]),
    ("xtc_probability", &["0"]),
    // OpenRouter and Ollama.
    ("images", &[]),
    ("plugins", &[]),
    ("raw", &["false"]),
    ("template", &[]),
    ("top_a", &["0"]),
    ("transforms", &[]),
    // transformers, and the servers that follow it.
    ("bad_words_ids", &[]),
    ("ban_eos_token", &["false"]),
    ("banned_strings", &[]),
    ("banned_tokens", &[]),
    ("epsilon_cutoff", &["0"]),
    ("eta_cutoff", &["0"]),
    ("guidance_scale", &["1"]),
    ("mirostat_mode", &["0"]),
    ("no_repeat_ngram_size", &["0"]),
    ("num_beams", &["1"]),
    ("num_return_sequences", &["1"]),
    ("penalty_alpha", &["0"]),
    ("smoothing_factor", &["0"]),
    ("suppress_tokens", &[]),
    ("tfs", &["1"]),
];

/// The official APIs' fields for accounts and storage, which are not worth a line in the log.
const BOOKKEEPING: [&str; 9] = [
    "model",
    "user",
    "metadata",
    "client_metadata",
    "safety_identifier",
    "service_tier",
    "store",
    "prompt_cache_key",
    "cache_control",
];

/// No value in the table is longer, even with white space in it.
const MAX_NEUTRAL_BYTES: usize = 256;

/// Afterwards, the unread fields are those that we do not know.
pub(super) fn refuse(fields: &Fields<'_>) -> Result<(), ApiError> {
    BOOKKEEPING.iter().for_each(|name| _ = fields.raw(name));
    let unread: HashSet<_> = fields.unread().collect();
    for &(name, neutral) in CHANGING.iter().filter(|(name, _)| unread.contains(name)) {
        let is_harmless = fields.raw(name).is_some_and(|sent| is_neutral(sent.get(), neutral));
        // There, the empty object is how a search is asked for.
        if !is_harmless || name == "web_search_options" {
            let or_else = neutral.first().map(|value| format!(", or set it to {value}"));
            let advice = format!("Leave it out{}.", or_else.unwrap_or_default());
            let message = format!("`{name}` is not implemented for this endpoint. {advice}");
            return Err(ApiError::unsupported(name, message));
        }
    }
    Ok(())
}

fn is_neutral(sent: &str, neutral: &[&str]) -> bool {
    let Some(Ok(sent)) = (sent.len() <= MAX_NEUTRAL_BYTES).then(|| sent.parse::<Value>()) else {
        return false;
    };
    neutral.iter().chain(&[r#""""#, "[]", "{}"]).any(|value| {
        let value: Value = value.parse().expect("the table holds valid JSON");
        // 0 and 0.0 differ as JSON values.
        sent == value || (sent.is_number() && sent.as_f64() == value.as_f64())
    })
}
