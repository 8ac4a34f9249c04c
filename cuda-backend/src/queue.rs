//! The jobs in flight, and their staging memory.

use std::collections::BTreeMap;

use laguna_compiler::plan::BufferId;
use laguna_device::{Counters, Job, PlanId, Reads, Ticket};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Pinned;
use crate::waiting::Milestone;

/// What one job needs while it is in flight.
struct Staging {
    upload: Pinned,
    download: Pinned,
    done: Milestone,
}

/// How much of a job the cards have been given.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sent {
    Nothing,
    /// Its writes, and so many of its plan's launches.
    Launches(usize),
    All,
}

pub(crate) struct Flight {
    pub plan: PlanId,
    pub context: u32,
    pub sent: Sent,
    /// As the job's, but with the number of words that lie in the staging memory.
    writes: Vec<(BufferId, usize, usize)>,
    reads: Vec<(usize, BufferId, usize)>,
    staging: Staging,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// By ticket, until they are waited for.
    pub flights: BTreeMap<u64, Flight>,
    submitted: u64,
    spare: Vec<Staging>,
    /// Memory that no job will use again. Freeing it would wait for the cards.
    retired: Vec<Pinned>,
    pub counters: Counters,
}

impl Queue {
    /// Makes staging for so many `jobs` that each write and read these words. The cards must be idle.
    pub(crate) fn reserve(
        &mut self,
        cards: &[OpenCard],
        jobs: usize,
        words: [usize; 2],
    ) -> Result<()> {
        self.spare = (0..jobs).map(|_| self.take_staging(cards, words)).collect::<Result<_>>()?;
        self.retired.clear();
        Ok(())
    }

    fn take_staging(&mut self, cards: &[OpenCard], [written, read]: [usize; 2]) -> Result<Staging> {
        let pin = |words| Pinned::new(&cards[0].stream, words);
        let Some(mut staging) = self.spare.pop() else {
            self.counters.objects += 2;
            return Ok(Staging {
                upload: pin(written)?,
                download: pin(read)?,
                done: Milestone::new(cards)?,
            });
        };
        for (memory, words) in [(&mut staging.upload, written), (&mut staging.download, read)] {
            if memory.words() < words {
                // Doubling bounds what is retired by what is in use.
                let larger = pin(words.max(2 * memory.words()))?;
                self.retired.push(std::mem::replace(memory, larger));
                self.counters.objects += 1;
            }
        }
        Ok(staging)
    }

    /// Takes a copy of the job. The cards are given nothing yet.
    pub(crate) fn add(&mut self, cards: &[OpenCard], job: Job) -> Result<Ticket> {
        let written = job.writes.iter().map(|(_, _, words)| words.len()).sum();
        let read = job.reads.iter().map(|&(.., words)| words).sum();
        let mut staging = self.take_staging(cards, [written, read])?;
        let (mut writes, mut at) = (Vec::new(), 0);
        for &(buffer, offset, words) in job.writes {
            staging.upload.write(at, words);
            writes.push((buffer, offset, words.len()));
            at += words.len();
        }
        let Job { plan, context, reads, .. } = job;
        let flight =
            Flight { plan, context, sent: Sent::Nothing, writes, reads: reads.to_vec(), staging };
        self.submitted += 1;
        self.flights.insert(self.submitted, flight);
        Ok(Ticket(self.submitted))
    }

    /// Sends no more of any job. What was sent may still use its staging.
    pub(crate) fn give_up_flights(&mut self) {
        for Flight { staging, .. } in std::mem::take(&mut self.flights).into_values() {
            self.retired.extend([staging.upload, staging.download]);
        }
    }

    /// The job must have ended.
    pub(crate) fn claim(&mut self, ticket: Ticket) -> Reads {
        let flight = self.flights.remove(&ticket.0).expect("the ticket is this device's");
        let (mut reads, mut at) = (Vec::new(), 0);
        for (.., words) in flight.reads {
            reads.push(flight.staging.download.read(at, words));
            at += words;
        }
        self.spare.push(flight.staging);
        reads
    }
}

impl Flight {
    pub(crate) fn send_writes(&mut self, cards: &[OpenCard]) -> Result<()> {
        let mut at = 0;
        for &(buffer, offset, words) in &self.writes {
            for card in cards.iter().filter(|card| card.has(buffer)) {
                let to = card.address(buffer, 4 * offset as u64, 4 * words);
                card.stream.upload(to, &self.staging.upload, at, words)?;
            }
            at += words;
        }
        self.sent = Sent::Launches(0);
        Ok(())
    }

    pub(crate) fn send_reads(&mut self, cards: &[OpenCard]) -> Result<()> {
        let mut at = 0;
        for &(card, buffer, words) in &self.reads {
            let (card, download) = (&cards[card], &self.staging.download);
            card.stream.download(card.address(buffer, 0, 4 * words), download, at, words)?;
            at += words;
        }
        self.sent = Sent::All;
        self.staging.done.set(cards)
    }

    /// The first card that has not finished what was sent. Before all is, this only finds failures.
    pub(crate) fn straggler(&self) -> Result<Option<usize>> {
        self.staging.done.straggler()
    }
}
