//! The decode matmul on the emulator: the ways in which its grid is cut, its combine, and its bits at every width.

use bytemuck::cast_slice;
use laguna_compiler::config::ModelConfig;
use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{BufferId, Family, Kernel, Matmul};
use laguna_compiler::step::Header;
use laguna_compiler::tensors::{Matrix, Role};
use laguna_compiler::{Model, Options, compile_shapes};
use laguna_cuda::kernels::DecodeGrid;
use laguna_device::check::Case;
use laguna_device::{Device, Job, random_row};
use laguna_runtime::{Blueprint, Settings};
use laguna_tests::checks::kernels::assert_agree;
use laguna_tests::{Setup, config, exhaustive, on_emulator};
use pollster::block_on;
use serde_json::json;

use crate::cuda_sass::RTX_3090;
use crate::cuda_shapes::one_layer;

const BF16: Format = Format::Float(Float::Bf16);
const W8: Format = Format::int(8, 32, Float::Bf16, false);

fn has(kernel: &Kernel, property: impl Fn(&Matmul, DecodeGrid) -> bool) -> bool {
    matches!(kernel, Kernel::Matmul(matmul) if property(matmul, DecodeGrid::new(matmul, &RTX_3090)))
}

fn routed_in(format: Format) -> Box<dyn Fn(&Matrix) -> Format> {
    Box::new(move |matrix| if matrix.module.contains(".experts.") { format } else { BF16 })
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn warps_whose_tiles_are_not_full() {
    let head = |vocab: u32, hidden: u32| {
        let config = one_layer(json!({ "vocab_size": vocab, "hidden_size": hidden }));
        Case::new("a head", config, Family::Decode, Some(0..1))
    };
    let six_rows = |kernel: &Kernel| has(kernel, |_, grid| grid.warp_rows == 6);
    let seven_bundles = |kernel: &Kernel| has(kernel, |_, grid| grid.warp_rows == 28);
    on_emulator(&[], || {
        assert_agree(Setup::CUDA, &Case { checks: six_rows, ..head(801, 768) });
        let format = Box::new(|_: &Matrix| Format::Q5_K);
        assert_agree(Setup::CUDA, &Case { format, checks: seven_bundles, ..head(2101, 1536) });
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_shared_expert_in_smaller_blocks() {
    let config = one_layer(json!({
        "hidden_size": 1536, "num_experts": 12, "num_experts_per_tok": 10,
        "moe_intermediate_size": 61, "shared_expert_intermediate_size": 61,
    }));
    let checks = |kernel: &Kernel| has(kernel, |_, grid| grid.shared_shift == 2);
    let case = Case::new("one row", config, Family::Decode, Some(0..1));
    on_emulator(&[], || {
        assert_agree(Setup::CUDA, &Case { format: routed_in(W8), checks, ..case });
    });
}

/// Two warps share a row of the wider experts. The most rows give an expert two tiles, and leave the shared one a spare.
#[test]
#[ignore = "needs the CUDA emulator"]
fn the_down_projection_combines_at_every_width() {
    let checks = |kernel: &Kernel| has(kernel, |matmul, _| matmul.combine.is_some());
    on_emulator(&[], || {
        for (width, segments) in [(800, vec![0..3, 0..4]), (40, vec![0..16, 0..16, 0..3])] {
            let config = one_layer(json!({
                "hidden_size": 75, "moe_intermediate_size": width, "shared_expert_intermediate_size": width,
            }));
            let case = Case::new("several rows", config, Family::Decode, segments);
            assert_agree(Setup::CUDA, &Case { format: routed_in(Format::Q4_K), checks, ..case });
        }
    });
}

/// The bits of the last row of a layer's first matmul, whose input is the same in any step.
fn last_row(device: &mut dyn Device, format: Format, columns: u32, rows: u32) -> Vec<u32> {
    let (blueprint, _) = Blueprint::from_configs(&config("xs-2.1"), None).expect("a valid config");
    let usual = Settings::default().options(&blueprint).expect("valid settings");
    let options = Options { max_model_len: 64, pages: [8; 2], ..usual };
    let config = ModelConfig::parse(&one_layer(json!({ "hidden_size": columns })));
    let model = Model::new(&config.expect("a valid config"), None).expect("a valid model");
    let formats = vec![format; model.tensors().matrices.len()];
    let shape = options.step_shape(Role::Target, Family::Decode, rows.next_power_of_two());
    let program = compile_shapes(&model, &formats, &[RTX_3090.capabilities()], &options, &[shape])
        .expect("it compiles");
    let plan = &program.plans[0];
    let first = plan.launches.iter().find_map(|launch| match &launch.kernel {
        Kernel::Matmul(matmul) => Some((launch, matmul)),
        _ => None,
    });
    let (launch, Matmul { input, norm, weights, epilogue, .. }) = first.expect("it has one");
    block_on(device.allocate(&program.buffers)).expect("there is room");
    let mut write = |buffer, at: u64, bytes: &[u8]| device.write(0, buffer, at, bytes).unwrap();

    let rng = &mut fastrand::Rng::with_seed(1);
    let layout = format.row_layout(columns);
    for part in &weights.parts {
        let padded = (part.rows.len() as u32).next_multiple_of(layout.bundle_rows());
        let mut bytes: Vec<u8> =
            (0..padded).flat_map(|_| random_row(format, columns, 1.0, rng)).collect();
        layout.bundle(&mut bytes);
        write(part.buffer, part.offset, &bytes);
    }
    let mut values = || -> Vec<f32> { (0..columns).map(|_| rng.f32() - 0.3).collect() };
    write(norm.expect("it norms its input").weight, 0, cast_slice(&values()));
    for row in (0..rows as usize).rev() {
        write(input.buffer, 4 * input.row(row).start as u64, cast_slice(&values()));
    }
    write(BufferId::Step, std::mem::offset_of!(Header, rows) as u64, &rows.to_le_bytes());

    let plan = block_on(device.prepare(&plan.with_launches(vec![launch.clone()]))).unwrap();
    let last = epilogue.out.row(rows as usize - 1);
    let reads = [(0, epilogue.out.buffer, last.end)];
    let job = Job { writes: &[], plan, context: 1, reads: &reads };
    block_on(device.complete(job)).expect("it runs")[0][last].to_vec()
}

/// Rows long enough for four warps and several rounds, which the golden models' are not.
#[test]
#[ignore = "needs the CUDA emulator"]
fn a_long_row_has_the_same_bits_at_every_width() {
    let mut cases = vec![(Format::Q2_K, 1664)];
    if exhaustive() {
        cases.extend([(Format::Q4_K, 1600), (W8, 1664), (BF16, 1599)]);
    }
    on_emulator(&[], || {
        let mut device = Setup::CUDA.device();
        for &(format, columns) in &cases {
            let alone = last_row(device.as_mut(), format, columns, 1);
            assert!(alone.iter().all(|&bits| f32::from_bits(bits).is_normal()), "{format}");
            for rows in [3, 6, 27] {
                let among = last_row(device.as_mut(), format, columns, rows);
                assert_eq!(among, alone, "{format}, {rows} rows");
            }
        }
    });
}
