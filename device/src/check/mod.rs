//! Checks a device's kernels against the CPU's, one launch at a time.
//!
//! A [`Case`] is a model with random weights and one step of it. The CPU runs the step; before each
//! launch, the device under test is given the CPU's inputs, so that errors neither add up nor hide.
//! What a launch is to write is first filled with NaN, and so is all of the cache that it should
//! not read.

mod across;
mod cases;
mod compare;
mod excerpt;
mod fetching;
mod model;
mod state;
mod transfers;

use std::collections::BTreeMap;

use bytemuck::cast_slice;
pub use cases::{Case, real_cases};
pub use excerpt::Loading;
pub use fetching::fetching;
use laguna_compiler::FastPaths;
use laguna_compiler::plan::{Access, BufferId, CacheView, Kernel, Launch, Output, Sink, Spans};
use laguna_compiler::step::NOT_FINITE;
pub use model::model;
use state::{Compiled, POISON, State};

use super::{Description, Device, DeviceError, Job};

/// How one launch did.
#[derive(Clone, Debug)]
pub struct Finding {
    pub card: usize,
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
    let cards = device.cards().to_vec();
    start_up_as(device, &cards).await
}

/// The same without fast paths: a device is of use even if those fail.
pub async fn plain_start_up(device: &mut dyn Device) -> Result<(), DeviceError> {
    let mut cards = device.cards().to_vec();
    cards.iter_mut().for_each(|card| card.capabilities.fast = FastPaths::NONE);
    start_up_as(device, &cards).await
}

async fn start_up_as(device: &mut dyn Device, cards: &[Description]) -> Result<(), DeviceError> {
    for (card, description) in cards.iter().enumerate() {
        for case in cases::start_up() {
            let findings = run_on(device, card, description, &case).await?;
            require_agreement(&case, findings, cards.len())?;
        }
    }
    if cards.len() > 1 {
        transfers::between_all_cards(device).await?;
    }
    // Give the buffers back.
    device.allocate(&vec![BTreeMap::new(); cards.len()]).await
}

fn require_agreement(case: &Case, findings: Vec<Finding>, cards: usize) -> Result<(), DeviceError> {
    for Finding { card, launch, outcome, .. } in findings {
        let on = if cards > 1 { format!("on card {card}, ") } else { String::new() };
        outcome.map_err(|problem| {
            DeviceError::new(format!(
                "{on}{launch} ({}) disagrees with the CPU: {problem}",
                case.name
            ))
        })?;
    }
    Ok(())
}

/// Checks a case on the device's first card.
pub async fn run(device: &mut dyn Device, case: &Case) -> Result<Vec<Finding>, DeviceError> {
    let description = device.cards()[0].clone();
    run_on(device, 0, &description, case).await
}

async fn run_on(
    device: &mut dyn Device,
    card: usize,
    description: &Description,
    case: &Case,
) -> Result<Vec<Finding>, DeviceError> {
    let mut state = State::new(case, Compiled::new(case, description)?, None)?;
    let cards = [card];
    compare_launches(device, &mut state, case, |_| &cards).await
}

/// Those of the first card. The others' only make its inputs.
fn is_compared(launch: &Launch) -> bool {
    launch.card == 0 && !launch.kernel.crosses_cards()
}

/// Runs the step on the CPU, and each launch to be compared on the cards that `cards_for` names.
async fn compare_launches<'a>(
    device: &mut dyn Device,
    state: &mut State,
    case: &Case,
    mut cards_for: impl FnMut(&Kernel) -> &'a [usize],
) -> Result<Vec<Finding>, DeviceError> {
    let plan = state.plan.clone();
    let mut findings = Vec::new();
    let mut last_written = Vec::new();
    for launch in plan.launches.iter().filter(|launch| launch.kernel.runs_at(case.context())) {
        if !is_compared(launch) {
            state.launch(launch);
            if launch.kernel.crosses_cards() {
                last_written.clear();
            }
            continue;
        }
        let bindings = launch.kernel.bindings();
        let written = bindings.iter().filter(|(_, access)| *access == Access::Write);
        let written: Vec<BufferId> = written.map(|&(buffer, _)| buffer).collect();
        // Launches that share a result follow one another, and each must leave the others' part.
        for &buffer in &written {
            if matches!(buffer, BufferId::Scratch(_)) && !last_written.contains(&buffer) {
                state.words(buffer).fill(POISON);
            }
        }
        let cards = if (case.checks)(&launch.kernel) { cards_for(&launch.kernel) } else { &[] };
        let mut results = Vec::new();
        for &card in cards {
            let launch = Launch { card, ..launch.clone() };
            results.push((run_alone(device, state, launch.clone(), &written).await?, launch));
        }
        state.launch(launch);
        findings.extend(
            results.into_iter().map(|(found, launch)| judge(case, &launch, &written, found, state)),
        );
        last_written = written;
    }

    // Had NaN spread on the CPU, it could have matched the device's for the wrong reason.
    let (_, tokens) = plan.output(Output::Tokens).expect("every plan gives tokens");
    if state.words(tokens.buffer)[0] == NOT_FINITE {
        return Err(DeviceError::new(format!("{}: the CPU's own result is not finite", case.name)));
    }
    Ok(findings)
}

