//! Checks a device's kernels against the CPU's, one launch at a time.
//!
//! A [`Case`] is a model with random weights and one step of it. The CPU runs the step; before each
//! launch, the device under test is given the CPU's inputs, so that errors neither add up nor hide.
//! What a launch is to write is first filled with NaN, and so is all of the cache that it should
//! not read.

mod cases;
mod compare;
mod state;
mod transfers;

use std::collections::BTreeMap;

use bytemuck::cast_slice;
pub use cases::{Case, real_cases};
use laguna_compiler::plan::{Access, BufferId, CacheView, Kernel, Launch, Output, Sink, Spans};
use laguna_compiler::step::NOT_FINITE;
use state::{POISON, State};

use super::{Device, DeviceError, Job};

/// How one launch did.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The kernel's name, and what this launch does with it.
    pub kernel: &'static str,
    pub launch: String,
    /// The largest difference from the CPU, as a share of what is allowed; or what is wrong.
    pub outcome: Result<f32, String>,
    /// The largest magnitude among the values that it wrote.
    pub peak: f32,
}

/// Checks the main kernels on each card at a small size, and the transfers between the cards.
pub async fn start_up(device: &mut dyn Device) -> Result<(), DeviceError> {
    let cards = device.cards().len();
    for card in 0..cards {
        for case in cases::start_up() {
            for Finding { launch, outcome, .. } in run_on(device, card, &case).await? {
                let on = if cards > 1 { format!("on card {card}, ") } else { String::new() };
                outcome.map_err(|problem| {
                    DeviceError::new(format!("{on}{launch} disagrees with the CPU: {problem}"))
                })?;
            }
        }
    }
    if cards > 1 {
        transfers::between_all_cards(device).await?;
    }
    // Give the buffers back.
    device.allocate(&vec![BTreeMap::new(); cards]).await
}

/// Checks a case on the device's first card.
pub async fn run(device: &mut dyn Device, case: &Case) -> Result<Vec<Finding>, DeviceError> {
    run_on(device, 0, case).await
}

async fn run_on(
    device: &mut dyn Device,
    card: usize,
    case: &Case,
) -> Result<Vec<Finding>, DeviceError> {
    let mut state = State::new(case, &device.cards()[card])?;
    let plan = state.plan.clone();
    let mut findings = Vec::new();
    let mut last_written = Vec::new();
    for launch in plan.launches.iter().filter(|launch| launch.kernel.runs_at(case.context())) {
        let bindings = launch.kernel.bindings();
        let written = bindings.iter().filter(|(_, access)| *access == Access::Write);
        let written: Vec<BufferId> = written.map(|&(buffer, _)| buffer).collect();
        // Launches that share a result follow one another, and each must leave the others' part.
        for &buffer in &written {
            if matches!(buffer, BufferId::Scratch(_)) && !last_written.contains(&buffer) {
                state.cpu.words(buffer).fill(POISON);
            }
        }
        let checked = (case.checks)(&launch.kernel);
        let found = if checked {
            run_alone(device, &mut state, Launch { card, ..launch.clone() }, &written).await?
        } else {
            Vec::new()
        };
        state.cpu.launch(&launch.kernel);
        if checked {
            findings.push(judge(launch, &written, found, &mut state));
        }
        last_written = written;
    }

    // Had NaN spread on the CPU, it could have matched the device's for the wrong reason.
    let (_, tokens) = plan.output(Output::Tokens).expect("every plan gives tokens");
    assert_ne!(
        state.cpu.words(tokens.buffer)[0],
        NOT_FINITE,
        "{}: the reference is not finite",
        case.name
    );
    Ok(findings)
}

/// Runs one launch on the CPU's present state, with only its own buffers allocated.
async fn run_alone(
    device: &mut dyn Device,
    state: &mut State,
    launch: Launch,
    written: &[BufferId],
) -> Result<Vec<Vec<u32>>, DeviceError> {
    let bound =
        launch.kernel.bindings().into_iter().map(|(buffer, _)| (buffer, state.sizes[&buffer]));
    let sizes: BTreeMap<BufferId, u64> = bound.collect();
    let card = launch.card;
    let mut buffers = vec![BTreeMap::new(); device.cards().len()];
    buffers[card] = sizes.clone();
    device.allocate(&buffers).await?;
    for &buffer in sizes.keys() {
        for range in state.filled(buffer) {
            let bytes: &[u8] = cast_slice(state.cpu.words(buffer));
            // In pieces, so that staging stays small.
            for (offset, piece) in range.clone().step_by(1 << 24).zip(bytes[range].chunks(1 << 24))
            {
                device.write(card, buffer, offset as u64, piece)?;
            }
        }
    }
    let plan = device.prepare(&state.plan.with_launches(vec![launch])).await?;
    let reads: Vec<_> =
        written.iter().map(|&buffer| (card, buffer, sizes[&buffer] as usize / 4)).collect();
    device.complete(Job { writes: &[], plan, context: u32::MAX, reads: &reads }).await
}

fn written_cache(spans: &Spans, buffer: BufferId) -> Option<&CacheView> {
    spans.jobs.iter().find_map(|job| match &job.sink {
        Sink::Cache(cache, _) if cache.shards.contains(&buffer) => Some(cache),
        _ => None,
    })
}

fn judge(
    launch: &Launch,
    written: &[BufferId],
    found: Vec<Vec<u32>>,
    state: &mut State,
) -> Finding {
    let (mut outcome, mut peak) = (Ok(0.0_f32), 0.0_f32);
    let stages = launch.kernel.stages().unwrap_or_else(|| vec![launch.kernel.clone()]);
    let tolerance = compare::tolerance(&launch.kernel);
    let results = written.iter().zip(found);
    for (&buffer, mut found) in results.filter(|(id, _)| !launch.kernel.workspaces().contains(id)) {
        let expected = state.cpu.words(buffer);
        let writer =
            stages.iter().find(|stage| stage.bindings().contains(&(buffer, Access::Write)));
        let compared = match writer.expect("a launch writes what its stages do") {
            Kernel::Group(group) => {
                compare::sort_within_experts(&mut found, group.out);
                compare::integers(expected, &found)
            }
            Kernel::SliceMax(_) | Kernel::Sample(_) => compare::integers(expected, &found),
            Kernel::Spans(spans) if let Some(cache) = written_cache(spans, buffer) => {
                compare::cached(expected, &found, cache)
            }
            _ => {
                peak = peak.max(compare::peak(expected));
                let paired = matches!(writer, Some(Kernel::Matmul(matmul)) if matmul.paired);
                if paired {
                    compare::products(expected, &found, tolerance)
                } else {
                    compare::floats(expected, &found, tolerance)
                }
            }
        };
        outcome = outcome.and_then(|worst| Ok(worst.max(compared?)));
    }
    let Launch { scope, kernel, .. } = launch;
    Finding {
        kernel: kernel.name(),
        launch: format!("{} in {scope}: {}", kernel.name(), kernel.detail()),
        outcome,
        peak,
    }
}
