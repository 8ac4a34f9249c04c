//! A device whose admissions the host makes, between pieces of each plan.
//!
//! The host must see a layer's routing before the card can go on. So a job runs only while the host
//! waits for it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytemuck::cast_slice_mut;
use laguna_compiler::Layout;
use laguna_compiler::plan::{Admit, BufferId, Kernel, Launch, Plan, View};
use web_time::Instant;

use super::feed::Feed;
use super::misses::Misses;
use super::{Admitted, Books};
use crate::cpu::Processor;
use crate::porter::Porter;
use crate::{
    Counters, Deadline, Description, Device, DeviceError, Job, Pending, PlanId, Reads, Ticket,
};

type Writes = Vec<(BufferId, usize, Vec<u32>)>;

pub struct Served {
    feed: Feed,
    cpu_computes: bool,
    /// It holds the experts of all cards, and what the CPU needs to compute with them.
    host: Processor,
    on_host: BTreeSet<BufferId>,
    /// For each card.
    books: Vec<Books>,
    plans: Vec<Vec<Piece>>,
    /// Of the step that was last written.
    rows: u32,
    queue: VecDeque<Queued>,
    /// How many jobs have ended, and by ticket the reads of those that nobody has waited for.
    ended: u64,
    unclaimed: BTreeMap<u64, Reads>,
}

/// Launches that need nothing from the host but what comes before them.
struct Piece {
    /// With its card.
    admit: Option<(usize, Admit)>,
    plan: PlanId,
    launches: usize,
    misses: Option<Misses>,
    /// Then it is one wave and nothing else.
    has_wave_next: bool,
}

struct Queued {
    writes: Writes,
    plan: PlanId,
    context: u32,
    reads: Vec<(usize, BufferId, usize)>,
}

impl Served {
    /// `cpu_computes` is whether any of its plans will ask for that.
    pub fn new(device: Box<dyn Device>, cpu_computes: bool) -> Self {
        Self {
            feed: Feed::new(device),
            cpu_computes,
            host: Processor::new(&BTreeMap::new()).expect("it allocates nothing"),
            on_host: BTreeSet::new(),
            books: Vec::new(),
            plans: Vec::new(),
            rows: 0,
            queue: VecDeque::new(),
            ended: 0,
            unclaimed: BTreeMap::new(),
        }
    }

    async fn cut(&mut self, plan: &Plan) -> Result<Vec<Piece>, DeviceError> {
        let mut cuts: Vec<(_, &[Launch], _)> = Vec::new();
        for run in plan.launches.chunk_by(|_, next| !matches!(next.kernel, Kernel::Admit(_))) {
            let Kernel::Admit(admit) = &run[0].kernel else {
                cuts.push((None, run, None));
                continue;
            };
            let (before, launches) = (Some((run[0].card, Admit::clone(admit))), &run[1..]);
            if admit.cpu_computes {
                let (misses, count) = Misses::new(admit, launches);
                cuts.extend([
                    (before, &launches[..count], Some(misses)),
                    (None, &launches[count..], None),
                ]);
            } else {
                cuts.push((before, launches, None));
            }
        }
        // The first piece takes the job's writes, and reads the first routing.
        if cuts.first().is_none_or(|(admit, ..)| admit.is_some()) {
            cuts.insert(0, (None, &[], None));
        }
        let (mut pieces, mut shared) = (Vec::new(), None);
        let mut cuts = cuts.into_iter().peekable();
        while let Some((admit, launches, misses)) = cuts.next() {
            // A layer's waves before its last are the same work, given their tables.
            let has_wave_next =
                cuts.peek().and_then(|it| it.0.as_ref()).is_some_and(|it| it.1.wave > 0);
            let id = match shared.filter(|_| has_wave_next) {
                Some(id) => id,
                None => self.feed.device.prepare(&plan.with_launches(launches.to_vec())).await?,
            };
            shared = has_wave_next.then_some(id);
            pieces.push(Piece { admit, plan: id, launches: launches.len(), misses, has_wave_next });
        }
        Ok(pieces)
    }

    /// If there are `times`, it adds that of each launch.
    async fn run(
        &mut self,
        job: Queued,
        mut times: Option<&mut Vec<Duration>>,
        deadline: &Deadline,
    ) -> Result<Reads, DeviceError> {
        self.note_step(&job.writes);
        let Self { feed, host, books, plans, rows, .. } = self;
        let (pieces, rows) = (&plans[job.plan.0], *rows);
        let (mut writes, mut read) = (job.writes, Reads::new());
        for (index, piece) in pieces.iter().enumerate() {
            let next = pieces.get(index + 1);
            if let Some((card, admit)) = &piece.admit {
                let started = Instant::now();
                let routing = read.first().map_or(&[][..], Vec::as_slice);
                let Admitted { table, copies } = books[*card].admit(admit, routing, rows);
                if admit.wave > 0 && copies[0].is_empty() && piece.has_wave_next && times.is_none()
                {
                    continue;
                }
                for (layer, copies) in [&admit.layer].into_iter().chain(&admit.ahead).zip(copies) {
                    feed.copy((layer, host.read(layer.buffer)), &copies, deadline).await?;
                }
                writes.push((admit.table, 0, table));
                if let Some(times) = &mut times {
                    feed.drain(deadline).await?;
                    times.push(started.elapsed());
                }
            }
            let reads = match next {
                Some(next) => next.reads(rows),
                None => job.reads.iter().copied().filter(|it| it.1 != BufferId::Ledger).collect(),
            };
            let given = std::mem::take(&mut writes);
            let given: Vec<_> =
                given.iter().map(|(id, at, words)| (*id, *at, &words[..])).collect();
            let mut own =
                Job { writes: &given, plan: piece.plan, context: job.context, reads: &reads };
            if let Some(times) = &mut times {
                feed.drain(deadline).await?;
                let mut found = feed.device.time(Job { reads: &[], ..own }, deadline).await?;
                found.resize(piece.launches, Duration::ZERO);
                times.extend(found);
                own = Job { reads: &reads, ..feed.writing(&[]) };
            }
            feed.send(own, deadline).await?;
            if let (Some(misses), Some((card, admit))) = (&piece.misses, &piece.admit) {
                let missed = books[*card].pending(admit);
                writes = misses.compute(host, (admit, missed), [&read[0], &read[1]], rows);
            }
            if next.is_none() || !reads.is_empty() {
                read = feed.drain(deadline).await?;
            }
        }
        let mut read = read.into_iter();
        let answer = |(card, buffer, words): (usize, _, usize)| match buffer {
            BufferId::Ledger => Some(books[card].words[..words].to_vec()),
            _ => read.next(),
        };
        Ok(job.reads.into_iter().filter_map(answer).collect())
    }

