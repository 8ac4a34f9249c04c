//! The cache as clients see it: reuse of prefixes, too little room, and long runs.

use std::io::Read;
use std::thread;
use std::time::Duration;

use laguna_tests::exhaustive;
use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, chat, completion, drafting, expected, first_choice, ids};
use super::{serve, serve_small};
use crate::server_process::ServerProcess;

const PAGE: usize = 16;

pub(super) fn cached(reply: &Value) -> usize {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize
}

/// Checks that the second of two chat replies reused what their prompts share, but for a page.
fn assert_reuses(first: &Value, second: &Value, at_least: usize) {
    let [first_prompt, prompt] = [first, second].map(|reply| ids(&reply["prompt_token_ids"]));
    let shared = first_prompt.iter().zip(prompt).take_while(|(one, other)| *one == other).count();
    assert!(shared >= at_least, "{shared}");
    assert!((shared - PAGE..=shared).contains(&cached(second)), "{} of {shared}", cached(second));
}

pub(super) fn noise(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(70..384)).collect()
}

#[test]
fn a_repeated_prompt_is_cached_and_drafts_as_in_a_cold_run() {
    let server = serve();
    let run = || {
        let reply = server.ask(COMPLETIONS, &completion(json!({})));
        assert_eq!(ids(&reply["choices"][0]["token_ids"]), expected("s-bf16", "greedy_ids"));
        let counts = ["spec_decode_num_drafts_total", "spec_decode_num_accepted_tokens_total"];
        (cached(&reply), counts.map(|name| server.metric(name)))
    };
    let (cold, warm) = (run(), run());
    assert!(cold.0 == 0 && cold.1[1] > 0.0, "{cold:?}");
    assert_eq!(warm, (64 - PAGE, cold.1.map(|count| 2.0 * count)));
}

#[test]
fn a_client_can_salt_the_cache_do_without_it_and_reset_it() {
    let server = serve_small("");
    let ask = |changes| cached(&server.ask(COMPLETIONS, &completion(changes)));
    let salted = |salt| json!({"cache_salt": salt});
    let asked = [json!({}), salted("a"), salted("b"), salted("a"), json!({"cache_prompt": false})];
    assert_eq!(asked.map(ask), [0, 0, 0, 48, 0]);
    assert_eq!(ask(json!({})), 48);
    assert_eq!(server.post("/reset_prefix_cache", ""), (200, r#"{"success":true}"#.to_owned()));
    assert_eq!([json!({}), salted("a"), json!({})].map(ask), [0, 0, 48]);
}

#[test]
fn a_turn_that_lost_its_long_reasoning_reuses_the_prompt_before_it() {
    let server = serve();
    let question = json!({"role": "user", "content": "Why?".repeat(30)});
    // Three times the drafter's window, which is the wider one.
    let long = json!({"messages": [question], "max_tokens": 96, "ignore_eos": true});
    let first = server.ask(CHAT, &chat(long));
    let messages = json!([question, {"role": "assistant", "content": "So."}, question]);
    assert_reuses(&first, &server.ask(CHAT, &chat(json!({"messages": messages}))), 120);
}

#[test]
fn a_second_conversation_reuses_the_system_prompt_after_the_sliding_pool_has_turned_over() {
    // The sliding pool has 10 pages, and each prompt more than 40.
    let server = serve_small("--max-num-seqs 2 --max-num-batched-tokens 64");
    let ask = |question: &str| {
        let system = json!({"role": "system", "content": "Be brief.".repeat(40)});
        let messages = json!([system, {"role": "user", "content": question.repeat(400)}]);
        server.ask(CHAT, &chat(json!({"messages": messages})))
    };
    assert_reuses(&ask("a"), &ask("b"), 320);
}

#[test]
fn many_requests_on_too_small_a_cache_give_the_tokens_of_their_solo_runs() {
    let tokens = expected("s-bf16", "input_ids");
    // However the others happen to arrive, one request's choices alone overflow the cache.
    let requests = (0..32).map(|index| {
        completion(json!({
            "n": if index == 29 { 16 } else { 1 },
            "prompt": tokens[index % 16..][..8 + index],
            "max_tokens": 24 + index % 5 * 8,
            "temperature": index % 2,
            "seed": index,
            "ignore_eos": true,
        }))
    });
    let requests: Vec<Value> = requests.collect();
    // The model with the drafter takes ten times as long.
    let start = |flags: &str| match exhaustive() {
        true => ServerProcess::start(drafting("serve", 96).args(flags.split(' '))),
        false => serve_small(&format!("--max-model-len 96 {flags}")),
    };
    let alone = start("--no-enable-prefix-caching");
    let cache = if exhaustive() { "13MiB" } else { "800KiB" };
    let crowded = &start(&format!("--kv-cache-memory-bytes {cache}"));
    let answers: Vec<Vec<u32>> = thread::scope(|scope| {
        let ask = |index: usize, request| match index % 3 {
            0 => crowded.stream(COMPLETIONS, request),
            _ => vec![crowded.ask(COMPLETIONS, request)],
        };
        let clients = requests.iter().enumerate();
        let clients: Vec<_> =
            clients.map(|(index, request)| scope.spawn(move || ask(index, request))).collect();
        let tokens = |part: &Value| ids(&part["choices"][0]["token_ids"]);
        let parts = clients.into_iter().map(|client| client.join().unwrap());
        parts.map(|parts| parts.iter().flat_map(tokens).collect()).collect()
    });
    assert!(crowded.metric("num_preemptions_total") > 0.0);
    assert_eq!(crowded.metric("kv_cache_usage_perc"), 0.0);
    for (request, answer) in requests.into_iter().zip(answers) {
        assert_eq!(answer, ids(&first_choice(&alone, request)["token_ids"]));
    }
}

/// `None` where there is no `/proc`.
fn resident_kib(server: &ServerProcess) -> Option<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).ok()?;
    status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()
}

