//! Whole models against what transformers computed for them.

use std::collections::BTreeSet;

use laguna_runtime::{CacheType, Inspection, Precision, Request};
use pollster::block_on;

use crate::{Setup, Tensors, exhaustive, generate, golden, max_difference};

/// The committed cases in safetensors, but for those that only add a storage format.
pub const CASES: &[&str] =
    &["s-bf16", "s-w8a16", "w4a16-asym", "f16-overflow", "resaved", "odd-shapes", "granite"];
/// The others, which need `LAGUNA_TEST_DATA`.
pub const LARGER_CASES: &[&str] = &["xs-bf16", "s-w4a16", "mixed-int4", "wide-router"];
const EXACT_TOLERANCE: f32 = 1e-3;
const F16_TOLERANCE: f32 = 0.05;
/// Of all that `--precision fast` rounds in prefill on CUDA. The coarsest is the input of BF16 weights:
/// bf16 leaves a product an error of 0.0016 of its usual size. The other inputs, attention's operands
/// and the cache are f16, with an eighth of that, and the int16 of a sum across cards has less still.
/// A row passes up to 20 such matmuls, logits have a spread of 2, and the worst of a case's lies 4.2
/// deviations out: 0.0016 x sqrt(20) x 2 x 4.2 is 0.06. This allows some three times that, since
/// SwiGLU and the softmax magnify errors.
const FAST_PREFILL_TOLERANCE: f32 = 0.2;
/// Of the median row. A step of int8 is 16 of f16 at a head's largest channel, and more at the others.
const INT8_TOLERANCE: f32 = 0.25;

#[derive(Clone, Copy, PartialEq)]
pub enum Fusion {
    On,
    Off,
}

/// `usual`; or in an exhaustive run, all of the list above that they are from. Not every case can be
/// cut for several cards.
fn cases(setup: Setup, usual: &'static [&'static str]) -> &'static [&'static str] {
    let widens = exhaustive() && setup.layout == (1, 1);
    let mut lists = [CASES, LARGER_CASES].into_iter().filter(|_| widens);
    lists.find(|list| usual.iter().all(|case| list.contains(case))).unwrap_or(usual)
}

pub fn check_exact(setup: Setup, fusion: Fusion, usual: &'static [&'static str]) {
    for case in cases(setup, usual) {
        let folder = golden(case);
        let expected = Tensors::expected(&folder);
        let engine = |inspect| {
            setup.engine(&folder, None, |s| (s.fuse, s.inspect) = (fusion == Fusion::On, inspect))
        };

        let found =
            block_on(engine(true).inspect(&expected.ids("input_ids"), &[])).expect("valid tokens");
        assert_eq!(found.experts.concat(), expected.ids("experts"), "{case}: experts");
        let error = max_difference(&found.logits, &expected.floats("logits"));
        assert!(error <= EXACT_TOLERANCE, "{case}: logits differ by {error}");
        println!("{case}: logits within {error:.1e}");
        let hidden = expected.floats("hidden_states");
        let largest = hidden.iter().fold(1.0, |largest, x| x.abs().max(largest));
        assert!(
            max_difference(&found.hidden_states.concat(), &hidden) <= 1e-4 * largest,
            "{case}: hidden states"
        );

        let generated =
            generate(&mut engine(false), [Request::new(expected.ids("prompt_ids"), 32)]);
        assert_eq!(generated[0].tokens, expected.ids("greedy_ids"), "{case}: greedy tokens");
    }
}

/// For a case that has only logits and experts.
pub fn check_logits(setup: Setup, case: &str, tolerance: f32) {
    let folder = golden(case);
    let expected = Tensors::expected(&folder);
    // The prefill kernels take the first chunk, and the decode kernels the rest.
    let mut engine =
        setup.engine(&folder, None, |s| (s.inspect, s.max_num_batched_tokens) = (true, 50));
    let found = block_on(engine.inspect(&expected.ids("input_ids"), &[])).expect("valid tokens");
    assert_eq!(found.experts.concat(), expected.ids("experts"), "{case}: experts");
    let error = max_difference(&found.logits, &expected.floats("logits"));
    assert!(error <= tolerance, "{case}: logits differ by {error}");
    println!("{case}: logits within {error:.1e}");
}

/// Prompt tokens in a step: both families of kernels, with and without spare rows.
pub const CHUNKS: &[usize] = &[1, 16, 50, 512];

pub fn check_long_prompts(setup: Setup, cases: &[&str], chunks: &[usize]) {
    for folder in cases.iter().map(|case| golden(case)) {
        let expected = Tensors::expected(&folder);
        for &chunk in if exhaustive() { CHUNKS } else { chunks } {
            let mut engine = setup.engine(&folder, None, |s| {
                (s.inspect, s.max_model_len, s.max_num_batched_tokens) = (true, Some(600), chunk);
            });
            let found = block_on(engine.inspect(&expected.ids("long.input_ids"), &[]))
                .expect("valid tokens");
            let rows: Vec<&[f32]> = found.logits.chunks(engine.limits().vocab_size).collect();
            let picked: Vec<&[f32]> =
                expected.ids("long.positions").iter().map(|&row| rows[row as usize]).collect();
            let error = max_difference(&picked.concat(), &expected.floats("long.logits"));
            assert!(error <= EXACT_TOLERANCE, "{}, chunks of {chunk}: {error}", folder.display());
            println!("{}, chunks of {chunk}: logits within {error:.1e}", folder.display());
        }
    }
}

