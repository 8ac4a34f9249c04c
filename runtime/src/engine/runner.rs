//! Runs one pass of a model over some segments: picks the plan, lays out the step, reads back.

use std::time::Duration;

use laguna_compiler::plan::{BufferId, Family, Output, Plan, StepShape, View};
use laguna_compiler::step::{self, DRAWN, Encoder, NOT_FINITE, Row, Step};
use laguna_compiler::tensors::Role;

use super::cache::{Cache, Pages, TableUpdate};
use super::shaping::Shaping;
use super::{Logprobs, PerRow, Sampling};
use laguna_device::{Device, DeviceError, Job, PlanId};

/// Below this a temperature is greedy: dividing by it would overflow.
const LOWEST_TEMPERATURE: f32 = 1e-5;

/// Consecutive rows of one sequence.
pub(super) struct Segment<'a> {
    pub pages: &'a Pages,
    /// The position of the first token.
    pub position: usize,
    pub tokens: PerRow<u32>,
    /// How many of the last rows get logits and a sample.
    pub outputs: usize,
    pub sampling: Sampling,
    /// Tokens that the first outputs score, in place of what they draw.
    pub given: &'a [u32],
    /// For the outputs after those.
    pub shaping: Option<&'a Shaping>,
    /// Asks for log-probabilities, each with so many of the likeliest tokens.
    pub ranked: Option<usize>,
}

impl<'a> Segment<'a> {
    pub(super) fn new(
        pages: &'a Pages,
        position: usize,
        tokens: PerRow<u32>,
        outputs: usize,
        sampling: Sampling,
    ) -> Self {
        Self { pages, position, tokens, outputs, sampling, given: &[], shaping: None, ranked: None }
    }
}

/// What a pass gave.
pub(super) struct Pass {
    /// For each segment, its outputs.
    pub drawn: Vec<Vec<Drawn>>,
    /// For each sparse layer, if asked for.
    pub routes: Vec<Readback>,
}

pub(super) struct Drawn {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

impl Drawn {
    /// 0 if the row was not scored.
    pub(super) fn probability(&self) -> f32 {
        self.logprobs.as_ref().map_or(0.0, |logprobs| logprobs.logprob.exp())
    }
}

pub(super) struct Runner {
    pub device: Box<dyn Device>,
    /// By size. Each is prepared when first needed.
    plans: Vec<(Plan, Option<PlanId>)>,
    encoder: Encoder,
}

/// The rows of an output that a pass has read back.
pub(super) struct Readback {
    view: View,
    rows: usize,
    words: Vec<u32>,
}

impl Readback {
    pub(super) fn rows(&self) -> impl Iterator<Item = &[u32]> {
        (0..self.rows).map(|row| self.row(row))
    }

    pub(super) fn row(&self, row: usize) -> &[u32] {
        &self.words[self.view.row(row)]
    }
}

impl Runner {
    pub(super) fn new(device: Box<dyn Device>, mut plans: Vec<Plan>, encoder: Encoder) -> Self {
        plans.sort_by_key(|plan| plan.shape.rows);
        Self { device, plans: plans.into_iter().map(|plan| (plan, None)).collect(), encoder }
    }

    /// The shapes of a role's plans in one family, smallest first.
    pub(super) fn shapes(&self, role: Role, family: Family) -> impl Iterator<Item = StepShape> {
        self.plans
            .iter()
            .map(|(plan, _)| plan.shape)
            .filter(move |shape| (shape.role, shape.family) == (role, family))
    }

    /// The smallest plan that takes `rows` rows.
    pub(super) fn shape_for(&self, role: Role, family: Family, rows: usize) -> StepShape {
        let shape = self.shapes(role, family).find(|shape| shape.rows as usize >= rows);
        shape.expect("steps are scheduled within the largest plan")
    }

    /// What the target's plans keep for the host.
    pub(super) fn outputs(&self) -> Vec<Output> {
        let targets = self.plans.iter().filter(|(plan, _)| plan.shape.role == Role::Target);
        targets.take(1).flat_map(|(plan, _)| &plan.outputs).map(|&(output, ..)| output).collect()
    }

