//! Runs one pass of a model over some segments: picks the plan, submits the job, reads back.

mod experts;
mod input;
mod segment;

use std::collections::VecDeque;
use std::time::Duration;

pub(super) use experts::Watch;
use input::Input;
use laguna_compiler::plan::{Family, Nomination, Output, Plan, StepShape, View};
use laguna_compiler::step::{Encoder, NOT_FINITE};
use laguna_compiler::tensors::Role;
use laguna_device::{Deadline, Device, DeviceError, Job, PlanId, Reads, Ticket};
pub(super) use segment::{Drawn, Pass, Readback, Segment};

use super::Logprobs;
use super::cache::Cache;

pub(super) struct Runner {
    pub device: Box<dyn Device>,
    /// By size.
    plans: Vec<Runnable>,
    pub encoder: Encoder,
    pub experts: Watch,
    /// The target's plans of fewer rows are not used.
    pub fewest_rows: u32,
    /// A plan with no launches, once one has been needed.
    idle: Option<PlanId>,
    /// Jobs with no reads that the device may still be at work on, oldest first, each with its
    /// plan's patience.
    in_flight: VecDeque<(Ticket, Duration)>,
}

struct Runnable {
    plan: Plan,
    /// It is prepared when first needed, and so is its [`Plan::gathering`].
    id: Option<PlanId>,
    gathering_id: Option<PlanId>,
    /// How long a step may take.
    patience: Duration,
}

impl Runner {
    /// Without `patience`, each plan gets what the slowest card needs for it at the longest context.
    pub(super) fn new(
        device: Box<dyn Device>,
        mut plans: Vec<Plan>,
        encoder: Encoder,
        patience: Option<Duration>,
    ) -> Self {
        plans.sort_by_key(|plan| plan.shape.rows);
        let runnable = |plan: Plan| {
            let flops = plan.cost(&plan.launches_at(u32::MAX), u32::MAX).flops;
            let needed = device.cards().iter().map(|card| card.patience(flops)).max();
            let patience = patience.or(needed).expect("there is a card");
            Runnable { plan, id: None, gathering_id: None, patience }
        };
        let experts = Watch::new(&plans);
        let plans = plans.into_iter().map(runnable).collect();
        Self {
            device,
            plans,
            encoder,
            experts,
            fewest_rows: 1,
            idle: None,
            in_flight: VecDeque::new(),
        }
    }

    /// The shapes of a role's plans in one family, smallest first.
    pub(super) fn shapes(&self, role: Role, family: Family) -> impl Iterator<Item = StepShape> {
        self.plans()
            .map(|plan| plan.shape)
            .filter(move |shape| (shape.role, shape.family) == (role, family))
            .filter(|shape| shape.role == Role::Drafter || shape.rows >= self.fewest_rows)
    }

    /// The smallest plan that takes `rows` rows.
    pub(super) fn shape_for(&self, role: Role, family: Family, rows: usize) -> StepShape {
        let shape = self.shapes(role, family).find(|shape| shape.rows as usize >= rows);
        shape.expect("steps are scheduled within the largest plan")
    }

    /// What the target's plans keep for the host.
    pub(super) fn outputs(&self) -> Vec<Output> {
        let targets = self.plans().filter(|plan| plan.shape.role == Role::Target);
        targets.take(1).flat_map(|plan| &plan.outputs).map(|&(output, ..)| output).collect()
    }

    /// Prepares every plan and runs it on no rows, as some drivers compile only then.
    pub(super) async fn warm_up(&mut self, cache: &mut Cache) -> Result<(), DeviceError> {
        for shape in self.plans().map(|plan| plan.shape).collect::<Vec<_>>() {
            let gathered = self.can_gather(shape).then_some(Output::GatheredTokens);
            self.run(shape, &[], cache, gathered.as_slice()).await?;
        }
        self.leave_in_flight(0).await
    }

