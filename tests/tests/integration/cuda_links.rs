//! The choice of a transport, and whole models on each.

use laguna_compiler::Layout;
use laguna_compiler::plan::Family;
use laguna_cuda::{Cuda, Transport};
use laguna_device::Device;
use laguna_runtime::{Engine, Precision, Request, Settings};
use laguna_tests::{
    Setup, Tensors, emulator_counts, generate, golden, max_difference, on_emulator,
};
use pollster::block_on;

const PEERS: (&str, &str) = ("LAGUNA_EMULATOR_PEER", "1");

fn engine(
    transport: Transport,
    (tensor, pipeline): (usize, usize),
    adjust: impl FnOnce(&mut Settings),
) -> Engine {
    let mut cuda = Cuda::open(&Vec::from_iter(0..tensor * pipeline)).unwrap();
    cuda.transport = Some(transport);
    Setup::CUDA.across(tensor, pipeline).engine_on(Box::new(cuda), &golden("s-w8a16"), None, adjust)
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn every_transport_gives_the_golden_logits_and_the_same_bits() {
    on_emulator(&[PEERS], || {
        let expected = Tensors::expected(&golden("s-w8a16"));
        // The prefill kernels take 17 rows, and the decode kernels the rest.
        let tokens = &expected.ids("input_ids")[..20];
        for layout in [(8, 1), (4, 2), (2, 2)] {
            let logits = Transport::ALL.map(|transport| {
                let mut engine = engine(transport, layout, |s| {
                    (s.inspect, s.max_num_batched_tokens) = (true, 17)
                });
                block_on(engine.inspect(tokens, &[])).unwrap().logits
            });
            let error = max_difference(&logits[0], &expected.floats("logits")[..logits[0].len()]);
            assert!(error <= 1e-3, "{layout:?}: {error}");
            assert!(logits.iter().all(|other| *other == logits[0]), "{layout:?}");
        }
    });
}

/// The problem of each transport that has one. A transport is chosen for each family, and a sound one.
fn problems() -> Vec<(&'static str, String)> {
    let trials = Cuda::open(&[0, 1]).unwrap().try_transports(2, 1).unwrap();
    let chosen = trials.iter().filter(|trial| trial.is_chosen && trial.outcome.is_ok());
    let families: Vec<Family> = chosen.map(|trial| trial.family).collect();
    assert!(families.len() == 2 && families[0] != families[1], "{trials:?}");
    let in_decode = trials.into_iter().filter(|trial| trial.family == Family::Decode);
    in_decode.filter_map(|trial| Some((trial.transport.name(), trial.outcome.err()?))).collect()
}

fn check_problems(faults: &[(&str, &str)], expected: &[(&str, &str)]) {
    on_emulator(faults, || {
        let found = problems();
        let matches = |((name, problem), (wanted, cause)): (&(&str, String), &(&str, &str))| {
            name == wanted && problem.contains(cause)
        };
        assert!(
            found.len() == expected.len() && found.iter().zip(expected).all(matches),
            "{found:?}"
        );
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_transport_that_garbles_data_or_fails_is_not_chosen() {
    check_problems(&[PEERS], &[]);
    check_problems(
        &[("LAGUNA_EMULATOR_PEER", "wrong"), ("LAGUNA_EMULATOR_FAIL_NCCL", "init")],
        &[("peer", "wrong data"), ("nccl", "NCCL failed")],
    );
    check_problems(
        &[("LAGUNA_EMULATOR_MAPPED", "wrong"), ("LAGUNA_EMULATOR_FAIL_NCCL", "call")],
        &[("mailbox", "wrong data"), ("peer", "no peer access"), ("nccl", "NCCL failed")],
    );
    on_emulator(
        &[("LAGUNA_EMULATOR_MAPPED", "wrong"), ("LAGUNA_CUDA_TRANSPORT", "mailbox")],
        || {
            let asked =
                Cuda::open(&[0, 1]).unwrap().connect(&Layout { tensor: 2, ..Layout::one_card() });
            assert!(
                asked
                    .unwrap_err()
                    .to_string()
                    .contains("asks for mailbox, but card 0 was given wrong data")
            );
        },
    );
}

/// Each waits out a deadline of 10 s, idly.
#[test]
#[ignore = "needs the CUDA emulator"]
fn a_transport_that_hangs_is_given_up() {
    check_problems(
        &[("LAGUNA_EMULATOR_MAPPED", "lost"), ("LAGUNA_EMULATOR_FAIL_NCCL", "hang-init")],
        &[
            ("mailbox", "by the deadline"),
            ("peer", "no peer access"),
            ("nccl", "NCCL_P2P_DISABLE=1"),
        ],
    );
    check_problems(
        &[PEERS, ("LAGUNA_EMULATOR_FAIL_NCCL", "hang")],
        &[("nccl", "NCCL_P2P_DISABLE=1")],
    );
}

/// NCCL keeps to one stream, so it shows what the steps give one after another.
#[test]
#[ignore = "needs the CUDA emulator"]
fn the_halves_of_a_chunk_overlap_and_change_no_bit() {
    on_emulator(&[], || {
        let prompt = Tensors::expected(&golden("s-w8a16")).ids("input_ids").repeat(5);
        let run = |transport, layout| {
            let mut engine = engine(transport, layout, |s| {
                (s.precision, s.max_model_len, s.max_num_batched_tokens) =
                    (Precision::Fast, Some(160), 64);
            });
            let counts = || ["work", "longest_path"].map(|name| emulator_counts(name)[0] as f64);
            let before = counts();
            let mut request = Request::new(prompt[..125].to_vec(), 3);
            request.logprobs = Some(5);
            let generated = generate(&mut engine, [request]).remove(0);
            let after = counts();
            (
                (generated.tokens, generated.logprobs),
                (after[1] - before[1]) / (after[0] - before[0]),
            )
        };
        for layout in [(2, 1), (2, 2)] {
            let (overlapped, path_share) = run(Transport::Host, layout);
            assert_eq!(overlapped, run(Transport::Nccl, layout).0, "{layout:?}");
            println!("{layout:?}: the longest path is {path_share:.2} of a card's work");
            assert!(layout != (2, 1) || path_share < 0.7, "{path_share}");
        }
    });
}
