//! What the compiler makes of real and tiny configs. None of this needs a device.

use std::path::Path;

use laguna_compiler::plan::{BufferId, Family, Kernel, Plan};
use laguna_compiler::tensors::Role;
use laguna_compiler::{Capabilities, Layout, Program, compile, compile_shapes};
use laguna_cuda::kernels::Card;
use laguna_device::gpu::{desktop, webgpu};
use laguna_runtime::{Blueprint, Precision, Settings};
use laguna_shaders::{Emitter, Shader, Tiling};
use laguna_tests::{Tensors, config, golden, max_difference, published};

fn program(
    target: &Path,
    drafter: Option<&Path>,
    card: Capabilities,
    rows: &[u32],
    adjust: impl FnOnce(&mut Settings),
) -> Program {
    let (blueprint, formats) = {
        let target = target.to_str().expect("the path is text");
        Blueprint::from_names(target, drafter.and_then(Path::to_str), None, None)
            .expect("valid configs")
    };
    let mut settings = Settings::default();
    adjust(&mut settings);
    let options = settings.options(&blueprint).expect("valid settings");
    let family = |rows| if rows > 16 { Family::Prefill } else { Family::Decode };
    let draft = drafter.map(|_| options.step_shape(Role::Drafter, Family::Decode, 8));
    let shapes = draft
        .into_iter()
        .chain(rows.iter().map(|&rows| options.step_shape(Role::Target, family(rows), rows)));
    compile_shapes(&blueprint.model, &formats, &[card], &options, &shapes.collect::<Vec<_>>())
        .expect("it compiles")
}

fn weight_bytes_read(plan: &Plan) -> f64 {
    plan.cost(&plan.launches_at(1), 1).weight_bytes as f64
}

#[test]
fn a_one_row_step_of_s_takes_seven_launches_a_layer() {
    let plan = program(&config("s-2.1-w8a16"), None, desktop(Tiling::NATIVE), &[1], |_| {})
        .plans
        .remove(0);
    // The embedding, a dense layer, 47 sparse ones, the head, the sampler and scores; at full context.
    assert_eq!(plan.launches.len(), 1 + 6 + 47 * 7 + 4);
    assert_eq!((weight_bytes_read(&plan) / 1e7).round(), 1212.0);
}

fn parameters(target: &Path, drafter: Option<&Path>, role: Role) -> u64 {
    let (blueprint, _) = Blueprint::from_configs(target, drafter).unwrap();
    let tensors = blueprint.model.tensors();
    let matrices = tensors.matrices.iter().filter(|matrix| matrix.role == role);
    let vectors = tensors.vectors.iter().filter(|vector| vector.role == role);
    let sizes = matrices
        .map(|matrix| matrix.row_count() * matrix.columns)
        .chain(vectors.map(|vector| vector.len));
    sizes.map(u64::from).sum::<u64>()
}

