//! Many requests through tiers that are all too small, with cancellations at any moment.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use laguna_runtime::RequestId;
use pollster::block_on;

use super::disk::{FILE_BYTES, pages_in};
use super::{PAGE_BYTES, generate, noise, observed_engine, request};

const REQUESTS: usize = 2000;
const REPLY: usize = 24;
const HOST_BYTES: u64 = 40 * PAGE_BYTES;
const DISK_BYTES: u64 = 200 * PAGE_BYTES;

/// What the test knows of a request that has not ended.
struct Open {
    prompt: usize,
    logprobs: Vec<laguna_runtime::Logprobs>,
    /// Steps until it is cancelled.
    patience: Option<usize>,
}

#[test]
fn two_thousand_requests_with_a_third_cancelled_leak_nothing_and_keep_to_the_limits() {
    // Twenty conversations at three lengths, half of them after one system message.
    let history =
        |seed: u64| [noise(100 * (seed % 2) + seed * (1 - seed % 2), 32), noise(seed, 90)].concat();
    let prompts: Vec<_> = (0..60)
        .map(|index| history(index / 3)[..[60, 92, 122][index as usize % 3]].to_vec())
        .collect();
    let (mut plain, _) = observed_engine(|s| s.prefix_caching = false);
    let expected = generate(&mut plain, prompts.iter().map(|prompt| request(prompt, REPLY)));

    let folder = tempfile::tempdir().unwrap();
    let (mut engine, seen) = observed_engine(|s| {
        (s.max_num_seqs, s.cache_tokens, s.cache_ram) = (4, Some(288), Some(HOST_BYTES));
        (s.cache_dir, s.cache_dir_bytes) = (Some(folder.path().into()), DISK_BYTES);
    });
    let (mut random, mut open) = (fastrand::Rng::with_seed(0), HashMap::<RequestId, Open>::new());
    let (mut submitted, mut cancelled, mut during_a_copy) = (0, 0, 0);
    seen.is_slow.store(true, Ordering::SeqCst);
    while submitted < REQUESTS || !engine.is_idle() {
        if submitted < REQUESTS && open.len() < 5 {
            let prompt = random.usize(..prompts.len());
            let patience = (submitted % 3 == 0).then(|| random.usize(..REPLY - 1));
            let id = engine.submit(request(&prompts[prompt], REPLY)).unwrap();
            open.insert(id, Open { prompt, logprobs: Vec::new(), patience });
            submitted += 1;
        }
        for update in block_on(engine.step()).unwrap() {
            let own = open.get_mut(&update.id).unwrap();
            own.logprobs.extend(update.logprobs);
            assert!(
                expected[own.prompt].logprobs.starts_with(&own.logprobs),
                "request {submitted}"
            );
            if update.finish.is_some() {
                assert_eq!(open.remove(&update.id).unwrap().logprobs.len(), REPLY);
            }
        }
        let restoring =
            |engine: &laguna_runtime::Engine| engine.load().running - engine.running().count();
        for (id, _) in open.extract_if(|_, own| own.patience == Some(0)) {
            let before = restoring(&engine);
            engine.cancel(id);
            (cancelled, during_a_copy) =
                (cancelled + 1, during_a_copy + before - restoring(&engine));
        }
        open.values_mut().flat_map(|own| &mut own.patience).for_each(|left| *left -= 1);
        let load = engine.load();
        assert!(
            load.host_tier.bytes <= HOST_BYTES && load.disk_tier.bytes <= DISK_BYTES,
            "{load:?}"
        );
    }
    block_on(engine.finish_copies()).unwrap();
    engine.audit_cache();

    let load = engine.load();
    println!(
        "{cancelled} cancelled, {during_a_copy} during their copy; {} copies; {load:?}",
        seen.copies.load(Ordering::SeqCst)
    );
    assert!(cancelled == REQUESTS.div_ceil(3) && during_a_copy > 0 && load.preemptions > 0);
    assert!(load.host_tier.restored_tokens > 0 && load.disk_tier.restored_tokens > 0);
    assert_eq!(pages_in(folder.path()).len() as u64 * FILE_BYTES, load.disk_tier.bytes);
}