#[test]
fn cancelled_requests_leak_neither_pages_nor_memory() {
    const CLIENTS: u64 = 8;
    let each = if exhaustive() { 50 } else { 3 };
    let server =
        &serve_small("--max-model-len 256 --max-num-seqs 4 --kv-cache-memory-bytes 512KiB");
    let run_client = move |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        for index in 0..each {
            let shared = noise(random.u64(..4), random.usize(1..100));
            let prompt = [shared, noise(random.u64(..), random.usize(..60))].concat();
            let (tokens, stream) = (random.usize(1..40), random.bool());
            let request = json!({"prompt": prompt, "max_tokens": tokens, "ignore_eos": true});
            if !(seed + index).is_multiple_of(3) {
                assert_eq!(server.ask(COMPLETIONS, &request)["usage"]["completion_tokens"], tokens);
                continue;
            }
            let request = super::with(request, json!({"stream": stream, "max_tokens": 256}));
            let connection = server.open(COMPLETIONS, &request);
            thread::sleep(Duration::from_micros(random.u64(..20_000)));
            let bytes = if stream { random.u64(..4000) } else { 0 };
            (&connection).take(bytes).read_to_end(&mut Vec::new()).unwrap();
        }
    };
    let memory = [0, 1, 2, 3, 4].map(|round| {
        thread::scope(|scope| {
            for client in 0..CLIENTS {
                scope.spawn(move || run_client(round * CLIENTS + client));
            }
        });
        for gauge in ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"] {
            server.wait_for_metric(gauge, |value| value == 0.0);
        }
        resident_kib(server)
    });
    let cancelled = server.log().matches(": cancelled;").count() as u64;
    println!("{cancelled} of {} cancelled; resident KiB: {memory:?}", 5 * CLIENTS * each);
    assert!(cancelled > CLIENTS * each / 2, "{cancelled}");
    if let [_, Some(warm), .., Some(last)] = memory {
        assert!(last < warm + warm / 20, "{memory:?}");
    }
    // This one needs every page that a sequence can have.
    let whole = json!({"prompt": noise(9, 250), "max_tokens": 6, "ignore_eos": true});
    assert_eq!(server.ask(COMPLETIONS, &whole)["usage"]["total_tokens"], 256);
}

#[test]
#[ignore = "long"]
fn a_long_prompt_fits_and_an_edit_reuses_it_up_to_the_last_landmark() {
    // One layer of 32K positions takes 16 MiB, so the sliding one cannot hold them all.
    let server = serve_small("--max-model-len 32800 --kv-cache-memory-bytes 18MiB");
    let ask = |prompt: &[u32]| {
        let request = completion(json!({"prompt": prompt, "max_tokens": 8, "ignore_eos": true}));
        server.ask(COMPLETIONS, &request)
    };
    let mut prompt = noise(1, 32 << 10);
    let (cold, warm) = (ask(&prompt), ask(&prompt));
    assert_eq!((cached(&cold), cached(&warm)), (0, prompt.len() - PAGE));
    assert_eq!(cold["choices"], warm["choices"]);
    assert_eq!(cold["usage"]["completion_tokens"], 8);
    prompt[20 << 10] = 5;
    assert_eq!(cached(&ask(&prompt)), 16 << 10);
}

#[test]
fn experts_in_host_memory_give_the_same_answer_and_are_counted() {
    let servers = ["", " -ot exps=CPU", " -ngl 0"]
        .map(|flags| serve_small(&format!("--max-model-len 96 --device-memory 1GiB{flags}")));
    let request = json!({ "prompt": noise(1, 20), "max_tokens": 8 });
    let answers =
        servers.each_ref().map(|server| first_choice(server, request.clone())["token_ids"].take());
    assert!(answers[0].is_array() && answers.iter().all(|answer| *answer == answers[0]));
    let [resident, least, some] = servers.each_ref().map(|server| {
        ["hits", "misses", "copied_bytes"]
            .map(|name| server.metric(&format!("expert_cache_{name}_total")))
    });
    assert_eq!(resident, [0.0; 3]);
    assert!(least[1] > 0.0 && least[2] > least[1] && some[0] + some[1] == least[0] + least[1]);
}
