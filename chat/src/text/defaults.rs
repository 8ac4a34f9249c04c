//! What a request gets unless it says otherwise: the keys of `generation_config.json`.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Overrides;
use super::files::TokenIds;
use crate::sampling::{SamplingOptions, top_k_from_signed};

type Keys = Map<String, Value>;

/// The most that the engine adds to a logit, or takes from it.
const MAX_BIAS: f32 = 100.0;

/// Keys that change the output and are not implemented, each with the JSON of a value that does
/// not. Null never does.
#[rustfmt::skip]
const NOT_IMPLEMENTED: [(&str, &str); 35] = [
    ("max_length", "null"), ("min_length", "0"), ("max_time", "null"), ("stop_strings", "[]"),
    ("stop", "[]"), ("ignore_eos", "false"), ("skip_special_tokens", "true"),
    ("num_return_sequences", "1"), ("num_beams", "1"), ("num_beam_groups", "1"),
    ("penalty_alpha", "0"), ("dola_layers", "null"), ("guidance_scale", "1"), ("typical_p", "1"),
    ("top_h", "null"), ("epsilon_cutoff", "0"), ("eta_cutoff", "0"), ("mirostat", "0"),
    ("xtc_probability", "0"), ("no_repeat_ngram_size", "0"), ("encoder_no_repeat_ngram_size", "0"),
    ("encoder_repetition_penalty", "1"), ("exponential_decay_length_penalty", "null"),
    ("forced_bos_token_id", "null"), ("forced_eos_token_id", "null"), ("forced_decoder_ids", "[]"),
    ("force_words_ids", "[]"), ("constraints", "[]"), ("token_healing", "false"),
    ("watermarking_config", "null"), ("dry_multiplier", "0"),
    ("general.sampling.mirostat", "0"), ("general.sampling.xtc_probability", "0"),
    ("general.sampling.sequence", "null"), (PENALTY_WINDOW, "-1"),
];

const PENALTY_WINDOW: &str = "general.sampling.penalty_last_n";

/// What a GGUF calls the keys that are implemented.
const IN_GGUF: [(&str, &str); 6] = [
    ("temperature", "general.sampling.temp"),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
    ("suppress_tokens", "tokenizer.ggml.suppress_tokens"),
];

#[derive(Deserialize)]
struct Config {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    max_new_tokens: Option<usize>,
    min_new_tokens: Option<usize>,
    eos_token_id: Option<TokenIds>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    /// Kept as it is, since files have it in several forms.
    sequence_bias: Option<Value>,
    #[serde(flatten)]
    others: Keys,
}

/// Tokens that are not drawn. Their ids may lie beyond the vocabulary.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Bans {
    pub(crate) always: Vec<u32>,
    /// As the first of an answer.
    pub(crate) at_first: Vec<u32>,
    /// The last token of each, after the others. None is empty.
    pub(crate) sequences: Vec<Vec<u32>>,
}

pub(crate) struct Defaults {
    pub(crate) sampling: SamplingOptions,
    pub(super) max_tokens: Option<usize>,
    pub(crate) min_tokens: usize,
    pub(super) end_tokens: Vec<u32>,
    pub(crate) logit_bias: Vec<(u32, f32)>,
    pub(crate) bans: Option<Arc<Bans>>,
    /// The keys that would change the output, and are not honoured.
    not_honoured: Vec<String>,
    /// All the keys that are not read.
    others: Keys,
    pub(super) warnings: Vec<String>,
}

impl Defaults {
    pub(super) fn new(checkpoint: &Keys, overrides: &Overrides) -> Result<Self, String> {
        let mut keys = overrides.generation_config.as_ref().unwrap_or(checkpoint).clone();
        let given = &overrides.generation_keys;
        if given.contains_key("temperature") {
            keys.remove("do_sample");
        }
        keys.extend(given.clone());

        let mut all = Self::read(&keys)?;
        all.sampling = overrides.sampling.or(&all.sampling);
        all.warnings.extend(all.not_honoured.iter().map(|key| {
            format!("the default for `{key}` would change the output, but is not implemented")
        }));
        let unread = given.keys().filter(|key| all.others.contains_key(*key));
        all.warnings.extend(unread.map(|key| format!("overriding `{key}` has no effect")));
        Ok(all)
    }

