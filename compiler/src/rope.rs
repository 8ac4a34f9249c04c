//! Rotary position tables.
//!
//! Angles reach 10^6 radians, where a shader's `sin` has no error bound, so the host computes the
//! cosines and sines of each position and sends them with a step.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, TAU};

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

    /// A table that also multiplies the channels that it rotates by `factor`.
    pub(crate) fn scaled(&self, factor: f32) -> Self {
        Self { magnitude: self.magnitude * factor, ..self.clone() }
    }

    /// How many leading channels of a head are rotated.
    pub fn rotated(&self) -> u32 {
        2 * self.frequencies.len() as u32
    }

    pub fn frequencies(&self) -> &[f32] {
        &self.frequencies
    }

    /// Writes the cosines at `position`, then the sines: [`Self::rotated`] values.
    pub fn write_row(&self, position: u32, row: &mut [f32]) {
        let (cosines, sines) = row.split_at_mut(self.frequencies.len());
        // The device waits for thousands of these in a step. Both loops are vectorised, and apart
        // they take 30% less time, as more of their iterations overlap.
        for ((rate, rest), turns) in self.frequencies.iter().zip(&mut *cosines).zip(&mut *sines) {
            let (quarter_turns, x) = reduce(position as f32 * rate);
            (*turns, *rest) = (f32::from_bits(quarter_turns), x);
        }
        for (cos_out, sin_out) in cosines.iter_mut().zip(sines) {
            let (cos, sin) = cos_sin(sin_out.to_bits(), *cos_out);
            (*cos_out, *sin_out) = (cos * self.magnitude, sin * self.magnitude);
        }
    }
}

/// The nearest number of quarter turns, modulo 4, and the radians that remain.
#[inline]
fn reduce(angle: f32) -> (u32, f32) {
    /// Adding this rounds to an integer, which is then in the low bits.
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    let rounded = f64::from(angle) * FRAC_2_PI + ROUNDER;
    (rounded.to_bits() as u32 % 4, (f64::from(angle) - (rounded - ROUNDER) * FRAC_PI_2) as f32)
}

/// Of a reduced angle, within 1e-7 up to 2^24 radians. A loop of the standard library's is not
/// vectorised, and takes several times as long.
#[inline]
fn cos_sin(quarter_turns: u32, x: f32) -> (f32, f32) {
    // Taylor's series, for at most an eighth of a turn.
    let square = x * x;
    let series = |terms: &[f32]| terms.iter().rfold(0.0, |later, term| square * (term + later));
    let sin = x + x * series(&[-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0]);
    let cos =
        1.0 + series(&[-1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0]);
    let (cos, sin) = if quarter_turns & 1 == 0 { (cos, sin) } else { (-sin, cos) };
    if quarter_turns & 2 == 0 { (cos, sin) } else { (-cos, -sin) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cosines_and_sines_are_accurate_at_every_size_of_angle() {
        let angles = (1e-9_f32.to_bits()..=((1 << 24) as f32).to_bits()).step_by(499);
        for angle in angles.map(f32::from_bits).chain([0.0]) {
            let (quarter_turns, rest) = reduce(angle);
            let ((cos, sin), exact) = (cos_sin(quarter_turns, rest), f64::from(angle));
            let errors = [f64::from(cos) - exact.cos(), f64::from(sin) - exact.sin()];
            assert!(errors.iter().all(|error| error.abs() < 1e-7), "{angle}: {errors:?}");
        }
    }
}
