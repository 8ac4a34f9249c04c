//! The CUDA device's host code on the emulator: exchanges, jobs in flight and failures.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use laguna_compiler::Layout;
use laguna_compiler::plan::*;
use laguna_compiler::tensors::Role;
use laguna_cuda::Cuda;
use laguna_device::{Deadline, Device, Job, Memory, PlanId};
use laguna_runtime::Request;
use laguna_tests::{Setup, emulator_counts, golden, on_emulator};
use pollster::block_on;

const NCCL: (&str, &str) = ("LAGUNA_CUDA_TRANSPORT", "nccl");
const HOST: (&str, &str) = ("LAGUNA_CUDA_TRANSPORT", "host");
const MAILBOX: (&str, &str) = ("LAGUNA_CUDA_TRANSPORT", "mailbox");
const BUFFER_WORDS: usize = 64;

fn scratch(index: u32) -> BufferId {
    BufferId::Scratch(index)
}

/// As one stage, with `buffers` scratch buffers on each card and a step of one row.
fn open(ids: &[usize], buffers: u32) -> Cuda {
    let mut cuda = Cuda::open(ids).unwrap();
    cuda.connect(&Layout { tensor: ids.len() as u32, ..Layout::one_card() }).unwrap();
    let all = (0..buffers).map(scratch).chain([BufferId::Step]);
    let sizes: BTreeMap<_, _> = all.map(|id| (id, 4 * BUFFER_WORDS as u64)).collect();
    block_on(cuda.allocate(&vec![sizes; ids.len()])).unwrap();
    (0..ids.len()).for_each(|card| cuda.write(card, BufferId::Step, 0, &[1, 0, 0, 0]).unwrap());
    cuda
}

/// `sources` are cards and their numbers of words.
fn exchange(from: u32, sources: &[(usize, u32)], to: u32, destinations: &[usize]) -> Exchange {
    Exchange {
        rows: Rows { outputs: false, capacity: 1, slots: 1 },
        sources: sources
            .iter()
            .map(|&(card, words)| Piece { card, buffer: scratch(from), words })
            .collect(),
        destinations: destinations.iter().map(|&card| (card, scratch(to))).collect(),
    }
}

fn prepare(cuda: &mut Cuda, family: Family, exchanges: &[Exchange]) -> PlanId {
    let launch = |exchange: &Exchange| Launch {
        card: exchange.sources[0].card,
        scope: "test".into(),
        ops: Vec::new(),
        kernel: Kernel::Exchange(exchange.clone()),
    };
    let plan = Plan {
        shape: StepShape { role: Role::Target, family, rows: 1, outputs: 1, segments: 1 },
        ..Plan::of(exchanges.iter().map(launch).collect())
    };
    block_on(cuda.prepare(&plan)).unwrap()
}

fn job(plan: PlanId) -> Job<'static> {
    Job { writes: &[], plan, context: 1, reads: &[] }
}

/// Of four cards and three buffers: all-gathers of all or some cards, or any other exchange.
fn random_exchange(rng: &mut fastrand::Rng) -> Exchange {
    let mut some_cards = || {
        let mut cards = vec![0, 1, 2, 3];
        rng.shuffle(&mut cards);
        cards.truncate(rng.usize(1..=4));
        cards
    };
    let (senders, others) = (some_cards(), some_cards());
    let (mutual, equal, from) = (rng.bool(), rng.bool(), rng.u32(..3));
    let sources: Vec<_> =
        senders.iter().map(|&card| (card, if equal { 16 } else { rng.u32(..16) })).collect();
    exchange(from, &sources, (from + rng.u32(1..3)) % 3, if mutual { &senders } else { &others })
}

