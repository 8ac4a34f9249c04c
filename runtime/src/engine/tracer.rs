//! Writes down what a step does, while somebody listens.

use std::ops::Range;
use std::time::Duration;

use laguna_compiler::config::Mlp;
use laguna_compiler::plan::{Family, StepShape};
use laguna_compiler::step::NOT_FINITE;
use laguna_device::experts::Traffic;
use web_time::Instant;

use super::cache::Cache;
use super::policy::{Draft, Evidence, Odds};
use super::runner::{Drawn, Readback, Runner, Segment, Watch};
use super::scheduler::Scheduler;
use super::sequence::Sequence;
use super::step::Part;
use super::{Engine, Finish, Limits, Request, RequestId, Settings, Update};
use crate::trace::{
    self, Arrival, Change, Choice, Ending, ExpertCache, Header, History, Obstacle, Residents,
    Routes, Stage, State,
};
use crate::{Blueprint, DeviceError};

/// A long run of a prompt tells the experts of so many of its last rows.
const MOST_ROUTED_ROWS: usize = 64;
/// Timing launches means running a pass again. The next time is this many times that long away.
const TIMING_PAUSE: u32 = 100;

pub(super) struct Tracer {
    pub is_on: bool,
    /// Without its plans.
    pub header: Header,
    /// Counts the times that a reader has joined.
    audience: u64,
    steps: u64,
    started: Instant,
    /// For each role and family, when the launches of such a pass are next timed.
    next_timing: [[Instant; 2]; 2],
    /// Seconds that timing has taken since they were last asked for.
    overhead: f32,
    /// Since the last step.
    closed: Vec<Change>,
    step: Option<trace::Step>,
}

/// What the trace knows of a sequence.
pub(super) struct Traced {
    reply_id: Option<String>,
    submitted: Instant,
    waited: Duration,
    /// The last audience that was told its history.
    history_told: Option<u64>,
    /// The last that was told its state, and that state.
    state_told: Option<(u64, State, Option<Obstacle>)>,
}

impl Traced {
    pub(super) fn new(request: &mut Request) -> Self {
        let (reply_id, waited) = (request.reply_id.take(), request.waited);
        Self { reply_id, submitted: Instant::now(), waited, history_told: None, state_told: None }
    }
}

impl Engine {
    /// What a trace starts with, but for the vocabulary.
    #[doc(hidden)]
    pub fn trace_header(&self) -> Header {
        Header {
            plans: self.runner.plans().map(Into::into).collect(),
            ..self.tracer.header.clone()
        }
    }

    #[doc(hidden)]
    pub fn device_name(&self) -> &str {
        &self.tracer.header.device
    }

    /// Each call that turns it on makes every sequence tell its history again.
    #[doc(hidden)]
    pub fn set_tracing(&mut self, is_on: bool) {
        self.tracer.is_on = is_on;
        self.runner.experts.wants_residents = is_on;
        self.tracer.audience += 1;
    }

    /// The last step, if it was traced and has not been taken.
    #[doc(hidden)]
    pub fn take_trace(&mut self) -> Option<trace::Step> {
        self.tracer.step.take()
    }
}

