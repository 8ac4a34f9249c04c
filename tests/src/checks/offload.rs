//! That a model whose experts live in host memory gives the bits of one that is resident.

use laguna_runtime::{Engine, Precision, Request, Settings};
use pollster::block_on;

use crate::{Setup, Tensors, generate, golden, max_difference};

/// How many of the experts the cards have slots for.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    All,
    Quarters(u64),
    Least,
}

/// `adjust` comes last.
pub fn engine(
    setup: Setup,
    (case, drafter): (&str, Option<&str>),
    room: Room,
    adjust: impl FnOnce(&mut Settings),
) -> Engine {
    let (folder, drafter) = (golden(case), drafter.map(golden));
    let all = || {
        let (blueprint, formats) =
            laguna_runtime::Blueprint::from_names(folder.to_str()?, None, None, None).ok()?;
        Some(
            blueprint
                .model
                .expert_bytes(&formats, laguna_compiler::Rounded::Neither)
                .iter()
                .sum::<u64>(),
        )
    };
    let cards = (setup.layout.0 * setup.layout.1) as u64;
    let engine = setup.with_own_memory().engine(&folder, drafter.as_deref(), |settings| {
        match room {
            Room::All => {}
            Room::Quarters(held) => {
                settings.cpu_offload_bytes =
                    all().expect("the case is valid") * (4 - held) / 4 / cards;
            }
            Room::Least => settings.cpu_moe_layers = usize::MAX,
        }
        adjust(settings);
    });
    assert_eq!(engine.planned_host_bytes() > 0, !matches!(room, Room::All), "{case}, {room:?}");
    engine
}

fn assert_same_bits(found: &[f32], expected: &[f32], what: &str) {
    let [found, expected] = [found, expected].map(bytemuck::cast_slice::<f32, u32>);
    assert!(!expected.is_empty() && found == expected, "{what}");
}

/// The case's tokens as one prefill step, and in decode steps of one row and of seven.
pub fn check_logits(setup: Setup, case: &str, precision: Precision, rooms: &[Room]) {
    let tokens = Tensors::expected(&golden(case)).ids("input_ids");
    let logits = |room| {
        let mut engine =
            engine(setup, (case, None), room, |s| (s.inspect, s.precision) = (true, precision));
        let mut logits = block_on(engine.inspect(&tokens, &[])).expect("valid tokens").logits;
        for (rows, count) in [(1, 5), (7, 14)] {
            engine.set_chunk(rows);
            logits.extend(
                block_on(engine.inspect(&tokens[..count], &[])).expect("valid tokens").logits,
            );
        }
        logits
    };
    let resident = logits(Room::All);
    for &room in rooms {
        assert_same_bits(&logits(room), &resident, &format!("{case}, {precision:?}, {room:?}"));
    }
}

/// Three sampled requests at once, with drafts: their tokens, log-probabilities and accepted drafts.
pub fn check_drafting_in_a_batch(setup: Setup, models: (&str, &str), rooms: &[Room]) {
    let tokens = Tensors::expected(&golden(models.0)).ids("input_ids");
    let run = |room| {
        let mut engine = engine(setup, (models.0, Some(models.1)), room, |s| {
            (s.max_num_seqs, s.num_speculative_tokens) = (3, Some(3));
        });
        let requests = [3, 9, 20].map(|length| {
            let mut request = Request::new(tokens[..length].to_vec(), 6);
            (request.logprobs, request.sampling.temperature) = (Some(3), 0.8);
            request
        });
        generate(&mut engine, requests)
    };
    let resident = run(Room::All);
    assert!(resident.iter().all(|it| !it.accepted.is_empty() && it.logprobs.len() == 6));
    for &room in rooms {
        assert_eq!(run(room), resident, "{models:?}, {room:?}");
    }
}

