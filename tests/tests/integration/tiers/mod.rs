//! The cache's tiers in host memory and on disk.

mod disk;
mod observed;
mod soak;

use std::sync::atomic::Ordering;

use laguna_runtime::{CacheType, Engine, Request, Settings, Tier};
use laguna_tests::checks::tiers::{check_preemption, check_turns};
use laguna_tests::{Generated, Setup, exhaustive, generate, golden, on_emulator};
use observed::{Observations, Observed};
use pollster::block_on;

/// Bytes of a page of either pool of the small model, in f32.
const PAGE_BYTES: u64 = 8192;

fn noise(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(70..384)).collect()
}

/// With the cheapest golden model, on a card that holds 256 tokens. Every row goes through the decode
/// kernels, so what is cached changes no bit.
fn small_settings(settings: &mut Settings) {
    (settings.max_model_len, settings.cache_tokens) = (Some(256), Some(256));
    settings.max_num_batched_tokens = 16;
}

fn observed_engine(adjust: impl FnOnce(&mut Settings)) -> (Engine, Observations) {
    let (device, observations) = Observed::new(Setup::CPU.device());
    let engine = Setup::CPU.with_own_memory().engine_on(
        Box::new(device),
        &golden("w4a16-asym"),
        None,
        |s| {
            small_settings(s);
            adjust(s);
        },
    );
    (engine, observations)
}

fn request(prompt: &[u32], tokens: usize) -> Request {
    let mut request = Request::new(prompt.to_vec(), tokens);
    request.logprobs = Some(3);
    request
}

fn ask(engine: &mut Engine, prompt: &[u32]) -> Generated {
    generate(engine, [request(prompt, 3)]).remove(0)
}

#[test]
fn eight_conversations_on_a_cpu_that_holds_two_in_each_layout_and_cache_type() {
    check_turns(Setup::CPU, 3, |_| {});
    check_turns(Setup::CPU.across(2, 2).with_int8_cache(), 3, |_| {});
    check_turns(Setup { cache: CacheType::F16, ..Setup::CPU.split() }, 3, |_| {});
    check_turns(Setup::CPU, 2, |s| s.cpu_moe_layers = 3);
    check_preemption(Setup::CPU);
}

