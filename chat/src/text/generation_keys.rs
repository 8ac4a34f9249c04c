//! The names of the keys of `generation_config.json`, and what others call them.

use serde_json::{Map, Value};

pub(super) type Keys = Map<String, Value>;

/// Keys that change the output and are not implemented, each with the JSON of a value that does
/// not. Null never does.
#[rustfmt::skip]
pub(super) const NOT_IMPLEMENTED: [(&str, &str); 50] = [
    ("max_length", "null"), ("min_length", "0"), ("max_time", "null"), ("stop_strings", "[]"),
    ("stop", "[]"), ("ignore_eos", "false"), ("skip_special_tokens", "true"),
    ("num_return_sequences", "1"), ("num_beams", "1"), ("num_beam_groups", "1"),
    ("penalty_alpha", "0"), ("dola_layers", "null"), ("guidance_scale", "1"), ("typical_p", "1"),
    ("top_h", "null"), ("epsilon_cutoff", "0"), ("eta_cutoff", "0"), ("mirostat", "0"),
    ("xtc_probability", "0"), ("no_repeat_ngram_size", "0"), ("encoder_no_repeat_ngram_size", "0"),
    ("encoder_repetition_penalty", "1"), ("exponential_decay_length_penalty", "null"),
    ("forced_bos_token_id", "null"), ("forced_eos_token_id", "null"), ("forced_decoder_ids", "[]"),
    ("force_words_ids", "[]"), ("constraints", "[]"), ("token_healing", "false"),
    ("watermarking_config", "null"), ("dry_multiplier", "0"), ("n", "1"), ("best_of", "1"),
    ("use_beam_search", "false"), ("bad_words", "[]"), ("allowed_token_ids", "[]"),
    ("stop_sequences", "[]"), ("grammar", r#""""#), ("regex", r#""""#), ("json_schema", "null"),
    ("response_format", "null"), ("top_a", "0"), ("typ_p", "1"), ("tfs_z", "1"),
    ("dynatemp_range", "0"), ("mirostat_mode", "0"),
    ("general.sampling.mirostat", "0"), ("general.sampling.xtc_probability", "0"),
    ("general.sampling.sequence", "null"), (PENALTY_WINDOW, "-1"),
];

pub(super) const PENALTY_WINDOW: &str = "general.sampling.penalty_last_n";

/// What a GGUF calls the keys that are implemented.
const IN_GGUF: [(&str, &str); 6] = [
    ("temperature", "general.sampling.temp"),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
    ("suppress_tokens", "tokenizer.ggml.suppress_tokens"),
];

/// What other servers and their requests call keys. Of two that are there, the earlier wins.
const ALIASES: [(&str, &str); 10] = [
    ("temperature", "temp"),
    ("repetition_penalty", "repeat_penalty"),
    ("repetition_penalty", "rep_pen"),
    ("max_new_tokens", "max_completion_tokens"),
    ("max_new_tokens", "max_output_tokens"),
    ("max_new_tokens", "max_tokens"),
    ("max_new_tokens", "n_predict"),
    ("max_new_tokens", "num_predict"),
    ("max_new_tokens", "max_tokens_to_sample"),
    ("min_new_tokens", "min_tokens"),
];

/// The starts of keys that change no token, matter only to beam search, or are read elsewhere.
const BOOKKEEPING: &str = "_ transformers_version bos_token_id pad_token_id unk_token_id \
    decoder_start_token_id use_cache cache_ output_ return_ compile_config disable_compile \
    low_memory trust_remote_code remove_invalid_values renormalize_logits assistant_ \
    num_assistant_tokens speculative_config tool_call_parser reasoning_parser length_penalty \
    early_stopping diversity_penalty default_chat_template_kwargs";

pub(super) fn is_unknown(key: &str) -> bool {
    !BOOKKEEPING.split(' ').any(|start| key.starts_with(start))
        && NOT_IMPLEMENTED.iter().all(|&(known, _)| known != key)
}

pub(super) fn without_aliases(keys: &Keys) -> Keys {
    let mut keys = keys.clone();
    for (ours, theirs) in ALIASES {
        if let Some(value) = keys.remove(theirs)
            && keys.get(ours).is_none_or(Value::is_null)
        {
            keys.insert(ours.to_owned(), value);
        }
    }
    keys
}

/// The keys of a GGUF's header that concern generation, as `generation_config.json` names them.
pub(super) fn keys_of_gguf(header: &Keys) -> Keys {
    let renamed = IN_GGUF.into_iter();
    let others = NOT_IMPLEMENTED.into_iter().map(|(key, _)| (key, key));
    let found = |(ours, theirs): (&str, &str)| Some((ours.to_owned(), header.get(theirs)?.clone()));
    let mut keys: Keys = renamed.chain(others).filter_map(found).collect();
    let number = |keys: &Keys, key| keys.get(key).and_then(Value::as_f64);
    // A window of no tokens turns the penalty off, and without a penalty any window will do.
    if number(&keys, PENALTY_WINDOW) == Some(0.0) {
        keys.remove("repetition_penalty");
    }
    if number(&keys, "repetition_penalty").is_none_or(|penalty| penalty == 1.0) {
        keys.remove(PENALTY_WINDOW);
    }
    keys
}
