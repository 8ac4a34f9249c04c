//! What the decode matmul of one row spends on the weights of the real models, and how evenly.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{Family, Kernel, Matmul, Part};
use laguna_compiler::{Layout, Options};
use laguna_cuda::kernels::{DecodeGrid, Dispatch, Emitter};
use laguna_cuda::nvrtc;
use laguna_tests::exhaustive;

use super::{RTX_3090, disassemble, kernels, plans};

const W8: Format = Format::int(8, 32, Float::Bf16, false);
/// Of an SM of sm_86, where the driver takes a further KiB of shared memory for each block.
const REGISTERS: u32 = 64 << 10;
const SHARED_BYTES: u32 = 100 << 10;

/// The distinct matmuls of a step of one row, with the routed experts in `format`. With `trunk`, so
/// is everything else but the routers.
fn matmuls(model: &str, tensor: u32, format: Format, trunk: bool) -> Vec<Matmul> {
    let format = |module: &str| {
        let is_router = module.ends_with(".gate");
        (module.contains(".experts.") || (trunk && !is_router)).then_some(format)
    };
    let cut = |options| Options { layout: Layout { tensor, ..Layout::one_card() }, ..options };
    let mut plans = plans(&RTX_3090, (model, None), format, cut);
    plans.retain(|plan| (plan.shape.family, plan.shape.rows) == (Family::Decode, 1));
    let mut seen = HashSet::new();
    let distinct = kernels(plans).filter(|kernel| seen.insert(kernel.detail()));
    let matmul = |kernel| if let Kernel::Matmul(matmul) = kernel { Some(matmul) } else { None };
    // A router that also selects is another kernel.
    distinct.filter_map(matmul).filter(|matmul| matmul.select.is_none()).collect()
}

fn row_bytes(matmul: &Matmul, part: &Part) -> u32 {
    part.format.row_layout(matmul.weights.columns).bytes
}

/// A kernel's instructions, and where each label stands among them.
struct MachineCode {
    instructions: Vec<String>,
    labels: HashMap<String, usize>,
    registers: u32,
}

impl MachineCode {
    fn of(emitter: &Emitter, dispatch: &Dispatch) -> Self {
        let source = &emitter.sources()[dispatch.source];
        let compiled = nvrtc::compile(source.name, &source.text, RTX_3090.compute_capability)
            .unwrap_or_else(|problem| panic!("{problem}"));
        assert!(compiled.log.contains(" 0 bytes stack frame"), "{}", compiled.log);
        let used = compiled.log.split_once(" registers").and_then(|(it, _)| it.rsplit(' ').next());
        let registers = used.and_then(|used| used.parse().ok()).expect("ptxas counts registers");
        let (mut instructions, mut labels) = (Vec::new(), HashMap::new());
        for line in disassemble(&compiled.cubin).lines() {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label.to_owned(), instructions.len());
            } else if let Some((_, instruction)) = line.split_once("*/") {
                instructions.push(instruction.trim().to_owned());
            }
        }
        Self { instructions, labels, registers }
    }

    fn target(&self, at: usize) -> Option<usize> {
        let (_, label) = self.instructions[at].split_once("`(")?;
        Some(self.labels[label.split_once(')')?.0])
    }

    /// Those that multiply. Each runs straight through, so a turn takes at most all of its instructions.
    fn main_loops(&self) -> Vec<&[String]> {
        let is_branch = |at: usize| self.instructions[at].contains("BRA");
        let body = |end: usize| {
            let start = self.target(end).filter(|&start| start < end && is_branch(end))?;
            let body = &self.instructions[start..=end];
            (count(body, "HMMA") > 0).then_some(body).inspect(|_| {
                let skips_ahead = |at| self.target(at).is_none_or(|to| to > at && to <= end + 1);
                assert!((start..end).all(skips_ahead), "part of a loop lies outside it");
            })
        };
        (0..self.instructions.len()).filter_map(body).collect()
    }

    fn before_the_first_copy(&self) -> &[String] {
        let first = self.instructions.iter().position(|it| it.contains("LDGSTS"));
        &self.instructions[..first.expect("it copies weights")]
    }

    fn resident_warps(&self, dispatch: &Dispatch) -> u32 {
        let by_registers = REGISTERS / (dispatch.threads * self.registers.next_multiple_of(8));
        let by_memory = SHARED_BYTES / (dispatch.shared_bytes.next_multiple_of(128) + 1024);
        by_registers.min(by_memory) * dispatch.threads / 32
    }
}

