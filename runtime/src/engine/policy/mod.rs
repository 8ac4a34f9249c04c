//! The drafting policy: how many drafts a step makes and verifies, for the most tokens per second.
//!
//! There are two decisions. Before the drafter's pass, its depth, which may be 0: that goes by what
//! the last few blocks would have been worth. After it, how many drafts of each sequence to verify:
//! that goes by the drafts at hand. Both maximise `tokens - rate * seconds`, where `rate` is the
//! best that can be kept up, since time spent on this step is taken from later ones.
//!
//! Look-up drafts cost no pass, so they take part only in the second decision.
//!
//! The policy reads no clock; it is told what each step took.

mod costs;
mod misses;
mod odds;

use std::collections::{HashMap, VecDeque};

use costs::{Costs, Pass};
use misses::Misses;
pub(super) use odds::{Bets, Draft, Evidence, Odds};

use super::PerRow;
use crate::trace::{Candidate, Reason};

/// With its anchor, a block of each depth fills one of the drafter's plans.
const DEPTHS: [usize; 3] = [3, 7, 15];
/// Blocks stand for what the next will be like until there are so many newer, or so many steps on.
const OUTLOOK: usize = 16;
/// A probe is due when plain steps have taken this many times its cost. The wait doubles with each
/// probe, up to the second figure, and shrinks again while drafting pays.
const PATIENCE: (f64, f64) = (8.0, 64.0);
/// A match of this length takes the drafter's place, while such matches have been this good.
const SURE_MATCH: (usize, f64) = (12, 0.75);
/// Look-up drafts are verified only as far as they are this likely to be right together, however
/// cheap a row seems. Prose is full of matches that end after a word or two.
const LEAST_LOOK_UP_CHANCE: f64 = 0.75;
/// Loads differ when their contexts differ by a doubling, from this many positions on.
const SHORT_CONTEXT: usize = 2048;

/// A decode step, before it has drafts.
#[derive(Clone, Debug, Default)]
pub(super) struct Situation {
    pub sequences: usize,
    /// Positions of all the sequences together.
    pub context: usize,
    /// Rows that the two passes have in any case: anchors, pieces of prompts and fixed counts of drafts.
    pub target_rows: usize,
    pub drafter_rows: usize,
    /// For each sequence whose count of drafts is free, the most that the drafter may make.
    pub rooms: Vec<usize>,
    /// The most drafts, of either source, that those sequences have room for together.
    pub verify_room: usize,
}

impl Situation {
    fn load(&self) -> (usize, u32) {
        (self.sequences.next_power_of_two(), (self.context / SHORT_CONTEXT + 1).ilog2())
    }

    fn drafter_rows_at(&self, depth: usize) -> usize {
        let drafts = self.rooms.iter().map(|&room| room.min(depth)).filter(|&drafts| drafts > 0);
        self.drafter_rows + drafts.map(|drafts| 1 + drafts).sum::<usize>()
    }
}

/// The decision before the drafter's pass.
pub(super) struct Intent {
    /// Drafts to make for each sequence whose count of drafts is free, as far as it has room.
    pub depth: usize,
    pub reason: Reason,
    /// What was expected of each depth.
    pub candidates: Vec<Candidate>,
    /// Tokens per second.
    rate: f64,
    /// Seconds of the target's pass, by the drafts that it has beyond those in any case.
    verify: Vec<f64>,
}

/// One draft that could be verified.
#[derive(Clone, Copy)]
struct Prospect {
    sequence: usize,
    index: usize,
    /// That it and all before it in its block are right: the tokens that its row is worth.
    survival: f64,
}

pub(super) struct Policy {
    pub odds: Odds,
    pub misses: Misses,
    costs: HashMap<(usize, u32), Costs>,
    /// The confidences of recent blocks, newest first, each with the step that made it.
    recent: VecDeque<(u64, PerRow<f32>)>,
    steps: u64,
    seconds_without_drafts: f64,
    patience: f64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            odds: Odds::default(),
            misses: Misses::default(),
            costs: HashMap::new(),
            recent: VecDeque::new(),
            steps: 0,
            seconds_without_drafts: 0.0,
            patience: PATIENCE.0,
        }
    }
}

impl Policy {
    /// Whether a sequence that has these look-up drafts does without the drafter's.
    pub(super) fn relies_on(&self, looked_up: &[Draft]) -> bool {
        looked_up.first().is_some_and(|&Draft { evidence, .. }| {
            matches!(evidence, Evidence::Match(length) if length >= SURE_MATCH.0)
                && self.odds.chance(0, evidence) >= SURE_MATCH.1
        })
    }