    pub(super) fn read(keys: &Keys) -> Result<Self, String> {
        let config: Config =
            serde_path_to_error::deserialize(keys).map_err(|error| error.to_string())?;
        let sampling = SamplingOptions {
            temperature: if config.do_sample == Some(false) {
                Some(0.0)
            } else {
                config.temperature
            },
            top_k: config.top_k.map(top_k_from_signed).transpose()?,
            top_p: config.top_p,
            min_p: config.min_p,
            seed: None,
            repetition_penalty: config.repetition_penalty,
            presence_penalty: config.presence_penalty,
            frequency_penalty: config.frequency_penalty,
        };
        sampling.validate().map_err(|error| error.to_string())?;

        let changes_output = |&(key, neutral): &(&str, &str)| {
            let value = keys.get(key).filter(|value| !value.is_null())?;
            let neutral: Value = neutral.parse().expect("the table holds valid JSON");
            // 0 and 0.0 differ as JSON values.
            let is_same_number = value.is_number() && value.as_f64() == neutral.as_f64();
            (*value != neutral && !is_same_number).then(|| key.to_owned())
        };
        let mut not_honoured: Vec<_> = NOT_IMPLEMENTED.iter().filter_map(changes_output).collect();
        let logit_bias = config.sequence_bias.as_ref().map_or(Some(Vec::new()), single_biases);
        not_honoured.extend(logit_bias.is_none().then(|| "sequence_bias".to_owned()));

        let mut bans = Bans {
            always: config.suppress_tokens.unwrap_or_default(),
            at_first: config.begin_suppress_tokens.unwrap_or_default(),
            sequences: config.bad_words_ids.unwrap_or_default(),
        };
        bans.sequences.retain(|tokens| !tokens.is_empty());
        Ok(Self {
            sampling,
            max_tokens: config.max_new_tokens.filter(|&count| count > 0),
            min_tokens: config.min_new_tokens.unwrap_or(0),
            end_tokens: config.eos_token_id.map_or(Vec::new(), |ids| ids.as_slice().to_vec()),
            logit_bias: logit_bias.unwrap_or_default(),
            bans: (bans != Bans::default()).then(|| Arc::new(bans)),
            not_honoured,
            others: config.others,
            warnings: Vec::new(),
        })
    }
}

/// A checkpoint's key that is not implemented gets a warning, but the user's own is refused.
pub(super) fn check_given(keys: &Keys) -> Result<(), String> {
    let invalid = |reason| format!("the generation config cannot be overridden: {reason}");
    match Defaults::read(keys).map_err(invalid)?.not_honoured.first() {
        Some(key) => Err(invalid(format!("`{key}` is not implemented"))),
        None => Ok(()),
    }
}

/// `None` unless each bias is for one token, whatever comes before it.
fn single_biases(sequence_bias: &Value) -> Option<Vec<(u32, f32)>> {
    let biases = Vec::<([u32; 1], f32)>::deserialize(sequence_bias).ok()?;
    Some(biases.into_iter().map(|([id], bias)| (id, bias.clamp(-MAX_BIAS, MAX_BIAS))).collect())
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn keys(json: Value) -> Keys {
        json.as_object().unwrap().clone()
    }

    #[test]
    fn a_flag_wins_over_an_overridden_key_and_that_over_the_checkpoint() {
        let checkpoint = keys(json!({ "do_sample": false, "temperature": 0.6, "top_p": 0.5 }));
        let sampling = |given, temperature| {
            let sampling = SamplingOptions { temperature, ..Default::default() };
            let overrides =
                Overrides { generation_keys: keys(given), sampling, ..Default::default() };
            let found = Defaults::new(&checkpoint, &overrides).unwrap().sampling;
            (found.temperature.unwrap(), found.top_p.unwrap())
        };
        assert_eq!(sampling(json!({}), None), (0.0, 0.5));
        assert_eq!(sampling(json!({ "do_sample": true, "top_p": 0.9 }), None), (0.6, 0.9));
        assert_eq!(sampling(json!({ "temperature": 0.7 }), None), (0.7, 0.5));
        assert_eq!(sampling(json!({ "temperature": 0.7 }), Some(0.8)), (0.8, 0.5));
    }

    #[test]
    fn a_key_that_is_not_implemented_is_named_unless_it_is_neutral() {
        let named = |keys: &Keys| Defaults::read(keys).unwrap().not_honoured;
        for (key, neutral) in NOT_IMPLEMENTED {
            let with = |value| Keys::from_iter([(key.to_owned(), value)]);
            assert_eq!(named(&with(json!(7))), [key]);
            assert!(named(&with(neutral.parse().unwrap())).is_empty(), "{key}");
            assert!(check_given(&with(json!(7))).unwrap_err().contains(key));
        }
        assert!(named(&keys(json!({ "typical_p": 1.0, "num_beams": null }))).is_empty());
        assert_eq!(named(&keys(json!({ "sequence_bias": [[[1, 2], 3]] }))), ["sequence_bias"]);
    }

    #[test]
    fn a_ggufs_window_for_penalties_counts_only_with_a_penalty() {
        let read = |penalty: f32, window: i32| {
            let header =
                json!({ "general.sampling.penalty_repeat": penalty, PENALTY_WINDOW: window });
            let found = Defaults::read(&keys_of_gguf(&keys(header))).unwrap();
            (found.sampling.repetition_penalty, found.not_honoured.len())
        };
        assert_eq!(
            [read(1.5, -1), read(1.5, 64), read(1.0, 64), read(1.5, 0)],
            [(Some(1.5), 0), (Some(1.5), 1), (Some(1.0), 0), (None, 0)]
        );
    }
}
