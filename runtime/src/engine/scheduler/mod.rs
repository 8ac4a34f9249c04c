//! Decides which rows make the next step.
//!
//! How a sequence is cut into prefill steps, and which plan runs each, depends on that sequence
//! alone; decode steps give a row the same result in any company. So other requests change no
//! token, unless they leave a prefix in the cache or take the pages that a request needs.

mod admission;

use std::collections::VecDeque;

use laguna_compiler::plan::{Family, StepShape};
use laguna_compiler::step::DECODE_ROWS;

use super::cache::{Cache, Pages, Refusal};
use super::sequence::Sequence;
use super::{Load, RequestId, look_up};

/// After a prefill step, running answers get a decode step for so many of its rows. On a GPU, that
/// is predicted to be about a quarter of the time.
const PREFILL_ROWS_PER_DECODE_STEP: usize = 64;

pub(super) struct Running {
    pub sequence: Sequence,
    pub pages: Pages,
    /// The lowest gets the next prefill step.
    turn: u64,
}

/// A running sequence's part in a step.
#[derive(Clone, Copy)]
pub(super) struct Share {
    /// An index into [`Scheduler::running`].
    pub index: usize,
    /// Pending tokens to process, and the most drafts to verify after them.
    pub tokens: usize,
    pub drafts: usize,
}

/// What a step can take.
pub(super) struct Room {
    /// Of the drafter's, for one sequence.
    pub drafts: usize,
    pub decode_rows: usize,
    /// Edits to logits, of all sequences together.
    pub edits: usize,
    /// Smallest first.
    pub prefill_shapes: Vec<StepShape>,
    /// The last of those is a multiple of a chunk.
    pub streams: bool,
    /// Prefill steps that make a chunk. They overlap on the device, so no decode step parts them.
    pub chunk_steps: usize,
}

pub(super) struct Scheduler {
    pub cache: Cache,
    /// Oldest first.
    pub running: Vec<Running>,
    waiting: VecDeque<Sequence>,
    /// The most prompt tokens of one sequence in one step.
    pub chunk: usize,
    room: Room,
    pub last_family: Family,
    /// Whether anything has happened that could let a waiting sequence start.
    may_admit: bool,
    /// The next to start does so once the card has evicted enough.
    awaits_room: bool,
    prefill_steps: u64,
    /// Decode steps that may come before the next prefill step.
    owed_decode_steps: usize,
    /// Prefill steps since the last decode step.
    prefill_run: usize,
    preemptions: u64,
}

impl Scheduler {
    pub(super) fn new(cache: Cache, chunk: usize, room: Room) -> Self {
        let longest_segment = room.prefill_shapes.last().map_or(DECODE_ROWS, |shape| shape.rows);
        Self {
            cache,
            running: Vec::new(),
            waiting: VecDeque::new(),
            chunk: chunk.min(longest_segment as usize),
            room,
            last_family: Family::Decode,
            may_admit: false,
            awaits_room: false,
            prefill_steps: 0,
            owed_decode_steps: 0,
            prefill_run: 0,
            preemptions: 0,
        }
    }

    pub(super) fn set_chunk(&mut self, rows: usize) {
        (self.chunk, self.room.streams) = (rows, false);
    }