fn count(instructions: &[String], name: &str) -> usize {
    instructions.iter().filter(|instruction| instruction.contains(name)).count()
}

/// A warp goes on past a load until an instruction names the register that it fills.
fn waits_for_a_load(instructions: &[String]) -> bool {
    let words = |instruction: &'_ str| -> Vec<String> {
        instruction.split(|it: char| !it.is_ascii_alphanumeric()).map(str::to_owned).collect()
    };
    let mut loads = instructions.iter().enumerate().filter(|(_, it)| it.contains("LDG"));
    loads.any(|(at, load)| {
        let filled = words(load).into_iter().find(|word| word.starts_with('R'));
        let filled = filled.expect("a load fills a register");
        instructions[at + 1..].iter().any(|later| words(later).contains(&filled))
    })
}

/// Checks the launches that read `format`. With `--nocapture`, it prints what they take.
fn check_instructions(matmuls: Vec<Matmul>, format: Format, most_per_kib: f64) {
    let (mut emitter, mut compiled) = (Emitter::new(&RTX_3090), HashMap::new());
    for matmul in matmuls {
        let Some(part) = matmul.weights.parts.iter().find(|part| part.format == format) else {
            continue;
        };
        let kernel = Kernel::Matmul(matmul.clone());
        let dispatch = emitter.emit(&kernel).remove(0);
        let code =
            compiled.entry(dispatch.source).or_insert_with(|| MachineCode::of(&emitter, &dispatch));
        // Beside it may be the shorter loop of a shared expert in bf16.
        let loops = code.main_loops();
        let body = loops.iter().max_by_key(|body| body.len()).expect("it has a loop");
        // An mma takes 16 columns of a tile of 16 rows. Only the rows that the tiles really have count.
        let rows = DecodeGrid::new(&matmul, &RTX_3090).warp_rows;
        let columns = 16.0 * count(body, "HMMA") as f64 / f64::from(rows.div_ceil(16));
        let turns = f64::from(matmul.weights.columns) / columns;
        let kib = f64::from(rows * row_bytes(&matmul, part)) / turns / 1024.0;
        let (per_kib, detail) = (body.len() as f64 / kib, kernel.detail());
        let (warps, before) = (code.resident_warps(&dispatch), code.before_the_first_copy().len());
        println!(
            "{per_kib:.0} per KiB, {rows} rows a warp, {warps} warps, {before} before the first copy: {detail}"
        );
        assert!(per_kib <= most_per_kib, "{detail}: {per_kib:.0} instructions per KiB");
        assert!(warps >= 12, "{detail}: {warps} resident warps");
        let evicts_first = |it: &String| !it.contains("LDGSTS") || it.contains("desc[");
        assert!(body.iter().all(evicts_first), "{detail}: a copy has no cache hint");
    }
    assert!(!compiled.is_empty(), "no launch reads {format}");
}

/// Whole and cut eight ways, S's experts; and XS's.
#[test]
#[ignore = "needs NVRTC"]
fn a_kib_of_w8_takes_at_most_150_instructions() {
    for (model, tensor) in [("s-2.1-w8a16", 8), ("s-2.1-w8a16", 1), ("xs-2.1", 1)] {
        check_instructions(matmuls(model, tensor, W8, false), W8, 150.0);
    }
}

