use super::experts::share_touched;
use super::tasks::{Pass, Task, Unit};
use super::timeline::play;
use super::*;
use crate::config::{Config, dimensions};
use crate::format::{CacheElement, Float, Format};
use crate::{Blocking, Capabilities, FastPaths, Layout, Model, Rounded, compile_shapes};

const CHUNK: u32 = 1024;
const CARD: Capabilities = Capabilities {
    sums: true,
    ..Capabilities::unlimited(Blocking {
        decode_rows: 16,
        expert_rows: 16,
        staged_prefill: true,
        prefill_rows: 64,
        key_block: 64,
        queries: 128,
        splits: 1,
        attention_workgroups: 164,
        prefill_workgroups: 1024,
        query_runs: None,
    })
};

fn usual() -> Assumptions {
    Assumptions::new("3090", &CARD)
}

/// A full and a sliding layer of S, on eight cards.
fn two_layers(fast: FastPaths) -> Workload {
    let config = Config::parse(&dimensions::config("s-2.1").unwrap()).unwrap();
    let mut config = config.into_target().unwrap();
    config.layers.truncate(2);
    let model = Model::new(&config, None).unwrap();
    let options = Options {
        fuse: true,
        layout: Layout { tensor: 8, ..Layout::one_card() },
        cache_element: CacheElement::F16,
        rounded: Rounded::Neither,
        round_inputs: true,
        max_model_len: 1 << 16,
        pages: [64, 64],
        max_sequences: 1,
        decode_rows: 8,
        prefill_rows: CHUNK,
        overlapped: true,
        usual_drafts: 0,
        inspect: false,
        offload: Default::default(),
    };
    let shapes = [(Family::Decode, 1), (Family::Decode, 8), (Family::Prefill, CHUNK)]
        .map(|(family, rows)| options.step_shape(Role::Target, family, rows));
    let formats = vec![Format::Float(Float::Bf16); model.tensors().matrices.len()];
    let cards = [Capabilities { fast, ..CARD }; 8];
    let program = compile_shapes(&model, &formats, &cards, &options, &shapes).unwrap();
    Workload::new(&program.plans, &options, CHUNK, 0..0)
}

fn tasks<'a>(
    assumed: &'a Assumptions,
    workload: &'a Workload,
    rows: u32,
    context: u32,
) -> Vec<Task<'a>> {
    let family = if rows > 16 { Family::Prefill } else { Family::Decode };
    let step = workload.step(Role::Target, family, rows).unwrap();
    Pass { assumed, step, rows, context }.tasks()
}

/// Of the tasks that are whole launches of this name.
fn microseconds(tasks: &[Task], name: &str) -> Vec<f64> {
    let named = tasks.iter().filter(|task| task.kernel.is_some_and(|it| it.name() == name));
    named.map(|task| 1e6 * task.seconds).collect()
}

#[test]
fn rows_share_experts_as_measured_and_a_chunk_touches_nearly_all() {
    for (rows, experts) in EXPERTS_TOUCHED {
        assert!((256.0 * share_touched(rows, 10, 256) - f64::from(experts)).abs() < 1e-9);
    }
    for (top_k, routed) in [(8, 256), (10, 256), (2, 4), (4, 4)] {
        let shares: Vec<f64> = (1..=CHUNK).map(|rows| share_touched(rows, top_k, routed)).collect();
        assert!((shares[0] - f64::from(top_k) / f64::from(routed)).abs() < 1e-12);
        assert!(shares.is_sorted() && (0.999..=1.0).contains(&shares[511]));
    }
}

#[test]
fn a_sum_in_decode_moves_only_the_active_rows() {
    let (assumed, workload) = (usual(), two_layers(FastPaths::NONE));
    let sums = |rows| microseconds(&tasks(&assumed, &workload, rows, 4096), "sum");
    for (rows, expected) in [(1, 16.224), (5, 33.12)] {
        assert_eq!(sums(rows).len(), 4);
        assert!(sums(rows).iter().all(|time| (time - expected).abs() < 1e-6), "{:?}", sums(rows));
    }
}