    pub(super) fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
        self.may_admit = true;
    }

    pub(super) fn remove(&mut self, id: RequestId) {
        self.may_admit = true;
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|running| running.sequence.id == id) {
            let Running { sequence, pages, .. } = self.running.remove(index);
            self.cache.retire(pages, &sequence.prefix);
        }
    }

    pub(super) fn load(&self) -> Load {
        let (running, waiting) = (self.running.len(), self.waiting.len());
        let (cache_usage, preemptions) = (self.cache.usage(), self.preemptions);
        let [host_tier, disk_tier] = self.cache.tier_loads();
        Load { running, waiting, cache_usage, preemptions, host_tier, disk_tier, ..Load::default() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The next step, with pages for all its rows. It has no shares if there is no request, or they
    /// wait for copies.
    pub(super) fn next_step(&mut self) -> (Family, Vec<Share>) {
        loop {
            // The families take turns, so that a long prompt does not stall the other requests.
            let (prefill, decode) = (self.prefill_shares(), self.decode_shares());
            let prefill_is_due = !prefill.is_empty()
                && (decode.is_empty() || self.owed_decode_steps == 0 || self.is_within_chunk());
            let (family, shares) =
                if prefill_is_due { (Family::Prefill, prefill) } else { (Family::Decode, decode) };
            let grown = shares.iter().try_for_each(|share| {
                let Running { sequence, pages, .. } = &mut self.running[share.index];
                self.cache.grow(pages, sequence.cached + share.tokens + share.drafts)
            });
            match grown {
                Ok(()) if !shares.is_empty() => {
                    self.note_turn(family, &shares);
                    return (family, shares);
                }
                Err(Refusal::Lacking) => self.preempt_newest(),
                _ => return (family, Vec::new()),
            }
        }
    }

    /// How many of a sequence's `pending` tokens go in its next step. A plan that is larger than a
    /// chunk takes only tokens that would else go through the chunk's plan, so that no bit changes.
    pub(super) fn segment(&self, pending: usize) -> usize {
        let sizes = self.room.prefill_shapes.iter().map(|shape| shape.rows as usize);
        let Some(streamed) = sizes.clone().next_back().filter(|_| self.room.streams) else {
            return pending.min(self.chunk);
        };
        if pending <= self.chunk {
            return pending;
        }
        let shorter =
            sizes.filter(|&rows| rows < self.chunk).fold(DECODE_ROWS as usize, usize::max);
        let tokens = pending.min(streamed);
        let rest = tokens % self.chunk;
        if rest <= shorter { tokens - rest } else { tokens }
    }

    fn is_within_chunk(&self) -> bool {
        !self.prefill_run.is_multiple_of(self.room.chunk_steps)
    }

    fn note_turn(&mut self, family: Family, shares: &[Share]) {
        self.last_family = family;
        // Others may be waiting for the pages of a prompt.
        let reads_prompt = |share: &Share| !self.running[share.index].sequence.is_generating();
        self.may_admit |= shares.iter().any(reads_prompt);
        if family == Family::Decode {
            self.owed_decode_steps = self.owed_decode_steps.saturating_sub(1);
            self.prefill_run = 0;
            return;
        }
        self.prefill_steps += 1;
        // That is behind a request which starts before the next prefill step.
        shares.iter().for_each(|share| self.running[share.index].turn = self.prefill_steps + 1);
        let rows: usize = shares.iter().map(|share| share.tokens).sum();
        let owed_before = if self.is_within_chunk() { self.owed_decode_steps } else { 0 };
        self.owed_decode_steps = owed_before + rows.div_ceil(PREFILL_ROWS_PER_DECODE_STEP);
        self.prefill_run += 1;
    }

    /// The running sequences' next segments, were each alone, that belong to a family.
    /// The newest wait while the others' edits fill the step.
    fn wanted(&self, family: Family) -> impl Iterator<Item = Share> {
        // Each has rows of its own in a decode step, so that drafts starve no prompt.
        let most_drafts = self.room.decode_rows / self.running.len().max(1) - 1;
        let mut edits = 0;
        let ready = self.running.iter().enumerate().filter(|(_, it)| !it.pages.is_restoring());
        let running = ready.map(|(index, running)| (index, &running.sequence));
        let fitting = running.take_while(move |(_, sequence)| {
            edits += sequence.shaper.edit_count();
            edits <= self.room.edits
        });
        fitting.filter_map(move |(index, sequence)| {
            let tokens = self.segment(sequence.pending().len());
            let drafts = match sequence.fixed_drafts {
                _ if !sequence.is_generating() => 0,
                Some(fixed) => fixed.min(sequence.room()),
                None if sequence.found.is_some() => look_up::MOST_DRAFTS.min(sequence.room() - 1),
                None => self.room.drafts.min(sequence.room() - 1),
            };
            // A prefill step has logits only for the last row of a segment.
            let is_prefill = tokens > DECODE_ROWS as usize && !sequence.scores_its_prompt();
            (is_prefill == (family == Family::Prefill)).then_some(Share {
                index,
                tokens,
                drafts: drafts.min(most_drafts),
            })
        })
    }

    /// The long segment whose turn it is, and with it others that would alone use the same plan.
    fn prefill_shares(&self) -> Vec<Share> {
        let own_shape = |share: &Share| {
            self.room.prefill_shapes.iter().find(|shape| shape.rows as usize >= share.tokens)
        };
        let mut shares: Vec<Share> = self.wanted(Family::Prefill).collect();
        shares.sort_by_key(|share| self.running[share.index].turn);
        let Some(shape) = shares.first().and_then(own_shape) else { return Vec::new() };
        let mut rows = shape.rows as usize;
        shares.retain(|share| {
            let joins = own_shape(share) == Some(shape) && share.tokens <= rows;
            rows -= if joins { share.tokens } else { 0 };
            joins
        });
        shares.truncate(shape.segments as usize);
        shares
    }

    /// Every sequence that is generating, then short pieces of prompts as far as there are rows.
    fn decode_shares(&self) -> Vec<Share> {
        let sequence = |share: &Share| &self.running[share.index].sequence;
        let (mut shares, mut prompts): (Vec<Share>, Vec<Share>) =
            self.wanted(Family::Decode).partition(|share| sequence(share).is_generating());
        // One that is scored may be long, and takes all the rows that are left.
        prompts.sort_by_key(|share| sequence(share).scores_its_prompt());
        let mut rows =
            self.room.decode_rows - shares.iter().map(|share| 1 + share.drafts).sum::<usize>();
        for share in prompts {
            let tokens = share.tokens.min(rows);
            rows -= tokens;
            shares.extend((tokens > 0).then_some(Share { tokens, ..share }));
        }
        shares
    }
}