#[test]
fn the_real_dimensions_give_the_published_parameter_counts() {
    let (s, drafter) = (config("s-2.1-w8a16"), config("s-2.1-dflash"));
    assert_eq!(parameters(&config("xs-2.1"), None, Role::Target), 33_442_617_088);
    assert_eq!(parameters(&s, None, Role::Target), 117_561_977_600);
    assert_eq!(parameters(&s, Some(&drafter), Role::Drafter), 1_114_977_792);
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn the_published_configs_give_them_too() {
    let real = published("configs");
    for (model, target, drafter) in
        [("S", 117_561_977_600, 1_114_977_792), ("XS", 33_442_617_088, 462_064_896)]
    {
        let [folder, draft] =
            ["", "-DFlash"].map(|suffix| real.join(format!("Laguna-{model}-2.1{suffix}")));
        assert_eq!(
            [Role::Target, Role::Drafter].map(|role| parameters(&folder, Some(&draft), role)),
            [target, drafter]
        );
    }
    // Layers 1 to 30 are INT4 and 31 to 39 INT8: its files take 23.9 GB.
    let int4 = program(&real.join("Laguna-XS-2.1-INT4"), None, desktop(Tiling::GPU), &[1], |_| {});
    let stored = int4.footprint().weights as f64;
    assert!((stored / 23.9e9 - 1.0).abs() < 0.015, "{stored}");
}

#[test]
fn a_drafter_and_its_target_hold_each_weight_once() {
    let (s, drafter) = (config("s-2.1-w8a16"), config("s-2.1-dflash"));
    let weights = |drafter| {
        program(&s, drafter, desktop(Tiling::GPU), &[1, 8, 512], |_| {}).footprint().weights as f64
    };
    assert_eq!((weights(None) / 1e8).round(), 1287.0);
    // 1.115 billion weights of 8.5 bits.
    assert_eq!(((weights(Some(&drafter)) - weights(None)) / 1e7).round(), 118.0);
}

#[test]
fn submissions_and_bindings_stay_bounded_at_256k_of_context() {
    const CONTEXT: u32 = 256 << 10;
    let (blueprint, formats) =
        Blueprint::from_configs(&config("s-2.1-w8a16"), Some(&config("s-2.1-dflash"))).unwrap();
    for (device, chunk) in [(desktop(Tiling::GPU), 2048), (webgpu(Tiling::GPU), 512)] {
        let mut settings = Settings::default();
        (settings.max_model_len, settings.max_num_batched_tokens) = (Some(CONTEXT as usize), chunk);
        let program =
            compile(&blueprint.model, &formats, &[device], &settings.options(&blueprint).unwrap())
                .unwrap();
        assert!(program.buffers[0].values().all(|&bytes| bytes <= device.max_binding_bytes));
        assert!(program.plans.iter().any(|plan| plan.shape.rows as usize == chunk));
        let mut emitter = Emitter::new(Tiling::GPU);
        for plan in &program.plans {
            let submissions = plan.submissions(CONTEXT, device.longest_submission);
            assert_eq!(submissions.concat().len(), plan.launches.len());
            for batch in &submissions {
                assert!(
                    plan.cost(batch, CONTEXT).within(device.longest_submission),
                    "{}: {batch:?}",
                    plan.shape
                );
            }
            for launch in
                plan.launches.iter().filter(|launch| !launch.scope.starts_with("layers.4"))
            {
                for dispatch in emitter.emit(&launch.kernel) {
                    assert!(dispatch.bindings.len() as u32 <= device.max_bindings);
                    assert!(dispatch.workgroups.iter().all(|&count| (1..=65_535).contains(&count)));
                }
            }
        }
        // A short sequence does not pay for the passes of a long one.
        let prefill = program.plans.iter().find(|plan| plan.shape.rows as usize == chunk).unwrap();
        assert!(prefill.launches_at(4096).len() < prefill.launches.len());
    }
}

const RTX_3090: Card = Card {
    compute_capability: (8, 6),
    multiprocessors: 82,
    shared_bytes: 99 << 10,
    has_watchdog: false,
};

/// S in BF16, whose experts' gate and up take 3 GiB a layer; two sparse layers on each card.
fn on_two_cards(cards: [Capabilities; 2], rows: u32) -> Program {
    let (blueprint, formats) =
        Blueprint::from_names("s-2.1", None, None, 5.try_into().ok()).expect("the real dimensions");
    let mut settings = Settings::default();
    settings.max_model_len = Some(256 << 10);
    let mut options = settings.options(&blueprint).expect("valid settings");
    options.layout = Layout { stage_layers: vec![3, 2], ..Layout::one_card() };
    let family = if rows > 16 { Family::Prefill } else { Family::Decode };
    let shape = options.step_shape(Role::Target, family, rows);
    compile_shapes(&blueprint.model, &formats, &cards, &options, &[shape]).expect("it compiles")
}

#[test]
fn a_cuda_card_holds_3_gib_of_experts_whole_beside_a_card_that_cannot() {
    let (cuda, portable) = (RTX_3090.capabilities(), webgpu(Tiling::GPU));
    // 256 routed experts and the shared one, of two matrices each.
    const GATE_AND_UP: u64 = 257 * 2 * 1024 * 3072 * 2;
    for (cards, expected) in [([cuda, portable], [true, false]), ([portable, cuda], [false, true])]
    {
        let program = on_two_cards(cards, 1);
        for ((buffers, card), is_whole) in program.buffers.iter().zip(cards).zip(expected) {
            let largest = *buffers.values().max().unwrap();
            assert_eq!(largest == GATE_AND_UP, is_whole, "{largest}");
            assert!(largest <= card.max_binding_bytes);
        }
    }
}

#[test]
fn only_a_card_with_a_watchdog_has_its_attention_cut_into_passes() {
    let cards = [RTX_3090, Card { has_watchdog: true, ..RTX_3090 }].map(|card| card.capabilities());
    let plan = on_two_cards(cards, 512).plans.remove(0);
    let passes = |layer: &str| {
        let own = plan.launches.iter().filter(|launch| launch.scope.starts_with(layer));
        own.filter(|launch| matches!(launch.kernel, Kernel::Attention(_))).count()
    };
    // Both have full attention.
    assert_eq!(passes("layers.0"), 1);
    assert!(passes("layers.4") > 1);
}

#[test]
fn a_low_binding_limit_cuts_the_experts_the_head_and_the_cache() {
    let device = webgpu(Tiling::GPU).split_at(16 << 10);
    let program = program(&golden("w4a16-asym"), None, device, &[1], |s| {
        (s.max_model_len, s.max_num_seqs, s.precision) = (Some(128), 1, Precision::Exact);
    });
    let is_cut = |(id, _): &(&BufferId, _)| matches!(id, BufferId::Weights(_) | BufferId::Cache(_));
    assert!(program.buffers[0].iter().filter(is_cut).all(|(_, &bytes)| bytes <= 16 << 10));
    insta::assert_snapshot!(program.plans[0]);
}

#[test]
fn printed_graphs_and_plans() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let (blueprint, _) = Blueprint::from_configs(&golden("w4a16-asym"), None).unwrap();
    insta::assert_snapshot!("graph", blueprint.model.print());
    let plans = program(&target, Some(&drafter), desktop(Tiling::GPU), &[8, 64], |s| {
        s.max_model_len = Some(4096)
    })
    .plans;
    insta::assert_snapshot!(
        "plans",
        plans.iter().map(Plan::to_string).collect::<Vec<_>>().join("\n")
    );
}

