//! Scheduling, the cache, the sampler, and what a step asks of the device.

use laguna_runtime::{Finish, Request, Sampling};
use laguna_tests::checks::nans::{check_cache_overflow, check_nans};
use laguna_tests::{Setup, Tensors, generate, golden, rewrite_tensors};
use pollster::block_on;

/// Prompts of every kind of length, greedy and sampled.
fn mixed_requests(tokens: &[u32], count: usize) -> Vec<Request> {
    let mut rng = fastrand::Rng::with_seed(7);
    let request = |index| {
        let length = [1, 2, 16, 17, 20, 64, 65, 150][index % 8];
        let mut request = Request::new(
            (0..length).map(|_| tokens[rng.usize(..tokens.len())]).collect(),
            rng.usize(1..60),
        );
        (request.sampling.temperature, request.sampling.seed) =
            ([0.0, 0.8, 1.0][index % 3], index as u64);
        request
    };
    (0..count).map(request).collect()
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn requests_that_share_steps_get_the_tokens_of_their_solo_runs() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let requests = mixed_requests(&Tensors::expected(&target).ids("input_ids"), 16);
    for setup in [Setup::CPU, Setup::WGPU] {
        let mut engine = setup.engine(&target, Some(&drafter), |s| {
            (s.max_model_len, s.max_num_seqs, s.max_num_batched_tokens) = (Some(256), 8, 128);
            s.prefix_caching = false;
        });
        let solo: Vec<_> =
            requests.iter().flat_map(|request| generate(&mut engine, [request.clone()])).collect();
        let before = engine.device_counters().waits;
        assert_eq!(generate(&mut engine, requests.clone()), solo);
        assert!(engine.device_counters().waits - before < before / 2, "steps were not shared");
        assert_eq!(engine.load().preemptions, 0);
    }
}

#[test]
fn a_cache_too_small_for_all_preempts_and_resumes() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let requests = mixed_requests(&Tensors::expected(&target).ids("input_ids"), 32);
    // With short chunks every row goes through the decode kernels, so resuming changes no bit.
    let tokens = |cache_tokens| {
        let mut engine = Setup::CPU.engine(&target, Some(&drafter), |s| {
            (s.max_model_len, s.max_num_seqs, s.max_num_batched_tokens) = (Some(224), 8, 16);
            s.cache_tokens = Some(cache_tokens);
        });
        let tokens: Vec<_> =
            generate(&mut engine, requests.clone()).into_iter().map(|found| found.tokens).collect();
        (tokens, engine.load().preemptions)
    };
    let ((roomy, none), (cramped, some)) = (tokens(4096), tokens(224));
    assert!(none == 0 && some > 0, "{none} and {some} preemptions");
    assert_eq!(cramped, roomy);
}

#[test]
fn cancelling_at_any_moment_frees_every_page_and_harms_no_other_request() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let expected = Tensors::expected(&target);
    let mut engine = Setup::CPU.engine(&target, Some(&drafter), |s| s.max_num_batched_tokens = 20);
    for steps in 0..6 {
        let doomed =
            [(); 3].map(|()| engine.submit(Request::new(expected.ids("input_ids"), 40)).unwrap());
        (0..steps).for_each(|_| drop(block_on(engine.step()).unwrap()));
        doomed.into_iter().for_each(|id| engine.cancel(id));
        assert!(engine.is_idle());
        let found = generate(&mut engine, [Request::new(expected.ids("prompt_ids"), 32)]);
        assert_eq!(found[0].tokens, expected.ids("greedy_ids"));
    }
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_cached_prefix_gives_the_tokens_and_the_drafts_of_a_cold_run() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let (expected, counts) = (Tensors::expected(&target), Tensors::expected(&drafter));
    let (prompt, greedy) = (expected.ids("prompt_ids"), expected.ids("greedy_ids"));
    for setup in [Setup::CPU, Setup::WGPU] {
        let mut engine = setup.engine(&target, Some(&drafter), |_| {});
        // The second and the third share pages while both run.
        let cold = generate(&mut engine, [Request::new(prompt.clone(), 32)]);
        let warm = generate(&mut engine, vec![Request::new(prompt.clone(), 32); 2]);
        for (found, cached_tokens) in cold.iter().chain(&warm).zip([0, 32, 32]) {
            assert_eq!((&found.tokens, found.cached_tokens), (&greedy, cached_tokens));
            assert_eq!(found.accepted, counts.ids("spec.accepted_k7"));
        }
        // These pages were written by verifies, some of whose drafts were refused.
        let next_turn =
            generate(&mut engine, [Request::new([&prompt, &greedy[..22]].concat(), 10)]);
        assert_eq!((&next_turn[0].tokens[..], next_turn[0].cached_tokens), (&greedy[22..], 64));
    }
}

