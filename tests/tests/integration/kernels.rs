//! Each kernel on wgpu against the CPU, on seeded random shapes. Tests with `portable` in their
//! name are also run on SwiftShader.

use fastrand::Rng;
use laguna_compiler::plan::{Family, Kernel};
use laguna_device::check::{Case, real_cases};
use laguna_device::gpu::Kind;
use laguna_shaders::Tiling;
use laguna_tests::checks::kernels::{
    agreeing_findings, assert_agree, check_each_format, check_each_format_in, check_random_shapes,
    check_random_shapes_on, random_case, random_config,
};
use laguna_tests::{Setup, Watcher, best_adapter, exhaustive};
use serde_json::json;

#[test]
#[ignore = "needs a wgpu adapter"]
fn random_shapes_in_the_adapters_own_tiles() {
    check_random_shapes(Setup::WGPU, 0, 6);
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn random_shapes_in_portable_tiles_of_a_real_gpu() {
    check_random_shapes(Setup::GPU_TILES, 102, 3);
}

#[test]
#[ignore = "long; needs subgroups"]
fn random_shapes_with_subgroups_stay_within_their_arrays() {
    check_random_shapes_on(|| Box::new(Watcher::new(Setup::native_tiles())), 210, 3);
}

/// Against the CPU's products of inputs that are rounded alike.
#[test]
#[ignore = "needs subgroups"]
fn random_shapes_in_integers() {
    for seed in (300..).take(if exhaustive() { 30 } else { 6 }) {
        let checks = |kernel: &Kernel| matches!(kernel, Kernel::Matmul(matmul) if matmul.integers);
        let case = Case { checks, rounds: true, ..random_case(seed) };
        agreeing_findings(&mut Watcher::new(Setup::native_tiles()), &case);
    }
}

#[test]
#[ignore = "needs subgroups"]
fn each_weight_format_in_integers() {
    let steps = [(Family::Decode, 1), (Family::Decode, 2), (Family::Prefill, 20)];
    for (family, rows) in steps.into_iter().take(if exhaustive() { 3 } else { 1 }) {
        check_each_format_in(Setup::native_tiles(), family, rows, true);
    }
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn each_weight_format_in_portable_tiles_of_a_real_gpu() {
    check_each_format(Setup::GPU_TILES, Family::Decode);
    check_each_format(Setup::GPU_TILES, Family::Prefill);
}

#[test]
#[ignore = "needs cooperative matrices"]
fn prefill_on_cooperative_matrices() {
    let adapter = best_adapter();
    let matrix_size = adapter.matrix_size().expect("this test needs cooperative matrices");
    let largest_subgroup = adapter.tiling(false).largest_subgroup;
    for seed in (2..).step_by(3).take(if exhaustive() { 8 } else { 1 }) {
        let tiling = Tiling { matrix_size, largest_subgroup, ..Tiling::NATIVE };
        let checks =
            |kernel: &Kernel| matches!(kernel, Kernel::Matmul(matmul) if matmul.narrowed.is_some());
        assert_agree(
            Setup { tiling: Some(tiling), ..Setup::WGPU },
            &Case { checks, rounds: true, ..random_case(seed) },
        );
    }
}

/// `doctor` has the other cases, which take minutes on a software driver.
#[test]
#[ignore = "long; needs a wgpu adapter"]
fn one_row_at_the_real_dimensions() {
    assert_agree(Setup::WGPU, &real_cases()[0]);
}

/// With Laguna's groups of 6 and 9, a tile holds 8 rows, and the sliding layer takes it in halves.
#[test]
#[ignore = "needs a wgpu adapter"]
fn attention_takes_a_tile_in_parts_in_portable_tiles_of_a_real_gpu() {
    let mut config = random_config(&mut Rng::with_seed(1));
    for (key, value) in [("head_dim", 16), ("num_key_value_heads", 1), ("num_hidden_layers", 2)] {
        config[key] = value.into();
    }
    config["layer_types"] = json!(["full_attention", "sliding_attention"]);
    config["num_attention_heads_per_layer"] = json!([6, 9]);
    let case = Case::new("two groups", config, Family::Decode, [300..311, 5..10]);
    let checks = |kernel: &Kernel| matches!(kernel, Kernel::Attention(attention) if attention.parts_of_a_tile() == 2);
    assert_agree(Setup::GPU_TILES, &Case { checks, ..case });
}

/// Past the 65,535 loop iterations after which Debian's lavapipe stops an invocation.
#[test]
#[ignore = "needs a wgpu adapter"]
fn attention_over_a_long_context_goes_in_several_passes() {
    let mut config = random_config(&mut Rng::with_seed(1));
    for (key, value) in [("head_dim", 8), ("num_key_value_heads", 1), ("num_attention_heads", 2)] {
        config[key] = value.into();
    }
    config["layer_types"] = json!(["full_attention"]);
    let case = Case::new("a long context", config, Family::Decode, [400_000..400_002, 5..6]);
    // A real GPU has no such limit, and gets as many passes through this one.
    let submission_flops = if best_adapter().kind() == Kind::Software { u64::MAX } else { 1 << 24 };
    let case =
        Case { checks: |kernel| matches!(kernel, Kernel::Attention(_)), submission_flops, ..case };
    let passes = assert_agree(Setup { tiling: Some(Tiling::SOFTWARE), ..Setup::WGPU }, &case);
    assert!(passes.len() >= 3);
}
