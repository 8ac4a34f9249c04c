//! Rotary position tables.
//!
//! Angles reach 10^6 radians, where a shader's `sin` has no error bound, so the host computes the
//! cosines and sines of each row and sends them with the step.

use std::f64::consts::TAU;

/// One rotary table. Channel `i` of a head pairs with channel `i + rotated / 2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, one for each pair of channels.
    frequencies: Vec<f32>,
    /// Multiplies cos and sin: YaRN's attention factor.
    magnitude: f32,
}

/// How frequencies are stretched for a context longer than the one first trained on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scaling {
    None,
    Linear { factor: f64 },
    Yarn { factor: f64, trained: f64, beta_fast: f64, beta_slow: f64, magnitude: f64 },
    Llama3 { factor: f64, trained: f64, low: f64, high: f64 },
}

/// What YaRN multiplies cos and sin by, for a context stretched by `factor`.
pub(crate) fn yarn_magnitude(factor: f64) -> f64 {
    1.0 + 0.1 * factor.max(1.0).ln()
}

impl Rope {
    /// Rounds to f32 where the reference code does: at far positions, a frequency's last bit shows.
    pub(crate) fn new(rotated: u32, theta: f64, scaling: Scaling) -> Self {
        let frequency = |pair: u32| {
            let period = theta.powf(f64::from((2 * pair) as f32 / rotated as f32)) as f32;
            let plain = 1.0 / period;
            let blend = |factor: f64, kept: f32| {
                1.0 / (factor as f32 * period) * (1.0 - kept) + plain * kept
            };
            match scaling {
                Scaling::None => plain,
                Scaling::Linear { factor } => plain / factor as f32,
                Scaling::Yarn { factor, trained, beta_fast, beta_slow, .. } => {
                    let pair_that_turns = |turns: f64| {
                        f64::from(rotated) * (trained / (TAU * turns)).ln() / (2.0 * theta.ln())
                    };
                    let low = pair_that_turns(beta_fast).floor().max(0.0);
                    let high = pair_that_turns(beta_slow).ceil().min(f64::from(rotated - 1));
                    let span = if high == low { 0.001 } else { high - low };
                    let ramp = ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
                    blend(factor, 1.0 - ramp)
                }
                Scaling::Llama3 { factor, trained, low, high } => {
                    let turns = trained * f64::from(plain) / TAU;
                    blend(factor, ((turns - low) / (high - low)).clamp(0.0, 1.0) as f32)
                }
            }
        };
        let magnitude = match scaling {
            Scaling::Yarn { magnitude, .. } => magnitude as f32,
            _ => 1.0,
        };
        Self { frequencies: (0..rotated / 2).map(frequency).collect(), magnitude }
    }

    /// Divides each frequency by its own factor, which is how GGUF stores Llama 3's scaling.
    pub fn slow_down(&mut self, factors: &[f32]) {
        self.frequencies.iter_mut().zip(factors).for_each(|(rate, factor)| *rate /= factor);
    }

    /// How many leading channels of a head are rotated.
    pub fn rotated(&self) -> u32 {
        2 * self.frequencies.len() as u32
    }

    pub fn frequencies(&self) -> &[f32] {
        &self.frequencies
    }

    /// The cosines at `position`, then the sines: [`Self::rotated`] values.
    pub fn row(&self, position: u32) -> impl Iterator<Item = f32> {
        let angles = self.frequencies.iter().map(move |&rate| f64::from(position as f32 * rate));
        let unit = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
        unit.map(|value| value as f32 * self.magnitude)
    }
}
