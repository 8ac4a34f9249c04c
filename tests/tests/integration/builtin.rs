//! The built-in model and its drafter, on requests that were kept out of their training.

use std::collections::BTreeMap;
use std::path::Path;

use laguna_runtime::{CacheType, Engine, Instructions, Precision, Request, Settings};
use laguna_tests::{Generated, Setup, exhaustive, generate};
use pollster::block_on;
use serde_json::Value;

const STOP_TOKENS: [u32; 2] = [2, 24];

/// A prompt, and transformers' greedy reply from the same quantised weights.
struct Case {
    kind: String,
    prompt: Vec<u32>,
    greedy: Vec<u32>,
}

fn cases() -> Vec<Case> {
    let case = |line: &str| {
        let json: Value = line.parse().expect("a line of JSON");
        let ids = |key: &str| serde_json::from_value(json[key].clone()).expect("token ids");
        let kind = json["kind"].as_str().expect("a kind").to_owned();
        Case { kind, prompt: ids("prompt"), greedy: ids("greedy") }
    };
    include_str!("../../data/builtin-greedy.jsonl").lines().map(case).collect()
}

fn engine(setup: Setup, adjust: impl FnOnce(&mut Settings)) -> Engine {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../runtime/builtin");
    setup.engine(&folder.join("target"), Some(&folder.join("drafter")), |settings| {
        (settings.max_model_len, settings.num_speculative_tokens) = (Some(1024), Some(15));
        adjust(settings);
    })
}

fn request(case: &Case) -> Request {
    let mut request = Request::new(case.prompt.clone(), case.greedy.len());
    request.stop_tokens = STOP_TOKENS.into();
    request
}

fn acceptance_length(replies: Vec<Generated>) -> f64 {
    let steps: Vec<u32> = replies.into_iter().flat_map(|reply| reply.accepted).collect();
    1.0 + f64::from(steps.iter().sum::<u32>()) / steps.len() as f64
}

fn check_greedy(engine: &mut Engine, cases: &[Case]) -> Vec<Generated> {
    let replies = generate(engine, cases.iter().map(request));
    for (index, (case, reply)) in cases.iter().zip(&replies).enumerate() {
        assert_eq!(reply.tokens, case.greedy, "case {index}");
    }
    replies
}

#[test]
fn greedy_text_is_transformers_and_a_step_of_15_drafts_yields_at_least_3_tokens() {
    let cases = cases();
    let replies = check_greedy(&mut engine(Setup::CPU, |_| {}), &cases);
    let mut steps = BTreeMap::<&str, Vec<u32>>::new();
    for (case, reply) in cases.iter().zip(&replies) {
        for kind in [&case.kind, "all"] {
            steps.entry(kind).or_default().extend(&reply.accepted);
        }
    }
    let length = |steps: &[u32]| 1.0 + f64::from(steps.iter().sum::<u32>()) / steps.len() as f64;
    for (kind, steps) in &steps {
        println!("{kind}: acceptance length {:.2} over {} steps", length(steps), steps.len());
    }
    assert!(length(&steps["all"]) >= 3.0);
}

#[test]
fn the_drafter_is_accepted_as_often_in_8_bits() {
    // With integer products, the target's own replies would differ at near ties.
    let setup = Setup::CPU.using(Instructions::Baseline);
    let [stored, rounded] = [Precision::Exact, Precision::Fast].map(|precision| {
        let adjust =
            |s: &mut Settings| (s.precision, s.kv_cache_dtype) = (precision, CacheType::F32);
        acceptance_length(check_greedy(&mut engine(setup, adjust), &cases()))
    });
    let mut by_default = engine(Setup::CPU, |s| s.precision = Precision::Fast);
    let by_default = acceptance_length(generate(&mut by_default, cases().iter().map(request)));
    println!(
        "{stored:.3} as stored, {rounded:.3} in 8 bits, {by_default:.3} with rounded inputs too"
    );
    assert!(rounded >= 0.98 * stored && by_default >= 3.0);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_greedy_text_is_transformers() {
    let mut engine = engine(Setup::WGPU, |_| {});
    let mut cases = cases();
    if !exhaustive() {
        cases.truncate(1);
    }
    check_greedy(&mut engine, &cases);
}

#[test]
fn routing_has_not_collapsed() {
    const EXPERTS: usize = 32;
    let mut engine = engine(Setup::CPU, |settings| settings.inspect = true);
    let mut loads = Vec::new();
    for case in cases() {
        let found = block_on(engine.inspect(&[case.prompt, case.greedy].concat(), &[])).unwrap();
        loads.resize(found.experts.len(), [0.0; EXPERTS]);
        for (load, chosen) in loads.iter_mut().zip(&found.experts) {
            chosen.iter().for_each(|&expert| load[expert as usize] += 1.0);
        }
    }
    assert_eq!(loads.len(), 5);
    for mut load in loads {
        load.sort_by(f64::total_cmp);
        let even = load.iter().sum::<f64>() / EXPERTS as f64;
        let (least, most) = (load[0] / even, load[EXPERTS - 1] / even);
        println!("experts have {least:.2} to {most:.2} times an even share");
        assert!(least > 0.25 && most < 2.5);
    }
}
