//! The work that the real models' launches do: counted on the emulator, and in their machine code.

use std::mem::replace;

use fastrand::Rng;
use laguna_compiler::format::Format;
use laguna_compiler::plan::{ExpertTiles, Groups, Kernel, Matmul, TileSource};
use laguna_cuda::kernels::{Card, Emitter, Source};
use laguna_cuda::nvrtc;
use laguna_tests::{Setup, emulator_counts, exhaustive, on_emulator};

use super::products::{GROUPS, Stack, random_input};
use super::{BF16, W8, real_matmuls};
use crate::cuda_sass::{H100, RTX_3090, disassemble};

const S_ON_EIGHT: (&str, u32) = ("s-2.1-w8a16", 8);
const XS: (&str, u32) = ("xs-2.1", 1);
const FLOPS_OF_AN_MMA: u64 = 2 * 16 * 8 * 16;

/// The words of `groups` where rows choose their experts evenly, and the tiles of the routed ones.
fn even_groups(matmul: &Matmul, groups: Groups, rng: &mut Rng) -> (Vec<u32>, usize) {
    let (ExpertTiles { routed, top_k, .. }, slots) = (matmul.experts.unwrap(), matmul.rows.slots);
    let mut pairs = vec![Vec::new(); routed as usize + 1];
    for row in 0..matmul.rows.capacity {
        let experts = rng.choose_multiple(0..routed, top_k as usize).into_iter().chain([routed]);
        (0..slots).zip(experts).for_each(|(slot, id)| pairs[id as usize].push(row * slots + slot));
    }
    let (mut tiles, mut list) = (Vec::new(), Vec::<u32>::new());
    for (expert, pairs) in (0..).zip(&pairs) {
        for tile in pairs.chunks(groups.tile_rows as usize) {
            tiles.push([expert, 4 * groups.tiles + list.len() as u32, tile.len() as u32, 0]);
            list.extend(tile);
        }
    }
    let of_routed = tiles.iter().filter(|tile| tile[0] < routed).count();
    tiles.resize(groups.tiles as usize, [0; 4]);
    ([tiles.into_flattened(), list].concat(), of_routed)
}

