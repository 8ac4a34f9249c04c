//! What a step pays for experts that the card lacks.
//!
//! That varies severalfold between steps of the same rows, and would drown the rest of their cost. So
//! it is taken out of each step's time, and its mean is put back into what a step is expected to cost.

use std::collections::HashMap;

/// The weight of a new step: in the means of steps with its rows, and in the sums over all steps.
const MEAN_GAIN: f64 = 1.0 / 16.0;
const SUM_GAIN: f64 = 1.0 / 128.0;
/// The least of a step's time that is left to the rest of it, however wrong the estimate is.
const LEAST_REST: f64 = 0.05;

#[derive(Default)]
pub(in crate::engine) struct Misses {
    /// By rows, a step's misses and its seconds.
    means: HashMap<usize, (f64, f64)>,
    /// Of the steps' differences from those means.
    variance: f64,
    covariance: f64,
    misses: f64,
    rows: f64,
}

impl Misses {
    /// Takes a step, and gives its seconds without those of its misses.
    pub(in crate::engine) fn record(&mut self, rows: usize, misses: u64, seconds: f64) -> f64 {
        let misses = misses as f64;
        if misses == 0.0 && self.misses == 0.0 {
            return seconds;
        }
        let means = self.means.entry(rows).or_insert((misses, seconds));
        // A stall says nothing about misses.
        let (more, longer) = (misses - means.0, (seconds - means.1).min(means.1));
        *means = (means.0 + MEAN_GAIN * more, means.1 + MEAN_GAIN * longer);
        for (sum, new) in [
            (&mut self.variance, more * more),
            (&mut self.covariance, more * longer),
            (&mut self.misses, misses),
            (&mut self.rows, rows as f64),
        ] {
            *sum += SUM_GAIN * (new - *sum);
        }
        (seconds - misses * self.seconds_each()).max(LEAST_REST * seconds)
    }

    fn seconds_each(&self) -> f64 {
        if self.variance > 0.0 { (self.covariance / self.variance).max(0.0) } else { 0.0 }
    }

    /// Rows seldom share an expert that is too rare to be on the card, so each adds as much.
    pub(super) fn seconds_per_row(&self) -> f64 {
        if self.rows > 0.0 { self.seconds_each() * self.misses / self.rows } else { 0.0 }
    }
}
