//! Checks a transport against the host's own arithmetic, and times it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, cast_slice};
use laguna_compiler::plan::{
    BufferId, Epilogue, Exchange, Family, Kernel, Launch, Piece, Plan, Rows, StepShape, Sum, Term,
    View,
};
use laguna_compiler::step::Header;
use laguna_device::{Deadline, DeviceError, Job, PlanId, Reads};

use super::{Groups, Transport};
use crate::Result;
use crate::machine::Machine;

/// A transport that has not answered by then never will.
const PATIENCE: Duration = Duration::from_secs(10);
/// S 2.1's hidden size.
const WIDTH: u32 = 3072;
/// The active rows of the steps that are checked. They are enough for a mailbox's tags to come round.
const CHECKED_ROWS: [u32; 5] = [3, 1, 2, 1, 3];
/// Sums in a step that is timed, and the time after which no more such steps are begun.
const TIMED_SUMS: [u32; 2] = [32, 4];
const TIMING: Duration = Duration::from_millis(100);
const MOST_ROUNDS: usize = 5;

const PART: BufferId = BufferId::Scratch(0);
const WORKSPACE: BufferId = BufferId::Scratch(1);
const TOTAL: BufferId = BufferId::Scratch(2);
/// All parts of the stage, and the part of the card's like in the stage before.
const GATHERED: BufferId = BufferId::Scratch(3);
const PASSED_ON: BufferId = BufferId::Scratch(4);

/// How a transport did in one family of steps.
#[derive(Clone, Debug)]
pub struct Trial {
    /// What was tried.
    pub transport: Transport,
    /// Whether in decode or in prefill.
    pub family: Family,
    /// Whether it is the one to use.
    pub is_chosen: bool,
    /// Its times, or why it cannot be used.
    pub outcome: std::result::Result<Vec<Timing>, String>,
}

/// The time of one sum within each stage; or, where a stage is one card, of passing a row on.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Of S 2.1's hidden size.
    pub rows: u32,
    /// What a card is sent, if shares go to their owners.
    pub received_bytes: u32,
    /// The best of a few rounds.
    pub time: Duration,
}

/// Sums and exchanges such as a layout's plans have, on the transport that the machine has for `family`.
pub(super) struct Bench<'a> {
    pub machine: &'a mut Machine,
    pub groups: Groups,
    pub family: Family,
}

