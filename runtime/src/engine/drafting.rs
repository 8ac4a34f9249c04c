//! A step's drafts: from the drafter, from the sequence's own text, and how many are verified.

use laguna_compiler::plan::Family;
use laguna_compiler::step::{MOST_RANKED, NOT_FINITE};
use laguna_compiler::tensors::Role;

use super::policy::{Draft, Evidence, Intent, Situation};
use super::runner::{Drawn, Segment};
use super::scheduler::{Running, Scheduler};
use super::step::Part;
use super::{Engine, PerRow};
use crate::DeviceError;
use crate::trace::{self, Reason};

impl Engine {
    pub(super) fn situation(&self, parts: &[Part]) -> Situation {
        let mut situation = Situation { sequences: parts.len(), ..Situation::default() };
        for Part { share, is_free, drafter_room, .. } in parts {
            situation.context += self.scheduler.running[share.index].sequence.cached;
            situation.target_rows += share.tokens;
            if *is_free {
                situation.rooms.push(*drafter_room);
                situation.verify_room += share.drafts;
            } else if share.drafts > 0 {
                situation.target_rows += share.drafts;
                situation.drafter_rows += 1 + share.drafts;
            }
        }
        situation
    }

    /// One pass of the drafter, whose rows it gives. It draws with the target's noise and its
    /// present shaping, which makes the two agree more often.
    pub(super) async fn draft(
        &mut self,
        parts: &mut [Part],
        depth: usize,
    ) -> Result<usize, DeviceError> {
        let count =
            |part: &Part| part.drafter_room.min(if part.is_free { depth } else { usize::MAX });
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
            let draft = |drawn: &Drawn| Draft {
                token: drawn.token,
                evidence: Evidence::Confidence(drawn.probability()),
            };
            part.block = drawn.iter().map(draft).collect();
            part.proposed = drawn;
        }
        Ok(rows)
    }

    pub(super) fn choose_draft_counts(
        &mut self,
        parts: &mut [Part],
        situation: &Situation,
        intent: Option<&mut Intent>,
    ) {
        parts.iter_mut().for_each(|part| part.offered = offer(&part.block, &part.looked_up));
        if let Some(intent) = intent {
            let free = parts.iter().filter(|part| part.is_free);
            let blocks: Vec<&[Draft]> = free.map(|part| &part.offered[..]).collect();
            let counts = self.policy.choose(situation, intent, &blocks);
            let all: usize = counts.iter().sum();
            let free = parts.iter_mut().filter(|part| part.is_free);
            for (part, count) in free.zip(counts) {
                part.drafts = part.offered[..count].iter().map(|draft| draft.token).collect();
                let has_choice = self.block.is_some() || !part.offered.is_empty();
                part.decision = (self.tracer.is_on && has_choice).then(|| trace::Decision {
                    drafts: 0,
                    reason: intent.reason,
                    candidates: match &part.offered[..] {
                        [] => intent.candidates.clone(),
                        block => self.policy.candidates(situation, intent, block, all - count),
                    },
                });
            }
        }
        for part in parts.iter_mut().filter(|part| part.draws) {
            let sequence = &mut self.scheduler.running[part.share.index].sequence;
            let cut = sequence.shaper.follow(&mut part.shaping, &mut part.drafts);
            if let Some(fixed) =
                sequence.fixed_drafts.filter(|_| self.block.is_some() && sequence.is_generating())
            {
                let reason = if part.share.drafts < fixed { Reason::NoRoom } else { Reason::Fixed };
                part.decision = Some(trace::Decision { reason, ..Default::default() });
            }
            if let Some(decision) = &mut part.decision {
                decision.drafts = part.drafts.len() as u32;
                decision.reason = cut.unwrap_or(decision.reason);
            }
        }
    }
}

/// The drafter's block, and if look-up agrees with all of it, what look-up has after that.
fn offer(block: &[Draft], looked_up: &[Draft]) -> PerRow<Draft> {
    let agrees = block.iter().zip(looked_up).all(|(one, other)| one.token == other.token);
    let more = looked_up.get(block.len()..).filter(|_| agrees).unwrap_or_default();
    block.iter().chain(more).copied().collect()
}