fn shaders(program: &Program, tiling: Tiling, wanted: impl Fn(&Kernel) -> bool) -> Vec<Shader> {
    let mut emitter = Emitter::new(tiling);
    let kernels = program.plans.iter().flat_map(|plan| &plan.launches).map(|launch| &launch.kernel);
    kernels.filter(|kernel| wanted(kernel)).for_each(|kernel| drop(emitter.emit(kernel)));
    emitter.shaders().to_vec()
}

/// The last shader of each template, for S 2.1 on a real GPU.
#[test]
fn generated_wgsl() {
    let tiling = Tiling { subgroups: true, integer_dots: true, ..Tiling::NATIVE };
    let program = program(&config("s-2.1-w8a16"), None, desktop(tiling), &[64, 1], |s| {
        s.max_model_len = Some(4096);
    });
    let is_head =
        |kernel: &Kernel| matches!(kernel, Kernel::Matmul(matmul) if matmul.select_outputs);
    let by_template: std::collections::BTreeMap<_, _> =
        shaders(&program, tiling, |kernel| !is_head(kernel))
            .into_iter()
            .map(|shader| (shader.name, shader.source))
            .collect();
    assert_eq!(by_template.len(), 13);
    for (name, source) in by_template {
        insta::assert_snapshot!(format!("{name}.wgsl"), source);
    }
}

