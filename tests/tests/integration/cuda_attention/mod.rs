//! CUDA's attention kernels: the bits of a row, long sums, and counts of their work.

mod layer;

use bytemuck::cast_slice;
use laguna_compiler::Options;
use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{Attention, Family, Kernel};
use laguna_cuda::kernels::{Dispatch, Emitter, Source};
use laguna_cuda::nvrtc;
use laguna_device::check::Case;
use laguna_tests::checks::kernels::{assert_agree, random_case, random_config};
use laguna_tests::{Setup, emulator_counts, exhaustive, on_emulator};
use layer::Layer;

use crate::cuda_sass::{RTX_3090, disassemble, kernels, plans};

/// Of one `mma.m16n8k16`.
const MMA_FLOPS: u64 = 2 * 16 * 8 * 16;

fn bits(rows: &[Vec<f32>]) -> Vec<&[u32]> {
    rows.iter().map(|row| cast_slice(row)).collect()
}

/// How much one of the emulator's counts grows in a run.
fn count(name: &str, layer: &Layer) -> u64 {
    let mut device = Setup::CUDA.device();
    // There is no report until a card has worked.
    layer.run(device.as_mut());
    let before = emulator_counts(name)[0];
    layer.run(device.as_mut());
    emulator_counts(name)[0] - before
}

fn emitted(attention: Attention) -> (Dispatch, Source) {
    let mut emitter = Emitter::new(&RTX_3090);
    let dispatch = emitter.emit(&Kernel::Attention(attention)).remove(0);
    (dispatch, emitter.sources()[0].clone())
}

