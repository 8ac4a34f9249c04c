//! One step of the engine: schedule, draft, verify, accept.

use laguna_compiler::plan::Family;
use laguna_compiler::step::{MOST_RANKED, NOT_FINITE};
use laguna_compiler::tensors::Role;
use web_time::Instant;

use super::policy::{Draft, Intent, Situation};
use super::runner::{Drawn, Pass, Segment};
use super::scheduler::{Running, Scheduler, Share};
use super::shaping::Shaping;
use super::{Engine, Finish, PerRow, Update};
use crate::DeviceError;
use crate::trace::{self, Reason};

/// A sequence's part in the step, as it takes form.
pub(super) struct Part {
    pub share: Share,
    /// Whether its rows reach the end of its tokens, so that it draws.
    pub draws: bool,
    shaping: Shaping,
    /// Whether the policy chooses how many drafts it verifies.
    is_free: bool,
    /// What the drafter drew, and the first of those tokens, which the target verifies.
    pub proposed: Vec<Drawn>,
    pub drafts: PerRow<u32>,
    /// All that it drew, as the policy sees it.
    block: PerRow<Draft>,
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
    /// Runs one step, and tells what it did for each request that gained a token or ended.
    pub async fn step(&mut self) -> Result<Vec<Update>, DeviceError> {
        let mut watch = Stopwatch(Instant::now());
        // The device may still be at work on a prefill step, which this one's time would include.
        let follows_prefill = self.scheduler.last_family == Family::Prefill;
        let (family, shares) = self.scheduler.next_step();
        let mut parts = match self.parts(shares) {
            Ok(parts) if parts.is_empty() => return Ok(Vec::new()),
            Ok(parts) => parts,
            Err(failure) => {
                self.scheduler.remove(failure.id);
                return Ok(vec![*failure]);
            }
        };
        self.tracer.begin(watch.0, family);
        let situation = self.situation(&parts);
        let mut intent = (!situation.rooms.is_empty()).then(|| self.policy.intend(&situation));
        let mut seconds = trace::Phases { schedule: watch.lap(), ..Default::default() };

        let depth = intent.as_ref().map_or(0, |intent| intent.depth);
        let drafter_rows = self.draft(&mut parts, depth).await?;
        seconds.draft = watch.lap() - self.tracer.take_overhead();
        self.choose_draft_counts(&mut parts, &situation, intent.as_mut());
        seconds.schedule += watch.lap();
        let (target_rows, pass) = self.verify(family, &parts).await?;
        seconds.verify = watch.lap() - self.tracer.take_overhead();
        let updates = self.accept(parts, pass);
        seconds.accept = watch.lap();

        if intent.is_some() && !follows_prefill {
            let rest = (seconds.total() - seconds.draft).into();
            self.policy.record(
                &situation,
                (drafter_rows, seconds.draft.into()),
                (target_rows, rest),
            );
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
            parts.push(Part {
                share,
                draws,
                shaping: shaping.map_err(|error| Box::new(sequence.update().failed(error)))?,
                is_free: sequence.is_generating() && sequence.fixed_drafts.is_none(),
                proposed: Vec::new(),
                drafts: PerRow::new(),
                block: PerRow::new(),
                decision: None,
            });
        }
        Ok(parts)
    }

    fn situation(&self, parts: &[Part]) -> Situation {
        let mut situation = Situation { sequences: parts.len(), ..Situation::default() };
        for Part { share, is_free, .. } in parts {
            situation.context += self.scheduler.running[share.index].sequence.cached;
            situation.target_rows += share.tokens;
            if *is_free {
                situation.rooms.push(share.drafts);
            } else if share.drafts > 0 {
                situation.target_rows += share.drafts;
                situation.drafter_rows += 1 + share.drafts;
            }
        }
        situation
    }

    /// One pass of the drafter, whose rows it gives. It draws with the target's noise and its
    /// present shaping, which makes the two agree more often.
    async fn draft(&mut self, parts: &mut [Part], depth: usize) -> Result<usize, DeviceError> {
        let count =
            |part: &Part| part.share.drafts.min(if part.is_free { depth } else { usize::MAX });
        let Some(block) = self.block.filter(|_| parts.iter().any(|part| count(part) > 0)) else {
            return Ok(0);
        };
        let ranked =
            if self.tracer.is_on { self.limits.vocab_size.min(MOST_RANKED as usize) } else { 0 };
        let Scheduler { running, cache, .. } = &mut self.scheduler;
        let segments: Vec<Segment> = (parts.iter().filter(|part| count(part) > 0))
            .map(|part| {
                let Running { sequence, pages, .. } = &running[part.share.index];
                let tokens = block.tokens(sequence.pending()[0], count(part));
                Segment {
                    shaping: Some(&part.shaping),
                    ranked: Some(ranked),
                    ..Segment::new(pages, sequence.cached, tokens, count(part), sequence.sampling)
                }
            })
            .collect();
        let rows = segments.iter().map(|segment| segment.tokens.len()).sum();
        let shape = self.runner.shape_for(Role::Drafter, Family::Decode, rows);
        let pass = self.runner.sample(shape, &segments, cache, false).await?;
        self.tracer.note_pass(&mut self.runner, shape, &segments, cache).await?;

        for (part, mut drawn) in parts.iter_mut().filter(|part| count(part) > 0).zip(pass.drawn) {
            // A broken drafter costs speed, never a request.
            drawn.truncate(drawn.iter().take_while(|drawn| drawn.token != NOT_FINITE).count());
            part.drafts = drawn.iter().map(|drawn| drawn.token).collect();
            let draft =
                |drawn: &Drawn| Draft { token: drawn.token, confidence: drawn.probability() };
            part.block = drawn.iter().map(draft).collect();
            part.proposed = drawn;
        }
        Ok(rows)
    }

    fn choose_draft_counts(
        &mut self,
        parts: &mut [Part],
        situation: &Situation,
        intent: Option<&mut Intent>,
    ) {
        if let Some(intent) = intent {
            let free = parts.iter().filter(|part| part.is_free);
            let blocks: Vec<&[Draft]> = free.map(|part| &part.block[..]).collect();
            let counts = self.policy.choose(situation, intent, &blocks);
            let all: usize = counts.iter().sum();
            let free = parts.iter_mut().filter(|part| part.is_free);
            for (part, count) in free.zip(counts) {
                part.drafts.truncate(count);
                part.decision = self.tracer.is_on.then(|| trace::Decision {
                    drafts: 0,
                    reason: intent.reason,
                    candidates: match &part.block[..] {
                        [] => intent.candidates.clone(),
                        block => self.policy.candidates(situation, intent, block, all - count),
                    },
                });
            }
        }
        for part in parts.iter_mut().filter(|part| part.draws) {
            let sequence = &mut self.scheduler.running[part.share.index].sequence;
            sequence.shaper.follow(&mut part.shaping, &mut part.drafts);
            if let Some(fixed) =
                sequence.fixed_drafts.filter(|_| self.block.is_some() && sequence.is_generating())
            {
                let reason = if part.share.drafts < fixed { Reason::NoRoom } else { Reason::Fixed };
                part.decision = Some(trace::Decision { reason, ..Default::default() });
            }
            part.decision
                .iter_mut()
                .for_each(|decision| decision.drafts = part.drafts.len() as u32);
        }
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
            self.tracer.note_sequence(sequence, &part, &drawn, &routes, rows);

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
