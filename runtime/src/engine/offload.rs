//! Gives a program its memory, with any experts that live on the host, and says what went where.

use std::collections::BTreeSet;

use laguna_compiler::config::Mlp;
use laguna_compiler::plan::Plan;
use laguna_compiler::{Footprint, Options, Program, human_bytes};
use laguna_device::experts::Served;
use laguna_device::{Device, DeviceError, check};

use crate::{Blueprint, OpenDevice};

/// The device, connected and with the program's buffers. The host serves its experts unless its
/// cards can fetch them.
pub(super) async fn allocate(
    open: OpenDevice,
    options: &Options,
    program: &Program,
) -> Result<Box<dyn Device>, DeviceError> {
    let OpenDevice { mut device, cards, needs_check, .. } = open;
    let (hosted, used) = (program.footprint().host, 0..options.layout.cards());
    let mut fetches = !options.offload.cpu_computes
        && cards[used.clone()].iter().all(|card| card.capabilities.fast.fetches_experts);
    for card in used.filter(|_| hosted > 0 && needs_check) {
        if fetches && let Err(error) = check::fetching(device.as_mut(), card).await {
            tracing::warn!("the fast path fetches_experts is turned off: {error}");
            fetches = false;
        }
    }
    device.connect(&options.layout)?;
    let mut unpinned = None;
    if hosted == 0 || fetches {
        match device.allocate(&program.buffers).await {
            Err(error) if hosted > 0 => unpinned = Some(error),
            allocated => return allocated.map(|()| device),
        }
    }
    // If it was the card's memory that was short, this fails too.
    let mut served = Served::new(device, options.offload.cpu_computes);
    served.allocate(&program.buffers).await?;
    if let Some(error) = unpinned {
        tracing::warn!(
            "{} of experts could not be pinned, so the host copies the misses, which is slower: {error}",
            human_bytes(hosted)
        );
    }
    Ok(Box::new(served))
}

/// For the log.
pub(super) fn placement(blueprint: &Blueprint, options: &Options, program: &Program) -> String {
    let Footprint { weights, slots, host, .. } = program.footprint();
    let (weights, requests) = (human_bytes(weights), options.max_sequences);
    if host == 0 {
        return format!(
            "all {weights} of weights are on the device; {requests} requests run at once"
        );
    }
    let admissions = || program.plans.iter().flat_map(Plan::admissions).map(|(_, admit)| admit);
    let hosted = admissions().map(|admit| admit.layer.index).collect::<BTreeSet<_>>().len();
    let sparse =
        blueprint.config.layers.iter().filter(|it| matches!(it.mlp, Mlp::Sparse(_))).count();
    let beyond = blueprint.config.layers.len().saturating_sub(options.offload.layers as usize);
    let others = match (sparse - hosted, beyond) {
        (0, _) => String::new(),
        (count, 0) => format!(", with the experts of {count} layers that mix formats"),
        (count, _) => format!(", with the experts of {count} layers that RAM has no room for"),
    };
    let misses = if options.offload.cpu_computes { "the CPU computes" } else { "it is sent" };
    format!(
        "{} of experts are in host memory; the device keeps {:.0}% of them in {}, and {misses} the others as needed; \
         it holds {weights} of other weights{others}; {requests} requests run at once",
        human_bytes(host),
        100.0 * (slots as f64 / host as f64).min(1.0),
        human_bytes(slots),
    )
}
