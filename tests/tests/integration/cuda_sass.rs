//! The CUDA kernels of the real models through the real compiler. None of this needs a GPU.

mod decode;

use std::collections::BTreeSet;
use std::process::Command;

use laguna_compiler::format::{CacheElement, Float, Format};
use laguna_compiler::plan::{Family, Kernel, Plan};
use laguna_compiler::tensors::Role;
use laguna_compiler::{Layout, Offload, Options, compile_shapes};
use laguna_cuda::kernels::{Card, Emitter, Source};
use laguna_cuda::nvrtc;
use laguna_runtime::{Blueprint, Settings};
use laguna_tests::{config, exhaustive};

pub(crate) const RTX_3090: Card = Card {
    compute_capability: (8, 6),
    multiprocessors: 82,
    shared_bytes: 99 << 10,
    has_watchdog: false,
};
pub(crate) const H100: Card = Card {
    compute_capability: (9, 0),
    multiprocessors: 132,
    shared_bytes: 227 << 10,
    has_watchdog: false,
};
/// The templates that are kernels.
const KINDS: usize = 18;

/// A model's plans for a few kinds of step, with a `format` in place of some that its config declares.
pub(crate) fn plans(
    card: &Card,
    (name, drafter): (&str, Option<&str>),
    format: impl Fn(&str) -> Option<Format>,
    adjust: impl FnOnce(Options) -> Options,
) -> Vec<Plan> {
    let (blueprint, mut formats) =
        Blueprint::from_configs(&config(name), drafter.map(config).as_deref())
            .expect("valid configs");
    for (declared, matrix) in formats.iter_mut().zip(&blueprint.model.tensors().matrices) {
        *declared = format(&matrix.module).unwrap_or(*declared);
    }
    let options = adjust(Settings::default().options(&blueprint).expect("valid settings"));
    let draft = drafter.map(|_| (Role::Drafter, Family::Decode, 8));
    let decode = [1, 8, 16].map(|rows| (Role::Target, Family::Decode, rows));
    let prefill = [64, options.prefill_rows].map(|rows| (Role::Target, Family::Prefill, rows));
    let shapes: Vec<_> = (draft.into_iter().chain(decode).chain(prefill))
        .map(|(role, family, rows)| options.step_shape(role, family, rows))
        .collect();
    let cards = vec![card.capabilities(); options.layout.cards()];
    compile_shapes(&blueprint.model, &formats, &cards, &options, &shapes)
        .expect("it compiles")
        .plans
}

/// The plans of S with its drafter, whole and cut as a rig would cut it, and of XS with 4-bit experts and an f32 cache.
fn real_plans(card: &Card) -> Vec<Plan> {
    let s = [1, 4, 8].map(|tensor| {
        let cut = |options| Options { layout: Layout { tensor, ..Layout::one_card() }, ..options };
        plans(card, ("s-2.1-w8a16", Some("s-2.1-dflash")), |_| None, cut)
    });
    let int4 = |module: &str| {
        module.contains(".experts.").then_some(Format::int(4, 32, Float::Bf16, true))
    };
    let f32_cache = |options| Options { cache_element: CacheElement::F32, ..options };
    [s.concat(), plans(card, ("xs-2.1", None), int4, f32_cache)].concat()
}

/// Prefill then takes the kernel with two products. `cuda_rounded` has the other in each format.
fn exact(options: Options) -> Options {
    Options { round_inputs: false, ..options }
}

pub(crate) fn kernels(plans: Vec<Plan>) -> impl Iterator<Item = Kernel> {
    plans.into_iter().flat_map(|plan| plan.launches).map(|launch| launch.kernel)
}

