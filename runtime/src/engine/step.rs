//! One step of the engine: schedule, draft, verify, accept.

use laguna_compiler::plan::Family;
use laguna_compiler::tensors::Role;
use web_time::Instant;

use super::policy::Draft;
use super::runner::{Drawn, Pass, Segment};
use super::scheduler::{Running, Scheduler, Share};
use super::shaping::Shaping;
use super::{Engine, Finish, PerRow, Update};
use crate::DeviceError;
use crate::trace;

/// A sequence's part in the step, as it takes form.
pub(super) struct Part {
    pub share: Share,
    /// Whether its rows reach the end of its tokens, so that it draws.
    pub draws: bool,
    pub shaping: Shaping,
    /// Whether the policy chooses how many drafts it verifies.
    pub is_free: bool,
    /// The most drafts that the drafter may make for it.
    pub drafter_room: usize,
    /// What the drafter drew, and the same as the policy sees it.
    pub proposed: Vec<Drawn>,
    pub block: PerRow<Draft>,
    pub looked_up: PerRow<Draft>,
    /// What comes of both, and the first of those tokens, which the target verifies.
    pub offered: PerRow<Draft>,
    pub drafts: PerRow<u32>,
    /// Only for the trace.
    pub decision: Option<trace::Decision>,
}

struct Stopwatch(Instant);

impl Stopwatch {
    /// Seconds since the last lap.
    fn lap(&mut self) -> f32 {
        let last = std::mem::replace(&mut self.0, Instant::now());
        (self.0 - last).as_secs_f32()
    }
}

impl Engine {
    /// Runs one step, and tells what it did for each request that gained a token or ended. While
    /// all requests wait for copies between the cache's tiers, it does nothing for a moment.
    pub async fn step(&mut self) -> Result<Vec<Update>, DeviceError> {
        let updates = self.run_step().await;
        match updates {
            Ok(_) => self.start_copies_if_settled(),
            Err(_) => self.scheduler.cache.abandon_copies(),
        }
        updates
    }

    async fn run_step(&mut self) -> Result<Vec<Update>, DeviceError> {
        // The device may still be at work on a prefill step, which this one's time would include.
        let follows_prefill = self.scheduler.last_family == Family::Prefill;
        let (began, family, shares) = self.schedule().await?;
        let mut watch = Stopwatch(began);
        let mut parts = match self.parts(shares) {
            Ok(parts) if parts.is_empty() => return Ok(Vec::new()),
            Ok(parts) => parts,
            Err(failure) => {
                self.cancel(failure.id);
                return Ok(vec![*failure]);
            }
        };
        self.tracer.begin(watch.0, family, &mut self.scheduler);
        let situation = self.situation(&parts);
        let mut intent = (!situation.rooms.is_empty()).then(|| self.policy.intend(&situation));
        let mut seconds = trace::Phases { schedule: watch.lap(), ..Default::default() };

        let depth = intent.as_ref().map_or(0, |intent| intent.depth);
        let drafter_rows = self.draft(&mut parts, depth).await?;
        seconds.draft = watch.lap() - self.tracer.take_overhead();
        self.choose_draft_counts(&mut parts, &situation, intent.as_mut());
        seconds.schedule += watch.lap();
        let before = self.runner.experts.traffic;
        self.tracer.note_residents(&self.runner.experts);
        let (target_rows, pass) = self.verify(family, &parts).await?;
        let traffic = self.runner.experts.traffic - before;
        self.tracer.note_traffic(traffic);
        seconds.verify = watch.lap() - self.tracer.take_overhead();
        let updates = self.accept(parts, pass);
        seconds.accept = watch.lap();

        if intent.is_some() && !follows_prefill {
            let rest = (seconds.total() - seconds.draft).into();
            let rest = self.policy.misses.record(target_rows, traffic.misses, rest);
            self.policy.record(
                &situation,
                (drafter_rows, seconds.draft.into()),
                (target_rows, rest),
            );
        }
        if family == Family::Prefill {
            self.last_prefill = began.elapsed();
        }
        self.tracer.end(seconds);
        Ok(updates)
    }

