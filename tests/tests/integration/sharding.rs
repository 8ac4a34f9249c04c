//! Models spread over several cards, on the CPU and on wgpu.

use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::Family;
use laguna_compiler::tensors::Role;
use laguna_device::Rig;
use laguna_runtime::{Blueprint, Checkpoint, DeviceSettings, Engine, Precision, Request, Settings};
use laguna_tests::checks::golden::{Fusion, check_exact};
use laguna_tests::checks::speculation::{
    Pair, S, XS, check_acceptance, check_draft_logits, check_same_tokens,
};
use laguna_tests::{Setup, Tensors, compile_in, config, generate, golden};
use pollster::block_on;

fn check_drafting(setup: Setup, pair: Pair) {
    check_draft_logits(setup, true, &[pair]);
    check_acceptance(setup, &[pair], &[7], &[20]);
    check_same_tokens(setup, &[pair], &[7], 1, Precision::Exact);
}

#[test]
fn cpu_layouts() {
    for (tensor, pipeline) in [(8, 1), (4, 2), (2, 2), (1, 3)] {
        check_exact(Setup::CPU.across(tensor, pipeline), Fusion::On, &["s-w8a16", "s-bf16"]);
        check_drafting(Setup::CPU.across(tensor, pipeline), S);
    }
    check_exact(Setup::CPU.across(2, 2), Fusion::Off, &["s-bf16"]);
}

#[test]
fn each_of_eight_cards_holds_an_eighth_of_the_columns_of_the_drafters_fc() {
    let (blueprint, _) =
        Blueprint::from_configs(&config("s-2.1-w8a16"), Some(&config("s-2.1-dflash"))).unwrap();
    let (model, card) = (&blueprint.model, Setup::CPU.device().cards()[0].capabilities);
    let shape = (Role::Target, Family::Decode, 1);
    let uploads = compile_in(Format::Float(Float::Bf16), model, &[card; 8], &[shape]).uploads;
    let of_fc = uploads.iter().filter(|it| model.tensors()[it.shards[0].matrix].module == "fc");
    let columns: Vec<_> = of_fc.map(|upload| upload.shards[0].columns.clone()).collect();
    assert_eq!(columns, (0..8).map(|card| 2304 * card..2304 * (card + 1)).collect::<Vec<_>>());
}

#[test]
fn a_drafter_changes_no_bit_of_a_target_that_is_cut() {
    let (target, drafter) = (golden("s-bf16"), golden("s-dflash"));
    let tokens = Tensors::expected(&target).ids("input_ids");
    let [alone, drafted] = [None, Some(drafter.as_path())].map(|drafter| {
        let mut engine = Setup::CPU.across(2, 2).engine(&target, drafter, |s| s.inspect = true);
        block_on(engine.inspect(&tokens, &[])).expect("valid tokens").logits
    });
    assert_eq!(alone, drafted);
}

/// Cuts with zero points, and of widths that are multiples of nothing.
#[test]
fn cpu_awkward_cuts() {
    check_exact(Setup::CPU.across(2, 2), Fusion::On, &["w4a16-asym"]);
    check_exact(Setup::CPU.across(3, 3), Fusion::On, &["odd-shapes"]);
    check_exact(Setup::CPU.across(2, 2), Fusion::On, &["granite"]);
}

/// Inside groups of 128, and through a shared expert of another width.
#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn cpu_awkward_cuts_of_larger_cases() {
    check_exact(Setup::CPU.across(2, 2), Fusion::On, &["mixed-int4", "wide-router"]);
    check_drafting(Setup::CPU.across(2, 4), XS);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_layouts() {
    for (tensor, pipeline) in [(2, 1), (1, 3)] {
        check_exact(Setup::WGPU.across(tensor, pipeline), Fusion::On, &["s-w8a16", "s-bf16"]);
        check_drafting(Setup::WGPU.across(tensor, pipeline), S);
    }
}

/// An engine on one card of each of `cards`, in this tensor by pipeline layout or else the best.
fn load(
    cards: &[Setup],
    sizes: Option<(usize, usize)>,
    case: &str,
    drafter: Option<&str>,
) -> Result<Engine, String> {
    let rig = Rig::join(cards.iter().map(|setup| setup.device()).collect());
    let mut settings = Settings::default();
    (settings.precision, settings.max_model_len) = (Precision::Exact, Some(128));
    (settings.tensor_parallel_size, settings.pipeline_parallel_size) = sizes.unzip();
    let open = |case| Checkpoint::open(&golden(case)).expect("the checkpoint opens");
    let (device, target, drafter) =
        (DeviceSettings::default().adopt(rig), open(case), drafter.map(open));
    block_on(Engine::new(device, &target, drafter.as_ref(), &settings, |_| {}))
        .map_err(|error| error.to_string())
}

fn check_greedy(cards: &[Setup], sizes: Option<(usize, usize)>) {
    let expected = Tensors::expected(&golden("w4a16-asym"));
    let mut engine = load(cards, sizes, "w4a16-asym", None).expect("the model loads");
    let found = generate(&mut engine, [Request::new(expected.ids("prompt_ids"), 32)]);
    assert_eq!(found[0].tokens, expected.ids("greedy_ids"));
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn cards_of_different_kinds_share_a_model() {
    check_greedy(&[Setup::CPU, Setup::WGPU], Some((2, 1)));
}

#[test]
fn without_a_layout_one_is_chosen_that_works() {
    check_greedy(&[Setup::CPU; 5], None);
}

#[test]
fn a_layout_that_cannot_be_cut_is_refused_with_those_that_can() {
    let refusal = |case, drafter, cards, sizes| {
        load(&vec![Setup::CPU; cards], Some(sizes), case, drafter).err().unwrap()
    };
    let message = refusal("s-bf16", None, 3, (3, 1));
    assert!(
        message.contains("8 key-value heads") && message.ends_with("1x1, 1x2, 1x3, 2x1"),
        "{message}"
    );
    let message = refusal("odd-shapes", Some("odd-dflash"), 3, (3, 1));
    assert!(message.contains("drafter.layers.0.self_attn has 1 key-value"), "{message}");
    assert!(refusal("s-bf16", None, 5, (1, 5)).contains("4 layers cannot make 5 stages"));
    assert!(refusal("s-bf16", None, 2, (2, 2)).contains("1 to 2 cards"));
}