    pub(super) fn intend(&mut self, situation: &Situation) -> Intent {
        self.steps += 1;
        let costs = self.costs.entry(situation.load()).or_default();
        let mut verify = costs.verify_curve(situation.target_rows, situation.verify_room);
        for (seconds, rows) in
            verify.iter_mut().zip(situation.target_rows..).filter(|it| *it.0 > 0.0)
        {
            *seconds += rows as f64 * self.misses.seconds_per_row();
        }
        let deepest = situation.rooms.iter().copied().max().unwrap_or(0);
        let mut depths: Vec<usize> = DEPTHS.iter().map(|&depth| depth.min(deepest)).collect();
        depths.insert(0, 0);
        depths.dedup();
        let draft_seconds =
            |&depth: &usize| costs.seconds(Pass::Draft, situation.drafter_rows_at(depth));
        let draft: Vec<f64> = depths.iter().map(draft_seconds).collect();

        let rate = situation.sequences as f64 / (verify[0] + draft[0]);
        let mut intent =
            Intent { depth: 0, reason: Reason::Measure, candidates: Vec::new(), rate, verify };
        if situation.verify_room == 0 {
            return Intent { reason: Reason::NoRoom, ..intent };
        }
        if intent.verify[0] == 0.0 {
            return intent;
        }
        if deepest == 0 {
            return Intent { reason: Reason::Best, ..intent };
        }

        let outlooks = self.outlooks(&situation.rooms);
        // Dinkelbach's method: the best choices at one rate give a better rate.
        for _ in 0..3 {
            let expect = |(&depth, draft_seconds): (&usize, &f64)| {
                let (mut tokens, mut seconds) = (0.0, 0.0);
                for prospects in &outlooks {
                    let within = prospects.iter().filter(|prospect| prospect.index < depth);
                    let (rows, gained) = intent.best_count(within);
                    (tokens, seconds) = (tokens + gained, seconds + intent.verify[rows]);
                }
                let count = outlooks.len() as f64;
                (
                    depth,
                    situation.sequences as f64 + tokens / count,
                    draft_seconds + seconds / count,
                )
            };
            let expected: Vec<_> = depths.iter().zip(&draft).map(expect).collect();
            let last_rate = intent.rate;
            for &(depth, tokens, seconds) in &expected {
                if tokens / seconds > intent.rate * (1.0 + 1e-9) {
                    (intent.depth, intent.rate) = (depth, tokens / seconds);
                }
            }
            intent.candidates = expected.into_iter().map(candidate).collect();
            if intent.rate <= last_rate {
                break;
            }
        }

        intent.reason = Reason::Best;
        if intent.depth > 0 {
            self.patience = (0.9 * self.patience).max(PATIENCE.0);
        } else if self.seconds_without_drafts >= self.patience * (draft[1] - draft[0]) {
            self.patience = (2.0 * self.patience).min(PATIENCE.1);
            (intent.depth, intent.reason) = (depths[1], Reason::Probe);
        }
        intent
    }

    /// How many drafts of each free sequence's block to verify.
    pub(super) fn choose(
        &mut self,
        situation: &Situation,
        intent: &mut Intent,
        blocks: &[&[Draft]],
    ) -> Vec<usize> {
        let mut verified = vec![0; blocks.len()];
        // Until a plain step has been timed, there is nothing to weigh a draft against.
        if intent.verify[0] == 0.0 || blocks.iter().all(|block| block.is_empty()) {
            return verified;
        }
        let prospects = rank(blocks.iter().map(|block| self.chances(block)));
        let (rows, _) = intent.best_count(prospects.iter());
        prospects[..rows].iter().for_each(|prospect| verified[prospect.sequence] += 1);
        let is_known =
            self.costs[&situation.load()].knows(Pass::Verify, situation.target_rows + rows);
        if !is_known {
            intent.reason = Reason::Measure;
        }

        if intent.depth == 0 {
            return verified;
        }
        self.seconds_without_drafts = 0.0;
        for (block, _) in blocks.iter().zip(&situation.rooms).filter(|&(_, &room)| room > 0) {
            self.recent
                .push_front((self.steps, block.iter().map_while(Draft::confidence).collect()));
        }
        self.recent.truncate(OUTLOOK.max(blocks.len()));
        self.recent.retain(|&(step, _)| self.steps - step < OUTLOOK as u64);
        verified
    }

