//! How many requests share one engine: its cache, the prefixes that they have in common, and its steps.

use std::collections::BTreeMap;

use laguna_runtime::{Engine, Request, Settings, trace};
use laguna_tests::{Setup, generate, golden};
use pollster::block_on;

const PAGE: usize = 16;

/// The cheapest golden model that has both kinds of layer.
fn engine(adjust: impl FnOnce(&mut Settings)) -> Engine {
    Setup::CPU.engine(&golden("w4a16-asym"), None, |s| {
        (s.max_model_len, s.max_num_seqs) = (Some(16 << 10), 6);
        adjust(s);
    })
}

fn noise(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(70..384)).collect()
}

fn step(engine: &mut Engine) -> trace::Step {
    engine.set_tracing(true);
    block_on(engine.step()).unwrap();
    engine.take_trace().unwrap()
}

fn steps_until_idle(engine: &mut Engine) -> Vec<trace::Step> {
    std::iter::from_fn(|| (!engine.is_idle()).then(|| step(engine))).collect()
}

/// For each request in the order of their ids, the steps up to its first token, and its tokens.
fn outcomes(steps: &[trace::Step]) -> Vec<(usize, Vec<u32>)> {
    let mut outcomes = BTreeMap::new();
    for (index, step) in steps.iter().enumerate() {
        for sequence in step.sequences.iter().filter(|sequence| sequence.emitted > 0) {
            let (_, tokens) = outcomes.entry(sequence.request).or_insert((index + 1, Vec::new()));
            tokens.extend(sequence.choices.iter().map(|choice| choice.token));
        }
    }
    outcomes.into_values().collect()
}

fn rows(steps: &[trace::Step]) -> usize {
    steps.iter().flat_map(|step| &step.sequences).map(|sequence| sequence.rows as usize).sum()
}

#[test]
fn fourteen_conversations_in_turn_are_cached_up_to_what_is_new() {
    // The second has no memory to spare, and a context that is cut to fit.
    let tight = engine(|s| (s.max_model_len, s.cache_bytes) = (None, Some(12 << 20)));
    // The third has little more in its full-attention pool than these conversations.
    let small = engine(|s| (s.max_model_len, s.cache_tokens) = (Some(1024), Some(10 << 10)));
    for mut engine in [engine(|_| {}), tight, small] {
        let mut histories: Vec<_> = (0..14).map(|seed| noise(seed, 300)).collect();
        for turn in 0..3 {
            for history in &mut histories {
                // The last token of a reply has never been through the model.
                let seen = if turn == 0 { 0 } else { (history.len() - 1) / PAGE * PAGE };
                history.extend(noise(turn, 100));
                let found = generate(&mut engine, [Request::new(history.clone(), 40)]).remove(0);
                assert_eq!(found.cached_tokens, seen, "turn {turn}");
                history.extend(found.tokens);
            }
        }
    }
}

#[test]
fn a_prefix_that_five_requests_arrive_with_is_computed_once() {
    let prefix = noise(0, 3000);
    let requests = (1..=5).map(|seed| Request::new([&prefix[..], &noise(seed, 40)].concat(), 4));
    let mut engine = engine(|_| {});
    requests.clone().for_each(|request| _ = engine.submit(request).unwrap());
    let steps = steps_until_idle(&mut engine);
    let shared = prefix.len() / PAGE * PAGE;
    assert_eq!(rows(&steps), shared + 5 * (3040 - shared + 3));

    engine.reset_prefix_cache();
    for (request, (_, tokens)) in requests.zip(outcomes(&steps)) {
        assert_eq!(generate(&mut engine, [request])[0].tokens, tokens);
    }
}

#[test]
fn a_request_that_waits_for_a_prefix_holds_nobody_up_and_outlives_its_leader() {
    let (mut engine, long) = (engine(|_| {}), Request::new(noise(0, 2000), 1));
    let leader = engine.submit(long.clone()).unwrap();
    engine.submit(long).unwrap();
    engine.submit(Request::new(noise(1, 60), 1)).unwrap();
    let early = [(); 2].map(|()| step(&mut engine));
    assert_eq!((outcomes(&early).len(), rows(&early)), (1, 512 + 60));
    engine.cancel(leader);
    assert_eq!(rows(&steps_until_idle(&mut engine)), 2000 - 512);
}