/// Runs random plans several times without waiting, each time after new writes, and compares every
/// buffer with a model of the exchanges.
fn check_exchanges(ids: &[usize]) {
    let mut cuda = open(ids, 3);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut model = BTreeMap::new();
    for round in 0..40 {
        for place in (0..4).flat_map(|card| (0..3).map(move |index| (card, scratch(index)))) {
            let words: Vec<u32> = (0..BUFFER_WORDS).map(|_| rng.u32(..)).collect();
            cuda.write(place.0, place.1, 0, bytemuck::cast_slice(&words)).unwrap();
            model.insert(place, words);
        }
        // Few routes, so that each is used again and again.
        let kinds: Vec<_> = (0..3).map(|_| random_exchange(&mut rng)).collect();
        let exchanges: Vec<_> =
            (0..rng.usize(1..10)).map(|_| kinds[rng.usize(..3)].clone()).collect();
        let plan = prepare(&mut cuda, [Family::Decode, Family::Prefill][round % 2], &exchanges);
        let empty = prepare(&mut cuda, Family::Decode, &[]);
        let mut tickets = Vec::new();
        for step in 0..rng.usize(1..16) {
            let (buffer, offset, words) = (scratch(rng.u32(..3)), rng.usize(..8), [rng.u32(..); 2]);
            let job = Job { writes: &[(buffer, offset, &words)], ..job(plan) };
            if step == 12 {
                assert_eq!(
                    block_on(cuda.time(job, &Deadline::usual())).unwrap().len(),
                    exchanges.len()
                );
            } else {
                tickets.push(cuda.submit(job).unwrap());
            }
            for card in 0..4 {
                model.get_mut(&(card, buffer)).unwrap()[offset..offset + 2].copy_from_slice(&words);
            }
            for Exchange { sources, destinations, .. } in &exchanges {
                let part =
                    |piece: &Piece| &model[&(piece.card, piece.buffer)][..piece.words as usize];
                let joined: Vec<u32> = sources.iter().flat_map(part).copied().collect();
                for place in destinations {
                    model.get_mut(place).unwrap()[..joined.len()].copy_from_slice(&joined);
                }
            }
        }
        let reads: Vec<_> =
            model.keys().map(|&(card, buffer)| (card, buffer, BUFFER_WORDS)).collect();
        let found = block_on(cuda.complete(Job { reads: &reads, ..job(empty) })).unwrap();
        assert!(found.iter().eq(model.values()), "round {round}: {exchanges:?}");
        for ticket in tickets {
            block_on(cuda.wait(ticket, &Deadline::usual())).unwrap();
        }
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn exchanges_through_host_memory() {
    on_emulator(&[HOST], || {
        check_exchanges(&[5, 1, 2, 7]);
        assert_eq!(emulator_counts("nccl_calls"), [0; 8]);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn exchanges_through_nccl() {
    on_emulator(&[NCCL], || {
        check_exchanges(&[5, 1, 2, 7]);
        assert!(emulator_counts("nccl_calls")[7] > 0);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn exchanges_through_mailboxes() {
    on_emulator(&[MAILBOX], || {
        check_exchanges(&[5, 1, 2, 7]);
        assert!(emulator_counts("link_bytes_written")[7] > 0);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn an_id_may_repeat() {
    on_emulator(&[], || {
        check_exchanges(&[3, 3, 0, 3]);
        let mut settings = laguna_runtime::DeviceSettings::default();
        settings.device_ids = vec![3, 3, 0];
        let cuda = settings.adopt(Box::new(Cuda::open(&settings.device_ids).unwrap()));
        let memory = |total| Memory::Dedicated { total, free: total };
        assert_eq!(
            [cuda.cards()[1].memory, cuda.cards()[2].memory],
            [12 << 30, 24 << 30].map(memory)
        );
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_job_for_each_stage_takes_no_new_memory_and_one_wait() {
    on_emulator(&[NCCL], || {
        let mut cuda = open(&[0, 1, 2], 2);
        let stages = [exchange(0, &[(0, 1)], 0, &[1]), exchange(0, &[(1, 1)], 1, &[2])];
        let plan = prepare(&mut cuda, Family::Prefill, &stages);
        let nccl_calls = emulator_counts("nccl_calls");
        let last =
            Job { writes: &[(scratch(0), 0, &[7])], reads: &[(2, scratch(1), 1)], ..job(plan) };
        let mut fill_pipeline = || {
            let before = cuda.counters();
            let earlier = [(); 2].map(|()| cuda.submit(Job { reads: &[], ..last }).unwrap());
            assert_eq!(cuda.counters().waits, before.waits);
            assert_eq!(block_on(cuda.complete(last)).unwrap(), [[7]]);
            for ticket in earlier.into_iter().rev() {
                block_on(cuda.wait(ticket, &Deadline::usual())).unwrap();
            }
            assert_eq!(cuda.counters().waits, before.waits + 1);
            cuda.counters().objects
        };
        let [_, warm, again] = [(); 3].map(|()| fill_pipeline());
        assert_eq!(warm, again);
        // NCCL would hold each stage until the next was ready.
        assert_eq!(emulator_counts("nccl_calls"), nccl_calls);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_copy_stays_within_its_buffer() {
    on_emulator(&[], || {
        let mut cuda = open(&[0], 1);
        cuda.write(0, scratch(0), 0, bytemuck::cast_slice(&[1_u32, 2])).unwrap();
        cuda.copy(0, scratch(0), 0, 12, 8).unwrap();
        let plan = prepare(&mut cuda, Family::Decode, &[]);
        let found = block_on(cuda.complete(Job { reads: &[(0, scratch(0), 6)], ..job(plan) }));
        assert_eq!(found.unwrap(), [[1, 2, 0, 1, 2, 0]]);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn what_cannot_be_had_is_refused_with_its_cause() {
    let refusal = |ids: &[usize]| Cuda::open(ids).err().unwrap().to_string();
    on_emulator(&[NCCL], || {
        assert!(refusal(&[0, 8]).contains("no CUDA card 8: the ids go from 0 to 7"));
        let twice =
            Cuda::open(&[0, 0]).unwrap().connect(&Layout { tensor: 2, ..Layout::one_card() });
        assert!(twice.unwrap_err().to_string().contains("NCCL cannot use one card twice"));
        let mut cuda = Cuda::open(&[0]).unwrap();
        let sizes = |bytes| [BTreeMap::from([(scratch(0), 64), (scratch(1), bytes)])];
        let error = block_on(cuda.allocate(&sizes(25 << 30))).unwrap_err().to_string();
        assert!(error.contains("needs 25.00 GiB there and 24.00 GiB were free"), "{error}");
        block_on(cuda.allocate(&sizes(23 << 30))).unwrap();
    });
    on_emulator(&[("LAGUNA_CUDA_TRANSPORT", "smoke")], || {
        assert!(refusal(&[0, 1]).contains("use auto, mailbox, peer, nccl or host"));
    });
}

/// Not on the emulator. Where there is a real driver, it lists its cards instead.
#[test]
fn a_missing_driver_is_an_error_that_says_what_to_install() {
    match laguna_cuda::cards() {
        Ok(cards) => assert!(!cards.is_empty()),
        Err(error) => assert!(error.to_string().contains("install"), "{error}"),
    }
}

/// Runs `test` on each kind of transport, with a fault that begins when it calls what it is given.
fn with_fault(name: &str, fault: (&str, &str), test: impl Fn(&dyn Fn())) {
    let trigger = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    for transport in [HOST, MAILBOX, NCCL] {
        on_emulator(&[transport, fault, ("LAGUNA_EMULATOR_FAIL_TRIGGER", &trigger)], || {
            let _ = std::fs::remove_file(&trigger);
            test(&|| std::fs::write(&trigger, "").unwrap());
        });
    }
}

/// The emulator aborts the process on a call that would never return.
#[test]
#[ignore = "needs the CUDA emulator"]
fn a_card_that_fails_gives_an_error_and_nothing_hangs() {
    // In the prompt, and in a graph.
    for failure in ["1:10", "1:200"] {
        with_fault("failing", ("LAGUNA_EMULATOR_FAIL", failure), |begin| {
            let mut engine = Setup::CUDA.across(2, 2).engine(&golden("s-w8a16"), None, |_| {});
            begin();
            engine.submit(Request::new(vec![5; 20], 100)).unwrap();
            let failure =
                (0..100).find_map(|_| block_on(engine.step()).err()).expect("a card fails");
            assert!(failure.to_string().contains("CUDA card 1 failed"), "{failure}");
        });
    }
}

/// A card's queue takes about a thousand commands, and then a launch blocks.
#[test]
#[ignore = "needs the CUDA emulator"]
fn a_plan_longer_than_a_cards_queue_is_sent_as_the_card_makes_room() {
    on_emulator(&[HOST], || {
        let mut cuda = open(&[0, 1], 2);
        let there_and_back = [exchange(0, &[(0, 1)], 0, &[1]), exchange(0, &[(1, 1)], 0, &[0])];
        let mut exchanges: Vec<_> = there_and_back.into_iter().cycle().take(1000).collect();
        exchanges.push(exchange(0, &[(0, 1)], 1, &[1]));
        let plan = prepare(&mut cuda, Family::Prefill, &exchanges);
        let tickets = [7, 8].map(|word| {
            let (writes, reads) = ([(scratch(0), 0, &[word][..])], [(1, scratch(1), 1)]);
            cuda.submit(Job { writes: &writes, reads: &reads, ..job(plan) }).unwrap()
        });
        let found = tickets.map(|ticket| block_on(cuda.wait(ticket, &Deadline::usual())).unwrap());
        assert_eq!(found, [[[7]], [[8]]]);
    });
}

/// The second stage never works, and has more to do in a job than its queue takes.
#[test]
#[ignore = "needs the CUDA emulator"]
fn a_stage_is_given_the_next_job_while_a_later_one_has_no_room() {
    let trigger = format!("{}/later-stage", env!("CARGO_TARGET_TMPDIR"));
    let faults = [("LAGUNA_EMULATOR_STALL", "1"), ("LAGUNA_EMULATOR_FAIL_TRIGGER", &trigger), HOST];
    on_emulator(&faults, || {
        let _ = std::fs::remove_file(&trigger);
        let mut cuda = open(&[0, 1], 2);
        let copy = |card| {
            let view = |index| View::whole(scratch(index), 4);
            let epilogue = Epilogue { expr: Expr::load(view(0)), out: view(1) };
            let rows = Rows { outputs: false, capacity: 1, slots: 1 };
            (card, Kernel::Map(Map { rows, source: None, epilogue }))
        };
        let send = (0, Kernel::Exchange(exchange(1, &[(0, 4)], 0, &[1])));
        let launch =
            |(card, kernel)| Launch { card, scope: "test".into(), ops: Vec::new(), kernel };
        let mut plan =
            Plan::of([copy(0), send].into_iter().chain(vec![copy(1); 1000]).map(launch).collect());
        plan.shape.family = Family::Prefill;
        let plan = block_on(cuda.prepare(&plan)).unwrap();
        std::fs::write(&trigger, "").unwrap();
        let before = emulator_counts("kernels")[0];
        let [_, second] = [(); 2].map(|()| cuda.submit(job(plan)).unwrap());
        assert!(block_on(cuda.wait(second, &Deadline::after(Duration::from_millis(300)))).is_err());
        assert_eq!(emulator_counts("kernels")[0] - before, 2);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_card_that_never_answers_fails_the_step_at_its_deadline() {
    const PATIENCE: Duration = Duration::from_millis(300);
    with_fault("stalling", ("LAGUNA_EMULATOR_STALL", "1"), |begin| {
        let folder = golden("w4a16-asym");
        let mut engine =
            Setup::CUDA.across(2, 1).engine(&folder, None, |s| s.step_deadline = Some(PATIENCE));
        begin();
        engine.submit(Request::new(vec![5; 4], 8)).unwrap();
        let started = Instant::now();
        let failure = block_on(engine.step()).unwrap_err().to_string();
        assert!(started.elapsed() >= PATIENCE);
        assert!(failure.contains("has not finished its work by the deadline"), "{failure}");
    });
}