#[test]
fn prefetching_saves_a_share_of_the_reading_but_no_more_than_the_wait() {
    let plain = two_layers(FastPaths::NONE);
    let fetching = two_layers(FastPaths { prefetches: true, ..FastPaths::NONE });
    let saved = |assumed: Assumptions| {
        let seconds = |workload| assumed.decode_seconds(workload, Role::Target, 1, 4096);
        1e6 * (seconds(&plain) - seconds(&fetching))
    };
    let attention = microseconds(&tasks(&usual(), &fetching, 1, 4096), "attention")[1];
    // Three sums take 4 MB each, and one a router and a shared expert.
    let bytes = 3.0 * 4e6 + f64::from(2 * 3072 * (256 + 3 * 128));
    let reading = 1e6 * bytes / (0.75 * 936e9);
    assert!((saved(usual()) - 0.65 * reading - attention).abs() < 1e-6, "{}", saved(usual()));

    let mut instant = usual();
    instant.decode_link.seconds.value = 0.0;
    instant.decode_link.bytes_per_second.value = f64::INFINITY;
    assert!((saved(instant) - attention).abs() < 1e-6, "{}", saved(instant));
}

#[test]
fn prefill_attention_is_causal_and_faster_with_one_product() {
    let assumed = usual();
    let full_layer = |fast, context| {
        microseconds(&tasks(&assumed, &two_layers(fast), CHUNK, context), "attention")[0] - 3.0
    };
    let expected = |keys: f64, rate: f64| 1e6 * 4.0 * 128.0 * 6.0 * 1024.0 * keys / rate;
    assert!((full_layer(FastPaths::NONE, 4096) / expected(3584.0, 17.75e12) - 1.0).abs() < 1e-9);
    let rounding = FastPaths { rounds_attention: true, ..FastPaths::NONE };
    assert!((full_layer(rounding, 8192) / expected(7680.0, 45e12) - 1.0).abs() < 1e-9);
}

#[test]
fn two_streams_hide_part_of_the_sums_and_not_all() {
    let (assumed, overlapped) = (usual(), two_layers(FastPaths::NONE));
    let in_turn = Workload { streams: 1, ..overlapped.clone() };
    let busy = |unit| {
        let steps = (1..=16).flat_map(|step| tasks(&assumed, &in_turn, CHUNK, step * CHUNK));
        steps.filter(|task| task.unit == unit).map(|task| task.seconds).sum::<f64>()
    };
    let (compute, link) = (busy(Unit::Compute), busy(Unit::Link));
    let seconds = |workload| assumed.prefill_seconds(workload, 0..16 * CHUNK) - 100e-6;
    assert!((seconds(&in_turn) - compute - link).abs() < 1e-9);
    let found = seconds(&overlapped);
    assert!(found > 1.02 * compute.max(link) && found < 0.8 * (compute + link), "{found}");
}

#[test]
fn steps_wait_for_their_stream_their_card_and_the_cache() {
    let (assumed, workload) = (usual(), two_layers(FastPaths::NONE));
    let mut kernels = tasks(&assumed, &workload, 1, 1).into_iter().filter_map(|task| task.kernel);
    let attention = kernels.find(|kernel| matches!(kernel, Kernel::Attention(_)));
    let task = |card, unit, kernel| Task { card, unit, seconds: 1.0, kernel };
    let end = |tasks: &[Task], streams| play(tasks, 4, streams, |_, task| tasks[task].seconds);

    let (work, hop) = (task(0, Unit::Compute, None), task(0, Unit::Link, None));
    assert_eq!(end(&[work, hop, work], 1), 12.0);
    assert_eq!(end(&[work, hop, work], 2), 8.0);
    let cached = task(0, Unit::Compute, attention);
    assert_eq!(end(&[cached, hop, cached], 2), 12.0);
    // Stages overlap even on one stream.
    assert_eq!(end(&[work, task(1, Unit::Link, None), task(1, Unit::Compute, None)], 1), 6.0);
}

#[test]
fn a_card_is_found_by_a_whole_word_of_its_name() {
    let found = |name| CardModel::find(name).map(|card| card.name);
    assert_eq!(found("NVIDIA A100-SXM4-80GB (CUDA 13.0, sm_80)"), Some("A100"));
    assert_eq!(found("NVIDIA RTX A1000"), None);
}