#[test]
fn a_short_prompt_and_a_running_answer_do_not_wait_for_a_long_prompt() {
    let requests = [(10, 400), (12_000, 2), (60, 8), (1500, 2)]
        .map(|(length, tokens)| Request::new(noise(length as u64, length), tokens));
    let mut engine = engine(|s| s.prefix_caching = false);
    requests.iter().for_each(|request| _ = engine.submit(request.clone()).unwrap());
    let steps = steps_until_idle(&mut engine);
    let [_, long, short, middling] = &outcomes(&steps)[..] else { panic!("there are four") };
    println!("first tokens at steps {}, {} and {}", short.0, middling.0, long.0);
    assert!(4 * short.0 < long.0 && 3 * middling.0 < long.0);
    // The first request gets eight tokens for each of the long prompt's 23 whole chunks.
    assert!(outcomes(&steps[..long.0])[0].1.len() >= 8 * 23);

    // The long one would double the test's time, and the middling one is cut as it is.
    for (request, (_, tokens)) in requests.into_iter().zip(outcomes(&steps)) {
        if request.prompt.len() < 12_000 {
            assert_eq!(generate(&mut engine, [request])[0].tokens, tokens);
        }
    }
}

/// The step at which each of these prompts, sent in this order, gets its one token.
fn first_tokens(engine: &mut Engine, prompts: impl IntoIterator<Item = Vec<u32>>) -> Vec<usize> {
    prompts.into_iter().for_each(|prompt| _ = engine.submit(Request::new(prompt, 1)).unwrap());
    outcomes(&steps_until_idle(engine)).iter().map(|&(step, _)| step).collect()
}

#[test]
fn a_short_prompt_passes_those_that_wait_for_room_or_for_a_prefix() {
    let mut engine = engine(|s| (s.max_model_len, s.cache_tokens) = (Some(4096), Some(4096)));
    let too_many = [noise(0, 3000), noise(1, 3000), noise(2, 60)];
    assert_eq!(first_tokens(&mut engine, too_many), [7, 13, 2]);
    let sub_agents = (0..8).map(|seed| [noise(3, 3000), noise(seed, 9)].concat());
    let steps = first_tokens(&mut engine, sub_agents.chain([noise(4, 60)]));
    assert_eq!((steps[0], steps[8]), (7, 2));
}

#[test]
fn a_long_prompt_is_passed_only_until_those_before_it_have_ended() {
    let mut engine = engine(|s| (s.max_model_len, s.cache_tokens) = (Some(1024), Some(1024)));
    engine.submit(Request::new(noise(0, 100), 20)).unwrap();
    let long = engine.submit(Request::new(noise(1, 1000), 1)).unwrap();
    // There is always a short one that would fit.
    let has_ended = (2..100).any(|seed| {
        engine.submit(Request::new(noise(seed, 10), 4)).unwrap();
        block_on(engine.step()).unwrap().iter().any(|update| update.id == long)
    });
    assert!(has_ended);
}

#[test]
fn a_salt_a_refusal_and_a_reset_each_keep_a_prefix_from_being_used() {
    let mut engine = engine(|_| {});
    let cached = |engine: &mut Engine, salts: &[Option<&str>], cache_prompt| -> Vec<usize> {
        let requests = salts.iter().map(|salt| {
            let mut request = Request::new(noise(0, 100), 1);
            (request.cache_salt, request.cache_prompt) = (salt.map(str::to_owned), cache_prompt);
            request
        });
        generate(engine, requests).iter().map(|found| found.cached_tokens).collect()
    };
    assert_eq!(cached(&mut engine, &[None, Some("a"), Some("b"), Some("a")], true), [0, 0, 0, 96]);
    assert_eq!(cached(&mut engine, &[None, None, Some("c")], false), [0, 0, 0]);
    assert_eq!(cached(&mut engine, &[None, Some("b"), Some("c")], true), [96, 96, 96]);
    engine.reset_prefix_cache();
    assert_eq!(cached(&mut engine, &[None, Some("b")], true), [0, 0]);
}