    fn note_step(&mut self, writes: &Writes) {
        for (_, offset, words) in writes.iter().filter(|(buffer, ..)| *buffer == BufferId::Step) {
            if *offset == 0 {
                self.rows = words[0];
            }
            if self.cpu_computes {
                self.host.words(BufferId::Step)[*offset..][..words.len()].copy_from_slice(words);
            }
        }
    }
}

impl Piece {
    /// What the host must have read before it, in a step of so many rows.
    fn reads(&self, rows: u32) -> Vec<(usize, BufferId, usize)> {
        let Some((card, admit)) = self.admit.as_ref().filter(|(_, admit)| admit.wave == 0) else {
            return Vec::new();
        };
        let views = [admit.routing].into_iter().chain(self.misses.as_ref().map(|it| it.input));
        views.map(|view: View| (*card, view.buffer, (rows.max(1) * view.stride) as usize)).collect()
    }
}

impl Queued {
    fn new(job: Job) -> Self {
        Self {
            writes: job.owned_writes(),
            plan: job.plan,
            context: job.context,
            reads: job.reads.to_vec(),
        }
    }
}

impl Device for Served {
    fn cards(&self) -> &[Description] {
        self.feed.device.cards()
    }

    fn connect(&mut self, layout: &Layout) -> Result<(), DeviceError> {
        self.feed.device.connect(layout)
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        Box::pin(async move {
            let is_hosted = |id: &BufferId| matches!(id, BufferId::Host(_));
            // The system gives the large ones only the pages that a decode step touches.
            let is_computed_with = |id: &BufferId| {
                use BufferId::{Places, Scratch, Step, Vector};
                self.cpu_computes && matches!(id, Step | Vector(_) | Scratch(_) | Places(_))
            };
            let mut on_host = buffers[0].clone();
            on_host.retain(|id, _| is_computed_with(id));
            let hosted = buffers.iter().flatten().filter(|(id, _)| is_hosted(id));
            on_host.extend(hosted.clone());
            self.plans.clear();
            self.host = Processor::new(&on_host)?;
            self.on_host = on_host.into_keys().collect();
            let ledgers = buffers.iter().map(|it| it.get(&BufferId::Ledger).copied().unwrap_or(0));
            self.books = ledgers.map(|bytes| Books::new(bytes as usize / 4)).collect();
            let mut on_cards = buffers.to_vec();
            on_cards.iter_mut().for_each(|buffers| buffers.retain(|id, _| !is_hosted(id)));
            self.feed.allocate(&on_cards, hosted.map(|(_, &bytes)| bytes).max().unwrap_or(0)).await
        })
    }

    fn write(
        &mut self,
        card: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        if self.on_host.contains(&buffer) {
            cast_slice_mut(self.host.words(buffer))[offset as usize..][..bytes.len()]
                .copy_from_slice(bytes);
        }
        match buffer {
            BufferId::Host(_) => Ok(()),
            _ => self.feed.device.write(card, buffer, offset, bytes),
        }
    }

    fn copy(
        &mut self,
        card: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<(), DeviceError> {
        if !matches!(buffer, BufferId::Host(_)) {
            return self.feed.device.copy(card, buffer, from, to, bytes);
        }
        let [from, to, words] = [from, to, bytes].map(|bytes| bytes as usize / 4);
        self.host.words(buffer).copy_within(from..from + words, to);
        Ok(())
    }

    fn porter(&mut self, bytes: usize) -> Result<Box<dyn Porter>, DeviceError> {
        self.feed.device.porter(bytes)
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        Box::pin(async move {
            let pieces = self.cut(plan).await?;
            self.plans.push(pieces);
            Ok(PlanId(self.plans.len() - 1))
        })
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        self.queue.push_back(Queued::new(job));
        Ok(Ticket(self.ended + self.queue.len() as u64))
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        Box::pin(async move {
            while self.ended < ticket.0
                && let Some(job) = self.queue.pop_front()
            {
                self.ended += 1;
                let reads = self.run(job, None, deadline).await?;
                self.unclaimed.insert(self.ended, reads);
            }
            let failed =
                || DeviceError::new("the job failed while a later one was waited for".into());
            self.unclaimed.remove(&ticket.0).ok_or_else(failed)
        })
    }

    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        Box::pin(async move {
            let mut times = Vec::new();
            self.run(Queued::new(job), Some(&mut times), deadline).await?;
            Ok(times)
        })
    }

    fn counters(&self) -> Counters {
        self.feed.device.counters()
    }
}
