//! Experts in host memory, on each backend.

use laguna_device::{Counters, check};
use laguna_runtime::Precision::{Exact, Fast};
use laguna_runtime::Request;
use laguna_tests::checks::golden::{CASES, LARGER_CASES};
use laguna_tests::checks::offload::Room::{All, Least, Quarters};
use laguna_tests::checks::offload::*;
use laguna_tests::{Setup, emulator_counts, generate, on_emulator};
use pollster::block_on;

const SMALL: [Room; 2] = [Quarters(1), Least];
/// Whole chunks, and four rows for the decode kernels.
const LONG: usize = 4100;
const S: (&str, Option<&str>) = ("s-w8a16", None);

#[test]
fn cpu_golden_cases() {
    for case in CASES {
        check_logits(Setup::CPU, case, Exact, &SMALL);
    }
    check_logits(Setup::CPU, "s-w8a16", Fast, &SMALL);
    check_logits(Setup::CPU.split(), "s-w8a16", Exact, &[Quarters(3)]);
    check_logits(Setup::CPU.across(2, 2), "s-bf16", Exact, &SMALL);
    check_drafting_in_a_batch(Setup::CPU, ("s-bf16", "s-dflash"), &SMALL);
}

#[test]
fn cpu_unfused() {
    let logits = |room| {
        let mut engine = engine(Setup::CPU, S, room, |s| (s.inspect, s.fuse) = (true, false));
        block_on(engine.inspect(&Vec::from_iter(0..20), &[])).unwrap().logits
    };
    assert_eq!(logits(Least), logits(All));
}

/// The last rows of these go through the decode kernels, the short plan and the chunk's.
#[test]
fn cpu_long_prompts() {
    for length in [LONG, 1024 + 40, 1024 + 100] {
        check_long_prompt(Setup::CPU, "resaved", length, Exact, &SMALL);
    }
}

