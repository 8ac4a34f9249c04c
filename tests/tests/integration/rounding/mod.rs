//! Rounding to 8 bits: of float matrices as they are loaded, and of the CPU's inputs to a matmul.

mod inputs;

use std::path::Path;

use half::bf16;
use laguna_runtime::{CacheType, Inspection, Instructions, Precision, Quantize, Request, Settings};
use laguna_tests::{Setup, Tensors, generate, golden, max_difference, rewrite_tensors};
use pollster::block_on;
use safetensors::Dtype;

/// A copy of a BF16 checkpoint that holds, as F32, what its matrices should be rounded to.
fn rounded_beforehand(folder: &Path) -> tempfile::TempDir {
    let round = |group: &[bf16]| {
        let largest = group.iter().fold(0.0, |most, weight| weight.to_f32().abs().max(most));
        let mut scale = bf16::from_f32(largest / 127.0);
        if scale.to_f32() < largest / 127.0 {
            scale = bf16::from_bits(scale.to_bits() + 1);
        }
        let nearest = |weight: &bf16| (weight.to_f32() / scale.to_f32()).round_ties_even();
        group.iter().map(|weight| nearest(weight) * scale.to_f32()).collect::<Vec<_>>()
    };
    rewrite_tensors(folder, |tensors| {
        for (name, (dtype, shape, bytes)) in &mut tensors.0 {
            let is_kept = name.ends_with(".mlp.gate.weight") || name.contains("embed_tokens");
            if let (Dtype::BF16, &[_, columns], false) = (*dtype, &shape[..], is_kept) {
                let weights: Vec<bf16> =
                    bytes.as_chunks().0.iter().copied().map(bf16::from_le_bytes).collect();
                let groups = weights.chunks(columns).flat_map(|row| row.chunks(32));
                *bytes = groups.flat_map(round).flat_map(f32::to_le_bytes).collect();
                *dtype = Dtype::F32;
            }
        }
    })
}

fn inspect(
    setup: Setup,
    target: &Path,
    drafter: Option<&Path>,
    adjust: impl FnOnce(&mut Settings),
) -> Inspection {
    let mut engine = setup.engine(target, drafter, |settings| {
        (settings.inspect, settings.kv_cache_dtype) = (true, CacheType::F32);
        adjust(settings);
    });
    let tokens: Vec<u32> = (0..40).map(|position| position * 37 % 300).collect();
    let draft_at = if drafter.is_some() { &[7, 30][..] } else { &[] };
    block_on(engine.inspect(&tokens, draft_at)).expect("valid tokens")
}

fn int8(settings: &mut Settings) {
    settings.quantize = Some(Quantize::Int8);
}

#[test]
fn all_but_the_router_and_the_embedding_are_rounded() {
    let folder = golden("s-bf16");
    let logits = |folder| inspect(Setup::CPU, folder, None, |_| {}).logits;
    let rounded = rounded_beforehand(&folder);
    let expected = logits(rounded.path());
    assert!(max_difference(&expected, &logits(&folder)) > 1e-2);
    for setup in [Setup::CPU, Setup::CPU.split(), Setup::CPU.across(2, 2)] {
        let found = inspect(setup, &folder, None, int8);
        let error = max_difference(&found.logits, &expected);
        assert!(error <= 1e-3, "{setup:?}: {error}");
    }
}

/// Groups start where a card's columns do, so the errors are others than on one card.
#[test]
fn a_rounded_model_can_be_cut_wherever_its_floats_could() {
    for (case, tensor) in [("s-bf16", 8), ("s-w8a16", 2), ("odd-shapes", 3)] {
        let folder = golden(case);
        let exact = inspect(Setup::CPU, &folder, None, |_| {}).logits;
        // The median, since a few rows pick other experts.
        let [whole, cut] = [1, tensor].map(|tensor| {
            let found = inspect(Setup::CPU.across(tensor, 1), &folder, None, int8).logits;
            let mut errors: Vec<_> = found.iter().zip(&exact).map(|(a, b)| (a - b).abs()).collect();
            errors.sort_by(f32::total_cmp);
            errors[errors.len() / 2]
        });
        println!("{case}: {whole} on one card, {cut} on {tensor}");
        assert!(whole < 0.1 && (0.4 * whole..2.5 * whole).contains(&cut));
    }
}

#[test]
fn a_drafter_is_rounded_unless_precision_is_exact() {
    let [target, drafter] = ["s-bf16", "s-dflash"].map(golden);
    let run = |drafter, precision| {
        // With no integer products, only the weights are rounded.
        let setup = Setup::CPU.using(Instructions::Baseline);
        inspect(setup, &target, Some(drafter), |s| s.precision = precision)
    };
    let rounded = rounded_beforehand(&drafter);
    let expected = run(rounded.path(), Precision::Exact).draft_logits.concat();
    let [fast, exact] =
        [Precision::Fast, Precision::Exact].map(|precision| run(&drafter, precision));
    assert!(max_difference(&fast.draft_logits.concat(), &expected) <= 1e-3);
    assert!(max_difference(&exact.draft_logits.concat(), &expected) > 1e-2);
    assert!(max_difference(&fast.logits, &exact.logits) <= 1e-3);
}

fn check_rounding_costs_few_drafts(pair: [&str; 2]) {
    let [target, drafter] = pair.map(golden);
    let mut engine = Setup::CPU.engine(&target, Some(&drafter), |s| {
        (s.precision, s.kv_cache_dtype) = (Precision::Fast, CacheType::F32);
    });
    let request = Request::new(Tensors::expected(&target).ids("prompt_ids"), 32);
    let steps = generate(&mut engine, [request])[0].accepted.len();
    let as_stored = Tensors::expected(&drafter).ids("spec.accepted_k7").len();
    println!("{}: {steps} steps in 8 bits, {as_stored} as stored", pair[1]);
    assert!(steps <= as_stored + 1);
}

#[test]
fn rounding_a_golden_drafter_costs_few_drafts() {
    check_rounding_costs_few_drafts(["s-bf16", "s-dflash"]);
    check_rounding_costs_few_drafts(["odd-shapes", "odd-dflash"]);
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn rounding_the_drafter_of_xs_costs_few_drafts() {
    check_rounding_costs_few_drafts(["xs-bf16", "xs-dflash"]);
}
