//! Sampling settings that may be left open, and where their defaults come from.

use laguna_runtime::{Penalties, RequestError, Sampling};

/// Dividing logits by less than this risks overflow, and gives greedy output in any case.
const LOWEST_TEMPERATURE: f32 = 1e-5;

/// What Laguna S 2.1 ships in its `generation_config.json`.
const BUILT_IN_TEMPERATURE: f32 = 1.0;
const BUILT_IN_TOP_K: u32 = 20;

/// The settings of [`Sampling`] and [`Penalties`]. `None` takes the checkpoint's default, else the
/// built-in one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    /// 1 keeps all tokens.
    pub top_p: Option<f32>,
    /// 0 keeps all tokens.
    pub min_p: Option<f32>,
    /// With no default either, every sequence draws a fresh one.
    pub seed: Option<u64>,
    /// 1 is none.
    pub repetition_penalty: Option<f32>,
    /// 0 is none.
    pub presence_penalty: Option<f32>,
    /// 0 is none.
    pub frequency_penalty: Option<f32>,
}

impl SamplingOptions {
    /// Checks that each setting that is given is in its range.
    pub fn validate(&self) -> Result<(), RequestError> {
        self.penalties(self).validate()?;
        self.resolve(self, 0).validate()
    }

    /// These settings, with those of `defaults` where they are left open.
    pub(crate) fn or(&self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            seed: self.seed.or(defaults.seed),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
        }
    }

    pub(crate) fn penalties(&self, defaults: &Self) -> Penalties {
        let (asked, mut penalties) = (self.or(defaults), Penalties::NONE);
        penalties.repetition = asked.repetition_penalty.unwrap_or(penalties.repetition);
        penalties.presence = asked.presence_penalty.unwrap_or(penalties.presence);
        penalties.frequency = asked.frequency_penalty.unwrap_or(penalties.frequency);
        penalties
    }

    /// The settings for the `choice`-th of the sequences that one prompt starts.
    pub(crate) fn resolve(&self, defaults: &Self, choice: usize) -> Sampling {
        let mut sampling = Sampling::GREEDY;
        let Self { temperature, top_k, top_p, min_p, seed, .. } = self.or(defaults);
        let temperature = temperature.unwrap_or(BUILT_IN_TEMPERATURE);
        if !(0.0..LOWEST_TEMPERATURE).contains(&temperature) {
            sampling.temperature = temperature;
        }
        sampling.top_k = top_k.unwrap_or(BUILT_IN_TOP_K);
        sampling.top_p = top_p.unwrap_or(1.0);
        sampling.min_p = min_p.unwrap_or(0.0);
        sampling.seed = match seed {
            Some(seed) => seed.wrapping_add(choice as u64),
            None => fastrand::u64(..),
        };
        sampling
    }
}

/// Reads a `top_k` as clients and checkpoints write it, where both 0 and -1 mean "off".
pub fn top_k_from_signed(top_k: i64) -> Result<u32, String> {
    match top_k {
        ..-1 => Err(format!("top_k must be -1 or more, but is {top_k}.")),
        _ => Ok(u32::try_from(top_k).unwrap_or(0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_request_wins_over_the_checkpoint_and_that_over_the_built_in_value() {
        let request = SamplingOptions { temperature: Some(0.0), ..Default::default() };
        let checkpoint =
            SamplingOptions { temperature: Some(0.7), top_p: Some(0.9), ..Default::default() };
        let sampling = request.resolve(&checkpoint, 0);
        assert_eq!((sampling.temperature, sampling.top_p, sampling.top_k), (0.0, 0.9, 20));
    }

    #[test]
    fn every_choice_has_its_own_seed() {
        let unseeded = SamplingOptions::default();
        assert_ne!(unseeded.resolve(&unseeded, 0).seed, unseeded.resolve(&unseeded, 0).seed);
        let seeded = SamplingOptions { seed: Some(u64::MAX), ..unseeded };
        assert_eq!([0, 1].map(|choice| seeded.resolve(&unseeded, choice).seed), [u64::MAX, 0]);
    }

    #[test]
    fn a_tiny_temperature_is_greedy_and_a_negative_one_stays_wrong() {
        let with = |temperature| {
            let options = SamplingOptions { temperature: Some(temperature), ..Default::default() };
            options.resolve(&options, 0)
        };
        assert_eq!(with(1e-40).temperature, 0.0);
        assert!(with(-1e-40).validate().is_err());
    }
}