impl Bench<'_> {
    fn rows(capacity: u32) -> Rows {
        Rows { outputs: false, capacity, slots: 1 }
    }

    fn sum(&self, cards: &[usize], capacity: u32, rounded: bool) -> Sum {
        let term = |&card: &usize| Term {
            card,
            part: View::whole(PART, WIDTH),
            workspace: WORKSPACE,
            epilogue: Epilogue::store(View::whole(TOTAL, WIDTH)),
            prefetch: Vec::new(),
        };
        let terms = cards.iter().map(term).collect();
        Sum { family: self.family, rows: Self::rows(capacity), width: WIDTH, rounded, terms }
    }

    fn sums(&self, capacity: u32, rounded: bool) -> Vec<Kernel> {
        let stages = self.groups.stages().filter(|cards| cards.len() > 1);
        stages.map(|cards| Kernel::Sum(self.sum(&cards, capacity, rounded))).collect()
    }

    fn exchange(from: &[usize], to: &[usize], buffer: BufferId, capacity: u32) -> Kernel {
        let piece = |&card: &usize| Piece { card, buffer: PART, words: capacity * WIDTH };
        Kernel::Exchange(Exchange {
            rows: Self::rows(capacity),
            sources: from.iter().map(piece).collect(),
            destinations: to.iter().map(|&card| (card, buffer)).collect(),
        })
    }

    fn sends(&self, capacity: u32) -> Vec<Kernel> {
        let later = self.groups.tensor..self.groups.cards();
        later
            .map(|to| Self::exchange(&[to - self.groups.tensor], &[to], PASSED_ON, capacity))
            .collect()
    }

    /// Replaces the buffers. Those that only a check needs have room if `kernels` gather.
    fn prepare(&mut self, kernels: Vec<Kernel>, capacity: u32, gathers: bool) -> Result<PlanId> {
        let (tensor, part) = (self.groups.tensor as u64, 4 * u64::from(capacity * WIDTH));
        let workspace =
            self.sum(&Vec::from_iter(0..self.groups.tensor), capacity, false).workspace_words();
        let sizes = BTreeMap::from([
            (BufferId::Step, size_of::<Header>() as u64),
            (PART, part),
            (WORKSPACE, 4 * workspace),
            (TOTAL, part),
            (GATHERED, if gathers { tensor * part } else { 0 }),
            (PASSED_ON, part),
        ]);
        self.machine.allocate(&vec![sizes; self.machine.cards().len()])?;
        let launch = |kernel| Launch { card: 0, scope: "start-up".into(), ops: Vec::new(), kernel };
        let mut plan = Plan::of(kernels.into_iter().map(launch).collect());
        plan.shape = StepShape { family: self.family, rows: capacity, ..plan.shape };
        self.machine.prepare(&plan)
    }

    fn run(
        &mut self,
        plan: PlanId,
        rows: u32,
        reads: &[(usize, BufferId, usize)],
    ) -> Result<Reads> {
        let header = [Header { rows, ..Header::zeroed() }];
        let writes = [(BufferId::Step, 0, cast_slice(&header))];
        let ticket = self.machine.submit(Job { writes: &writes, plan, context: 1, reads })?;
        self.machine.wait(ticket, &Deadline::after(PATIENCE))
    }

    /// Every pair of cards that the layout joins must pass on the right bits, step after step.
    pub(super) fn check(&mut self) -> Result<()> {
        let (capacity, Groups { tensor, .. }) = (CHECKED_ROWS[0], self.groups);
        let stages = self.groups.stages();
        let gathers =
            stages.map(|cards| Self::exchange(&cards, &cards, GATHERED, capacity)).collect();
        let kernels = [self.sums(capacity, false), gathers, self.sends(capacity)].concat();
        let plan = self.prepare(kernels, capacity, true)?;

        let (mut rng, words) = (fastrand::Rng::with_seed(1), (capacity * WIDTH) as usize);
        for rows in CHECKED_ROWS {
            let part = |_| (0..words).map(|_| (rng.f32() - 0.5).to_bits()).collect();
            let parts: Vec<Vec<u32>> = (0..self.groups.cards()).map(part).collect();
            for (card, part) in self.machine.cards().iter().zip(&parts) {
                card.stream.write(card.address(PART, 0, 4 * words), cast_slice(part))?;
            }
            let of_card = |card| {
                [(TOTAL, words), (GATHERED, tensor * words), (PASSED_ON, words)]
                    .map(|(buffer, words)| (card, buffer, words))
            };
            let found =
                self.run(plan, rows, &Vec::from_iter((0..parts.len()).flat_map(of_card)))?;

            let active = ..(rows * WIDTH) as usize;
            for (card, [total, gathered, passed_on]) in found.as_chunks().0.iter().enumerate() {
                let stage = &parts[card / tensor * tensor..][..tensor];
                let is_right = (tensor == 1 || total[active] == add_in_order(stage)[active])
                    && gathered
                        .chunks(words)
                        .zip(stage)
                        .all(|(got, sent)| got[active] == sent[active])
                    && (card < tensor || passed_on[active] == parts[card - tensor][active]);
                if !is_right {
                    let id = self.machine.cards()[card].stream.context.id;
                    return Err(DeviceError::new(format!("card {id} was given wrong data")));
                }
            }
        }
        Ok(())
    }

    pub(super) fn time(&mut self, rows: u32) -> Result<Timing> {
        let rounded = self.family == Family::Prefill;
        let (once, received_bytes) = match self.groups.tensor {
            1 => (self.sends(rows), 4 * WIDTH),
            tensor => {
                let sum = self.sum(&Vec::from_iter(0..tensor), rows, rounded);
                (self.sums(rows, rounded), sum.received_bytes_per_row())
            }
        };
        let count = TIMED_SUMS[usize::from(rounded)];
        let plan = self.prepare(vec![once; count as usize].concat(), rows, false)?;
        let (began, mut time) = (Instant::now(), Duration::MAX);
        for _ in (0..MOST_ROUNDS).take_while(|&round| round == 0 || began.elapsed() < TIMING) {
            let started = Instant::now();
            self.run(plan, rows, &[])?;
            time = time.min(started.elapsed() / count);
        }
        Ok(Timing { rows, received_bytes: rows * received_bytes, time })
    }
}

/// As a [`Sum`] is defined.
fn add_in_order(parts: &[Vec<u32>]) -> Vec<u32> {
    let cleared = |word: u32| f32::from_bits(word & !3);
    let column = |at: usize| parts.iter().map(|part| cleared(part[at])).sum::<f32>();
    (0..parts[0].len()).map(|at| column(at).to_bits() & !3).collect()
}