fn translate(shader: &Shader, workgroup_bytes: u32) {
    use naga::back::{hlsl, msl, spv};
    let (module, info) = shader.check().unwrap_or_else(|error| panic!("{error}"));
    let in_workgroup = module
        .global_variables
        .iter()
        .filter(|(_, global)| global.space == naga::AddressSpace::WorkGroup);
    let bytes: u32 = in_workgroup
        .map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16))
        .sum();
    assert!(bytes <= workgroup_bytes, "{} has {bytes} bytes of workgroup memory", shader.name);

    let options = spv::Options { lang_version: (1, 3), ..Default::default() };
    assert!(!spv::write_vec(&module, &info, &options, None).expect("SPIR-V").is_empty());
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    assert!(
        msl::write_string(&module, &info, &options, &Default::default())
            .expect("MSL")
            .0
            .contains("kernel void")
    );
    // DX12 has no cooperative matrices.
    if shader.name == "matmul_cooperative" {
        return;
    }
    let (mut text, options) = (
        String::new(),
        hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() },
    );
    hlsl::Writer::new(&mut text, &options, &Default::default())
        .write(&module, &info, None)
        .expect("HLSL");
    assert!(text.contains("numthreads"));
}

#[test]
fn naga_translates_every_kernel_to_spir_v_msl_and_hlsl() {
    let subgroups = Tiling { subgroups: true, integer_dots: true, ..Tiling::NATIVE };
    let [with_subgroups, with_matrices] = [subgroups, Tiling { matrix_size: 16, ..subgroups }]
        .map(|tiling| (desktop(tiling), tiling));
    let portable = (webgpu(Tiling::GPU), Tiling::GPU);
    let software = (webgpu(Tiling::SOFTWARE).split_at(16 << 10), Tiling::SOFTWARE);
    let variants = [
        (
            config("s-2.1-w8a16"),
            Some(config("s-2.1-dflash")),
            with_subgroups,
            true,
            Precision::Fast,
        ),
        (golden("w4a16-asym"), None, with_matrices, true, Precision::Fast),
        (golden("resaved"), None, portable, true, Precision::Exact),
        (golden("odd-shapes"), Some(golden("odd-dflash")), portable, false, Precision::Fast),
        (golden("w4a16-asym"), None, software, true, Precision::Exact),
        (golden("granite"), None, portable, true, Precision::Fast),
        (golden("gguf/more-types"), None, portable, true, Precision::Fast),
    ];
    for (target, drafter, (device, tiling), fuse, precision) in variants {
        let program = program(&target, drafter.as_deref(), device, &[1, 16, 512], |s| {
            (s.fuse, s.precision) = (fuse, precision)
        });
        shaders(&program, tiling, |_| true)
            .iter()
            .for_each(|shader| translate(shader, device.workgroup_bytes));
    }
}

#[test]
fn rotary_tables_match_the_reference() {
    let expected = Tensors::expected(&golden("vectors"));
    let positions = expected.ids("rope.positions");
    for (model, layer, table) in
        [("xs-2.1", 0, "xs_full"), ("s-2.1-w8a16", 0, "s_full"), ("s-2.1-w8a16", 1, "sliding")]
    {
        let (blueprint, _) = Blueprint::from_configs(&config(model), None).unwrap();
        let rope = &blueprint.config.layers[layer].rope;
        let [frequencies, cos, sin] =
            ["inv_freq", "cos", "sin"].map(|part| expected.floats(&format!("rope.{table}.{part}")));
        let (pairs, stride) = (frequencies.len(), cos.len() / positions.len());
        for (row, &position) in positions.iter().enumerate() {
            let mut found = vec![f32::NAN; 2 * pairs];
            rope.write_row(position, &mut found);
            for (pair, (&ours, &theirs)) in rope.frequencies().iter().zip(&frequencies).enumerate()
            {
                // The reference's `pow` is not correctly rounded, and a last bit shows far out.
                assert!(
                    ours.to_bits().abs_diff(theirs.to_bits()) <= 1,
                    "{table}: frequency {pair}"
                );
                let drift = 1.5 * (position as f32 * ours - position as f32 * theirs).abs();
                let wanted = [cos[row * stride + pair], sin[row * stride + pair]];
                let error = max_difference(&[found[pair], found[pairs + pair]], &wanted);
                assert!(
                    error <= 1e-6 + drift,
                    "{table}, position {position}, pair {pair}: {error}"
                );
            }
        }
    }
}
