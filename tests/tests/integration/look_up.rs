//! Drafts that are looked up in a sequence's own text.

use std::path::Path;

use laguna_runtime::{Engine, Request, trace};
use laguna_tests::{Setup, generate, golden};
use pollster::block_on;

fn adaptive(setup: Setup, drafter: Option<&Path>) -> Engine {
    setup.engine(&golden("odd-shapes"), drafter, |s| {
        (s.num_speculative_tokens, s.max_model_len, s.prefix_caching) = (None, Some(256), false);
    })
}

/// Random weights cannot copy. But left only a few tokens, they repeat themselves, and often depart
/// from what came before.
fn repetitive(seed: u64, tokens: u32) -> Request {
    let mut request = Request::new(vec![2, 80 + seed as u32], 150);
    request.logit_bias = (100..100 + tokens).map(|token| (token, 100.0)).collect();
    (request.sampling.temperature, request.sampling.seed) = (0.5 * seed as f32, seed);
    request
}

fn check_same_tokens(setup: Setup, drafter: Option<&Path>) {
    let mut engine = adaptive(setup, drafter);
    let requests = [repetitive(0, 1), repetitive(0, 3), repetitive(1, 2)];
    let plain = requests.clone().map(|mut request| {
        request.draft_width = Some(0);
        request
    });
    let (plain, drafted) = (generate(&mut engine, plain), generate(&mut engine, requests));
    for (plain, drafted) in plain.iter().zip(&drafted) {
        assert_eq!((&drafted.tokens, plain.accepted.len()), (&plain.tokens, 0));
    }
    assert!(drafted[0].accepted.iter().sum::<u32>() > 0, "no draft was accepted");
}

#[test]
fn they_change_no_token_with_or_without_a_drafter() {
    check_same_tokens(Setup::CPU, None);
    check_same_tokens(Setup::CPU, Some(&golden("odd-dflash")));
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn they_change_no_token_on_wgpu() {
    check_same_tokens(Setup::WGPU, None);
}

#[test]
fn a_long_match_takes_the_drafters_place_and_the_trace_says_so() {
    let mut engine = adaptive(Setup::CPU, Some(&golden("odd-dflash")));
    engine.set_tracing(true);
    engine.submit(repetitive(0, 1)).unwrap();
    let mut copying = 0;
    while !engine.is_idle() {
        block_on(engine.step()).unwrap();
        let trace::Step { sequences, passes, .. } = engine.take_trace().unwrap();
        let (generated, drafts) = (sequences[0].position.saturating_sub(1), &sequences[0].drafts);
        // The first of its tokens has none before it to match.
        if (13..130).contains(&generated) {
            let matched = (generated - 1).min(64);
            let expected: Vec<_> = (matched..matched + 15).map(|it| (100, Some(it))).collect();
            assert_eq!(
                drafts.iter().map(|it| (it.token, it.matched)).collect::<Vec<_>>(),
                expected
            );
            assert_eq!(passes.len(), 1, "the drafter ran");
            copying += 1;
        }
    }
    assert!(copying >= 7, "{copying}");
}
