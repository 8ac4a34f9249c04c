//! The jobs in flight: their staging memory, and waiting for them.

use laguna_compiler::plan::BufferId;
use laguna_device::{Counters, Job};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Event, Pinned};
use crate::waiting::{Rig, event_for_each};

/// What one job needs while it is in flight.
struct Slot {
    upload: Pinned,
    /// For each card.
    done: Vec<Event>,
}

pub(crate) struct Queue {
    /// Jobs take turns at these. The one whose turn is next is always free.
    slots: Vec<Slot>,
    turn: usize,
    in_flight: usize,
    download: Pinned,
    pub counters: Counters,
}

impl Queue {
    pub(crate) fn new(cards: &[OpenCard]) -> Result<Self> {
        let slot = |_| {
            Ok(Slot { upload: Pinned::new(&cards[0].stream, 0)?, done: event_for_each(cards)? })
        };
        Ok(Self {
            // A job for each stage of the longest pipeline, one that is queued, and the free one.
            slots: (0..cards.len() + 2).map(slot).collect::<Result<_>>()?,
            turn: 0,
            in_flight: 0,
            download: Pinned::new(&cards[0].stream, 0)?,
            counters: Counters::default(),
        })
    }

    /// Makes room for jobs that write and read this many words.
    pub(crate) fn reserve(&mut self, rig: Rig, written: usize, read: usize) -> Result<()> {
        if self.slots[0].upload.words() >= written && self.download.words() >= read {
            return Ok(());
        }
        self.drain(rig)?;
        let uploads = self.slots.iter_mut().map(|slot| (&mut slot.upload, written));
        for (memory, words) in uploads.chain([(&mut self.download, read)]) {
            if memory.words() < words {
                *memory = Pinned::new(&rig.cards[0].stream, words)?;
                self.counters.objects += 1;
            }
        }
        Ok(())
    }

    /// Submits the job's writes.
    pub(crate) fn begin(&mut self, rig: Rig, job: Job) -> Result<()> {
        let written = job.writes.iter().map(|(_, _, words)| words.len()).sum();
        self.reserve(rig, written, job.reads.iter().map(|&(_, _, words)| words).sum())?;
        let (upload, mut at) = (&mut self.slots[self.turn].upload, 0);
        for &(buffer, offset, words) in job.writes {
            upload.write(at, words);
            for card in rig.cards.iter().filter(|card| card.has(buffer)) {
                let to = card.address(buffer, 4 * offset as u64, 4 * words.len());
                card.stream.upload(to, upload, at, words.len())?;
            }
            at += words.len();
        }
        Ok(())
    }

    /// Ends the job. Without reads it waits only if too many are in flight.
    pub(crate) fn end(
        &mut self,
        rig: Rig,
        reads: &[(usize, BufferId, usize)],
    ) -> Result<Vec<Vec<u32>>> {
        if reads.is_empty() {
            self.mark(rig)?;
            (self.turn, self.in_flight) = ((self.turn + 1) % self.slots.len(), self.in_flight + 1);
            if self.in_flight == self.slots.len() {
                self.wait(rig)?;
                self.in_flight -= 1;
            }
            return Ok(Vec::new());
        }
        let mut ranges = Vec::new();
        let mut at = 0;
        for &(card, buffer, words) in reads {
            let card = &rig.cards[card];
            card.stream.download(card.address(buffer, 0, 4 * words), &self.download, at, words)?;
            ranges.push((at, words));
            at += words;
        }
        self.drain(rig)?;
        Ok(ranges.into_iter().map(|(at, words)| self.download.read(at, words)).collect())
    }

    /// Waits until every card is idle.
    pub(crate) fn drain(&mut self, rig: Rig) -> Result<()> {
        self.mark(rig)?;
        self.wait(rig)?;
        self.in_flight = 0;
        Ok(())
    }

    fn mark(&self, rig: Rig) -> Result<()> {
        let mut events = rig.cards.iter().zip(&self.slots[self.turn].done);
        events.try_for_each(|(card, done)| card.stream.record(done))
    }

    /// Waits for the slot whose turn it is.
    fn wait(&mut self, rig: Rig) -> Result<()> {
        self.counters.waits += 1;
        rig.wait(&self.slots[self.turn].done, |_| true)
    }
}