/// Q2_K and Q3_K are held to what they reach: their `mma` alone take 390 and 298 cycles per KiB.
#[test]
#[ignore = "needs NVRTC"]
fn a_kib_of_k_quants_takes_at_most_250_instructions() {
    let usual = [(Format::Q4_K, 250.0), (Format::Q5_K, 250.0), (Format::Q6_K, 250.0)];
    let narrowest = [(Format::Q3_K, 420.0), (Format::Q2_K, 480.0)];
    for (format, most) in usual.into_iter().chain(narrowest.into_iter().filter(|_| exhaustive())) {
        let mut all = matmuls("xs-2.1", 1, format, true);
        all.extend(matmuls("s-2.1-w8a16", 8, format, true));
        if exhaustive() || format == Format::Q4_K {
            all.extend(matmuls("xs-2.1", 1, format, false));
            all.extend(matmuls("s-2.1-w8a16", 8, format, false));
            all.extend(matmuls("s-2.1-w8a16", 1, format, true));
        }
        check_instructions(all, format, most);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn dense_weights_are_under_way_before_any_load_is_waited_for() {
    let all = [matmuls("s-2.1-w8a16", 8, W8, false), matmuls("xs-2.1", 1, Format::Q4_K, true)];
    let (mut emitter, mut seen) = (Emitter::new(&RTX_3090), HashSet::new());
    for matmul in all.into_iter().flatten().filter(|matmul| matmul.experts.is_none()) {
        let kernel = Kernel::Matmul(matmul);
        let dispatch = emitter.emit(&kernel).remove(0);
        if seen.insert(dispatch.source) {
            let code = MachineCode::of(&emitter, &dispatch);
            let (before, detail) = (code.before_the_first_copy(), kernel.detail());
            println!("{} before the first copy: {detail}", before.len());
            // A division starts with a reciprocal.
            assert_eq!(count(before, "MUFU"), 0, "{detail}");
            assert!(!waits_for_a_load(before), "{detail}");
            assert!(before.len() <= 130, "{detail}: {} instructions", before.len());
        }
    }
    assert!(seen.len() >= 4);
}

/// The bytes of weights that each block reads, in the order of their launch.
fn block_bytes(matmul: &Matmul, launched: [u32; 3]) -> Vec<u32> {
    let grid = DecodeGrid::new(matmul, &RTX_3090);
    let blocks_of = |expert: u32, cut: u32, shift: u32| {
        let parts = matmul.weights.parts.iter().filter(move |part| part.experts.contains(&expert));
        let each = grid.block_rows() >> shift;
        parts.flat_map(move |part| {
            let rows = part.rows.len() as u32;
            let starts = (0..rows).step_by(grid.block_rows() as usize);
            starts.map(move |start| {
                each.min(rows.saturating_sub(start + cut * each)) * row_bytes(matmul, part)
            })
        })
    };
    let shared = matmul.experts.map_or(0, |experts| experts.routed);
    let cuts = 0..grid.shared_tiles << grid.shared_shift;
    let mut bytes: Vec<u32> =
        cuts.flat_map(|cut| blocks_of(shared, cut, grid.shared_shift)).collect();
    bytes.extend((0..grid.tiles).flat_map(|_| blocks_of(0, 0, 0)));
    assert_eq!(bytes.len() as u32, launched.iter().product::<u32>());
    bytes
}

#[test]
fn no_multiprocessor_reads_a_fifth_more_than_the_mean() {
    let all = [
        matmuls("s-2.1-w8a16", 8, W8, false),
        matmuls("xs-2.1", 1, Format::Q4_K, false),
        matmuls("xs-2.1", 1, Format::Q4_K, true),
    ];
    let (mut emitter, mut checked) = (Emitter::new(&RTX_3090), 0);
    for matmul in all.into_iter().flatten() {
        let kernel = Kernel::Matmul(matmul.clone());
        let blocks = block_bytes(&matmul, emitter.emit(&kernel).remove(0).grid);
        let (total, detail) = (blocks.iter().copied().map(u64::from).sum::<u64>(), kernel.detail());
        // The plan's count has the norm's gains too.
        let planned = kernel.cost(0).weight_bytes;
        assert!(total.abs_diff(planned) < planned / 50, "{detail}: {total} of {planned} bytes");
        if total < 4_000_000 {
            continue;
        }
        // Each block goes to the multiprocessor that is free first.
        let mut loads = BinaryHeap::from(vec![Reverse(0); RTX_3090.multiprocessors as usize]);
        for bytes in blocks {
            loads.peek_mut().expect("there are some").0 += u64::from(bytes);
        }
        let most = loads.iter().map(|load| load.0).max().expect("there are some");
        let ratio = (most * u64::from(RTX_3090.multiprocessors)) as f64 / total as f64;
        println!("{ratio:.2}: {detail}");
        assert!(ratio <= 1.2, "{detail}: {ratio:.2} times the mean");
        checked += 1;
    }
    assert!(checked >= 24, "only {checked} launches are large");
}
