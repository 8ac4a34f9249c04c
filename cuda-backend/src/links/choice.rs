//! Chooses how cards exchange values, for decode and for prefill apart.

use std::time::Duration;

use laguna_compiler::plan::Family;
use laguna_device::{Deadline, DeviceError};

use super::near::pinned_near;
use super::trial::Bench;
use super::{Groups, Links, Nccl, Timing, Transport, Trial, repeats_a_card};
use crate::Result;
use crate::machine::Machine;

const VARIABLE: &str = "LAGUNA_CUDA_TRANSPORT";
const FAMILIES: [Family; 2] = [Family::Decode, Family::Prefill];

/// How long NCCL may take to connect: beside other transports, and if it was asked for.
const NCCL_PATIENCE: Duration = Duration::from_secs(10);
const ASKED_NCCL_PATIENCE: Duration = Duration::from_secs(120);
/// For the cards to come to rest after a transport has failed.
const RECOVERY: Duration = Duration::from_secs(30);
/// A token alone, and with seven drafts.
const DECODE_ROWS: [u32; 2] = [1, 8];
/// Prefill is timed at the first of these at which a sum takes long enough to show the link's rate.
const PREFILL_ROWS: [u32; 4] = [16, 64, 256, 1024];
const LONG_SUM: Duration = Duration::from_millis(2);

/// The transport that the environment asks for, if any.
pub(crate) fn asked() -> Result<Option<Transport>> {
    let asked = std::env::var_os(VARIABLE).unwrap_or_default();
    let named = Transport::ALL.into_iter().find(|transport| asked == transport.name());
    if named.is_none() && !asked.is_empty() && asked != "auto" {
        return Err(DeviceError::new(format!(
            "{VARIABLE} is {asked:?}: use auto, mailbox, peer, nccl or host"
        )));
    }
    Ok(named)
}

/// Sets the machine's links, and says why. It leaves the machine with no buffers.
pub(crate) fn choose(
    machine: &mut Machine,
    groups: Groups,
    asked: Option<Transport>,
) -> Result<()> {
    match asked {
        _ if groups.cards() == 1 => Ok(()),
        Some(transport) => take(machine, groups, transport),
        None => take_the_fastest(machine, groups),
    }
}

fn take(machine: &mut Machine, groups: Groups, transport: Transport) -> Result<()> {
    disconnect(machine)?;
    let name = transport.name();
    let failed = |error| DeviceError::new(format!("{VARIABLE} asks for {name}, but {error}"));
    open(machine, groups, transport, ASKED_NCCL_PATIENCE).map_err(failed)?;
    machine.links.decode = transport;
    machine.links.prefill = if transport.has_mailboxes() { Transport::Host } else { transport };
    for family in FAMILIES {
        Bench { machine, groups, family }.check().map_err(failed)?;
    }
    tracing::info!("cards exchange through the transport {name}, as {VARIABLE} asks");
    machine.allocate(&[])
}

fn take_the_fastest(machine: &mut Machine, groups: Groups) -> Result<()> {
    let trials = try_all(machine, groups)?;
    for family in FAMILIES {
        let phase = if family == Family::Decode { "decode" } else { "prefill" };
        let trials = || trials.iter().filter(|trial| trial.family == family);
        let found = trials().map(describe).collect::<Vec<_>>().join("; ");
        let Some(chosen) = trials().find(|trial| trial.is_chosen) else {
            return Err(DeviceError::new(format!("the cards cannot exchange values: {found}")));
        };
        let name = chosen.transport.name();
        tracing::info!("in {phase}, cards exchange through the transport {name} ({found})");
    }
    Ok(())
}

fn describe(trial: &Trial) -> String {
    let timing = |Timing { rows, time, .. }: &Timing| format!("{time:.0?} for {rows}");
    let outcome = match &trial.outcome {
        Ok(timings) => timings.iter().map(timing).collect::<Vec<_>>().join(" and ") + " rows",
        Err(problem) => problem.clone(),
    };
    format!("{}: {outcome}", trial.transport.name())
}