/// The rows whose experts differ in any layer.
fn rerouted_rows(found: &Inspection, expected: &[u32], rows: usize) -> BTreeSet<usize> {
    let per_layer = found.experts[0].len();
    let all = found.experts.concat();
    let differing = (0..all.len()).filter(|&index| all[index] != expected[index]);
    differing.map(|index| index % per_layer / (per_layer / rows)).collect()
}

/// The rows before the first whose experts differ: a changed routing spoils all that follow.
fn rows_routed_alike(found: &Inspection, expected: &[u32], rows: usize) -> usize {
    rerouted_rows(found, expected, rows).pop_first().unwrap_or(rows)
}

pub fn check_f16_cache(setup: Setup, usual: &'static [&'static str]) {
    for case in cases(setup, usual) {
        let folder = golden(case);
        let expected = Tensors::expected(&folder);
        let mut engine =
            setup.engine(&folder, None, |s| (s.inspect, s.kv_cache_dtype) = (true, CacheType::F16));
        let tokens = expected.ids("input_ids");
        let found = block_on(engine.inspect(&tokens, &[])).expect("valid tokens");
        let rows = rows_routed_alike(&found, &expected.ids("experts"), tokens.len());
        assert!(rows >= tokens.len() / 2, "{case}: the routing changed at row {rows}");
        let values = rows * engine.limits().vocab_size;
        let error = max_difference(&found.logits[..values], &expected.floats("logits")[..values]);
        assert!(error <= F16_TOLERANCE, "{case}: logits differ by {error}");
        println!(
            "{case}: f16 cache, {rows} of {} rows routed alike, logits within {error:.1e}",
            tokens.len()
        );
    }
}

/// An int8 cache is coarse enough to change the routing of some rows of these random models, and a
/// row's logits with it. So this bounds the median row.
pub fn check_int8_cache(setup: Setup, usual: &'static [&'static str]) {
    for case in cases(setup, usual) {
        let folder = golden(case);
        let expected = Tensors::expected(&folder);
        let mut engine = setup.with_int8_cache().engine(&folder, None, |s| s.inspect = true);
        let found =
            block_on(engine.inspect(&expected.ids("input_ids"), &[])).expect("valid tokens");
        let (logits, vocab) = (expected.floats("logits"), engine.limits().vocab_size);
        let rows = found.logits.chunks(vocab).zip(logits.chunks(vocab));
        let best = |row: &[f32]| (0..vocab).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        let same = rows.clone().filter(|(found, expected)| best(found) == best(expected)).count();
        let mut errors: Vec<f32> =
            rows.map(|(found, expected)| max_difference(found, expected)).collect();
        errors.sort_by(f32::total_cmp);
        let (count, median, worst) =
            (errors.len(), errors[errors.len() / 2], errors[errors.len() - 1]);
        println!(
            "{case}: int8 cache, median row within {median:.3}, worst {worst:.2}, {same} of {count} best tokens"
        );
        assert!(median <= INT8_TOLERANCE && worst.is_finite(), "{case}");
        assert!(median > EXACT_TOLERANCE, "{case}: the cache cannot have been int8");
    }
}

/// Rounding to bf16 decides some near ties of these random routers otherwise, which moves that row's
/// logits far and the later rows' a little. So the tolerance is for each row before the first such
/// change, the median of all rows must be within half of it, and few rows may change.
pub fn check_fast_prefill(setup: Setup, usual: &'static [&'static str]) {
    for case in cases(setup, usual) {
        let folder = golden(case);
        let expected = Tensors::expected(&folder);
        let mut engine =
            setup.engine(&folder, None, |s| (s.inspect, s.precision) = (true, Precision::Fast));
        let tokens = expected.ids("input_ids");
        let found = block_on(engine.inspect(&tokens, &[])).expect("valid tokens");
        let (logits, vocab) = (expected.floats("logits"), engine.limits().vocab_size);
        let rows = found.logits.chunks(vocab).zip(logits.chunks(vocab));
        let mut errors: Vec<f32> =
            rows.map(|(found, wanted)| max_difference(found, wanted)).collect();
        let rerouted = rerouted_rows(&found, &expected.ids("experts"), tokens.len());
        let alike = rerouted.first().copied().unwrap_or(tokens.len());
        let worst = errors[..alike].iter().copied().fold(0.0, f32::max);
        errors.sort_by(f32::total_cmp);
        let median = errors[tokens.len() / 2];
        println!(
            "{case}: fast prefill, {} of {} rows rerouted, the first {alike} within {worst:.3}, the median within {median:.3}",
            rerouted.len(),
            tokens.len()
        );
        assert!(errors.iter().all(|error| error.is_finite()), "{case}");
        assert!(
            worst <= FAST_PREFILL_TOLERANCE && median <= FAST_PREFILL_TOLERANCE / 2.0,
            "{case}"
        );
        assert!(rerouted.len() <= tokens.len() / 8, "{case}: rows {rerouted:?} were rerouted");
        assert!(median > EXACT_TOLERANCE, "{case}: nothing can have been rounded");
    }
}