#[test]
fn requests_that_branch_from_one_another_in_a_small_cache_get_their_cold_tokens() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let mut rng = fastrand::Rng::with_seed(3);
    let mut prompts: Vec<Vec<u32>> = vec![vec![2]];
    for _ in 0..60 {
        let earlier = &prompts[prompts.len().saturating_sub(rng.usize(1..6))];
        let kept = earlier[..earlier.len().saturating_sub(rng.usize(..30)).min(150)].to_vec();
        prompts
            .push(kept.into_iter().chain((0..rng.usize(1..50)).map(|_| rng.u32(..389))).collect());
    }
    // With short chunks every row goes through the decode kernels, so reuse changes no bit.
    let run = |prefix_caching| {
        let mut engine = Setup::CPU.engine(&target, Some(&drafter), |s| {
            (s.max_model_len, s.max_num_seqs, s.max_num_batched_tokens) = (Some(224), 3, 16);
            (s.cache_tokens, s.prefix_caching) = (Some(320), prefix_caching);
        });
        let found =
            generate(&mut engine, prompts.iter().map(|prompt| Request::new(prompt.clone(), 20)));
        found
            .into_iter()
            .map(|found| (found.tokens, found.cached_tokens))
            .unzip::<_, _, Vec<_>, Vec<_>>()
    };
    let ((cold, none), (warm, some)) = (run(false), run(true));
    assert_eq!(warm, cold);
    assert!(
        none.iter().all(|&tokens| tokens == 0)
            && some.iter().filter(|&&tokens| tokens > 0).count() > 20,
        "{some:?}"
    );
}

#[test]
fn drafts_stop_at_the_end_of_the_context() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let expected = Tensors::expected(&target);
    let prompt = expected.ids("prompt_ids");
    for room in 1..=20 {
        let mut engine = Setup::CPU
            .engine(&target, Some(&drafter), |s| s.max_model_len = Some(prompt.len() + room));
        let found = generate(&mut engine, [Request::new(prompt.clone(), usize::MAX)]).remove(0);
        assert_eq!(
            (&found.tokens[..], found.finish),
            (&expected.ids("greedy_ids")[..room], Some(Finish::Length))
        );
    }
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_nan_fails_its_own_request_and_its_pages_spoil_no_later_one() {
    let folder = golden("w4a16-asym");
    let expected = Tensors::expected(&folder);
    let cursed = (0..).find(|token| !expected.ids("input_ids").contains(token)).unwrap();
    let broken = rewrite_tensors(&folder, |tensors| {
        let (_, shape, bytes) = tensors.0.get_mut("model.embed_tokens.weight").unwrap();
        bytes.chunks_mut(2 * shape[1]).nth(cursed as usize).unwrap().fill(0xff);
    });
    for setup in [Setup::CPU, Setup::WGPU] {
        let mut engine = setup.engine(broken.path(), None, |_| {});
        let good = Request::new(expected.ids("prompt_ids"), 32);
        let found = generate(&mut engine, [Request::new(vec![cursed; 20], 4), good.clone(), good]);
        assert_eq!((found[0].tokens.len(), found[0].finish), (0, Some(Finish::NotFinite)));
        assert!(found[1..].iter().all(|found| found.tokens == expected.ids("greedy_ids")));
        let again = generate(&mut engine, [Request::new(vec![cursed; 20], 4)]);
        assert_eq!(again[0].cached_tokens, 0);
    }
}