/// Tries each transport, and leaves the machine with the fastest and with no buffers.
pub(crate) fn try_all(machine: &mut Machine, groups: Groups) -> Result<Vec<Trial>> {
    disconnect(machine)?;
    let (mut trials, mut prefill_rows) = (Vec::new(), &PREFILL_ROWS[..]);
    for transport in Transport::ALL {
        // Kernels that wait for one another need not be running at once on one card.
        let mut usable = if transport.has_mailboxes() && repeats_a_card(machine.cards()) {
            Err(DeviceError::new("a card is named twice".into()))
        } else {
            open(machine, groups, transport, NCCL_PATIENCE)
        };
        (machine.links.decode, machine.links.prefill) = (transport, transport);
        for family in FAMILIES.into_iter().take(if transport.has_mailboxes() { 1 } else { 2 }) {
            let bench = Bench { machine, groups, family };
            let outcome = usable.clone().and_then(|()| measure(bench, &mut prefill_rows));
            if let (Ok(()), Err(error)) = (&usable, &outcome) {
                tracing::warn!("the transport {} failed its check: {error}", transport.name());
                recover(machine, transport)?;
                usable = Err(error.clone());
            }
            let outcome = outcome.map_err(|error| error.to_string());
            trials.push(Trial { transport, family, is_chosen: false, outcome });
        }
        // What has failed in one family is trusted in neither.
        if let Err(error) = usable {
            let own = trials.iter_mut().filter(|trial| trial.transport == transport);
            own.for_each(|trial| trial.outcome = Err(error.to_string()));
        }
    }

    machine.allocate(&[])?;
    let [decode, prefill] = FAMILIES.map(|family| {
        let own = trials.iter_mut().filter(|trial| trial.family == family);
        let best =
            own.filter_map(|trial| Some((cost(trial)?, trial))).min_by_key(|(cost, _)| *cost);
        best.map_or(Transport::Host, |(_, trial)| {
            trial.is_chosen = true;
            trial.transport
        })
    });
    let Links { nccl, alarm, .. } = std::mem::take(&mut machine.links);
    let nccl = nccl.filter(|_| [decode, prefill].contains(&Transport::Nccl));
    machine.links = Links { decode, prefill, nccl, alarm };
    Ok(trials)
}

fn cost(trial: &Trial) -> Option<Duration> {
    let time: Duration = trial.outcome.as_ref().ok()?.iter().map(|timing| timing.time).sum();
    // Copies overlap with another step's arithmetic, which takes about as long. NCCL's kernels do not.
    let waits_alone = (trial.family, trial.transport) == (Family::Prefill, Transport::Nccl);
    Some(if waits_alone { 2 * time } else { time })
}

/// Leaves `prefill_rows` with the one size at which the next transport is to be timed.
fn measure(mut bench: Bench, prefill_rows: &mut &[u32]) -> Result<Vec<Timing>> {
    bench.check()?;
    if bench.family == Family::Decode {
        return DECODE_ROWS.into_iter().map(|rows| bench.time(rows)).collect();
    }
    loop {
        let timing = bench.time(prefill_rows[0])?;
        if timing.time >= LONG_SUM || prefill_rows.len() == 1 {
            *prefill_rows = &prefill_rows[..1];
            return Ok(vec![timing]);
        }
        *prefill_rows = &prefill_rows[1..];
    }
}

fn disconnect(machine: &mut Machine) -> Result<()> {
    machine.drain()?;
    machine.allocate(&[])?;
    machine.links = Links::default();
    Ok(())
}

/// Gives the machine's links what the transport needs.
fn open(
    machine: &mut Machine,
    groups: Groups,
    transport: Transport,
    patience: Duration,
) -> Result<()> {
    let cards = machine.cards();
    if transport == Transport::Peer {
        for (from, to) in
            groups.pairs().filter(|(from, to)| from / groups.tensor == to / groups.tensor)
        {
            let [from, to] = [from, to].map(|card| &cards[card].stream.context);
            if !from.reach(to)? {
                let problem = format!("card {} has no peer access to card {}", from.id, to.id);
                return Err(DeviceError::new(problem));
            }
        }
    }
    if transport == Transport::Nccl {
        let opened = Nccl::open(&cards[..groups.cards()], groups, patience);
        // Its first calls may have left kernels waiting, until they were aborted.
        machine.drain_by(&Deadline::after(RECOVERY))?;
        machine.links.nccl = Some(opened?);
    } else if transport.has_mailboxes() && machine.links.alarm.is_none() {
        machine.links.alarm = Some(pinned_near(&cards[0], 1)?);
    }
    Ok(())
}

fn recover(machine: &mut Machine, transport: Transport) -> Result<()> {
    machine.abort(transport);
    machine.drain_by(&Deadline::after(RECOVERY))?;
    machine.allocate(&[])?;
    // The kernels have ended, and a new alarm is not one that was raised.
    if transport.has_mailboxes() {
        machine.links.alarm = Some(pinned_near(&machine.cards()[0], 1)?);
    }
    Ok(())
}