fn check_on_a_gpu(setup: Setup) {
    check_turns(setup, if exhaustive() { 3 } else { 2 }, |_| {});
    check_preemption(setup);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn eight_conversations_and_a_preemption_on_wgpu() {
    check_on_a_gpu(Setup::WGPU);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn eight_conversations_and_a_preemption_on_cuda() {
    on_emulator(&[], || check_on_a_gpu(Setup::CUDA));
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn the_same_on_wgpu_at_2x2() {
    check_on_a_gpu(Setup::WGPU.across(2, 2));
}

#[test]
#[ignore = "long; needs the CUDA emulator"]
fn the_same_on_cuda_at_2x2() {
    on_emulator(&[], || check_on_a_gpu(Setup::CUDA.across(2, 2)));
}

#[test]
#[ignore = "long; needs a wgpu adapter, the CUDA emulator"]
fn the_other_cache_types_on_both_gpu_backends() {
    let check = |setup: Setup| {
        check_turns(setup.with_int8_cache(), 2, |_| {});
        check_turns(Setup { cache: CacheType::F16, ..setup }, 2, |_| {});
    };
    on_emulator(&[], || [Setup::CUDA, Setup::WGPU].into_iter().for_each(check));
}

#[test]
fn with_nothing_to_restore_steps_ask_no_more_of_the_device_and_copy_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let [without, with] = [false, true].map(|has_tiers| {
        let (mut engine, seen) = observed_engine(|s| {
            (s.cache_ram, s.cache_tokens) = ((!has_tiers).then_some(0), Some(512));
            s.cache_dir = has_tiers.then(|| folder.path().into());
        });
        let load = engine.load();
        assert_eq!([load.host_tier, load.disk_tier].map(|it| it.limit_bytes > 0), [has_tiers; 2]);
        engine.submit(request(&noise(0, 100), 101)).unwrap();
        (0..100).for_each(|_| _ = block_on(engine.step()).unwrap());
        assert!(!engine.is_copying() && seen.copies.load(Ordering::SeqCst) == 0);
        (seen.jobs.lock().unwrap().clone(), engine.device_counters())
    });
    assert!(with.0.len() >= 100);
    assert_eq!(with, without);
}

#[test]
fn steps_go_on_while_a_prefix_is_copied_and_its_choices_share_one_copy() {
    let (mut engine, seen) = observed_engine(|s| (s.cache_tokens, s.max_num_seqs) = (Some(512), 4));
    let prompt = noise(0, 200);
    let expected = ask(&mut engine, &prompt);
    block_on(engine.push_down_to(Tier::Host)).unwrap();

    let gate = seen.gate.lock().unwrap();
    let short = engine.submit(request(&noise(1, 10), 30)).unwrap();
    (0..2).for_each(|_| _ = engine.submit(request(&prompt, 3)).unwrap());
    for _ in 0..30 {
        let updates = block_on(engine.step()).unwrap();
        assert_eq!(Vec::from_iter(updates.iter().map(|it| it.id)), [short]);
    }
    assert_eq!(block_on(engine.step()).unwrap(), []);
    drop(gate);

    let mut firsts = Vec::new();
    while !engine.is_idle() {
        let updates = block_on(engine.step()).unwrap().into_iter();
        firsts.extend(updates.filter(|it| it.logprobs[0] == expected.logprobs[0]));
    }
    let sources = firsts.iter().map(|it| (it.cached_tokens, it.restored.host_tokens));
    assert_eq!(Vec::from_iter(sources), [(192, 192), (192, 0)]);
}

#[test]
fn a_decode_step_on_a_full_card_does_not_wait_for_what_it_evicts() {
    let (mut engine, seen) = observed_engine(|s| s.cache_tokens = Some(1024));
    (0..8).for_each(|seed| _ = ask(&mut engine, &noise(seed, 200)));
    engine.submit(request(&noise(9, 10), 100)).unwrap();
    while block_on(engine.step()).unwrap().is_empty() {}
    block_on(engine.finish_copies()).unwrap();
    let _gate = seen.gate.lock().unwrap();
    (1..100).for_each(|_| assert_eq!(block_on(engine.step()).unwrap().len(), 1));
}

#[test]
fn the_host_adds_its_room_to_the_cards_and_keeps_to_it() {
    // Each takes 8 full-attention pages and up to 3 sliding ones, and the card has 16 of the former.
    let (mut engine, _) = observed_engine(|s| s.cache_ram = Some(44 * PAGE_BYTES));
    let mut round = |count| {
        Vec::from_iter((0..count).map(|seed| ask(&mut engine, &noise(seed, 115)).cached_tokens))
    };
    assert_eq!([round(5), round(5), round(5)], [[0; 5], [112; 5], [112; 5]]);
    assert_eq!(round(20)[..6], [112, 112, 112, 112, 112, 0]);
    assert_eq!(round(1), [0]);
    assert_eq!(engine.load().host_tier.bytes, 44 * PAGE_BYTES);
}

#[test]
fn a_salt_and_a_reset_reach_every_tier() {
    let folder = tempfile::tempdir().unwrap();
    let start = || observed_engine(|s| s.cache_dir = Some(folder.path().into())).0;
    let cached = |engine: &mut Engine, salt: Option<&str>| {
        let mut request = request(&noise(0, 100), 1);
        request.cache_salt = salt.map(str::to_owned);
        generate(engine, [request])[0].cached_tokens
    };
    let mut engine = start();
    for (tier, others) in [(Tier::Host, [None, Some("b")]), (Tier::Disk, [Some(""), Some("c")])] {
        cached(&mut engine, Some("a"));
        block_on(engine.push_down_to(tier)).unwrap();
        assert_eq!(others.map(|salt| cached(&mut engine, salt)), [0, 0]);
        assert_eq!(cached(&mut engine, Some("a")), 96);
    }
    block_on(engine.push_down_to(Tier::Host)).unwrap();
    engine.reset_prefix_cache();
    assert_eq!(cached(&mut engine, Some("a")), 0);
    drop(engine);
    let mut engine = start();
    assert_eq!([Some("a"), Some("c")].map(|salt| cached(&mut engine, salt)), [96, 0]);
}

#[test]
fn a_copy_that_fails_is_an_error_of_the_device() {
    let (mut engine, seen) = observed_engine(|_| {});
    ask(&mut engine, &noise(0, 200));
    seen.fails.store(true, Ordering::SeqCst);
    engine.submit(request(&noise(1, 200), 1)).unwrap();
    let error = std::iter::repeat_with(|| block_on(engine.step())).take(6000).find_map(Result::err);
    assert_eq!(error.unwrap().to_string(), "the link is down");
}
