//! Timing steps, for `bench`, and setting their size, for `digests`.
#![allow(missing_docs, reason = "internal to laguna-rt")]

use std::time::{Duration, Instant};

use laguna_compiler::plan::{Cost, Family, Launch, StepShape};
use laguna_compiler::tensors::Role;

use super::cache::Pages;
use super::runner::Segment;
use super::{Engine, Sampling};
use crate::DeviceError;

/// A step of several rows is made of verifies of this many, each of another sequence.
const ROWS_PER_SEQUENCE: usize = 8;
/// A step is repeated for about this long, but not more often than this.
const PATIENCE: Duration = Duration::from_millis(500);
const MOST_REPEATS: usize = 51;

pub struct StepTiming {
    /// The median, by the host's clock, from laying the step out to having its tokens.
    pub time: Duration,
    /// Each launch that ran, with its cost by the plan and its own time in one more run.
    pub launches: Vec<(Launch, Cost, Duration)>,
}

/// The two passes of a step that speculates for one sequence.
pub struct DraftTiming {
    pub drafter: Duration,
    pub target: Duration,
}

impl Engine {
    /// Times a decode step of `rows` rows that end at position `context`, on whatever the cache
    /// holds. `None` if the plans or the cache have no room for it. The engine must be idle.
    #[doc(hidden)]
    pub async fn time_step(
        &mut self,
        rows: usize,
        context: usize,
    ) -> Result<Option<StepTiming>, DeviceError> {
        let lengths: Vec<usize> = (0..rows)
            .step_by(ROWS_PER_SEQUENCE)
            .map(|done| ROWS_PER_SEQUENCE.min(rows - done))
            .collect();
        self.time_pass(Role::Target, Family::Decode, &lengths, context).await
    }

    /// The same for the largest prefill step that ends there, whose rows it also gives.
    #[doc(hidden)]
    pub async fn time_prefill(
        &mut self,
        context: usize,
    ) -> Result<Option<(usize, StepTiming)>, DeviceError> {
        let rows = self.scheduler.chunk.min(context);
        let timing = self.time_pass(Role::Target, Family::Prefill, &[rows], context).await?;
        Ok(timing.map(|timing| (rows, timing)))
    }

    /// From now on, a prompt goes in steps of so many rows, which a decode plan must have room for.
    #[doc(hidden)]
    pub fn set_chunk(&mut self, rows: usize) {
        self.scheduler.set_chunk(rows);
    }

    /// The same for a step that drafts and verifies `drafts` tokens.
    #[doc(hidden)]
    pub async fn time_drafting(
        &mut self,
        drafts: usize,
        context: usize,
    ) -> Result<Option<DraftTiming>, DeviceError> {
        let drafter = self.time_pass(Role::Drafter, Family::Decode, &[1 + drafts], context).await?;
        let target = self.time_pass(Role::Target, Family::Decode, &[1 + drafts], context).await?;
        Ok(drafter.zip(target).map(|(a, b)| DraftTiming { drafter: a.time, target: b.time }))
    }

    /// Of sequences that each have so many rows.
    async fn time_pass(
        &mut self,
        role: Role,
        family: Family,
        lengths: &[usize],
        context: usize,
    ) -> Result<Option<StepTiming>, DeviceError> {
        let rows: usize = lengths.iter().sum();
        let shape = self.runner.shapes(role, family).find(|shape| shape.rows as usize >= rows);
        let Some(shape) =
            shape.filter(|_| (lengths[0]..=self.limits.max_model_len).contains(&context))
        else {
            return Ok(None);
        };
        self.finish_copies().await?;
        let sequences: Vec<Pages> = lengths
            .iter()
            .map_while(|length| self.pages_up_to(context - length, context))
            .collect();
        let timing = if sequences.len() == lengths.len() {
            self.time_on(shape, &sequences, lengths, context).await.map(Some)
        } else {
            Ok(None)
        };
        sequences.into_iter().for_each(|pages| self.scheduler.cache.close(pages));
        timing
    }

    /// The pages of a sequence that has `cached` positions and is about to have `context`.
    pub(super) fn pages_up_to(&mut self, cached: usize, context: usize) -> Option<Pages> {
        let cache = &mut self.scheduler.cache;
        let mut pages = cache.open_empty()?;
        cache.slide(&mut pages, cached);
        if cache.grow_at_once(&mut pages, context) {
            return Some(pages);
        }
        cache.close(pages);
        None
    }

    async fn time_on(
        &mut self,
        shape: StepShape,
        sequences: &[Pages],
        lengths: &[usize],
        context: usize,
    ) -> Result<StepTiming, DeviceError> {
        let mut rng = fastrand::Rng::with_seed(0);
        let sampling = Sampling { temperature: 1.0, top_k: 20, ..Sampling::GREEDY };
        let segment = |(pages, &length)| {
            let tokens = (0..length).map(|_| rng.u32(..self.limits.vocab_size as u32)).collect();
            let outputs = match shape.family {
                // The first row of a drafter's block is no draft.
                Family::Decode => length - usize::from(shape.role == Role::Drafter),
                Family::Prefill => 1,
            };
            Segment::new(pages, context - length, tokens, outputs, sampling)
        };
        let segments: Vec<Segment> = sequences.iter().zip(lengths).map(segment).collect();
        let cache = &mut self.scheduler.cache;

        // The first run compiles, and sends the page tables.
        self.runner.sample(shape, &segments, cache, false).await?;
        let mut times: Vec<Duration> = Vec::new();
        while times.len() < MOST_REPEATS && times.iter().sum::<Duration>() < PATIENCE {
            let started = Instant::now();
            self.runner.sample(shape, &segments, cache, false).await?;
            times.push(started.elapsed());
        }
        times.sort();

        let own_times = self.runner.time(shape, &segments, cache).await?;
        let ran = self
            .runner
            .plan(shape)
            .launches
            .iter()
            .zip(own_times)
            .filter(|(launch, _)| launch.kernel.runs_at(context as u32));
        let launches = ran.map(|(launch, time)| {
            // A row sees only the keys up to its own, and spare rows do no work.
            let flops = launch.kernel.cost((context - lengths[0] / 2) as u32).flops;
            let flops = flops / u64::from(shape.rows) * lengths.iter().sum::<usize>() as u64;
            let cost = launch.kernel.cost_for(context as u32, lengths.len() as u32);
            (launch.clone(), Cost { flops, ..cost }, time)
        });
        Ok(StepTiming { time: times[times.len() / 2], launches: launches.collect() })
    }
}