    pub(super) async fn sample(
        &mut self,
        shape: StepShape,
        segments: &[Segment<'_>],
        cache: &mut Cache,
        with_routes: bool,
    ) -> Result<Pass, DeviceError> {
        let input = Input::new(self.plan(shape), segments, cache.take_updates());
        // Each row takes its own way, so that no other row's settings can change its bits.
        let can_gather = self.can_gather(shape);
        let is_gathered = |output| can_gather && !Nomination::suffices_for(output);
        let gathers = input.step.outputs.iter().any(is_gathered);
        let is_scored = segments.iter().any(|segment| segment.ranked.is_some());
        let per_way = 1 + usize::from(is_scored);
        let mut wanted = [Output::Tokens, Output::Scores][..per_way].to_vec();
        if gathers {
            wanted.extend(&[Output::GatheredTokens, Output::GatheredScores][..per_way]);
        }
        let first_route = wanted.len();
        if with_routes {
            let outputs = self.plan(shape).outputs.iter().map(|&(output, ..)| output);
            wanted.extend(outputs.filter(|output| matches!(output, Output::Routing { .. })));
        }
        let mut read = self.submit(shape, &input, &wanted).await?;
        let routes = read.split_off(first_route);

        let drawn = |row: usize, ranked: Option<usize>| {
            let read = &read[if is_gathered(&input.step.outputs[row]) { per_way } else { 0 }..];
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
        let input = Input::new(self.plan(shape), segments, cache.take_updates());
        self.submit(shape, &input, wanted).await
    }

    async fn submit(
        &mut self,
        shape: StepShape,
        input: &Input,
        wanted: &[Output],
    ) -> Result<Vec<Readback>, DeviceError> {
        let (plan, patience) = self.prepared(shape).await?;
        let has_gathering = !self.plan(shape).gathering.is_empty();
        let gathering = if has_gathering && wanted.contains(&Output::GatheredTokens) {
            Some(self.prepared_gathering(shape).await?)
        } else {
            None
        };
        let locate = |&output: &Output| {
            let per_output = !matches!(output, Output::Hidden(_) | Output::Routing { .. });
            let rows = if per_output { input.step.outputs.len() } else { input.step.rows.len() };
            (self.plan(shape).output(output).expect("the plan keeps what is read"), rows)
        };
        let views: Vec<((usize, View), usize)> = wanted.iter().map(locate).collect();
        let reads = views
            .iter()
            .map(|&((card, view), rows)| (card, view.buffer, rows * view.stride as usize));
        let mut reads: Vec<_> = reads.filter(|&(.., words)| words > 0).collect();
        let watches = self.experts.is_on() && shape.role == Role::Target && !reads.is_empty();
        reads.extend(self.experts.reads().filter(|_| watches));
        let writes = input.writes(&mut self.encoder);
        let mut job = Job { writes: &writes, plan, context: input.step.context(), reads: &reads };
        if let Some(gathering) = gathering {
            self.in_flight.push_back((self.device.submit(Job { reads: &[], ..job })?, patience));
            job = Job { writes: &[], plan: gathering, ..job };
        }
        let ticket = self.device.submit(job)?;
        let mut read = if reads.is_empty() {
            // The next job will make as many as the device can work on.
            self.in_flight.push_back((ticket, patience));
            self.leave_in_flight(self.device.jobs_at_once() - 1).await?;
            Reads::new()
        } else {
            let earlier: Duration = self.in_flight.iter().map(|(_, patience)| patience).sum();
            let read = self.device.wait(ticket, &Deadline::after(earlier + patience)).await?;
            self.leave_in_flight(0).await?;
            read
        };
        if watches {
            self.experts.traffic = self.experts.take(&mut read) + self.experts.traffic;
        }
        let mut read = read.into_iter();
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
        self.leave_in_flight(0).await?;
        let (plan, patience) = self.prepared(shape).await?;
        let input = Input::new(self.plan(shape), segments, cache.take_updates());
        let writes = input.writes(&mut self.encoder);
        let job = Job { writes: &writes, plan, context: input.step.context(), reads: &[] };
        let times = self.device.time(job, &Deadline::after(patience)).await?;
        if self.experts.is_on() {
            self.pass_over_traffic().await?;
        }
        Ok(times)
    }

    /// What the cards have done since their ledgers were last read served no request.
    async fn pass_over_traffic(&mut self) -> Result<(), DeviceError> {
        let plan = match self.idle {
            Some(plan) => plan,
            None => *self.idle.insert(self.device.prepare(&Plan::of(Vec::new())).await?),
        };
        let reads: Vec<_> = self.experts.reads().collect();
        let mut read =
            self.device.complete(Job { writes: &[], plan, context: 1, reads: &reads }).await?;
        self.experts.take(&mut read);
        Ok(())
    }

    pub(super) fn plan(&self, shape: StepShape) -> &Plan {
        &self.plans[self.index(shape)].plan
    }

    pub(super) fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.plans.iter().map(|runnable| &runnable.plan)
    }

    /// Among [`Self::plans`].
    pub(super) fn index(&self, shape: StepShape) -> usize {
        self.plans().position(|plan| plan.shape == shape).expect("the shape is a plan's")
    }

    fn can_gather(&self, shape: StepShape) -> bool {
        self.plan(shape).output(Output::GatheredTokens).is_some()
    }

    /// The plan's id on the device, and its patience.
    async fn prepared(&mut self, shape: StepShape) -> Result<(PlanId, Duration), DeviceError> {
        let index = self.index(shape);
        if self.plans[index].id.is_none() {
            // Preparing may wait for the device, with a deadline that allows for no long job.
            self.leave_in_flight(0).await?;
            self.plans[index].id = Some(self.device.prepare(&self.plans[index].plan).await?);
        }
        let Runnable { id, patience, .. } = self.plans[index];
        Ok((id.expect("it has been prepared"), patience))
    }

    async fn prepared_gathering(&mut self, shape: StepShape) -> Result<PlanId, DeviceError> {
        let index = self.index(shape);
        if let Some(id) = self.plans[index].gathering_id {
            return Ok(id);
        }
        self.leave_in_flight(0).await?;
        let Runnable { plan, gathering_id, .. } = &mut self.plans[index];
        let id = self.device.prepare(&plan.with_launches(plan.gathering.clone())).await?;
        Ok(*gathering_id.insert(id))
    }

    pub(super) fn is_settled(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Waits for the oldest jobs until only so many are left.
    pub(super) async fn leave_in_flight(&mut self, jobs: usize) -> Result<(), DeviceError> {
        while self.in_flight.len() > jobs
            && let Some((ticket, patience)) = self.in_flight.pop_front()
        {
            self.device.wait(ticket, &Deadline::after(patience)).await?;
        }
        Ok(())
    }
}
