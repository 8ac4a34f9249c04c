//! Each kernel against the CPU, on seeded random shapes.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use laguna_compiler::format::{CacheElement, Float, Format};
use laguna_compiler::plan::{Family, Kernel};
use laguna_compiler::tensors::Matrix;
use laguna_device::Device;
use laguna_device::check::{self, Case, Finding};
use serde_json::{Value, json};

use crate::{Setup, exhaustive};

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn random_format(rng: &mut Rng, columns: u32) -> Format {
    let float = pick(rng, &[Float::Bf16, Float::F16, Float::F32]);
    if rng.u8(..3) == 0 {
        return Format::Float(float);
    }
    let group = pick(rng, &[32, 64, 96, columns.next_multiple_of(32)]);
    match rng.u8(..6) {
        0 => Format::fp8(group, float),
        1 | 2 => pick(rng, &Format::NAMED).1,
        _ => Format::int(pick(rng, &[4, 8]), group, float, rng.bool()),
    }
}

/// One sparse layer, of sizes that are mostly multiples of nothing.
pub fn random_config(rng: &mut Rng) -> Value {
    let (kv_heads, experts, width) = (rng.u32(1..=3), pick(rng, &[3, 17, 70]), rng.u32(8..150));
    json!({
        "model_type": "laguna", "num_hidden_layers": 1, "mlp_only_layers": [],
        "vocab_size": pick(rng, &[37, 700, 6001]), "hidden_size": rng.u32(16..400),
        "head_dim": pick(rng, &[8, 24, 64, 80, 128]),
        "num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * pick(rng, &[1, 2, 3, 6, 9]),
        "layer_types": [pick(rng, &["full_attention", "sliding_attention"])], "sliding_window": rng.u32(1..200),
        "gating": pick(rng, &["per-head", "per-element"]),
        "num_experts": experts, "num_experts_per_tok": rng.u32(1..=experts.min(6)),
        "moe_intermediate_size": width, "shared_expert_intermediate_size": pick(rng, &[width, width, 0, 40]),
        "moe_router_logit_softcapping": pick(rng, &[0.0, 0.01, 4.0]), "moe_routed_scaling_factor": 2.5,
        "rope_theta": 10_000, "partial_rotary_factor": pick(rng, &[0.5, 1.0]),
    })
}

/// Seeds take turns at one row, a few sequences, and prefill.
pub fn random_case(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let (family, lengths) = match seed % 3 {
        0 => (Family::Decode, vec![1]),
        1 => (
            Family::Decode,
            vec![rng.u32(1..4), 1, rng.u32(1..=if seed.is_multiple_of(2) { 16 } else { 4 })],
        ),
        _ => (Family::Prefill, vec![rng.u32(17..90), rng.u32(17..30)]),
    };
    let positions = |length| {
        let start = pick(rng, &[0, 15, 100, 2500]);
        start..start + length
    };
    let segments: Vec<_> = lengths.into_iter().map(positions).collect();
    // Experts share a format by projection, and gate with up, so that they can be paired.
    let format = move |matrix: &Matrix| {
        let name =
            matrix.module.replace("up_proj", "gate_proj").replace(|c: char| c.is_ascii_digit(), "");
        let mut hasher = DefaultHasher::new();
        (seed, name).hash(&mut hasher);
        random_format(&mut Rng::with_seed(hasher.finish()), matrix.columns)
    };
    Case {
        format: Box::new(format),
        cache_element: [CacheElement::F16, CacheElement::F32, CacheElement::Int8]
            [(seed + seed / 3) as usize % 3],
        fuse: seed % 5 != 4,
        split_bytes: if seed % 4 == 3 { 100 << 10 } else { u64::MAX },
        seed,
        ..Case::new(&format!("seed {seed}"), random_config(rng), family, segments)
    }
}

pub fn assert_agree(setup: Setup, case: &Case) -> Vec<Finding> {
    agreeing_findings(setup.device().as_mut(), case)
}

pub fn agreeing_findings(device: &mut dyn Device, case: &Case) -> Vec<Finding> {
    let findings = pollster::block_on(check::run(device, case)).expect("the case runs");
    let describe = |finding: &Finding| {
        Some(format!("{}: {}", finding.launch, finding.outcome.as_ref().err()?))
    };
    let failures: Vec<String> = findings.iter().filter_map(describe).collect();
    assert!(failures.is_empty(), "{}, {:?}:\n{}", case.name, case.config, failures.join("\n"));
    assert!(!findings.is_empty());
    findings
}

pub fn check_random_shapes(setup: Setup, first_seed: u64, count: u64) {
    check_random_shapes_on(|| setup.device(), first_seed, count);
}

pub fn check_random_shapes_on(open: impl Fn() -> Box<dyn Device>, first_seed: u64, count: u64) {
    let mut findings = Vec::new();
    for seed in first_seed..first_seed + if exhaustive() { 20 } else { count } {
        findings.extend(agreeing_findings(open().as_mut(), &random_case(seed)));
    }
    let kernels: BTreeSet<&str> = findings.iter().map(|finding| finding.kernel).collect();
    assert_eq!(kernels.len(), 11, "not every kernel ran: {kernels:?}");
    for kernel in ["experts", "map"] {
        let overflows_f16 = |finding: &Finding| finding.kernel == kernel && finding.peak > 65_504.0;
        assert!(findings.iter().any(overflows_f16), "no outlier reached {kernel}");
    }
}

/// The embedding and the experts' gate and up, in each format. Rows of 800 columns are more than a
/// block, a stage of a kernel's pipeline or a warp's share, and a whole number of none of them.
pub fn check_each_format(setup: Setup, family: Family) {
    check_each_format_in(setup, family, if family == Family::Decode { 2 } else { 20 }, false);
}

/// The same in a step of so many rows, where inputs may be rounded or not.
pub fn check_each_format_in(setup: Setup, family: Family, rows: u32, rounds: bool) {
    let config = json!({
        "model_type": "laguna", "num_hidden_layers": 1, "mlp_only_layers": [], "rope_theta": 10_000,
        "vocab_size": 70, "hidden_size": 800, "head_dim": 8, "layer_types": ["full_attention"],
        "num_key_value_heads": 1, "num_attention_heads": 1, "num_experts": 3, "num_experts_per_tok": 2,
        "moe_intermediate_size": 21, "shared_expert_intermediate_size": 21,
    });
    let checks: fn(&Kernel) -> bool = match family {
        Family::Decode => |kernel| matches!(kernel, Kernel::Embed(_)) || is_paired(kernel),
        Family::Prefill => is_paired,
    };
    // The random shapes have plenty of the first three, and the same kernels read Q8_0 and Q4_0.
    let is_plain = |name: &str| ["bf16", "w8a16", "w4a16", "q8_0", "q4_0"].contains(&name);
    // These differ from one that is kept only in numbers, and `more-types` has them in a model.
    let is_akin =
        |name: &str| ["q4_1", "q5_0", "iq2_xs", "iq2_s", "iq3_xxs", "iq1_s"].contains(&name);
    let is_distinct = |name: &str| !is_plain(name) && !is_akin(name);
    let mut device = setup.device();
    for (name, format) in
        Format::NAMED.into_iter().filter(|(name, _)| exhaustive() || is_distinct(name))
    {
        let case = Case::new(name, config.clone(), family, Some(0..rows));
        agreeing_findings(
            device.as_mut(),
            &Case { format: Box::new(move |_| format), checks, rounds, ..case },
        );
    }
}

fn is_paired(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Matmul(matmul) if matmul.paired)
}
