//! The drafter, the acceptance rule, and the promise that drafting changes no token.

use laguna_runtime::{Precision, Request};
use laguna_tests::checks::speculation::{
    EVERY_COUNT, ODD, S, XS, check_acceptance, check_draft_logits, check_same_bits,
    check_same_bits_at, check_same_tokens,
};
use laguna_tests::{Setup, Tensors, exhaustive, generate, golden, rewrite_tensors};

#[test]
fn cpu_draft_logits() {
    check_draft_logits(Setup::CPU, true, &[S, ODD]);
    check_draft_logits(Setup::CPU, false, &[S, ODD]);
    check_draft_logits(Setup::CPU.split(), true, &[S, ODD]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_draft_logits() {
    check_draft_logits(Setup::WGPU, true, &[S]);
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn cpu_drafter_of_xs() {
    check_draft_logits(Setup::CPU, true, &[XS]);
    check_draft_logits(Setup::CPU, false, &[XS]);
    check_draft_logits(Setup::CPU.split(), true, &[XS]);
    check_acceptance(Setup::CPU, &[XS], EVERY_COUNT, &[1, 16, 17, 50, 63, 512]);
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, a wgpu adapter"]
fn wgpu_drafter_of_xs() {
    check_draft_logits(Setup::WGPU, true, &[XS]);
    check_acceptance(Setup::WGPU, &[XS], EVERY_COUNT, &[16]);
}

#[test]
fn cpu_acceptance_counts() {
    // 63 leaves one token of a 64-token prompt for a step of its own, which must not draft.
    let chunks = if exhaustive() { (1..=65).collect() } else { vec![1, 16, 17, 50, 63, 512] };
    check_acceptance(Setup::CPU, &[S, ODD], EVERY_COUNT, &chunks);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_acceptance_counts() {
    check_acceptance(
        Setup::WGPU,
        &[S],
        EVERY_COUNT,
        if exhaustive() { &[1, 16, 50, 512] } else { &[50] },
    );
}

#[test]
fn cpu_drafting_changes_no_token() {
    check_same_tokens(Setup::CPU, &[S], EVERY_COUNT, 3, Precision::Fast);
    check_same_tokens(Setup::CPU, &[ODD], EVERY_COUNT, 20, Precision::Exact);
    check_same_tokens(Setup::CPU.with_int8_cache(), &[S], &[2, 15], 3, Precision::Fast);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_drafting_changes_no_token() {
    check_same_tokens(Setup::WGPU, &[ODD], EVERY_COUNT, 3, Precision::Fast);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn drafting_changes_no_token_with_the_tiles_of_a_real_gpu() {
    check_same_tokens(Setup::GPU_TILES, &[ODD], &[3, 11], 3, Precision::Fast);
}

#[test]
fn cpu_a_decode_row_has_the_same_bits_in_a_step_of_any_size() {
    check_same_bits(Setup::CPU, &[3, 7, 16]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_a_decode_row_has_the_same_bits_in_a_step_of_any_size() {
    check_same_bits(Setup::WGPU, &[3, 7, 16]);
    check_same_bits(Setup::GPU_TILES, &[7]);
}

/// One row has its input rounded by each workgroup, and several by a dispatch before.
#[test]
#[ignore = "needs subgroups"]
fn so_has_one_that_is_multiplied_in_integers() {
    check_same_bits_at(Precision::Fast, Setup::native_tiles(), &[7]);
}

#[test]
fn a_drafter_that_gives_nan_costs_only_speed() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let broken =
        rewrite_tensors(&drafter, |tensors| tensors.0.get_mut("norm.weight").unwrap().2.fill(0xff));
    let expected = Tensors::expected(&target);
    let mut engine = Setup::CPU.engine(&target, Some(broken.path()), |_| {});
    let found = generate(&mut engine, [Request::new(expected.ids("prompt_ids"), 32)]).remove(0);
    assert_eq!((found.tokens, found.accepted), (expected.ids("greedy_ids"), Vec::new()));
}