/// The share of the tensor cores' products that a step needs, with one unit of 16 rows of weights in
/// place of the launch's own. `earlier` follows the emulator's count of mma.
fn fill(matmul: &Matmul, format: Format, groups: &[u32], earlier: &mut u64) -> f64 {
    let (mut device, rng) = (Setup::CUDA.device(), &mut Rng::with_seed(1));
    let stack = Stack::new(32, &[(format, vec![1.0; 16])], rng);
    let input = random_input(32, &vec![1.0; matmul.rows.capacity as usize], rng);
    stack.multiply(device.as_mut(), matmul, &input, groups);
    let counted = emulator_counts("mma")[0];
    let flops = (counted - replace(earlier, counted)) * FLOPS_OF_AN_MMA;
    f64::from(2 * 16 * 32 * matmul.rows.total()) / flops as f64
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn tiles_are_well_filled_and_an_experts_weights_are_read_once() {
    let least_fills = [(512, [0.84, 0.81]), (1024, [0.91, 0.89]), (2048, [0.95, 0.94])];
    on_emulator(&[], || {
        let counted = &mut 0;
        for (rows, least_fills) in least_fills {
            for (model, least) in [S_ON_EIGHT, XS].into_iter().zip(least_fills) {
                let matmuls = real_matmuls(&RTX_3090, model, rows, None);
                assert_eq!(
                    (matmuls[0].tile_rows, fill(&matmuls[0], BF16, &[], counted)),
                    (128, 1.0)
                );

                let mut matmul =
                    matmuls.into_iter().find(|matmul| matmul.experts.is_some()).unwrap();
                let TileSource::Groups(groups) = &mut matmul.experts.as_mut().unwrap().source
                else {
                    panic!("prefill groups its rows");
                };
                groups.buffer = GROUPS;
                let groups = *groups;
                let (words, tiles) = even_groups(&matmul, groups, &mut Rng::with_seed(2));
                let (fill, reads) = (fill(&matmul, W8, &words, counted), tiles as f64 / 256.0);
                println!(
                    "{model:?}, {rows} rows: tiles of {}, {fill:.3} full, {reads:.3} reads",
                    groups.tile_rows
                );
                assert!(fill >= least && fill <= 1.0 && reads <= 1.02);
            }
        }
    });
}

/// The instructions of each innermost loop that has an `HMMA`.
fn product_loops(sass: &str) -> Vec<Vec<&str>> {
    let lines: Vec<&str> = sass.lines().map(str::trim).collect();
    let mut loops = Vec::new();
    let mut taken = 0;
    for (end, line) in lines.iter().enumerate().filter(|(_, line)| line.contains(" BRA ")) {
        let label = line.split(['(', ')']).nth(1).map(|label| format!("{label}:"));
        let Some(start) = lines[taken..end].iter().position(|line| Some(*line) == label.as_deref())
        else {
            continue;
        };
        let body = lines[taken + start..=end].iter().copied().filter(|line| line.starts_with("/*"));
        if body.clone().any(|line| line.contains("HMMA")) {
            loops.push(body.collect());
            taken = end;
        }
    }
    loops
}

/// Compiles the launches, none of which may spill. For sm_86, each format's loop takes one unit, and
/// must have one `HMMA` for each 16 x 8 x 16 of it. Gives the instructions for each `HMMA` in the
/// loops of each kernel, counting those that run only once in a stage.
fn check_machine_code(card: &Card, matmuls: &[Matmul]) -> Vec<(Matmul, Vec<f64>)> {
    let (mut emitter, mut found) = (Emitter::new(card), Vec::new());
    for matmul in matmuls {
        let known = emitter.sources().len();
        let dispatches = emitter.emit(&Kernel::Matmul(matmul.clone()));
        for dispatch in dispatches.into_iter().filter(|dispatch| dispatch.source >= known) {
            let Source { name, text } = &emitter.sources()[dispatch.source];
            let compiled =
                nvrtc::compile(name, text, card.compute_capability).expect("it compiles");
            let in_registers = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            assert!(compiled.log.contains(in_registers), "{}: {}", matmul.weights, compiled.log);
            if *name == "narrow" || card != &RTX_3090 {
                continue;
            }
            // An SM has 100 KiB, and keeps one for each block.
            assert!(2 * (dispatch.shared_bytes + 1024) <= 100 << 10, "{}", matmul.weights);
            let block_rows = if text.contains("WARP_TILES = 2;") { 128 } else { 64 };
            let flops_of_a_warp = u64::from(2 * block_rows / 4 * matmul.tile_rows * 32);
            let each_product = |body: Vec<&str>| {
                let products = body.iter().filter(|line| line.contains("HMMA.16816.F32")).count();
                assert_eq!(
                    products as u64 * FLOPS_OF_AN_MMA,
                    flops_of_a_warp,
                    "{}",
                    matmul.weights
                );
                body.len() as f64 / products as f64
            };
            let sass = disassemble(&compiled.cubin);
            let loops: Vec<f64> = product_loops(&sass).into_iter().map(each_product).collect();
            println!("{}, {block_rows} x {}: {loops:.1?}", matmul.weights, matmul.tile_rows);
            assert!(!loops.is_empty());
            found.push((matmul.clone(), loops));
        }
    }
    found
}

/// An RTX 3090 can issue 32 instructions in the time of one `HMMA`.
#[test]
#[ignore = "needs NVRTC"]
fn the_loops_of_s_have_one_product_and_few_other_instructions() {
    let matmuls = real_matmuls(&RTX_3090, S_ON_EIGHT, 1024, None);
    for (matmul, loops) in check_machine_code(&RTX_3090, &matmuls) {
        let (count, most) = if matmul.experts.is_some() { (2, 10.0) } else { (1, 5.0) };
        assert!(loops.len() == count && loops.iter().all(|&each| each <= most), "{loops:?}");
    }
}

/// Unless the run is exhaustive, only the largest blocks, in the formats that need the most registers.
#[test]
#[ignore = "needs NVRTC"]
fn each_format_compiles_without_spills() {
    let chosen = |(name, _): &(&str, Format)| exhaustive() || ["q5_k", "iq1_m"].contains(name);
    let steps = if exhaustive() { &[512, 1024, 2048][..] } else { &[2048] };
    for (_, format) in Format::NAMED.into_iter().filter(chosen) {
        for card in [&RTX_3090, &H100] {
            let of_step = |&rows: &u32| real_matmuls(card, XS, rows, Some(format));
            let matmuls = steps.iter().flat_map(of_step).filter(|matmul| matmul.paired);
            let matmuls: Vec<Matmul> = matmuls.take(if exhaustive() { 6 } else { 1 }).collect();
            for (matmul, loops) in check_machine_code(card, &matmuls) {
                assert!(matmul.tile_rows < 128 || loops[0] <= 14.0, "{format}");
            }
        }
    }
}
