//! `laguna-rt doctor`.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Result, ensure};
use laguna_compiler::human_bytes;
use laguna_cuda::Cuda;
use laguna_device::cpu::Cpu;
use laguna_device::gpu::{self, Adapter};
use laguna_device::{Description, Device, Memory, check};
use pollster::block_on;

use crate::device::BackendName;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Which devices to check: auto is all that there are, and the others fail if there is none
    #[arg(long, default_value = "auto")]
    backend: BackendName,
    /// Keep each wgpu adapter to WebGPU's default limits, with no optional feature
    #[arg(long)]
    portable: bool,
    /// Run only the start-up check, not the one at Laguna's real dimensions
    #[arg(long)]
    quick: bool,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let out = &mut stdout();
    describe(out, "", &Cpu::new().cards()[0])?;
    writeln!(out, "  the reference that other devices are checked against")?;
    let mut outcomes = Vec::new();
    if matches!(args.backend, BackendName::Auto | BackendName::Cuda) {
        match laguna_cuda::cards() {
            Ok(cards) => outcomes.push(("CUDA".into(), examine_cuda(out, &cards, args.quick))),
            Err(error) if args.backend == BackendName::Auto => writeln!(out, "\nno CUDA: {error}")?,
            Err(error) => return Err(error.into()),
        }
    }
    if matches!(args.backend, BackendName::Auto | BackendName::Wgpu) {
        let adapters = block_on(gpu::adapters());
        if adapters.is_empty() {
            ensure!(args.backend == BackendName::Auto, "wgpu found no adapter");
            writeln!(out, "\nwgpu found no adapter")?;
        }
        for (id, adapter) in adapters.iter().enumerate() {
            outcomes.push((adapter.name(), examine_adapter(out, id, adapter, &args)));
        }
    }
    let failure = |(name, outcome): (String, Result<()>)| {
        outcome.err().map(|error| format!("{name}: {error:#}"))
    };
    let failures: Vec<String> = outcomes.into_iter().filter_map(failure).collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

fn describe(
    out: &mut impl Write,
    label: &str,
    Description { name, capabilities, memory, .. }: &Description,
) -> Result<()> {
    let memory = match *memory {
        Memory::Dedicated { total, free } => {
            format!("{} of its own, {} free", human_bytes(total), human_bytes(free))
        }
        Memory::Host(bytes) => format!("{} free on the host", human_bytes(bytes)),
        Memory::Unknown => "not reported".into(),
    };
    Ok(writeln!(
        out,
        "{label}{name}\n  memory: {memory}; largest binding: {}",
        human_bytes(capabilities.max_binding_bytes)
    )?)
}

/// Every usable card gets the start-up check, and the first of each kind the full one.
fn examine_cuda(out: &mut impl Write, cards: &[Description], quick: bool) -> Result<()> {
    let usable = laguna_cuda::usable_ids();
    for (id, card) in cards.iter().enumerate() {
        describe(out, &format!("\nCUDA {id}: "), card)?;
        if !usable.as_ref().is_ok_and(|ids| ids.contains(&id)) {
            writeln!(out, "  left out: the CUDA kernels need sm_80 or later")?;
        } else if !quick && cards[..id].iter().all(|earlier| earlier.name != card.name) {
            check_real_dimensions(out, &mut Cuda::open(&[id])?)?;
        }
    }
    writeln!(out, "\nall CUDA cards, and the transfers between them")?;
    check_start_up(out, &mut Cuda::open(&usable?)?)
}

fn examine_adapter(out: &mut impl Write, id: usize, adapter: &Adapter, args: &Args) -> Result<()> {
    let mut device = block_on(adapter.open_tuned(args.portable))?;
    describe(out, &format!("\nwgpu {id}: "), &device.cards()[0])?;
    let Description { capabilities, tiling, .. } = device.cards()[0];
    let tiling = tiling.expect("a wgpu card runs WGSL");
    writeln!(
        out,
        "  kind: {:?}; storage buffers: {}; workgroup memory: {}; subgroups: {}; cooperative matrices: {}",
        adapter.kind(),
        capabilities.max_bindings,
        human_bytes(capabilities.workgroup_bytes.into()),
        match adapter.subgroup_size() {
            Some(size) =>
                format!("{size} or more, {}", if tiling.subgroups { "used" } else { "not used" }),
            None => "none".into(),
        },
        adapter.matrix_size().map_or("none".into(), |size| format!("{size} x {size}")),
    )?;
    writeln!(out, "  {tiling:?}")?;

    // After a failure at start-up, the full check tells which kernels are at fault.
    let start_up = check_start_up(out, &mut device);
    if args.quick { start_up } else { check_real_dimensions(out, &mut device).and(start_up) }
}

fn check_start_up(out: &mut impl Write, device: &mut dyn Device) -> Result<()> {
    let started = Instant::now();
    let outcome = block_on(check::start_up(device));
    let verdict = outcome.as_ref().map_or_else(ToString::to_string, |()| "ok".into());
    writeln!(out, "  start-up check: {verdict} in {:.1?}", started.elapsed())?;
    Ok(outcome?)
}

fn check_real_dimensions(out: &mut impl Write, device: &mut dyn Device) -> Result<()> {
    let mut mismatches = 0;
    for case in check::real_cases() {
        let findings = block_on(check::run(device, &case))?;
        let (before, mut worst) = (mismatches, 0.0_f32);
        for finding in &findings {
            match &finding.outcome {
                Ok(share) => worst = worst.max(*share),
                Err(problem) => {
                    mismatches += 1;
                    writeln!(out, "  MISMATCH: {}: {problem}", finding.launch)?;
                }
            }
        }
        let agreeing = findings.len() - (mismatches - before);
        let (name, total, percent) = (&case.name, findings.len(), 100.0 * worst);
        writeln!(
            out,
            "  {name}: {agreeing} of {total} launches agree, at worst by {percent:.0}% of the tolerance"
        )?;
    }
    ensure!(mismatches == 0, "{mismatches} checks disagree with the CPU");
    Ok(())
}