pub(crate) fn disassemble(cubin: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(file.path(), cubin).expect("room for a cubin");
    let output =
        Command::new("nvdisasm").arg("-c").arg(file.path()).output().expect("nvdisasm runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Compiles each of the `kernels`, which must be of so many `kinds`.
fn check_machine_code(card: &Card, kernels: impl Iterator<Item = Kernel>, kinds: usize) {
    let mut emitter = Emitter::new(card);
    for kernel in kernels.filter(|kernel| !kernel.crosses_cards()) {
        for dispatch in emitter.emit(&kernel) {
            assert!(dispatch.shared_bytes <= RTX_3090.shared_bytes, "{}", kernel.detail());
        }
    }
    let names: BTreeSet<&str> = emitter.sources().iter().map(|source| source.name).collect();
    assert_eq!(names.len(), kinds, "not every kernel is here: {names:?}");

    for Source { name, text } in emitter.sources() {
        let compiled = nvrtc::compile(name, text, card.compute_capability)
            .unwrap_or_else(|problem| panic!("{problem}"));
        let log = &compiled.log;
        println!("{name}: {}", log.lines().find(|line| line.contains("registers")).unwrap_or(log));
        let in_registers = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
        assert!(log.contains(in_registers), "{name} uses local memory:\n{log}");
        if !name.starts_with("matmul") && !name.starts_with("attention") {
            continue;
        }
        let sass = disassemble(&compiled.cubin);
        assert!(sass.contains("HMMA.16816.F32"), "{name} does not use tensor cores");
        let wide_copy = |line: &str| line.contains("LDGSTS") && line.contains(".128");
        assert!(sass.lines().any(wide_copy), "{name} has no asynchronous 128-bit load");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_sm_86_onto_tensor_cores_without_spills() {
    check_machine_code(&RTX_3090, kernels(real_plans(&RTX_3090)), KINDS);
}

#[test]
#[ignore = "long; needs NVRTC"]
fn every_kernel_compiles_for_sm_90_onto_tensor_cores_without_spills() {
    check_machine_code(&H100, kernels(real_plans(&H100)), KINDS);
}

#[test]
#[ignore = "needs NVRTC"]
fn experts_from_slots_compile_without_spills() {
    let offload =
        Offload { layers: 3, most_share: 1.0, slot_bytes: vec![u64::MAX], ..Offload::default() };
    let q4_k = |module: &str| module.contains("expert").then_some(Format::Q4_K);
    let plans = plans(&RTX_3090, ("xs-2.1", None), q4_k, |options| Options { offload, ..options });
    let is_new = |kernel: &Kernel| match kernel {
        Kernel::Matmul(matmul) => matmul.experts.is_some_and(|experts| experts.places.is_some()),
        other => matches!(other, Kernel::Admit(_)),
    };
    check_machine_code(&RTX_3090, kernels(plans).filter(is_new), 5);
}

#[test]
#[ignore = "needs NVRTC"]
fn the_int8_cache_compiles_without_spills() {
    let int8 = |options| Options { cache_element: CacheElement::Int8, ..options };
    let all = kernels(plans(&RTX_3090, ("xs-2.1", None), |_| None, int8));
    let chosen = all.filter(|kernel| matches!(kernel, Kernel::Attention(_) | Kernel::Spans(_)));
    check_machine_code(&RTX_3090, chosen, 3);
}

/// Unless the run is exhaustive, only the experts' gate and up, in the formats that need the most registers.
#[test]
#[ignore = "needs NVRTC"]
fn each_weight_format_compiles_without_spills() {
    for (name, format) in Format::NAMED {
        if exhaustive() || ["q2_k", "q5_k", "nvfp4", "iq1_m", "iq3_s"].contains(&name) {
            println!("{name}");
            let plans = plans(&RTX_3090, ("xs-2.1", None), |_| Some(format), exact);
            let chosen = kernels(plans).filter(|kernel| match kernel {
                Kernel::Matmul(matmul) if matmul.select.is_none() => {
                    exhaustive()
                        || (matmul.paired && matmul.experts.is_some() && matmul.tile_rows >= 16)
                }
                other => matches!(other, Kernel::Embed(_)),
            });
            check_machine_code(&RTX_3090, chosen, 3);
        }
    }
}

#[test]
fn large_prefill_matmuls_and_attention_give_every_multiprocessor_a_block() {
    let mut emitter = Emitter::new(&RTX_3090);
    let plans = real_plans(&RTX_3090);
    let short_prefill =
        |plan: &&Plan| plan.shape.family == Family::Prefill && plan.shape.rows <= 64;
    for launch in plans.iter().filter(|plan| !short_prefill(plan)).flat_map(|plan| &plan.launches) {
        let large = match &launch.kernel {
            // The decode matmul has a finer test of its own.
            Kernel::Matmul(matmul) if matmul.family == Family::Decode => false,
            Kernel::Matmul(_) => launch.kernel.cost(0).weight_bytes > 8 << 20,
            Kernel::Attention(attention) => attention.window.is_none(),
            _ => false,
        };
        if large {
            let blocks: u32 = emitter.emit(&launch.kernel).last().unwrap().grid.iter().product();
            let detail = launch.kernel.detail();
            assert!(blocks >= RTX_3090.multiprocessors, "{detail}: {blocks} blocks");
        }
    }
}

/// GGUF files stack matrices of different types, and such a kernel holds a loop for each.
#[test]
#[ignore = "needs NVRTC"]
fn mixed_formats_compile_without_spills() {
    let format = |module: &str| match module.rsplit('.').next() {
        _ if module.contains("shared_expert") => Some(Format::Q8_0),
        Some("v_proj" | "down_proj") => Some(Format::Q6_K),
        Some("g_proj") => Some(Format::Float(Float::F16)),
        _ => Some(Format::Q4_K),
    };
    let all = kernels(plans(&RTX_3090, ("xs-2.1", None), format, exact));
    let mixed = all.filter(|kernel| {
        let Kernel::Matmul(matmul) = kernel else { return false };
        let parts = &matmul.weights.parts;
        parts.iter().any(|part| part.format != parts[0].format)
            && (exhaustive() || matmul.tile_rows == 16)
    });
    check_machine_code(&RTX_3090, mixed, 2);
}