/// The full layer's rows cross from one run of splits into a second, and so from a merge of one level
/// to one of two. A step of 40 rows has several tiles.
#[test]
#[ignore = "needs the CUDA emulator"]
fn a_row_has_the_same_bits_at_any_width_joined_or_not() {
    let full = Layer { head_dim: 40, ..Layer::new(Family::Decode, 1070..1110) };
    let sliding = Layer { group: 9, window: Some(100), ..full.clone() };
    on_emulator(&[], || {
        let mut device = Setup::CUDA.device();
        for layer in [&full, &sliding] {
            let one_by_one = Layer { rows_a_step: 1, ..layer.clone() }.run(device.as_mut());
            assert!(one_by_one.concat().iter().all(|value| value.is_normal()));
            for (rows_a_step, joins) in [(5, true), (16, true), (40, true), (16, false)] {
                let found = Layer { rows_a_step, joins, ..layer.clone() }.run(device.as_mut());
                assert!(bits(&found) == bits(&one_by_one), "{rows_a_step} rows, joined: {joins}");
            }
        }
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_nan_changes_no_bit_of_the_rows_before_it_when_operands_are_rounded() {
    on_emulator(&[], || {
        let mut device = Setup::CUDA.device();
        for (family, end) in [(Family::Decode, 76), (Family::Prefill, 100)] {
            let layer = Layer { head_dim: 40, ..Layer::new(family, 60..end) };
            let clean = layer.run(device.as_mut());
            let found = Layer { spoilt: Some(70), ..layer }.run(device.as_mut());
            assert!(bits(&found[..10]) == bits(&clean[..10]), "{family:?}");
            assert!(found[10..].concat().iter().all(|value| value.is_nan()), "{family:?}");
        }
    });
}

/// One chain of truncating `mma` over these keys would lose about 1e-3 of each sum.
#[test]
#[ignore = "needs the CUDA emulator"]
fn sums_over_a_long_context_do_not_drift() {
    let mut card = RTX_3090.capabilities();
    card.blocking.attention_workgroups = 1;
    on_emulator(&[], || {
        for family in [Family::Decode, Family::Prefill] {
            let positions = 65_536..65_538;
            let layer =
                Layer { head_dim: 16, rounds: false, card, ..Layer::new(family, positions) };
            assert_eq!(layer.attention().splits, 1);
            let [expected, found] =
                [Setup::CPU, Setup::CUDA].map(|setup| layer.run(setup.device().as_mut()).concat());
            let errors = expected.iter().zip(found).map(|(wanted, got)| (got / wanted - 1.0).abs());
            let worst = errors.max_by(f32::total_cmp).expect("there are outputs");
            println!("{family:?}: within {worst:.1e}");
            assert!(worst < 1e-5, "{family:?}: {worst}");
        }
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn rounded_attention_agrees_with_the_cpu_on_random_shapes() {
    let checks = |kernel: &Kernel| matches!(kernel, Kernel::Attention(it) if it.rounded);
    let seeds = if exhaustive() { (0..20).collect() } else { vec![0, 4, 5, 8] };
    on_emulator(&[], || {
        for &seed in &seeds {
            let found =
                assert_agree(Setup::CUDA, &Case { rounds: true, checks, ..random_case(seed) });
            println!("{}: {:?}", found[0].launch, found[0].outcome);
        }
    });
}

/// Cuts by keys are for cards with a watchdog, and fall elsewhere in plans of other sizes.
#[test]
#[ignore = "needs the CUDA emulator"]
fn decode_goes_on_from_an_earlier_pass() {
    let mut config = random_config(&mut fastrand::Rng::with_seed(1));
    (config["layer_types"][0], config["head_dim"]) = ("full_attention".into(), 8.into());
    (config["num_key_value_heads"], config["num_attention_heads"]) = (41.into(), 82.into());
    let checks = |kernel: &Kernel| matches!(kernel, Kernel::Attention(_));
    let case = Case::new("passes", config, Family::Decode, [254..258, 3..4]);
    on_emulator(&[], || {
        let passes = assert_agree(Setup::CUDA, &Case { checks, submission_flops: 1 << 22, ..case });
        assert_eq!(passes.len(), 2);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_row_takes_32_mma_for_32_keys_and_a_verify_wastes_none() {
    on_emulator(&[], || {
        assert_eq!(count("mma", &Layer::new(Family::Decode, 319..320)), 320);
        let verify = Layer::new(Family::Decode, 304..320);
        assert_eq!(count("mma", &verify) * MMA_FLOPS, 16 * 6 * 320 * 4 * 128);
    });
}

/// Every query of a block meets every key of the stages that the block takes.
#[test]
#[ignore = "needs the CUDA emulator"]
fn prefill_fills_its_warps_whatever_the_group_and_makes_one_product() {
    on_emulator(&[], || {
        for group in [6, 8, 9] {
            let layer = Layer { head_dim: 16, group, ..Layer::new(Family::Prefill, 1024..1152) };
            let (dispatch, _) = emitted(layer.attention());
            let splits = layer.attention().splits;
            assert_eq!((dispatch.threads, dispatch.grid[0]), (256, group * splits));
            let seen: u32 = layer.positions.clone().map(|position| position + 1).sum();
            let needed = f64::from(seen * group * 4 * layer.head_dim);
            let made = (count("mma", &layer) * MMA_FLOPS) as f64;
            println!("groups of {group}: {:.3} of the FLOPs needed", made / needed);
            assert!((needed..1.04 * needed).contains(&made));
        }
    });
}

/// So few positions leave most splits without keys, and those take their share too.
#[test]
#[ignore = "needs the CUDA emulator"]
fn sliding_attention_asks_for_each_line_of_the_next_weights_once_if_the_step_says_so() {
    let layer =
        Layer { head_dim: 40, group: 9, window: Some(100), ..Layer::new(Family::Decode, 0..103) };
    let layer = Layer { rows_a_step: 16, ..layer };
    let stretches = layer.attention().prefetch;
    let lines: u32 = stretches.iter().map(|stretch| stretch.bytes.div_ceil(64)).sum();
    assert!(lines > 0);
    on_emulator(&[], || {
        assert_eq!(count("prefetches", &layer), 7 * u64::from(lines));
        assert_eq!(count("prefetches", &Layer { prefetches: false, ..layer.clone() }), 0);
    });
}

fn attention_of_s(cache_element: CacheElement) -> impl Iterator<Item = Attention> {
    let adjust = |options| Options { cache_element, round_inputs: true, ..options };
    kernels(plans(&RTX_3090, ("s-2.1-w8a16", None), |_| None, adjust)).filter_map(|kernel| {
        let Kernel::Attention(attention) = kernel else { return None };
        Some(attention)
    })
}

#[test]
fn a_verify_reads_a_full_layer_once_and_a_window_has_splits_of_32_keys() {
    let decode = attention_of_s(CacheElement::F16).filter(|it| it.family == Family::Decode);
    let mut seen = [false; 2];
    for attention in decode.filter(|it| it.rows.capacity == 16) {
        seen[usize::from(attention.window.is_some())] = true;
        assert_eq!(attention.tile_rows, 16);
        if attention.window.is_some() {
            assert_eq!((attention.key_block, attention.splits), (32, 17));
        } else {
            let splits = attention.splits;
            assert_eq!(emitted(attention).0.grid[0], splits);
        }
    }
    assert_eq!(seen, [true; 2]);
}

/// The loop over stages is not unrolled, and has all of a kernel's `HMMA`. In prefill, 128 are one
/// product of a warp's 16 queries with 64 keys and values.
#[test]
#[ignore = "needs NVRTC"]
fn a_stage_takes_one_product_in_sm_86_code() {
    for element in [CacheElement::F16, CacheElement::Int8] {
        let full: Vec<Attention> =
            attention_of_s(element).filter(|it| it.window.is_none()).collect();
        for (family, keys, products) in [(Family::Decode, 32, 32), (Family::Prefill, 64, 128)] {
            let first = full.iter().find(|it| it.family == family).expect("it has both families");
            let (_, Source { name, text }) = emitted(first.clone());
            assert!(text.contains(&format!("STAGE_KEYS = {keys};")));
            let compiled = nvrtc::compile(name, &text, (8, 6)).expect("it compiles");
            assert_eq!(disassemble(&compiled.cubin).matches("HMMA").count(), products, "{name}");
        }
    }
}