    /// Prepares every plan and runs it on no rows, as some drivers compile only then.
    pub(super) async fn warm_up(&mut self, cache: &mut Cache) -> Result<(), DeviceError> {
        for shape in self.plans.iter().map(|(plan, _)| plan.shape).collect::<Vec<_>>() {
            self.run(shape, &[], cache, &[]).await?;
        }
        Ok(())
    }

    pub(super) async fn sample(
        &mut self,
        shape: StepShape,
        segments: &[Segment<'_>],
        cache: &mut Cache,
        with_routes: bool,
    ) -> Result<Pass, DeviceError> {
        let mut wanted = vec![Output::Tokens];
        let is_scored = segments.iter().any(|segment| segment.ranked.is_some());
        wanted.extend(is_scored.then_some(Output::Scores));
        let first_route = wanted.len();
        if with_routes {
            let outputs = self.plan(shape).outputs.iter().map(|&(output, ..)| output);
            wanted.extend(outputs.filter(|output| matches!(output, Output::Routing { .. })));
        }
        let mut read = self.run(shape, segments, cache, &wanted).await?;
        let routes = read.split_off(first_route);

        let drawn = |row: usize, ranked: Option<usize>| {
            let token = read[0].row(row)[0];
            let logprobs = ranked.filter(|_| token != NOT_FINITE).map(|ranked| {
                let scores = read[1].row(row);
                let pairs = scores[1..].as_chunks().0.iter().take(ranked);
                let top = pairs.map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect();
                Logprobs { logprob: f32::from_bits(scores[0]), top }
            });
            Drawn { token, logprobs }
        };
        let mut rows = 0..;
        let of_segment = |segment: &Segment| {
            rows.by_ref().take(segment.outputs).map(|row| drawn(row, segment.ranked)).collect()
        };
        Ok(Pass { drawn: segments.iter().map(of_segment).collect(), routes })
    }

    /// Gives the rows of each of `wanted`. If there are none, the device may still be at work.
    pub(super) async fn run(
        &mut self,
        shape: StepShape,
        segments: &[Segment<'_>],
        cache: &mut Cache,
        wanted: &[Output],
    ) -> Result<Vec<Readback>, DeviceError> {
        let input = self.input(shape, segments, cache).await?;
        let locate = |&output: &Output| {
            let per_output = matches!(output, Output::Tokens | Output::Scores | Output::Logits);
            let rows = if per_output { input.step.outputs.len() } else { input.step.rows.len() };
            (self.plan(shape).output(output).expect("the plan keeps what is read"), rows)
        };
        let views: Vec<((usize, View), usize)> = wanted.iter().map(locate).collect();
        let reads = views
            .iter()
            .map(|&((card, view), rows)| (card, view.buffer, rows * view.stride as usize));
        let reads: Vec<_> = reads.filter(|&(.., words)| words > 0).collect();
        let job = Job {
            writes: &input.writes(&mut self.encoder),
            plan: input.plan,
            context: input.step.context(),
            reads: &reads,
        };
        let mut read = self.device.run(job).await?.into_iter();
        let readback = |((_, view), rows)| {
            let words = if rows > 0 { read.next() } else { None };
            Readback { view, rows, words: words.unwrap_or_default() }
        };
        Ok(views.into_iter().map(readback).collect())
    }

    /// Runs a step, and gives the time of each launch of its plan.
    pub(super) async fn time(
        &mut self,
        shape: StepShape,
        segments: &[Segment<'_>],
        cache: &mut Cache,
    ) -> Result<Vec<Duration>, DeviceError> {
        let input = self.input(shape, segments, cache).await?;
        self.device
            .time(Job {
                writes: &input.writes(&mut self.encoder),
                plan: input.plan,
                context: input.step.context(),
                reads: &[],
            })
            .await
    }

    pub(super) fn plan(&self, shape: StepShape) -> &Plan {
        &self.plans[self.index(shape)].0
    }

    pub(super) fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.plans.iter().map(|(plan, _)| plan)
    }

    /// Among [`Self::plans`].
    pub(super) fn index(&self, shape: StepShape) -> usize {
        self.plans.iter().position(|(plan, _)| plan.shape == shape).expect("the shape is a plan's")
    }

    async fn input(
        &mut self,
        shape: StepShape,
        segments: &[Segment<'_>],
        cache: &mut Cache,
    ) -> Result<Input, DeviceError> {
        let index = self.index(shape);
        let (plan, prepared) = &mut self.plans[index];
        let id = match *prepared {
            Some(id) => id,
            None => *prepared.insert(self.device.prepare(plan).await?),
        };
        Ok(Input { plan: id, step: lay_out(plan, segments), tables: cache.take_updates() })
    }
}

/// All that a device is given for one step.
struct Input {
    plan: PlanId,
    step: Step,
    tables: Vec<TableUpdate>,
}

impl Input {
    fn writes<'a>(&'a self, encoder: &'a mut Encoder) -> Vec<(BufferId, usize, &'a [u32])> {
        let tables = self
            .tables
            .iter()
            .map(|update| (BufferId::PageTable(update.pool), update.at, &update.pages[..]));
        let step = encoder.encode(&self.step).map(|(at, words)| (BufferId::Step, at, words));
        tables.chain(step).collect()
    }
}

fn lay_out(plan: &Plan, segments: &[Segment]) -> Step {
    // A target's row predicts the next position; a drafter's row predicts its own.
    let ahead = u32::from(plan.shape.role == Role::Target);
    let mut step = Step::default();
    step.rows.reserve(plan.shape.rows as usize);
    step.tiles.reserve(plan.shape.segments as usize);
    step.outputs.reserve(plan.shape.outputs as usize);
    for segment in segments {
        let Segment { pages, position, tokens, .. } = segment;
        let row = |(position, &token)| Row { token, position, pages: pages.at(position) };
        step.push_segment(
            (*position as u32..).zip(tokens).map(row),
            pages.table_at,
            plan.attention_rows,
        );
        push_outputs(&mut step, segment, ahead);
    }
    let StepShape { rows, outputs, segments: most_segments, .. } = plan.shape;
    let counts =
        [(step.rows.len(), rows), (step.outputs.len(), outputs), (segments.len(), most_segments)];
    assert!(
        counts.iter().all(|&(count, most)| count <= most as usize),
        "the step exceeds its plan"
    );
    step
}

/// For the segment that was pushed last, whose rows draw the token `ahead` positions on.
fn push_outputs(step: &mut Step, segment: &Segment, ahead: u32) {
    let Segment { sampling, given, shaping, .. } = segment;
    let edits = step.push_edits(shaping.map_or(&[], |shaping| &shaping.edits));
    for (index, row) in (step.rows.len() - segment.outputs..step.rows.len()).enumerate() {
        let mut output = step::Output {
            row: row as u32,
            scores: segment.ranked.map_or(0, |ranked| ranked as u32 + 1),
            scored: given.get(index).copied().unwrap_or(DRAWN),
            ..step::Output::default()
        };
        if let Some(index) = index.checked_sub(given.len()) {
            if sampling.temperature >= LOWEST_TEMPERATURE {
                output.temperature = sampling.temperature;
            }
            (output.top_k, output.top_p, output.min_p) =
                (sampling.top_k, sampling.top_p, sampling.min_p);
            output.noise_key = noise_key(sampling.seed, step.rows[row].position + ahead);
            if let Some(Shaping { repetition, rows, .. }) = shaping {
                (output.edits, output.repetition) = (edits, [*repetition, repetition.recip()]);
                if let Some(own) = rows.get(index) {
                    output.mask_at = own.mask.as_ref().map_or(0, |mask| step.push_mask(mask));
                    output.own_edits = step.push_edits(&own.edits);
                }
            }
        }
        step.outputs.push(output);
    }
}

/// SplitMix64's `position`th output, from a state that is itself mixed so that neighbouring seeds
/// share nothing. Written out because a seed must give the same tokens in every release.
fn noise_key(seed: u64, position: u32) -> [u32; 2] {
    fn mix(x: u64) -> u64 {
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }
    let key =
        mix(mix(seed).wrapping_add((u64::from(position) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    [key as u32, (key >> 32) as u32]
}