impl Tracer {
    pub(super) fn new(
        blueprint: &Blueprint,
        device: String,
        settings: &Settings,
        limits: Limits,
    ) -> Self {
        let mut header = Header { device, ..Header::default() };
        for (index, layer) in (0..).zip(&blueprint.config.layers) {
            header.target.layers += 1;
            if let Mlp::Sparse(experts) = layer.mlp {
                header.target.sparse_layers.push(index);
                (header.target.experts, header.target.experts_per_token) =
                    (experts.count, experts.top_k);
            }
        }
        header.drafter = (blueprint.drafter.as_ref())
            .map(|_| trace::Drafter { name: String::new(), max_drafts: limits.draft_width as u32 });
        let adaptive = settings.num_speculative_tokens.is_none();
        let drafts = if adaptive { "adaptive".into() } else { limits.draft_width.into() };
        let named = [
            ("precision", format!("{:?}", settings.precision).to_lowercase().into()),
            ("quantize", settings.quantize.map(|to| format!("{to:?}").to_lowercase()).into()),
            ("max_model_len", limits.max_model_len.into()),
            ("cache_tokens", limits.cache_tokens.into()),
            ("max_num_seqs", settings.max_num_seqs.into()),
            ("max_num_batched_tokens", settings.max_num_batched_tokens.into()),
            ("num_speculative_tokens", drafts),
            ("prefix_caching", settings.prefix_caching.into()),
        ];
        header.settings = named.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let started = Instant::now();
        Self {
            is_on: false,
            header,
            audience: 0,
            steps: 0,
            started,
            next_timing: [[started; 2]; 2],
            overhead: 0.0,
            closed: Vec::new(),
            step: None,
        }
    }

    pub(super) fn begin(&mut self, at: Instant, family: Family, scheduler: &mut Scheduler) {
        let closed = std::mem::take(&mut self.closed);
        self.step = self.is_on.then(|| trace::Step {
            index: self.steps,
            time: (at - self.started).as_secs_f64(),
            stage: if family == Family::Prefill { Stage::Prefill } else { Stage::Decode },
            changes: closed.into_iter().chain(self.changes(scheduler)).collect(),
            ..Default::default()
        });
        self.steps += 1;
    }

    fn changes(&self, scheduler: &mut Scheduler) -> impl Iterator<Item = Change> {
        scheduler.states().filter_map(|(sequence, state, awaits)| {
            let (traced, now) = (&mut sequence.traced, (self.audience, state, awaits));
            let told = traced.state_told.replace(now);
            let is_new = told.is_none_or(|(audience, ..)| audience != self.audience);
            (told != Some(now)).then(|| Change {
                request: sequence.id.0,
                state,
                awaits,
                cached: sequence.cached_tokens.map(|tokens| tokens as u32),
                restored: trace::Restored::of(sequence.restored),
                arrival: is_new.then(|| Arrival {
                    time: (traced.submitted - self.started)
                        .saturating_sub(traced.waited)
                        .as_secs_f64(),
                    id: traced.reply_id.clone(),
                    prompt_length: sequence.prompt_len as u32,
                }),
            })
        })
    }

    pub(super) fn note_closed(&mut self, id: RequestId) {
        let change = Change { request: id.0, state: State::Closed, ..Change::default() };
        self.closed.extend(self.is_on.then_some(change));
    }

