//! What the two passes of a step cost at one load, by their rows, as measured while serving.
//!
//! What has not been measured is estimated low. So a count of drafts that might pay gets tried, and one that
//! could not pay even then never does.

use std::collections::BTreeMap;

/// The first run of a plan may compile it, so a knot counts from its second.
const TRUSTED_SAMPLES: u32 = 2;
/// A knot is the least of so many samples, and from then on a running mean.
const EARLY_SAMPLES: u32 = 3;
/// Steps after which a knot that was not measured again is forgotten.
const LIFETIME: u64 = 2048;
/// No single sample counts as further from the estimate than this factor.
const MOST_SURPRISE: f64 = 1.5;
/// The share of a surprise that is put down to the machine or the context, which slow all steps.
const LEVEL_GAIN: f64 = 0.3;
const LEAST_KNOT_GAIN: f64 = 1.0 / 16.0;
/// Beyond the last knot, twice the rows are taken to cost this much more.
const LEAST_GROWTH: f64 = 0.1;

#[derive(Clone, Copy)]
pub(super) enum Pass {
    Draft,
    Verify,
}

#[derive(Clone, Copy)]
struct Knot {
    /// In units of the level.
    cost: f64,
    samples: u32,
    measured_at: u64,
}

pub(super) struct Costs {
    /// Seconds in a unit of cost. It follows drift, so that old knots stay comparable with new.
    level: f64,
    /// For each pass, by rows.
    knots: [BTreeMap<usize, Knot>; 2],
    steps: u64,
}

impl Default for Costs {
    fn default() -> Self {
        Self { level: 1.0, knots: Default::default(), steps: 0 }
    }
}

impl Costs {
    pub(super) fn record(&mut self, pass: Pass, rows: usize, seconds: f64) {
        if matches!(pass, Pass::Verify) {
            self.steps += 1;
            for knots in &mut self.knots {
                knots.retain(|_, knot| self.steps - knot.measured_at < LIFETIME);
            }
        }
        // A browser's clock is coarse enough to give 0.
        let cost = seconds.max(1e-6) / self.level;
        let fresh = Knot { cost, samples: 0, measured_at: 0 };
        let knot = self.knots[pass as usize].entry(rows).or_insert(fresh);
        (knot.samples, knot.measured_at) = (knot.samples.saturating_add(1), self.steps);
        if knot.samples <= EARLY_SAMPLES {
            knot.cost = knot.cost.min(cost);
            return;
        }
        let surprise = (cost / knot.cost).clamp(MOST_SURPRISE.recip(), MOST_SURPRISE);
        let gain = f64::from(knot.samples - 1).recip().max(LEAST_KNOT_GAIN);
        self.level *= surprise.powf(LEVEL_GAIN);
        knot.cost *= surprise.powf((1.0 - LEVEL_GAIN) * gain);
    }

    pub(super) fn knows(&self, pass: Pass, rows: usize) -> bool {
        self.knots[pass as usize].get(&rows).is_some_and(|knot| knot.samples >= TRUSTED_SAMPLES)
    }

    /// 0 for no rows, and for a pass that has yet to be measured at all.
    pub(super) fn seconds(&self, pass: Pass, rows: usize) -> f64 {
        let knots = &self.knots[pass as usize];
        let below = knots.range(..=rows).rev().find_map(trusted);
        let above = knots.range(rows + 1..).find_map(trusted);
        self.level * estimate(rows as f64, below, above)
    }

    /// The target's pass over `rows` rows, and over each number up to `extra` more.
    pub(super) fn verify_curve(&self, rows: usize, extra: usize) -> Vec<f64> {
        // One walk along the knots, since the device waits for this.
        let mut ahead = self.knots[Pass::Verify as usize].iter().filter_map(trusted).peekable();
        let mut below = None;
        let seconds = |rows: usize| {
            while let Some(knot) = ahead.next_if(|&(at, _)| at <= rows as f64) {
                below = Some(knot);
            }
            self.level * estimate(rows as f64, below, ahead.peek().copied())
        };
        let mut curve: Vec<f64> = (rows..=rows + extra).map(seconds).collect();
        // Fewer rows never cost more, whatever an unlucky sample said.
        for index in (0..extra).rev() {
            curve[index] = curve[index].min(curve[index + 1]);
        }
        curve
    }
}

/// A knot's rows and cost.
fn trusted((&rows, knot): (&usize, &Knot)) -> Option<(f64, f64)> {
    (knot.samples >= TRUSTED_SAMPLES).then_some((rows as f64, knot.cost))
}

/// The cost of `rows`, from the nearest trusted knots on either side.
fn estimate(rows: f64, below: Option<(f64, f64)>, above: Option<(f64, f64)>) -> f64 {
    match (below, above) {
        (None, None) => 0.0,
        (None, Some((more, cost))) => cost * rows / more,
        (Some((fewer, cost)), None) => cost * (1.0 + LEAST_GROWTH * (rows / fewer).log2()),
        (Some((fewer, low)), Some((more, high))) => {
            let is_near = (rows - fewer).min(more - rows) < rows / 16.0;
            let share = (rows - fewer) / (more - fewer) * if is_near { 1.0 } else { 0.5 };
            low + share * (high - low)
        }
    }
}
