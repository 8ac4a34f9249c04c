//! The jobs in flight, and their staging memory.

use std::collections::BTreeMap;

use laguna_compiler::plan::BufferId;
use laguna_compiler::step::Header;
use laguna_device::{Counters, Job, PlanId, Reads, Ticket};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Address, Pinned};
use crate::links::{Courier, Delivery};
use crate::prepared::Step;
use crate::waiting::Milestone;

/// What one job needs while it is in flight.
struct Staging {
    upload: Pinned,
    download: Pinned,
    done: Milestone,
}

/// How much of a job a card has been given.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Given {
    Nothing,
    /// And perhaps some of its launches.
    Writes,
    All,
}

pub(crate) struct Flight {
    pub plan: PlanId,
    pub step: Step,
    pub lane: usize,
    /// It runs beside the job before it, which is on the other lane.
    pub overlaps: bool,
    /// The job before it, whose writes it needs, was on the other lane.
    pub changes_lane: bool,
    /// How many of its plan's actions have been sent.
    pub sent: usize,
    pub given: Vec<Given>,
    /// Its graphs make its writes and reads.
    is_carried: bool,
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
    /// What jobs last wrote at the start of the step buffer, and the lane of the last job.
    header: Option<Header>,
    lane: usize,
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
        (self.header, self.lane) = (None, 0);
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

    /// Takes a copy of the job, whose plan may run on so many `lanes`. The cards are given nothing yet.
    pub(crate) fn add(&mut self, cards: &[OpenCard], job: Job, lanes: usize) -> Result<Ticket> {
        let written = job.writes.iter().map(|(_, _, words)| words.len()).sum();
        let read = job.reads.iter().map(|&(.., words)| words).sum();
        let mut staging = self.take_staging(cards, [written, read])?;
        let (mut writes, mut at) = (Vec::new(), 0);
        for &(buffer, offset, words) in job.writes {
            if let (BufferId::Step, 0, Some(header)) =
                (buffer, offset, words.get(..size_of::<Header>() / 4))
            {
                self.header = Some(bytemuck::cast_slice(header)[0]);
            }
            staging.upload.write(at, words);
            writes.push((buffer, offset, words.len()));
            at += words.len();
        }
        let Job { plan, context, reads, .. } = job;
        let leader = self.flights.get(&self.submitted).filter(|it| lanes > 1 && it.plan == plan);
        let lane = leader.map_or(0, |leader| 1 - leader.lane);
        let flight = Flight {
            plan,
            step: Step { context, header: self.header },
            lane,
            changes_lane: std::mem::replace(&mut self.lane, lane) != lane,
            overlaps: leader.is_some(),
            sent: 0,
            given: vec![Given::Nothing; cards.len()],
            is_carried: false,
            writes,
            reads: reads.to_vec(),
            staging,
        };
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
    pub(crate) fn is_sent(&self) -> bool {
        self.given.iter().all(|&given| given == Given::All)
    }

    /// Each write that is for the card: where it goes, its offset in the staging, and its words.
    fn writes_to<'a>(
        &'a self,
        card: &'a OpenCard,
    ) -> impl Iterator<Item = (Address, usize, usize)> {
        let placed = self.writes.iter().scan(0, |end, &(buffer, offset, words)| {
            *end += words;
            Some((buffer, offset, *end - words, words))
        });
        let own = placed.filter(|&(buffer, ..)| card.has(buffer));
        own.map(|(buffer, offset, at, words)| {
            (card.address(buffer, 4 * offset as u64, 4 * words), at, words)
        })
    }

    /// The same for each read from the card with this index.
    fn reads_from<'a>(
        &'a self,
        index: usize,
        card: &'a OpenCard,
    ) -> impl Iterator<Item = (Address, usize, usize)> {
        let placed = self.reads.iter().scan(0, |end, &(from, buffer, words)| {
            *end += words;
            Some((from, buffer, *end - words, words))
        });
        let own = placed.filter(move |&(from, ..)| from == index);
        own.map(|(_, buffer, at, words)| (card.address(buffer, 0, 4 * words), at, words))
    }

    /// If there is a `courier` whose lists have room, it leaves its writes and reads to that.
    pub(crate) fn send_writes(
        &mut self,
        index: usize,
        card: &OpenCard,
        courier: Option<&mut Courier>,
    ) -> Result<()> {
        self.given[index] = Given::Writes;
        self.is_carried =
            courier.is_some() && Courier::has_room_for(self.writes.len().max(self.reads.len()));
        let Staging { upload, download, .. } = &self.staging;
        match courier {
            Some(courier) if self.is_carried => {
                let write =
                    |(to, at, words)| Delivery { from: upload.address(at, words), to, words };
                let read =
                    |(from, at, words)| Delivery { from, to: download.address(at, words), words };
                let writes: Vec<_> = self.writes_to(card).map(write).collect();
                courier.set([&writes, &Vec::from_iter(self.reads_from(index, card).map(read))]);
                return Ok(());
            }
            Some(courier) => courier.set([&[], &[]]),
            None => {}
        }
        self.writes_to(card)
            .try_for_each(|(to, at, words)| card.stream.upload(to, upload, at, words))
    }

    pub(crate) fn send_reads(&mut self, index: usize, card: &OpenCard) -> Result<()> {
        self.given[index] = Given::All;
        for (from, at, words) in self.reads_from(index, card).filter(|_| !self.is_carried) {
            card.stream.download(from, &self.staging.download, at, words)?;
        }
        card.stream.record(self.staging.done.on(index))
    }

    /// A card that has not finished it. All are polled even before it is sent, to find failures.
    pub(crate) fn straggler(&self) -> Result<Option<usize>> {
        let unsent = self.given.iter().position(|&given| given != Given::All);
        Ok(self.staging.done.straggler()?.or(unsent))
    }
}
