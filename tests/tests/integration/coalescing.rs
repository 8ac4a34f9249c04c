//! That the WGSL decode kernels have the shapes that a GPU wants, counted at XS's dimensions.

use std::collections::{BTreeMap, BTreeSet};

use laguna_compiler::compile_shapes;
use laguna_compiler::config::dimensions;
use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{Family, Kernel};
use laguna_compiler::tensors::Role;
use laguna_device::check::{self, Case};
use laguna_device::gpu::desktop;
use laguna_runtime::{Blueprint, Settings};
use laguna_shaders::{Emitter, Tiling};
use laguna_tests::{Load, Setup, Watcher, exhaustive};
use pollster::block_on;

const LINE: u32 = 128;

/// Each load of the first workgroup of each matmul in a sparse layer of XS in Q4_K.
fn loads(setup: Setup, rows: u32, rounds: bool) -> Vec<Load> {
    let mut config = dimensions::config("xs-2.1").unwrap();
    for key in ["layer_types", "num_attention_heads_per_layer"] {
        config[key] = [config[key][1].clone()].into();
    }
    // How many rows and experts there are beyond these changes no load.
    for (key, value) in [("num_hidden_layers", 1), ("num_experts", 16), ("vocab_size", 2048)] {
        config[key] = value.into();
    }
    config["mlp_only_layers"] = serde_json::json!([]);
    let is_router = |module: &str| module.ends_with(".gate");
    let case = Case {
        format: Box::new(move |it| {
            if is_router(&it.module) { Format::Float(Float::F32) } else { Format::Q4_K }
        }),
        checks: |kernel| matches!(kernel, Kernel::Matmul(it) if it.weights.parts[0].format == Format::Q4_K && !it.select_outputs),
        rounds,
        ..Case::new("XS in Q4_K", config, Family::Decode, Some(0..rows))
    };
    let mut watcher = Watcher::new(setup);
    watcher.loads = Some(Vec::new());
    // With one workgroup, the results cannot agree.
    block_on(check::run(&mut watcher, &case)).unwrap();
    watcher.loads.unwrap()
}

/// For each launch, of its weights and of its inputs: the cache lines that loads touch, for each that
/// their bytes would fill.
fn lines_touched(loads: &[Load]) -> BTreeMap<(&str, &str), f64> {
    let mut sums = BTreeMap::<_, [u32; 2]>::new();
    for Load { launch, template, array, bytes, addresses } in loads {
        let kind = match &array[..] {
            "weights" => "weights",
            "input" | "gains" => "inputs",
            "arranged" if *template == "matmul_decode" => "inputs",
            _ => continue,
        };
        let distinct: BTreeSet<u32> = addresses.iter().copied().collect();
        let lines: BTreeSet<u32> = distinct.iter().map(|address| address / LINE).collect();
        let [touched, needed] = sums.entry((&launch[..], kind)).or_default();
        *touched += lines.len() as u32;
        *needed += (distinct.len() as u32 * bytes).div_ceil(LINE);
    }
    sums.into_iter()
        .map(|(key, [touched, needed])| (key, f64::from(touched) / f64::from(needed)))
        .collect()
}

#[test]
#[ignore = "needs subgroups"]
fn a_subgroups_loads_touch_few_more_cache_lines_than_they_need() {
    let steps = [(1, true), (8, true), (1, false), (8, false)];
    for (rows, rounds) in steps.into_iter().take(if exhaustive() { 4 } else { 2 }) {
        let loads = loads(Setup::native_tiles(), rows, rounds);
        let ratios = lines_touched(&loads);
        println!("{rows} rows, in integers: {rounds}: {ratios:#.3?}");
        // The projections into and out of attention, and the experts' two.
        assert_eq!(ratios.len(), 2 * 4);
        assert!(ratios.values().all(|&ratio| ratio <= 1.25));
    }
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn the_count_shows_inputs_that_are_read_as_they_are_stored() {
    let tiling = Some(Tiling { workgroup_bytes: 6 << 10, ..Tiling::NATIVE });
    let loads = loads(Setup { tiling, ..Setup::WGPU }, 1, false);
    assert!(
        lines_touched(&loads).iter().any(|((_, kind), &ratio)| *kind == "inputs" && ratio > 4.0)
    );
}

#[test]
fn attention_fills_a_card_at_32k_even_with_one_kv_head() {
    const CONTEXT: u32 = 32 << 10;
    let (blueprint, formats) =
        Blueprint::from_names("xs-2.1", None, Some(Format::Q4_K), 1.try_into().ok()).unwrap();
    let mut settings = Settings::default();
    settings.max_model_len = Some(CONTEXT as usize);
    for (tiling, cards, rows) in [
        (Tiling::NATIVE, 1, 1),
        (Tiling::NATIVE, 1, 8),
        (Tiling::NATIVE, 8, 1),
        (Tiling::GPU, 1, 1),
    ] {
        let mut options = settings.options(&blueprint).unwrap();
        options.layout.tensor = cards;
        let shape = options.step_shape(Role::Target, Family::Decode, rows);
        let cards = vec![desktop(tiling); cards as usize];
        let program =
            compile_shapes(&blueprint.model, &formats, &cards, &options, &[shape]).unwrap();
        let mut kernels = program.plans[0].launches.iter().map(|launch| &launch.kernel);
        let kernel = kernels.find(|kernel| matches!(kernel, Kernel::Attention(_))).unwrap();
        let Kernel::Attention(attention) = kernel else { unreachable!() };
        // One sequence is one tile, and each of its splits has keys.
        let [splits_and_parts, _, heads] = Emitter::new(tiling).emit(kernel)[0].workgroups;
        assert!(attention.splits * attention.key_block <= CONTEXT);
        assert_eq!(splits_and_parts * heads, 256, "{rows} rows on {} cards", cards.len());
    }
}