    /// The error is the last update of a request whose constraint has failed.
    fn parts(&mut self, shares: Vec<Share>) -> Result<Vec<Part>, Box<Update>> {
        let mut parts = Vec::with_capacity(shares.len());
        for share in shares {
            let sequence = &mut self.scheduler.running[share.index].sequence;
            let draws = share.tokens == sequence.pending().len();
            let shaping = if draws { sequence.shaper.next() } else { Ok(Shaping::default()) };
            let looked_up = sequence.look_up(share.drafts);
            let needs_drafter = !self.policy.relies_on(&looked_up);
            parts.push(Part {
                share,
                draws,
                shaping: shaping.map_err(|error| Box::new(sequence.update().failed(error)))?,
                is_free: sequence.is_generating() && sequence.fixed_drafts.is_none(),
                drafter_room: if needs_drafter {
                    share.drafts.min(self.limits.draft_width)
                } else {
                    0
                },
                proposed: Vec::new(),
                block: PerRow::new(),
                looked_up,
                offered: PerRow::new(),
                drafts: PerRow::new(),
                decision: None,
            });
        }
        Ok(parts)
    }

    /// The target's pass, and its rows.
    async fn verify(
        &mut self,
        family: Family,
        parts: &[Part],
    ) -> Result<(usize, Pass), DeviceError> {
        let Scheduler { running, cache, .. } = &mut self.scheduler;
        let segments: Vec<Segment> = (parts.iter())
            .map(|Part { share, draws, drafts, shaping, .. }| {
                let Running { sequence, pages, .. } = &running[share.index];
                let mut tokens = PerRow::from_slice(&sequence.pending()[..share.tokens]);
                tokens.extend_from_slice(drafts);
                let given = sequence.unscored(share.tokens);
                let outputs = given.len() + if *draws { 1 + drafts.len() } else { 0 };
                Segment {
                    given,
                    shaping: Some(shaping),
                    ranked: sequence.ranked().or(self.tracer.is_on.then_some(0)),
                    ..Segment::new(pages, sequence.cached, tokens, outputs, sequence.sampling)
                }
            })
            .collect();
        let rows = segments.iter().map(|segment| segment.tokens.len()).sum();
        let shape = self.runner.shape_for(Role::Target, family, rows);
        let pass = self.runner.sample(shape, &segments, cache, self.tracer.is_on).await?;
        self.tracer.note_pass(&mut self.runner, shape, &segments, cache).await?;
        Ok((rows, pass))
    }

    fn accept(&mut self, parts: Vec<Part>, Pass { drawn, routes }: Pass) -> Vec<Update> {
        let Scheduler { running, cache, .. } = &mut self.scheduler;
        let (mut updates, mut first_row) = (Vec::with_capacity(parts.len()), 0);
        let mut to_repeat = Vec::new();
        for (part, drawn) in parts.into_iter().zip(drawn) {
            let Running { sequence, pages, .. } = &mut running[part.share.index];
            let rows = first_row..first_row + part.share.tokens + part.drafts.len();
            first_row = rows.end;
            self.tracer.note_sequence(sequence, &part, &self.policy.odds, &drawn, &routes, rows);

            if sequence.blames_the_cache(pages.reused(), &drawn) {
                tracing::warn!("a cached prefix led to a NaN, so its prompt is computed again");
                cache.discredit(pages, &sequence.prefix);
                to_repeat.push(part.share.index);
                continue;
            }
            let update = sequence.advance(part.share.tokens, &part.drafts, drawn);
            cache.publish(pages, &sequence.tokens[..sequence.cached], &mut sequence.prefix);
            cache.slide(pages, sequence.cached);
            let Some(update) = update else { continue };
            if update.finish == Some(Finish::NotFinite) {
                cache.discredit(pages, &sequence.prefix);
            }
            self.policy.odds.settle(&mut sequence.bets, &part.block, &update.tokens);
            self.policy.odds.settle_look_up(&part.looked_up, &update.tokens);
            self.tracer.note_update(&update);
            updates.push(update);
        }
        to_repeat.sort_unstable();
        to_repeat.into_iter().rev().for_each(|index| self.scheduler.requeue(index));
        for update in updates.iter().filter(|update| update.finish.is_some()) {
            self.scheduler.remove(update.id);
        }
        updates
    }
}