/// A prompt that a resident model takes in chunks, and the others in larger steps. `length` decides
/// which plan takes its last rows.
pub fn check_long_prompt(
    setup: Setup,
    case: &str,
    length: usize,
    precision: Precision,
    rooms: &[Room],
) {
    let run = |room| {
        let mut engine = engine(setup, (case, None), room, |s| {
            (s.max_model_len, s.precision) = (Some(length + 8), precision);
        });
        let (vocab, mut rng) = (engine.limits().vocab_size as u32, fastrand::Rng::with_seed(1));
        let mut request = Request::new((0..length).map(|_| rng.u32(..vocab)).collect(), 3);
        request.logprobs = Some(20);
        let longest = engine.trace_header().plans.iter().map(|plan| plan.rows).max();
        (generate(&mut engine, [request]), longest)
    };
    let (resident, chunk) = run(Room::All);
    for &room in rooms {
        let (found, longest) = run(room);
        assert!(longest > chunk, "{room:?}: no step is streamed");
        assert_eq!(found, resident, "{case}, {length} tokens, {precision:?}, {room:?}");
    }
}

/// In decode steps, against transformers. Gives the largest error.
pub fn error_with_the_cpu_computing(
    setup: Setup,
    case: &str,
    precision: Precision,
    room: Room,
) -> f32 {
    let expected = Tensors::expected(&golden(case));
    let mut engine = engine(setup, (case, None), room, |s| {
        (s.inspect, s.precision, s.cpu_computes_misses) = (true, precision, true);
    });
    let mut worst = 0.0_f32;
    for (rows, count) in [(1, 6), (5, 15)] {
        engine.set_chunk(rows);
        let found = block_on(engine.inspect(&expected.ids("input_ids")[..count], &[]))
            .expect("valid tokens");
        let error = max_difference(&found.logits, &expected.floats("logits")[..found.logits.len()]);
        worst = [worst, error].into_iter().max_by(f32::total_cmp).unwrap_or(error);
    }
    let load = engine.load();
    let sparse = engine.trace_header().target;
    let expert_bytes = engine.planned_host_bytes()
        / (sparse.sparse_layers.len() as u64 * u64::from(sparse.experts));
    assert!(
        load.expert_hits > 0 && load.expert_bytes_copied < load.expert_misses * expert_bytes / 2,
        "{load:?}"
    );
    worst
}

/// Step by step, against the routing and the residents that the trace tells.
pub fn check_copies(setup: Setup, case: &str, room: Room, prompt: usize) {
    let mut engine = engine(setup, (case, None), room, |s| s.max_model_len = Some(prompt + 16));
    let model = engine.trace_header().target;
    let all = model.sparse_layers.len() as u64 * u64::from(model.experts);
    let expert_bytes = engine.planned_host_bytes() / all;
    engine.set_tracing(true);
    engine
        .submit(Request::new((0..prompt as u32).map(|it| it * 37 % 300).collect(), 8))
        .expect("it is valid");
    let (mut decode_steps, mut copied) = (0, 0);
    while !engine.is_idle() {
        block_on(engine.step()).expect("the device works");
        let step = engine.take_trace().expect("it is traced");
        let cache = step.experts.expect("experts live on the host");
        assert_eq!(
            cache.copied_bytes,
            cache.misses * expert_bytes,
            "only misses are copied, once each"
        );
        assert!(cache.hits + cache.misses <= all, "no expert is counted twice");
        copied += cache.copied_bytes;
        if step.sequences[0].rows == 1 {
            let layers = step.sequences[0].routes.iter().zip(&cache.resident);
            let picks =
                layers.flat_map(|(routes, on)| routes.experts.iter().map(|&it| on.has(it.into())));
            let were_resident = picks.filter(|&it| it == Some(true)).count() as u64;
            let needed = model.sparse_layers.len() as u64 * u64::from(model.experts_per_token);
            // An earlier layer may evict what a later one was about to use.
            assert!(
                cache.hits <= were_resident && cache.hits + cache.misses == needed,
                "{cache:?}"
            );
            decode_steps += 1;
        }
    }
    assert_eq!((decode_steps, engine.load().expert_bytes_copied), (7, copied));
    assert!(copied > 0);
}