#[test]
fn a_nan_spoils_no_earlier_position() {
    check_nans(Setup::CPU);
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn nor_does_it_in_the_tiles_of_a_real_gpu() {
    check_nans(Setup::GPU_TILES);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_key_or_value_that_the_cache_cannot_hold_fails_its_request() {
    [Setup::CPU, Setup::WGPU].into_iter().for_each(check_cache_overflow);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn after_warm_up_a_step_creates_nothing_and_waits_once_for_each_model() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let mut engine = Setup::WGPU
        .engine(&target, Some(&drafter), |s| (s.max_model_len, s.max_num_seqs) = (Some(256), 4));
    block_on(engine.warm_up()).unwrap();
    let objects = engine.device_counters().objects;
    for request in mixed_requests(&Tensors::expected(&target).ids("input_ids"), 8) {
        engine.submit(request).unwrap();
    }
    let mut steps_by_waits = [0; 3];
    while !engine.is_idle() {
        let before = engine.device_counters().waits;
        let speculated = block_on(engine.step()).unwrap().iter().any(|update| update.drafted > 0);
        let waits = engine.device_counters().waits - before;
        assert_eq!(waits, 1 + u64::from(speculated));
        steps_by_waits[waits as usize] += 1;
    }
    assert!(steps_by_waits[1] > 0 && steps_by_waits[2] > 0);
    assert_eq!(engine.device_counters().objects, objects);
}

/// The probability of each token, by the definitions of the filters.
fn distribution(logits: &[f32], sampling: Sampling) -> Vec<f64> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if sampling.top_k > 0 {
        order.truncate(sampling.top_k as usize);
    }
    let weight = |token: usize| f64::from(logits[token] / sampling.temperature).exp();
    let (mass, best): (f64, f64) =
        (order.iter().map(|&token| weight(token)).sum(), weight(order[0]));
    let (mut weights, mut before) = (vec![0.0; logits.len()], 0.0);
    for token in order {
        if before < f64::from(sampling.top_p) * mass
            && weight(token) >= f64::from(sampling.min_p) * best
        {
            weights[token] = weight(token);
        }
        before += weight(token);
    }
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// Pearson's statistic, as a standard normal deviate by Wilson and Hilferty's cube root. Tokens
/// that are expected fewer than five times are pooled.
fn chi_square_deviate(draws: &[u32], probabilities: &[f64]) -> f64 {
    let mut cells = vec![(0.0, 0.0)];
    for (token, probability) in (0..).zip(probabilities) {
        let cell = (
            draws.iter().filter(|&&drawn| drawn == token).count() as f64,
            probability * draws.len() as f64,
        );
        if cell.1 < 5.0 {
            cells[0] = (cells[0].0 + cell.0, cells[0].1 + cell.1);
        } else {
            cells.push(cell);
        }
    }
    cells.retain(|&(_, expected)| expected > 0.0);
    assert!(cells.len() >= 4, "too few outcomes to test");
    let statistic: f64 =
        cells.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
    let freedom = cells.len() as f64 - 1.0;
    ((statistic / freedom).cbrt() - 1.0 + 2.0 / (9.0 * freedom)) / (2.0 / (9.0 * freedom)).sqrt()
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn the_sampler_draws_from_the_filtered_distribution() {
    /// Exceeded by chance once in 10,000 tests.
    const CRITICAL: f64 = 3.72;
    let folder = golden("odd-shapes");
    let expected = Tensors::expected(&folder);
    let filters = [
        (1.0, 0, 1.0, 0.0),
        (0.7, 20, 1.0, 0.0),
        (1.3, 0, 0.8, 0.0),
        (1.0, 0, 1.0, 0.05),
        (1.5, 40, 0.9, 0.1),
    ];
    for (setup, seeds) in [(Setup::CPU, 20_000), (Setup::WGPU, 3000)] {
        let mut engine = setup.engine(&folder, None, |s| s.max_num_seqs = 64);
        let logits = &expected.floats("logits")[..engine.limits().vocab_size];
        for filter in filters {
            let mut request = Request::new(expected.ids("input_ids")[..1].to_vec(), 1);
            let sampling = &mut request.sampling;
            (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) = filter;
            let requests = (0..seeds).map(|seed| {
                let mut request = request.clone();
                request.sampling.seed = seed;
                request
            });
            let draws: Vec<u32> =
                generate(&mut engine, requests).iter().map(|found| found.tokens[0]).collect();

            let probabilities = distribution(logits, request.sampling);
            assert!(
                draws.iter().all(|&token| probabilities[token as usize] > 0.0),
                "{filter:?}: a filtered token"
            );
            let deviate = chi_square_deviate(&draws, &probabilities);
            println!("{:?}, {filter:?}: deviate {deviate:.2}", setup.kind);
            assert!(deviate < CRITICAL, "{filter:?}: {deviate}");
            request.sampling.temperature *= 1.4;
            assert!(
                chi_square_deviate(&draws, &distribution(logits, request.sampling)) > CRITICAL,
                "{filter:?}: the test is blind"
            );
        }
    }
}