#[test]
fn cpu_copies_only_misses() {
    for (room, prompt) in [(Quarters(1), 40), (Least, 40), (Quarters(3), 200)] {
        check_copies(Setup::CPU, "s-w8a16", room, prompt);
    }
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn wgpu_golden_cases() {
    check_logits(Setup::WGPU, "s-w8a16", Exact, &SMALL);
    check_logits(Setup::GPU_TILES, "w4a16-asym", Fast, &SMALL);
    check_drafting_in_a_batch(Setup::WGPU, ("odd-shapes", "odd-dflash"), &SMALL);
    check_copies(Setup::WGPU, "s-w8a16", Quarters(1), 40);
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn wgpu_long_prompt() {
    check_long_prompt(Setup::WGPU, "resaved", LONG, Fast, &[Quarters(1)]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_takes_no_memory_in_a_request() {
    let mut engine = engine(Setup::WGPU, ("resaved", None), Least, |_| {});
    block_on(engine.warm_up()).unwrap();
    let objects = engine.device_counters().objects;
    generate(&mut engine, [Request::new(Vec::from_iter(0..100), 4)]);
    assert_eq!(engine.device_counters().objects, objects);
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, a wgpu adapter"]
fn wgpu_all_golden_cases() {
    for case in CASES.iter().chain(LARGER_CASES) {
        check_logits(Setup::WGPU, case, Exact, &SMALL);
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_golden_cases() {
    on_emulator(&[], || {
        check_logits(Setup::CUDA, "s-w8a16", Fast, &SMALL);
        check_logits(Setup::CUDA, "resaved", Exact, &SMALL);
        check_drafting_in_a_batch(Setup::CUDA, ("odd-shapes", "odd-dflash"), &SMALL);
    });
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, the CUDA emulator"]
fn cuda_all_golden_cases_and_two_cards() {
    on_emulator(&[], || {
        for case in CASES.iter().chain(LARGER_CASES) {
            check_logits(Setup::CUDA, case, Exact, &SMALL);
        }
        check_logits(Setup::CUDA.across(2, 1), "s-w8a16", Fast, &SMALL);
    });
}

#[test]
#[ignore = "long; needs the CUDA emulator"]
fn cuda_long_prompt() {
    on_emulator(&[], || check_long_prompt(Setup::CUDA, "resaved", LONG, Fast, &[Quarters(1)]));
}

/// Its three sparse layers take one another's slots.
#[test]
#[ignore = "long; needs the CUDA emulator"]
fn cuda_long_prompt_of_s() {
    let rooms = [Quarters(3), Quarters(1), Least];
    on_emulator(&[], || check_long_prompt(Setup::CUDA, "s-w8a16", LONG, Fast, &rooms));
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn wgpu_long_prompt_of_s() {
    check_long_prompt(Setup::WGPU, "s-w8a16", LONG, Exact, &SMALL);
}

/// With room for two layers, the next one's experts arrive on another stream.
#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_fetches_the_next_layer_meanwhile() {
    on_emulator(&[], || {
        let run = |room| {
            let mut engine = engine(Setup::CUDA, S, room, |s| s.precision = Fast);
            let mut request = Request::new(Vec::from_iter(0..70), 2);
            request.logprobs = Some(20);
            generate(&mut engine, [request])
        };
        let [resident, offloaded] = [All, Quarters(3)].map(|room| {
            let tokens = run(room);
            (tokens, emulator_counts("work")[0] - emulator_counts("longest_path")[0])
        });
        assert_eq!(offloaded.0, resident.0);
        assert!(offloaded.1 > resident.1, "nothing overlaps");
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_admits_as_the_host_does_and_the_check_finds_a_fault() {
    let check = || block_on(check::fetching(Setup::CUDA.device().as_mut(), 0));
    on_emulator(&[], || check().unwrap());
    on_emulator(&[("LAGUNA_EMULATOR_BREAK", "void fetch(")], || assert!(check().is_err()));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_takes_what_was_planned_and_a_step_is_one_graph_and_one_wait() {
    on_emulator(&[], || {
        let pinned_beside_experts = [All, Quarters(1)].map(|room| {
            let mut engine = engine(Setup::CUDA, ("resaved", None), room, |_| {});
            block_on(engine.warm_up()).unwrap();
            let allocations = emulator_counts("allocations");
            engine.submit(Request::new(Vec::from_iter(0..40), 9)).unwrap();
            block_on(engine.step()).unwrap();
            let (graphs, counters) =
                (emulator_counts("graph_launches")[0], engine.device_counters());
            block_on(engine.step()).unwrap();
            assert_eq!(emulator_counts("graph_launches")[0], graphs + 1);
            assert_eq!(
                engine.device_counters(),
                Counters { waits: counters.waits + 1, ..counters }
            );
            assert_eq!(emulator_counts("allocations"), allocations);
            assert_eq!(emulator_counts("bytes")[0], engine.planned_bytes()[0]);
            emulator_counts("pinned_bytes")[0] - engine.planned_host_bytes()
        });
        assert_eq!(pinned_beside_experts[0], pinned_beside_experts[1]);
        check_copies(Setup::CUDA, "resaved", Quarters(1), 40);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_without_pinned_memory_is_served_by_the_host() {
    // Enough for the staging of a step, and not for the experts.
    on_emulator(&[("LAGUNA_EMULATOR_PINNED", "4500000")], || {
        let run = |room| {
            let mut engine = engine(Setup::CUDA, ("s-bf16", None), room, |_| {});
            let waits = engine.device_counters().waits;
            let found = generate(&mut engine, [Request::new(vec![5, 6, 7], 2)]);
            (found, engine.device_counters().waits - waits)
        };
        let [(resident, few), (offloaded, many)] = [All, Least].map(run);
        assert!(offloaded == resident && many > few);
    });
}

#[test]
fn the_cpu_computes_misses_within_the_golden_tolerance() {
    for (case, room) in [("s-w8a16", Quarters(1)), ("odd-shapes", Least), ("w4a16-asym", Least)] {
        let error = error_with_the_cpu_computing(Setup::CPU, case, Exact, room);
        assert!(error <= 1e-3, "{case}: {error}");
    }
}

/// The card multiplies floats there, and the CPU integers.
#[test]
#[ignore = "needs a wgpu adapter, the CUDA emulator"]
fn the_cpu_computes_misses_beside_a_card() {
    let check = |setup| {
        for (precision, tolerance) in [(Exact, 1e-3), (Fast, 0.2)] {
            let error = error_with_the_cpu_computing(setup, "s-w8a16", precision, Quarters(1));
            println!("{precision:?}: within {error:.1e}");
            assert!(error <= tolerance, "{precision:?}: {error}");
        }
    };
    on_emulator(&[], || [Setup::WGPU, Setup::CUDA].into_iter().for_each(check));
}

/// The host then keeps them interleaved, and bundles each on its way to the card.
#[test]
#[ignore = "needs a wgpu adapter"]
fn prefill_keeps_its_bits_where_the_cpu_computes_misses() {
    let logits = |room, cpu_computes| {
        let mut engine = engine(Setup::WGPU, ("w4a16-asym", None), room, |s| {
            (s.inspect, s.precision, s.cpu_computes_misses) = (true, Fast, cpu_computes);
        });
        block_on(engine.inspect(&Vec::from_iter(0..20), &[])).unwrap().logits
    };
    assert_eq!(logits(Least, true), logits(All, false));
}
