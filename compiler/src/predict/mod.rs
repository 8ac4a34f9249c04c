//! Predicted speeds, from plans and a few constants. Nothing here is a measurement: it is for
//! comparing layouts, and for sizing a rig before there is one.

mod assumptions;
mod cards;
mod experts;
mod tasks;
#[cfg(test)]
mod tests;
mod timeline;
mod turn;

use std::ops::Range;

pub use assumptions::{Assumptions, Constant, Link, OffloadAssumptions, Source};
pub use cards::{CARDS, CardModel};
pub use experts::{EXPERTS_SOURCE, EXPERTS_TOUCHED};
use tasks::{Pass, Step};
pub use turn::{Turn, TurnSeconds};

use crate::Options;
use crate::plan::{Family, Kernel, Plan};
use crate::tensors::Role;

/// What a prediction needs of a layout's plans.
#[derive(Clone, Debug)]
pub struct Workload {
    /// By size.
    steps: Vec<Step>,
    /// Prompt tokens in one step, and the steps that a card works on at once.
    chunk: u32,
    streams: usize,
    /// The numbers of drafts that a step may verify.
    drafts: Range<u32>,
}

/// For one request alone, at one length of context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub context: u32,
    /// For a prompt of the whole context, with nothing cached.
    pub first_token_seconds: f64,
    pub tokens_per_second: f64,
    /// With the number of drafts that is fastest.
    pub drafting: Option<Drafting>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drafting {
    pub drafts: u32,
    pub tokens_per_second: f64,
}

impl Workload {
    /// `plans` were compiled with `options`. They must have room for a prompt's steps of `chunk`
    /// rows, and in both roles for each number of `drafts`.
    pub fn new(plans: &[Plan], options: &Options, chunk: u32, drafts: Range<u32>) -> Self {
        let mut steps: Vec<_> =
            plans.iter().map(|plan| Step::of(plan, options.layout.tensor)).collect();
        steps.sort_by_key(|step| step.shape.rows);
        Self { steps, chunk, streams: if options.overlapped { 2 } else { 1 }, drafts }
    }

    pub fn has_drafts(&self) -> bool {
        !self.drafts.is_empty()
    }

    /// The smallest plan that takes so many rows.
    fn step(&self, role: Role, family: Family, rows: u32) -> Option<&Step> {
        let mut steps = self.steps.iter().filter(|step| step.shape.rows >= rows);
        steps.find(|step| (step.shape.role, step.shape.family) == (role, family))
    }
}

impl Assumptions {
    pub fn predict(&self, workload: &Workload, context: u32) -> Prediction {
        let drafting = workload.drafts.clone().map(|drafts| {
            let tokens: f64 = (0..=drafts).map(|row| self.acceptance.value.powi(row as i32)).sum();
            let seconds = |role| self.decode_seconds(workload, role, 1 + drafts, context);
            let tokens_per_second = tokens / (seconds(Role::Drafter) + seconds(Role::Target));
            Drafting { drafts, tokens_per_second }
        });
        Prediction {
            context,
            first_token_seconds: self.prefill_seconds(workload, 0..context),
            tokens_per_second: self.decode_seconds(workload, Role::Target, 1, context).recip(),
            drafting: drafting.max_by(|a, b| a.tokens_per_second.total_cmp(&b.tokens_per_second)),
        }
    }

    /// One pass over `rows` rows of a sequence, which end at position `context`.
    pub fn decode_seconds(&self, workload: &Workload, role: Role, rows: u32, context: u32) -> f64 {
        let step = workload.step(role, Family::Decode, rows).expect("there is a plan for it");
        let tasks = Pass { assumed: self, step, rows, context }.tasks();
        tasks.iter().map(|task| task.seconds).sum::<f64>() + self.host_seconds.value
    }

    /// The time to the first token, for a prompt that has these positions left to compute.
    pub fn prefill_seconds(&self, workload: &Workload, positions: Range<u32>) -> f64 {
        let chunk = workload.chunk;
        let step = [Family::Prefill, Family::Decode]
            .into_iter()
            .find_map(|family| workload.step(Role::Target, family, chunk))
            .expect("there is a plan for a chunk");
        let pass = |start: u32| {
            let rows = chunk.min(positions.end - start);
            Pass { assumed: self, step, rows, context: start + rows }
        };
        let passes: Vec<Pass> = positions.clone().step_by(chunk as usize).map(pass).collect();
        let Some((first, last)) = passes.first().zip(passes.last()) else { return 0.0 };
        // Only attention differs among the steps that are full.
        let (full, rest) = (first.tasks(), last.tasks());
        let seconds = |step: usize, task: usize| match full[task].kernel {
            Some(kernel @ Kernel::Attention(attention)) => {
                passes[step].attention(kernel, attention)
            }
            _ if step + 1 == passes.len() => rest[task].seconds,
            _ => full[task].seconds,
        };
        timeline::play(&full, passes.len(), workload.streams, seconds) + self.host_seconds.value
    }
}
