//! Chooses how cards exchange values.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use laguna_compiler::plan::{BufferId, Exchange, Kernel, Launch, Piece, Plan, Rows};
use laguna_device::{DeviceError, Job};

use crate::Result;
use crate::machine::Machine;
use crate::nccl::Nccl;

const VARIABLE: &str = "LAGUNA_CUDA_TRANSPORT";

/// What a card contributes to a sum when S 2.1 verifies seven drafts.
const PART_WORDS: usize = 8 * 3072;
const EXCHANGES: u32 = 16;
const ROUNDS: usize = 5;

const PART: BufferId = BufferId::Scratch(0);
const GATHERED: BufferId = BufferId::Scratch(1);

/// Leaves `machine.nccl` set if NCCL is to be the transport, and says why.
pub(crate) fn choose(machine: &mut Machine, ids: &[usize]) -> Result<()> {
    let asked = std::env::var_os(VARIABLE).unwrap_or_default();
    match asked.to_str() {
        Some("" | "auto" | "host" | "nccl") if ids.len() == 1 => {}
        Some("" | "auto") => take_the_faster(machine, ids)?,
        Some("host") => tracing::info!("cards exchange through host memory, as {VARIABLE} asks"),
        Some("nccl") => {
            machine.nccl = Some(Nccl::open(ids)?);
            tracing::info!("cards exchange through NCCL, as {VARIABLE} asks");
        }
        _ => {
            return Err(DeviceError::new(format!(
                "{VARIABLE} is {asked:?}: use auto, nccl or host"
            )));
        }
    }
    Ok(())
}

fn take_the_faster(machine: &mut Machine, ids: &[usize]) -> Result<()> {
    let nccl = match Nccl::open(ids) {
        Ok(nccl) => nccl,
        Err(error) => {
            tracing::info!("cards exchange through host memory: {error}");
            return Ok(());
        }
    };
    let host = time_all_gather(machine)?;
    machine.nccl = Some(nccl);
    let nccl = match time_all_gather(machine) {
        Ok(time) => time,
        // NCCL connects on first use, and only then finds out if /dev/shm is too small.
        Err(error) => {
            tracing::warn!("cards exchange through host memory: {error}");
            machine.abort_nccl();
            machine.drain()?;
            return machine.allocate(&[]);
        }
    };
    // A transport that garbles data loses. If both do, the start-up check of the links says so.
    let take_nccl = nccl.unwrap_or(Duration::MAX) < host.unwrap_or(Duration::MAX);
    if !take_nccl {
        machine.nccl = None;
    }
    let report =
        |time: Option<_>| time.map_or("gave wrong data".into(), |time| format!("took {time:.0?}"));
    tracing::info!(
        "cards exchange through {}: an all-gather {} with NCCL and {} through host memory",
        if take_nccl { "NCCL" } else { "host memory" },
        report(nccl),
        report(host),
    );
    Ok(())
}

/// The time of one all-gather in a decode step, if it delivers the right words.
fn time_all_gather(machine: &mut Machine) -> Result<Option<Duration>> {
    let cards = machine.cards.len();
    let sizes = BTreeMap::from([
        (PART, 4 * PART_WORDS as u64),
        (GATHERED, (4 * PART_WORDS * cards) as u64),
    ]);
    machine.allocate(&vec![sizes; cards])?;
    let expected: Vec<u32> = (1..=(cards * PART_WORDS) as u32).collect();
    for (card, part) in machine.cards.iter().zip(expected.chunks(PART_WORDS)) {
        card.stream.write(card.address(PART, 0, 4 * PART_WORDS), bytemuck::cast_slice(part))?;
    }
    machine.drain()?;
    let job =
        Job { writes: &[], plan: machine.prepare(&all_gathers(cards))?, context: 1, reads: &[] };

    let reads: Vec<_> = (0..cards).map(|card| (card, GATHERED, expected.len())).collect();
    let sound =
        machine.complete(Job { reads: &reads, ..job })?.iter().all(|found| *found == expected);
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let started = Instant::now();
        machine.complete(Job { reads: &[(0, GATHERED, 1)], ..job })?;
        best = best.min(started.elapsed() / EXCHANGES);
    }
    machine.allocate(&[])?;
    Ok(sound.then_some(best))
}

fn all_gathers(cards: usize) -> Plan {
    let exchange = Exchange {
        rows: Rows { outputs: false, capacity: 1, slots: 1 },
        sources: (0..cards)
            .map(|card| Piece { card, buffer: PART, words: PART_WORDS as u32 })
            .collect(),
        destinations: (0..cards).map(|card| (card, GATHERED)).collect(),
    };
    let launch = Launch {
        card: 0,
        scope: "start-up".into(),
        ops: Vec::new(),
        kernel: Kernel::Exchange(exchange),
    };
    Plan::of(vec![launch; EXCHANGES as usize])
}
