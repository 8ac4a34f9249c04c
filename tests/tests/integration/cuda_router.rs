//! The launch in which a decode step scores its experts, picks them and groups its rows.

use bytemuck::cast_slice;
use fastrand::Rng;
use laguna_compiler::Model;
use laguna_compiler::config::{ModelConfig, dimensions};
use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{BufferId, Family, Kernel};
use laguna_compiler::step::{Row, StepInput};
use laguna_compiler::tensors::Role;
use laguna_cuda::kernels::{Card, Emitter};
use laguna_cuda::nvrtc;
use laguna_device::check::Case;
use laguna_device::{Job, random_row};
use laguna_tests::checks::kernels::assert_agree;
use laguna_tests::{Setup, compile_in, on_emulator};
use pollster::block_on;
use serde_json::{Value, json};

const BF16: Format = Format::Float(Float::Bf16);
const RTX_3090: Card = Card {
    compute_capability: (8, 6),
    multiprocessors: 82,
    shared_bytes: 99 << 10,
    has_watchdog: false,
};

fn one_layer(hidden: u32, experts: u32, top_k: u32) -> Value {
    json!({
        "model_type": "laguna", "num_hidden_layers": 1, "mlp_only_layers": [],
        "vocab_size": 50, "hidden_size": hidden, "head_dim": 8, "rope_theta": 10_000,
        "num_key_value_heads": 1, "num_attention_heads": 1, "layer_types": ["full_attention"],
        "num_experts": experts, "num_experts_per_tok": top_k,
        "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8,
    })
}

fn model(config: &Value) -> Model {
    Model::new(&ModelConfig::parse(config).unwrap(), None).unwrap()
}

fn selects(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Matmul(matmul) if matmul.select.is_some())
}

#[test]
fn in_s_each_router_is_one_launch_of_at_least_64_blocks() {
    let s = model(&dimensions::config("s-2.1").unwrap());
    let shapes = [1, 8, 64].map(|rows| (Role::Target, Family::Decode, rows));
    let mut emitter = Emitter::new(&RTX_3090);
    for plan in compile_in(BF16, &s, &[RTX_3090.capabilities()], &shapes).plans {
        let kernels = plan.launches.iter().map(|launch| &launch.kernel);
        assert!(kernels.clone().all(|kernel| !["route", "group"].contains(&kernel.name())));
        let routers = kernels.filter(|kernel| selects(kernel));
        let grids: Vec<_> =
            routers.flat_map(|kernel| emitter.emit(kernel)).map(|it| it.grid).collect();
        assert_eq!(grids, [[64, plan.shape.rows.div_ceil(4), 1]; 47]);
    }
}

/// GGUF files keep their routers in f32.
#[test]
#[ignore = "needs NVRTC"]
fn routers_in_f32_or_with_the_most_experts_compile_without_spills() {
    let mut emitter = Emitter::new(&RTX_3090);
    for (float, experts) in [(Float::F32, 256), (Float::Bf16, 1024)] {
        let (model, shape) =
            (model(&one_layer(3072, experts, 10)), (Role::Target, Family::Decode, 8));
        let program =
            compile_in(Format::Float(float), &model, &[RTX_3090.capabilities()], &[shape]);
        let mut kernels = program.plans[0].launches.iter().map(|launch| &launch.kernel);
        let source = emitter.emit(kernels.find(|kernel| selects(kernel)).unwrap())[0].source;
        let text = &emitter.sources()[source].text;
        let log = nvrtc::compile("router", text, RTX_3090.compute_capability).unwrap().log;
        assert!(log.contains(" 0 bytes stack frame, 0 bytes spill stores"), "{log}");
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn routers_of_each_type_and_shape_agree_with_the_cpu() {
    on_emulator(&[], || {
        for (float, config, segments) in [
            (Float::Bf16, one_layer(3072, 256, 10), vec![0..1, 4..8]),
            // A thread takes two runs of columns, and the last is not whole.
            (Float::F32, one_layer(4203, 7, 7), Vec::from_iter(Some(3..4))),
            // More rows than the last block has warps.
            (Float::F16, one_layer(77, 41, 3), vec![0..16, 2..18, 5..10]),
        ] {
            let case = Case::new(float.name(), config, Family::Decode, segments);
            let format = Box::new(move |_: &_| Format::Float(float));
            assert_agree(Setup::CUDA, &Case { format, checks: selects, ..case });
        }
    });
}

/// The scores and the routing of one row that is the last of so many `active` ones, for each count.
fn last_rows(capacity: u32, counts: &[u32]) -> Vec<[Vec<u32>; 2]> {
    const HIDDEN: u32 = 1100;
    let mut device = Setup::CUDA.device();
    let (cards, shape) =
        ([device.cards()[0].capabilities], (Role::Target, Family::Decode, capacity));
    let mut program = compile_in(BF16, &model(&one_layer(HIDDEN, 22, 5)), &cards, &[shape]);
    let plan = &program.plans[0];
    let launch = plan.launches.iter().find(|launch| selects(&launch.kernel)).unwrap();
    let Kernel::Matmul(router) = &launch.kernel else { unreachable!("it selects") };
    let (route, part) = (&router.select.as_ref().unwrap().route, &router.weights.parts[0]);

    let rng = &mut Rng::with_seed(1);
    let weights: Vec<u8> =
        part.rows.clone().flat_map(|_| random_row(BF16, HIDDEN, 1.0, rng)).collect();
    let [gains, row] = [(); 2].map(|()| (0..HIDDEN).map(|_| rng.f32() - 0.4).collect::<Vec<_>>());
    block_on(device.allocate(&program.buffers)).unwrap();
    device.write(0, part.buffer, part.offset, &weights).unwrap();
    device.write(0, router.norm.unwrap().weight, 0, cast_slice(&gains)).unwrap();
    let plan = block_on(device.prepare(&plan.with_launches(vec![launch.clone()]))).unwrap();

    let last_row = |&active: &u32| {
        let last = active as usize - 1;
        let mut input = vec![f32::NAN; (capacity * router.input.stride) as usize];
        input[..router.input.row(last).start].fill_with(|| rng.f32());
        input[router.input.row(last)].copy_from_slice(&row);
        let mut step = StepInput::default();
        step.rows = vec![Row { token: 0, position: 0, pages: [0; 2] }; active as usize];
        let step = program.encoder.encode(&step).map(|(at, words)| (BufferId::Step, at, words));
        let writes: Vec<_> = step.chain([(router.input.buffer, 0, cast_slice(&input))]).collect();
        let views = [route.scores, route.out];
        let reads = views.map(|view| (0, view.buffer, view.row(last).end));
        let read =
            block_on(device.complete(Job { writes: &writes, plan, context: 1, reads: &reads }));
        let read = read.unwrap();
        [0, 1].map(|index| read[index][views[index].row(last)].to_vec())
    };
    counts.iter().map(last_row).collect()
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_row_is_scored_and_routed_to_the_same_bits_at_any_width() {
    on_emulator(&[], || {
        let alone = last_rows(1, &[1]).remove(0);
        assert!(alone[0].iter().all(|&score| (0.01..0.99).contains(&f32::from_bits(score))));
        // Each count of a plan is one more launch, which the counter of blocks must be ready for.
        for found in [last_rows(4, &[4, 1, 2]), last_rows(64, &[64, 7, 33])].concat() {
            assert_eq!(found, alone);
        }
    });
}