    /// Call it straight after the pass, which it may run again: that writes the same to the cache.
    pub(super) async fn note_pass(
        &mut self,
        runner: &mut Runner,
        shape: StepShape,
        segments: &[Segment<'_>],
        cache: &mut Cache,
    ) -> Result<(), DeviceError> {
        let Some(step) = &mut self.step else { return Ok(()) };
        let mut pass = trace::Pass { plan: runner.index(shape), launch_seconds: Vec::new() };
        let due = &mut self.next_timing[shape.role as usize][shape.family as usize];
        let started = Instant::now();
        if started >= *due {
            let times = runner.time(shape, segments, cache).await?;
            pass.launch_seconds = times.iter().map(Duration::as_secs_f32).collect();
            let taken = started.elapsed();
            (*due, self.overhead) = (started + TIMING_PAUSE * taken, taken.as_secs_f32());
            step.overhead += self.overhead;
        }
        step.passes.push(pass);
        Ok(())
    }

    /// Call it before the target's pass.
    pub(super) fn note_residents(&mut self, watch: &Watch) {
        let Some(step) = self.step.as_mut().filter(|_| watch.is_on()) else { return };
        let all = vec![true; self.header.target.experts as usize];
        let layers =
            self.header.target.sparse_layers.iter().filter(|_| !watch.residents.is_empty());
        let resident =
            layers.map(|layer| Residents::of(watch.residents.get(layer).unwrap_or(&all)));
        step.experts = Some(ExpertCache { resident: resident.collect(), ..ExpertCache::default() });
    }

    pub(super) fn note_traffic(&mut self, Traffic { hits, misses, copied_bytes }: Traffic) {
        if let Some(cache) = self.step.as_mut().and_then(|step| step.experts.as_mut()) {
            (cache.hits, cache.misses, cache.copied_bytes) = (hits, misses, copied_bytes);
        }
    }

    pub(super) fn take_overhead(&mut self) -> f32 {
        std::mem::take(&mut self.overhead)
    }

    /// Call it before the sequence takes what was `drawn`. `rows` are its rows in the step.
    pub(super) fn note_sequence(
        &mut self,
        sequence: &mut Sequence,
        part: &Part,
        odds: &Odds,
        drawn: &[Drawn],
        routes: &[Readback],
        rows: Range<usize>,
    ) {
        let Some(step) = &mut self.step else { return };
        let is_news = sequence.traced.history_told.replace(self.audience) != Some(self.audience);
        let history = is_news.then(|| History {
            tokens: sequence.tokens.clone(),
            prompt_length: sequence.prompt_len as u32,
        });
        let draft = |(index, &Draft { token, evidence }): (usize, &Draft)| match evidence {
            Evidence::Confidence(probability) => trace::Draft { token, probability, matched: None },
            Evidence::Match(length) => {
                let probability = odds.chance(index, evidence) as f32;
                trace::Draft { token, probability, matched: Some(length as u32) }
            }
        };
        let choice = |(index, drawn): (usize, &Drawn)| {
            let likeliest = part.proposed.get(index).and_then(|draft| draft.logprobs.as_ref());
            let place = likeliest.and_then(|likeliest| {
                likeliest.top.iter().position(|&(token, _)| token == drawn.token)
            });
            let rank = place.map(|place| place as u32 + 1);
            Choice { token: drawn.token, probability: drawn.probability(), rank }
        };
        let choices = drawn[sequence.unscored(part.share.tokens).len()..].iter();
        let top_k = self.header.target.experts_per_token as usize;
        let route = |layer: &Readback| {
            let mut routes = Routes::default();
            for row in rows.start.max(rows.end.saturating_sub(MOST_ROUTED_ROWS))..rows.end {
                let slots = layer.row(row);
                let (experts, weights) = slots.split_at(slots.len() / 2);
                routes.experts.extend(experts[..top_k].iter().map(|&expert| expert as u16));
                routes.weights.extend(weights[..top_k].iter().map(|&bits| f32::from_bits(bits)));
            }
            routes
        };
        step.sequences.push(trace::Sequence {
            request: sequence.id.0,
            position: sequence.cached as u32,
            rows: rows.len() as u32,
            history,
            decision: part.decision.clone(),
            drafts: part.offered.iter().enumerate().map(draft).collect(),
            choices: choices
                .take_while(|drawn| drawn.token != NOT_FINITE)
                .enumerate()
                .map(choice)
                .collect(),
            routes: routes.iter().map(route).collect(),
            ..Default::default()
        });
    }

    /// For the sequence that was noted last.
    pub(super) fn note_update(&mut self, update: &Update) {
        let Some(sequence) = self.step.as_mut().and_then(|step| step.sequences.last_mut()) else {
            return;
        };
        (sequence.accepted, sequence.emitted) =
            (update.accepted as u32, update.tokens.len() as u32);
        sequence.finish = update.finish.map(|finish| match finish {
            Finish::Stop => Ending::Stop,
            Finish::Length => Ending::Length,
            Finish::NotFinite => Ending::NotFinite,
            Finish::ConstraintFailed => Ending::Other,
        });
    }

    pub(super) fn end(&mut self, seconds: trace::Phases) {
        self.step.iter_mut().for_each(|step| step.seconds = seconds);
    }
}