/// Has the device compile all of a step's kernels at once, which it may do on several threads.
async fn compile_together(
    device: &mut dyn Device,
    card: usize,
    description: &Description,
    state: &State,
) -> Result<(), DeviceError> {
    if description.memory.usable(0.5).is_none_or(|room| room < state.sizes.values().sum()) {
        return Ok(());
    }
    allocate_on(device, card, &state.sizes).await?;
    let compared = state.plan.launches.iter().filter(|launch| is_compared(launch));
    let launches = compared.map(|launch| Launch { card, ..launch.clone() }).collect();
    device.prepare(&state.plan.with_launches(launches)).await.map(drop)
}

async fn allocate_on(
    device: &mut dyn Device,
    card: usize,
    sizes: &BTreeMap<BufferId, u64>,
) -> Result<(), DeviceError> {
    let mut buffers = vec![BTreeMap::new(); device.cards().len()];
    buffers[card] = sizes.clone();
    device.allocate(&buffers).await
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
    allocate_on(device, card, &sizes).await?;
    for &buffer in sizes.keys() {
        for range in state.filled(buffer) {
            let bytes: &[u8] = cast_slice(state.words(buffer));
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

/// An id has the bits of a subnormal float, which a GPU may flush to zero.
fn writes_only_floats(kernel: &Kernel) -> bool {
    match kernel {
        Kernel::Matmul(matmul) => matmul.route.is_none(),
        _ => matches!(kernel, Kernel::Map(_) | Kernel::Attention(_) | Kernel::Spans(_)),
    }
}

fn written_cache(spans: &Spans, buffer: BufferId) -> Option<&CacheView> {
    spans.jobs.iter().find_map(|job| match &job.sink {
        Sink::Cache(cache, _) if cache.shards.contains(&buffer) => Some(cache),
        _ => None,
    })
}

fn judge(
    case: &Case,
    launch: &Launch,
    written: &[BufferId],
    found: Vec<Vec<u32>>,
    state: &mut State,
) -> Finding {
    let (mut outcome, mut peak) = (Ok(0.0_f32), 0.0_f32);
    let stages = launch.kernel.stages().unwrap_or_else(|| vec![launch.kernel.clone()]);
    let is_spared = case.spares_rounding && launch.kernel.is_rounded();
    let tolerance = compare::tolerance(&launch.kernel, is_spared);
    let results = written.iter().zip(found);
    for (&buffer, mut found) in results.filter(|(id, _)| !launch.kernel.workspaces().contains(id)) {
        let expected = state.words(buffer);
        let writer =
            stages.iter().find(|stage| stage.bindings().contains(&(buffer, Access::Write)));
        let compared = match writer.expect("a launch writes what its stages do") {
            Kernel::Group(group) => {
                compare::sort_within_experts(&mut found, group.out);
                compare::integers(expected, &found)
            }
            Kernel::SliceMax(slices) => {
                compare::edited_logits(expected, &found, buffer == slices.maxima.buffer)
            }
            Kernel::Sample(_) => compare::integers(expected, &found),
            Kernel::Spans(spans) if let Some(cache) = written_cache(spans, buffer) => {
                compare::cached(expected, &found, cache)
            }
            _ => {
                peak = peak.max(compare::peak(expected));
                let paired = matches!(writer, Some(Kernel::Matmul(matmul)) if matmul.paired);
                if paired {
                    compare::products(expected, &found, tolerance, is_spared)
                } else if writer.is_some_and(writes_only_floats) {
                    compare::floats(expected, &found, tolerance)
                } else {
                    compare::floats_and_ids(expected, &found, tolerance)
                }
            }
        };
        outcome = outcome.and_then(|worst| Ok(worst.max(compared?)));
    }
    let Launch { card, scope, kernel, .. } = launch;
    Finding {
        card: *card,
        kernel: kernel.name(),
        launch: format!("{} in {scope}: {}", kernel.name(), kernel.detail()),
        outcome,
        peak,
    }
}
