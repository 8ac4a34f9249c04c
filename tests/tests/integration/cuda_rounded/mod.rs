//! The CUDA prefill matmul that takes one product of 16-bit numbers.

mod products;
mod work;

use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{Family, Kernel, Matmul};
use laguna_compiler::tensors::{Matrix, Role};
use laguna_compiler::{Layout, Options, compile_shapes};
use laguna_cuda::kernels::Card;
use laguna_device::check::Case;
use laguna_runtime::{Blueprint, Settings};
use laguna_tests::checks::golden::{LARGER_CASES, check_fast_prefill};
use laguna_tests::checks::kernels::{assert_agree, random_case};
use laguna_tests::{Setup, config, exhaustive, on_emulator};
use serde_json::json;

const BF16: Format = Format::Float(Float::Bf16);
const W8: Format = Format::int(8, 32, Float::Bf16, false);

/// The rounded matmuls in a step of so many rows, for one layer of each kind of a real model. A
/// `format` takes the place of all that its config declares.
fn real_matmuls(
    card: &Card,
    (name, tensor): (&str, u32),
    rows: u32,
    format: Option<Format>,
) -> Vec<Matmul> {
    let (blueprint, mut formats) =
        Blueprint::from_configs(&config(name), None).expect("a valid config");
    formats.iter_mut().for_each(|declared| *declared = format.unwrap_or(*declared));
    let options = Settings::default().options(&blueprint).expect("valid settings");
    let options = Options { layout: Layout { tensor, ..Layout::one_card() }, ..options };
    let (cards, shape) = (
        vec![card.capabilities(); tensor as usize],
        options.step_shape(Role::Target, Family::Prefill, rows),
    );
    let mut program = compile_shapes(&blueprint.model, &formats, &cards, &options, &[shape])
        .expect("it compiles");
    let rounded =
        program.plans.remove(0).launches.into_iter().filter_map(|launch| match launch.kernel {
            Kernel::Matmul(matmul) if matmul.narrowed.is_some() && launch.card == 0 => Some(matmul),
            _ => None,
        });
    // Four of a dense layer with full attention, and four of a sparse one with sliding attention.
    let found: Vec<Matmul> = rounded.take(8).collect();
    assert_eq!(found.iter().filter(|matmul| matmul.experts.is_some()).count(), 2, "{name}");
    found
}

fn is_rounded_matmul(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Matmul(_)) && kernel.is_rounded()
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn random_shapes() {
    on_emulator(&[], || {
        for seed in (2..).step_by(3).take(if exhaustive() { 8 } else { 1 }) {
            let case = Case { rounds: true, checks: is_rounded_matmul, ..random_case(seed) };
            assert_agree(Setup::CUDA, &case);
        }
    });
}

/// As in S. The shared expert fills one tile of 128 rows and starts another, and the plan has enough
/// tiles for blocks of 128 rows of weights.
#[test]
#[ignore = "needs the CUDA emulator"]
fn a_bf16_shared_expert_among_int8_ones() {
    let config = json!({
        "model_type": "laguna", "num_hidden_layers": 1, "mlp_only_layers": [], "rope_theta": 10_000,
        "vocab_size": 50, "hidden_size": 230, "head_dim": 8, "layer_types": ["full_attention"],
        "num_key_value_heads": 1, "num_attention_heads": 2, "num_experts": 8, "num_experts_per_tok": 3,
        "moe_intermediate_size": 100, "shared_expert_intermediate_size": 100,
    });
    let format = |matrix: &Matrix| if matrix.module.contains(".experts.") { W8 } else { BF16 };
    let checks = |kernel: &Kernel| kernel.name() == "experts" && kernel.is_rounded();
    let case = Case::new("mixed experts", config, Family::Prefill, Some(0..141));
    let case = Case { rounds: true, rows: 1024, format: Box::new(format), checks, ..case };
    on_emulator(&[], || {
        let findings = assert_agree(Setup::CUDA, &case);
        assert!(findings.len() == 2 && findings.iter().all(|finding| finding.peak > 65_504.0));
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn golden_cases() {
    on_emulator(&[], || check_fast_prefill(Setup::CUDA, &["s-w8a16", "f16-overflow"]));
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, the CUDA emulator"]
fn larger_golden_cases() {
    on_emulator(&[], || check_fast_prefill(Setup::CUDA, LARGER_CASES));
}
