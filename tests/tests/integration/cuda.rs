//! Kernels and whole models on the CUDA emulator, on one card and across several.

use laguna_device::Counters;
use laguna_runtime::{Precision, Request};
use laguna_tests::checks::golden::{
    CASES, Fusion, LARGER_CASES, check_exact, check_f16_cache, check_int8_cache, check_long_prompts,
};
use laguna_tests::checks::kernels::check_random_shapes;
use laguna_tests::checks::nans::{check_cache_overflow, check_nans};
use laguna_tests::checks::shaping::{check_logprobs, check_shaping};
use laguna_tests::checks::speculation::{
    EVERY_COUNT, ODD, S, check_acceptance, check_draft_logits, check_same_bits, check_same_tokens,
};
use laguna_tests::{Setup, emulator_counts, exhaustive, generate, golden, on_emulator};
use pollster::block_on;

const CUDA: Setup = Setup::CUDA;
const NCCL: (&str, &str) = ("LAGUNA_CUDA_TRANSPORT", "nccl");
const MAILBOX: (&str, &str) = ("LAGUNA_CUDA_TRANSPORT", "mailbox");
const HOST: (&str, &str) = ("LAGUNA_CUDA_TRANSPORT", "host");

#[test]
#[ignore = "needs the CUDA emulator"]
fn random_shapes() {
    on_emulator(&[], || check_random_shapes(CUDA, 0, 6));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn golden_cases() {
    on_emulator(&[], || check_exact(CUDA, Fusion::On, CASES));
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, the CUDA emulator"]
fn larger_golden_cases() {
    on_emulator(&[], || check_exact(CUDA, Fusion::On, LARGER_CASES));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn f16_cache() {
    on_emulator(&[], || check_f16_cache(CUDA, &["f16-overflow"]));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn int8_cache() {
    on_emulator(&[], || {
        check_int8_cache(CUDA, &["w4a16-asym"]);
        check_same_bits(CUDA.with_int8_cache(), &[7])
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_nan_spoils_no_earlier_position() {
    on_emulator(&[], || check_nans(CUDA));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_key_or_value_that_the_cache_cannot_hold_fails_its_request() {
    on_emulator(&[], || check_cache_overflow(CUDA));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn long_prompts() {
    on_emulator(&[], || check_long_prompts(CUDA, &["s-bf16"], &[512]));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn draft_logits() {
    on_emulator(&[], || check_draft_logits(CUDA, true, &[S]));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn acceptance_counts() {
    on_emulator(&[], || {
        check_acceptance(
            CUDA,
            &[S],
            EVERY_COUNT,
            if exhaustive() { &[1, 16, 50, 512] } else { &[50] },
        )
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn drafting_changes_no_token() {
    on_emulator(&[], || check_same_tokens(CUDA, &[ODD], &[1, 4, 11], 3, Precision::Exact));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn penalties_constraints_and_logprobs() {
    on_emulator(&[], || {
        check_shaping(CUDA, &[Some(7)]);
        check_logprobs(CUDA);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_decode_row_has_the_same_bits_in_a_step_of_any_size() {
    on_emulator(&[], || check_same_bits(CUDA, &[7, 16]));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn unfused_and_cut_into_small_buffers() {
    on_emulator(&[], || check_exact(CUDA.split(), Fusion::Off, &["w4a16-asym"]));
}

/// With the other transports as well, if the run is exhaustive.
fn check_layout(tensor: usize, pipeline: usize, usual: (&str, &str)) {
    let setup = CUDA.across(tensor, pipeline);
    for transport in
        [HOST, MAILBOX, NCCL].into_iter().filter(|&transport| exhaustive() || transport == usual)
    {
        on_emulator(&[transport], || {
            check_exact(setup, Fusion::On, &["s-w8a16", "s-bf16"]);
            check_draft_logits(setup, true, &[S]);
            check_acceptance(setup, &[S], &[7], &[20]);
            check_same_tokens(setup, &[S], &[7], 1, Precision::Exact);
        });
    }
}

#[test]
#[ignore = "long; needs the CUDA emulator"]
fn layout_8x1() {
    check_layout(8, 1, MAILBOX);
}

#[test]
#[ignore = "long; needs the CUDA emulator"]
fn layout_4x2() {
    check_layout(4, 2, HOST);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn layout_2x2() {
    check_layout(2, 2, NCCL);
}

#[test]
#[ignore = "long; needs the CUDA emulator"]
fn layout_1x3() {
    check_layout(1, 3, HOST);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn every_decode_step_is_one_graph_and_one_wait() {
    for (transport, graphs) in [(HOST, [1, 0]), (MAILBOX, [1, 1]), (NCCL, [1, 1])] {
        on_emulator(&[transport], || {
            let mut engine = CUDA.across(2, 1).engine(&golden("s-w8a16"), None, |_| {});
            block_on(engine.warm_up()).unwrap();
            engine.submit(Request::new(vec![5; 3], 9)).unwrap();
            block_on(engine.step()).unwrap();
            let (launches, counters) =
                (emulator_counts("graph_launches"), engine.device_counters());
            let copied =
                || [emulator_counts("uploaded_bytes"), emulator_counts("downloaded_bytes")];
            let before = copied();
            block_on(engine.step()).unwrap();
            assert_eq!(copied() == before, transport == MAILBOX, "only its graphs carry the step");
            let after = emulator_counts("graph_launches");
            assert_eq!([after[0] - launches[0], after[1] - launches[1]], graphs);
            assert_eq!(
                engine.device_counters(),
                Counters { waits: counters.waits + 1, ..counters }
            );
        });
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn the_planned_bytes_are_all_that_is_allocated() {
    on_emulator(&[HOST], || {
        let (target, drafter) = (golden("s-bf16"), golden("s-dflash"));
        let mut engine =
            CUDA.across(2, 2).engine(&target, Some(&drafter), |s| s.max_num_batched_tokens = 100);
        block_on(engine.warm_up()).unwrap();
        let allocations = emulator_counts("allocations");
        let prompt = vec![5; engine.limits().max_model_len - 2];
        assert_eq!(generate(&mut engine, [Request::new(prompt, 2)])[0].tokens.len(), 2);
        assert_eq!(&emulator_counts("bytes")[..4], engine.planned_bytes());
        assert_eq!(emulator_counts("allocations"), allocations);
        drop(engine);
        assert_eq!(emulator_counts("bytes"), [0; 8]);
    });
}
