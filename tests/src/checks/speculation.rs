//! The drafter, the acceptance rule, and the promise that drafting changes no token.

use std::path::PathBuf;

use laguna_runtime::{Precision, Request};
use pollster::block_on;

use crate::{Setup, Tensors, exhaustive, generate, golden, has_published_data, max_difference};

/// A target, its drafter, and the most drafts that it makes.
pub type Pair = (&'static str, &'static str, usize);
pub const S: Pair = ("s-bf16", "s-dflash", 15);
/// It needs `LAGUNA_TEST_DATA`.
pub const XS: Pair = ("xs-bf16", "xs-dflash", 15);
pub const ODD: Pair = ("odd-shapes", "odd-dflash", 11);

/// The numbers of drafts in a step that a check is to try, as far as its drafter has them.
pub type DraftCounts = &'static [usize];
pub const EVERY_COUNT: DraftCounts = &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

fn among(draft_counts: DraftCounts) -> impl Fn(&usize) -> bool {
    move |drafts| exhaustive() || draft_counts.contains(drafts)
}

/// Only `S` can be cut for every layout.
fn folders(setup: Setup, pairs: &[Pair]) -> Vec<(PathBuf, PathBuf, usize)> {
    let all: &[Pair] = if has_published_data() { &[S, ODD, XS] } else { &[S, ODD] };
    let widens = exhaustive() && pairs.iter().all(|pair| all.contains(pair));
    let pairs = if widens && setup.layout == (1, 1) { all } else { pairs };
    pairs.iter().map(|&(target, drafter, most)| (golden(target), golden(drafter), most)).collect()
}

pub fn check_draft_logits(setup: Setup, fuse: bool, pairs: &[Pair]) {
    for (target, drafter, _) in folders(setup, pairs) {
        let expected = Tensors::expected(&drafter);
        let mut engine =
            setup.engine(&target, Some(&drafter), |s| (s.inspect, s.fuse) = (true, fuse));
        let draft_at: Vec<usize> =
            expected.ids("context_lengths").iter().map(|&length| length as usize).collect();
        let found =
            block_on(engine.inspect(&expected.ids("input_ids"), &draft_at)).expect("valid tokens");
        let error = max_difference(&found.draft_logits.concat(), &expected.floats("logits"));
        assert!(error <= 1e-3, "{}: {error}", drafter.display());
        println!("{}: logits within {error:.1e}", drafter.display());
    }
}

pub fn check_acceptance(setup: Setup, pairs: &[Pair], draft_counts: DraftCounts, chunks: &[usize]) {
    for (target, drafter, most) in folders(setup, pairs) {
        let (expected, counts) = (Tensors::expected(&target), Tensors::expected(&drafter));
        for (drafts, &chunk) in [most, 7, 3]
            .into_iter()
            .filter(among(draft_counts))
            .flat_map(|drafts| chunks.iter().map(move |chunk| (drafts, chunk)))
        {
            let mut engine = setup.engine(&target, Some(&drafter), |s| {
                (s.num_speculative_tokens, s.max_num_batched_tokens) = (Some(drafts), chunk);
            });
            let found =
                generate(&mut engine, [Request::new(expected.ids("prompt_ids"), 32)]).remove(0);
            let name = format!("{}, {drafts} drafts, chunks of {chunk}", drafter.display());
            assert_eq!(found.tokens, expected.ids("greedy_ids"), "{name}");
            assert_eq!(found.accepted, counts.ids(&format!("spec.accepted_k{drafts}")), "{name}");
        }
    }
}

/// Plain requests, each alone, against the same with a drafter and all at once.
pub fn check_same_tokens(
    setup: Setup,
    pairs: &[Pair],
    draft_counts: DraftCounts,
    seeds: u64,
    precision: Precision,
) {
    for (target, drafter, most) in folders(setup, pairs) {
        let greedy = Request::new(Tensors::expected(&target).ids("prompt_ids"), 32);
        let sampled = (0..if exhaustive() { 20 } else { seeds }).map(|seed| {
            let mut request = greedy.clone();
            (request.max_tokens, request.sampling.temperature, request.sampling.seed) =
                (12, 1.0, seed);
            // Few candidates make drafts likely to be accepted.
            request.sampling.top_k = [0, 20, 2][seed as usize % 3];
            request
        });
        let requests: Vec<Request> = [greedy.clone()].into_iter().chain(sampled).collect();
        let mut engine = setup.engine(&target, None, |s| s.precision = precision);
        let plain: Vec<_> = requests
            .iter()
            .map(|request| generate(&mut engine, [request.clone()]).remove(0).tokens)
            .collect();
        assert!(plain.windows(2).all(|pair| pair[0][..12] != pair[1][..12]), "seeds must differ");

        for drafts in (1..=most).filter(among(draft_counts)) {
            let mut engine = setup.engine(&target, Some(&drafter), |s| {
                (s.num_speculative_tokens, s.max_num_seqs, s.precision) =
                    (Some(drafts), 4, precision);
            });
            let found = generate(&mut engine, requests.clone());
            let tokens: Vec<_> = found.iter().map(|found| found.tokens.clone()).collect();
            assert_eq!(tokens, plain, "{}, {drafts} drafts", drafter.display());
            assert!(found.iter().any(|found| found.accepted.iter().any(|&count| count > 0)));
        }
    }
}

/// Tokens show a difference only at a near tie. This is the property behind the promise.
pub fn check_same_bits(setup: Setup, chunks: &[usize]) {
    check_same_bits_at(Precision::Exact, setup, chunks);
}

pub fn check_same_bits_at(precision: Precision, setup: Setup, chunks: &[usize]) {
    let folder = golden("w4a16-asym");
    // Long enough for several blocks of keys in each split of the software tiling.
    let tokens = Tensors::expected(&folder).ids("input_ids").repeat(3);
    let logits = |chunk| {
        let mut engine = setup.engine(&folder, None, |s| {
            (s.inspect, s.max_model_len, s.max_num_batched_tokens) = (true, Some(256), chunk);
            s.precision = precision;
        });
        block_on(engine.inspect(&tokens, &[])).expect("valid tokens").logits
    };
    let one_by_one = logits(1);
    for &chunk in chunks {
        assert_eq!(max_difference(&logits(chunk), &one_by_one), 0.0, "{setup:?}, {chunk} rows");
    }
}