    /// What each count of drafts from one block would give, beside so many verified drafts of other sequences.
    pub(super) fn candidates(
        &self,
        situation: &Situation,
        intent: &Intent,
        block: &[Draft],
        others: usize,
    ) -> Vec<Candidate> {
        let prospects = rank([self.chances(block)].into_iter());
        let draft = self.costs[&situation.load()]
            .seconds(Pass::Draft, situation.drafter_rows_at(intent.depth));
        let expect = |drafts| {
            let gained: f64 = prospects[..drafts].iter().map(|prospect| prospect.survival).sum();
            candidate((drafts, 1.0 + gained, draft + intent.verify[others + drafts]))
        };
        (0..=prospects.len()).map(expect).collect()
    }

    /// Takes the rows and the seconds of a step's two passes. The host's time goes with the target's.
    pub(super) fn record(
        &mut self,
        situation: &Situation,
        draft: (usize, f64),
        verify: (usize, f64),
    ) {
        let costs = self.costs.entry(situation.load()).or_default();
        if draft.0 > 0 {
            costs.record(Pass::Draft, draft.0, draft.1);
        }
        costs.record(Pass::Verify, verify.0, verify.1);
        self.seconds_without_drafts += verify.1 + verify.0 as f64 * self.misses.seconds_per_row();
    }

    /// Steps as they might be: recent blocks, dealt out to the free sequences.
    fn outlooks(&self, rooms: &[usize]) -> Vec<Vec<Prospect>> {
        let count = (self.recent.len() / rooms.len()).max(1);
        let mut blocks = self.recent.iter().map(|(_, block)| &block[..]).cycle();
        let mut deal = |&room: &usize| self.expected_chances(blocks.next().unwrap_or(&[]), room);
        (0..count).map(|_| rank(rooms.iter().map(&mut deal))).collect()
    }

    /// For a block of the drafter's of some length. If it has fewer confidences than that, it is
    /// taken to go on at their mean.
    fn expected_chances(&self, confidences: &[f32], length: usize) -> impl Iterator<Item = f64> {
        let mean = confidences.iter().sum::<f32>() / confidences.len().max(1) as f32;
        let confidence = move |index| confidences.get(index).copied().unwrap_or(mean);
        (0..length)
            .map(move |index| self.odds.chance(index, Evidence::Confidence(confidence(index))))
    }

    /// Of each of a block's drafts that may be verified, given those before it.
    fn chances(&self, block: &[Draft]) -> impl Iterator<Item = f64> {
        block.iter().enumerate().scan(1.0, |looked_up, (index, draft)| {
            let chance = self.odds.chance(index, draft.evidence);
            *looked_up *= if draft.confidence().is_some() { 1.0 } else { chance };
            (*looked_up >= LEAST_LOOK_UP_CHANCE).then_some(chance)
        })
    }
}

/// The drafts of some blocks, given by their chances, the likeliest to be accepted first.
fn rank(blocks: impl Iterator<Item = impl Iterator<Item = f64>>) -> Vec<Prospect> {
    let mut prospects = Vec::new();
    for (sequence, chances) in blocks.enumerate() {
        let mut survival = 1.0;
        for (index, chance) in chances.enumerate() {
            survival *= chance;
            prospects.push(Prospect { sequence, index, survival });
        }
    }
    // Stable, so that a block's drafts stay in their order.
    prospects.sort_by(|a, b| b.survival.total_cmp(&a.survival));
    prospects
}

impl Intent {
    /// How many of these to verify, from the first, and the tokens that they are expected to add.
    fn best_count<'a>(&self, prospects: impl Iterator<Item = &'a Prospect>) -> (usize, f64) {
        let worth = |(rows, tokens): (usize, f64)| tokens - self.rate * self.verify[rows];
        let (mut best, mut so_far) = ((0, 0.0), (0, 0.0));
        for prospect in prospects {
            so_far = (so_far.0 + 1, so_far.1 + prospect.survival);
            if worth(so_far) > worth(best) {
                best = so_far;
            }
        }
        best
    }
}

fn candidate((drafts, tokens, seconds): (usize, f64, f64)) -> Candidate {
    Candidate { drafts: drafts as u32, tokens: tokens as f32, seconds: seconds as f32 }
}

#[cfg(test)]
mod tests;
