//! What a request gets unless it says otherwise: the keys of `generation_config.json`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::Overrides;
use super::files::TokenIds;
use super::generation_keys::{Keys, NOT_IMPLEMENTED, is_unknown, without_aliases};
use crate::sampling::{SamplingOptions, top_k_from_signed};

/// The most that the engine adds to a logit, or takes from it.
const MAX_BIAS: f32 = 100.0;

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
    /// For other servers, a negative one is no limit.
    max_new_tokens: Option<i64>,
    min_new_tokens: Option<usize>,
    eos_token_id: Option<TokenIds>,
    stop_token_ids: Option<TokenIds>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    /// Kept as they are, since files have them in several forms.
    sequence_bias: Option<Value>,
    logit_bias: Option<Value>,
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
        let mut keys = without_aliases(overrides.generation_config.as_ref().unwrap_or(checkpoint));
        let given = without_aliases(&overrides.generation_keys);
        if given.contains_key("temperature") {
            keys.remove("do_sample");
        }
        keys.extend(given.clone());

        let mut all = Self::read(&keys)?;
        all.sampling = overrides.sampling.or(&all.sampling);
        all.warnings.extend(all.not_honoured.iter().map(|key| {
            format!("the default for `{key}` would change the output, but is not implemented")
        }));
        for (key, value) in &all.others {
            let name = key.escape_debug();
            if given.contains_key(key) {
                all.warnings.push(format!("overriding `{name}` has no effect"));
            } else if is_unknown(key) && !value.is_null() {
                all.warnings
                    .push(format!("the default for `{name}` is unknown, and has no effect"));
            }
        }
        Ok(all)
    }

    pub(super) fn read(keys: &Keys) -> Result<Self, String> {
        let keys = &without_aliases(keys);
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
        let mut logit_bias = Vec::new();
        for (key, sent) in
            [("sequence_bias", config.sequence_bias), ("logit_bias", config.logit_bias)]
        {
            match sent.as_ref().map_or(Some(Vec::new()), single_biases) {
                Some(biases) => logit_bias.extend(biases),
                None => not_honoured.push(key.to_owned()),
            }
        }
        let ends = [config.eos_token_id, config.stop_token_ids];

        let mut bans = Bans {
            always: config.suppress_tokens.unwrap_or_default(),
            at_first: config.begin_suppress_tokens.unwrap_or_default(),
            sequences: config.bad_words_ids.unwrap_or_default(),
        };
        bans.sequences.retain(|tokens| !tokens.is_empty());
        Ok(Self {
            sampling,
            max_tokens: config
                .max_new_tokens
                .and_then(|it| it.try_into().ok())
                .filter(|&it| it > 0),
            min_tokens: config.min_new_tokens.unwrap_or(0),
            end_tokens: ends.iter().flatten().flat_map(TokenIds::as_slice).copied().collect(),
            logit_bias,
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
fn single_biases(sent: &Value) -> Option<Vec<(u32, f32)>> {
    let biases: Vec<(u32, f32)> = match BTreeMap::<u32, f32>::deserialize(sent) {
        Ok(by_token) => by_token.into_iter().collect(),
        Err(_) => {
            let sequences = Vec::<([u32; 1], f32)>::deserialize(sent).ok()?;
            sequences.into_iter().map(|([id], bias)| (id, bias)).collect()
        }
    };
    Some(biases.into_iter().map(|(id, bias)| (id, bias.clamp(-MAX_BIAS, MAX_BIAS))).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::generation_keys::{PENALTY_WINDOW, keys_of_gguf};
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
    fn other_names_count_in_a_checkpoint_and_win_in_an_override() {
        let theirs = keys(json!({
            "repeat_penalty": 1.5, "max_tokens": 9, "logit_bias": {"5": -500}, "stop_token_ids": [7],
        }));
        let ours = keys(json!({ "repetition_penalty": 2, "max_new_tokens": 3 }));
        let overrides = Overrides { generation_keys: theirs.clone(), ..Default::default() };
        for (checkpoint, overrides) in [(theirs, Overrides::default()), (ours, overrides)] {
            let all = Defaults::new(&checkpoint, &overrides).unwrap();
            assert_eq!((all.sampling.repetition_penalty, all.max_tokens), (Some(1.5), Some(9)));
            assert_eq!((all.logit_bias, all.end_tokens), (vec![(5, -100.0)], vec![7]));
            assert_eq!(all.warnings, [""; 0]);
        }
        assert_eq!(Defaults::read(&keys(json!({ "n_predict": -1 }))).unwrap().max_tokens, None);
        assert!(check_given(&keys(json!({ "logit_bias": {"word": 1} }))).is_err());
    }

    #[test]
    fn an_unknown_key_is_named_and_bookkeeping_is_not() {
        let checkpoint = keys(json!({
            "top_z": 3, "top_y": null, "num_beams": 1, "_from_model_config": true,
            "pad_token_id": 9, "transformers_version": "5", "tool_call_parser": "poolside_v1",
        }));
        let warnings = Defaults::new(&checkpoint, &Overrides::default()).unwrap().warnings;
        assert_eq!(warnings, ["the default for `top_z` is unknown, and has no effect"]);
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
