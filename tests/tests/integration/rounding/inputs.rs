//! The CPU's integer products, in whole models.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytemuck::cast_slice;
use laguna_compiler::format::Order;
use laguna_compiler::plan::{BufferId, Kernel, Matmul, Plan, View};
use laguna_compiler::step::StepView;
use laguna_device::cpu::Cpu;
use laguna_device::{
    Counters, Deadline, Description, Device, DeviceError, Job, Pending, PlanId, Reads, Ticket,
};
use laguna_runtime::{CacheType, Instructions, Precision, Quantize, Settings};
use laguna_tests::checks::speculation::{S, check_same_tokens};
use laguna_tests::{Setup, Tensors, golden, max_difference};
use pollster::block_on;

fn with_integers() -> Vec<Instructions> {
    let sets: Vec<_> =
        Instructions::available().filter(|&set| set != Instructions::Baseline).collect();
    assert!(!sets.is_empty(), "this processor has no integer dot products");
    sets
}

/// What the matmuls of a run were given.
#[derive(Default)]
struct Seen {
    /// The rows of weights of each one that multiplied floats.
    float_rows: Vec<usize>,
    integer_products: usize,
    largest_rounded_input: f32,
}

/// A CPU that runs an unfused plan launch by launch, and computes each integer product again in f64.
/// Each starts from the CPU's own input: one that differed in its last bit might round otherwise.
struct Audited {
    cpu: Cpu,
    sizes: BTreeMap<BufferId, u64>,
    plans: Vec<Vec<(Kernel, PlanId)>>,
    seen: Rc<RefCell<Seen>>,
}

impl Audited {
    /// Runs the job, and gives all of these buffers.
    fn run_and_read(&mut self, job: Job, buffers: &[BufferId]) -> BTreeMap<BufferId, Vec<u32>> {
        let reads: Vec<_> =
            buffers.iter().map(|id| (0, *id, self.sizes[id] as usize / 4)).collect();
        let words =
            block_on(self.cpu.complete(Job { reads: &reads, ..job })).expect("the CPU works");
        buffers.iter().copied().zip(words).collect()
    }
}

fn rounded(input: &[f32]) -> Vec<f64> {
    let block = |block: &[f32]| {
        let scale = block.iter().fold(f32::MIN_POSITIVE, |most, x| x.abs().max(most)) / 127.0;
        let nearest = |x: &f32| f64::from((x / scale).round_ties_even()) * f64::from(scale);
        block.iter().map(nearest).collect::<Vec<_>>()
    };
    input.chunks(32).flat_map(block).collect()
}

/// `experts` has one for each of the step's pairs.
fn audit(
    matmul: &Matmul,
    buffers: &BTreeMap<BufferId, Vec<u32>>,
    experts: &[u32],
    seen: &mut Seen,
) {
    let row_of = |view: View, row| -> &[f32] { cast_slice(&buffers[&view.buffer][view.row(row)]) };
    let (slots, columns) = (matmul.rows.slots as usize, matmul.weights.columns);
    let mut weights = vec![0.0; columns as usize];
    for part in &matmul.weights.parts {
        if part.format.order() == Order::Bundled {
            seen.float_rows.push(part.rows.len());
            continue;
        }
        for row in 0..StepView::new(&buffers[&BufferId::Step]).rows.len() * slots {
            let expert = matmul.experts.map_or(0, |_| experts[row]);
            if !part.experts.contains(&expert) {
                continue;
            }
            let is_pairs = matmul.experts.is_some_and(|experts| experts.input_is_pairs);
            let input = rounded(row_of(matmul.input, if is_pairs { row } else { row / slots }));
            let largest = input.iter().fold(0.0, |most, x| x.abs().max(most)) as f32;
            seen.largest_rounded_input = seen.largest_rounded_input.max(largest);
            let start = part.offset + u64::from(expert - part.experts.start) * part.expert_stride;
            let matrix = &cast_slice(&buffers[&part.buffer])[start as usize..];
            for (index, column) in (0..).zip(part.rows.clone()) {
                part.format
                    .decode_row(&part.format.row_layout(columns).row(matrix, index), &mut weights);
                let exact: f64 = weights.iter().zip(&input).map(|(&w, x)| f64::from(w) * x).sum();
                // Rounding an input otherwise would be a thousand times further off.
                let heaviest = f64::from(weights.iter().fold(0.0, |most, w| w.abs().max(most)));
                let allowed = 1e-6 * heaviest * input.iter().map(|x| x.abs()).sum::<f64>();
                let found = row_of(matmul.epilogue.out, row)[column as usize];
                assert!((f64::from(found) - exact).abs() <= allowed, "{found}, not {exact}");
                seen.integer_products += 1;
            }
        }
    }
}

impl Device for Audited {
    fn cards(&self) -> &[Description] {
        self.cpu.cards()
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        self.sizes = buffers[0].clone();
        self.cpu.allocate(buffers)
    }

    fn write(
        &mut self,
        card: usize,
        id: BufferId,
        at: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.cpu.write(card, id, at, bytes)
    }

    fn copy(&mut self, _: usize, _: BufferId, _: u64, _: u64, _: u64) -> Result<(), DeviceError> {
        unreachable!("only dummy weights are copied")
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        Box::pin(async move {
            let mut launches = Vec::new();
            for launch in &plan.launches {
                let alone = self.cpu.prepare(&plan.with_launches(vec![launch.clone()])).await?;
                launches.push((launch.kernel.clone(), alone));
            }
            self.plans.push(launches);
            Ok(PlanId(self.plans.len() - 1))
        })
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        let mut experts = Vec::new();
        for (kernel, plan) in self.plans[job.plan.0].clone() {
            let bound: Vec<BufferId> = kernel.bindings().into_iter().map(|(id, _)| id).collect();
            let buffers = self.run_and_read(Job { plan, ..job }, &bound);
            match kernel {
                Kernel::Route(route) => {
                    let rows = buffers[&route.out.buffer].chunks_exact(route.out.stride as usize);
                    experts = rows.flat_map(|row| &row[..route.top_k as usize]).copied().collect();
                }
                Kernel::Matmul(matmul) => {
                    audit(&matmul, &buffers, &experts, &mut self.seen.borrow_mut())
                }
                _ => {}
            }
        }
        let plan = block_on(self.cpu.prepare(&Plan::of(Vec::new()))).expect("the CPU works");
        self.cpu.submit(Job { plan, ..job })
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        self.cpu.wait(ticket, deadline)
    }

    fn time<'a>(&'a mut self, _: Job<'a>, _: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        unreachable!("nothing is timed")
    }

    fn counters(&self) -> Counters {
        self.cpu.counters()
    }
}

fn fast(settings: &mut Settings) {
    (settings.precision, settings.quantize, settings.inspect) =
        (Precision::Fast, Some(Quantize::Int8), true);
}

/// Checks each product of an unfused run, and that a fused run gives the same logits.
fn audited(case: &str, instructions: Instructions, tokens: usize) -> Seen {
    let (folder, seen) = (golden(case), Rc::<RefCell<Seen>>::default());
    let tokens = &Tensors::expected(&folder).ids("input_ids")[..tokens];
    let cpu = Cpu::with(instructions).expect("the processor has them");
    let device = Audited { cpu, sizes: BTreeMap::new(), plans: Vec::new(), seen: seen.clone() };
    let unfused = Setup::CPU.engine_on(Box::new(device), &folder, None, |s| {
        fast(s);
        s.fuse = false;
    });
    let fused = Setup::CPU.using(instructions).engine(&folder, None, fast);
    let [unfused, fused] = [unfused, fused]
        .map(|mut engine| block_on(engine.inspect(tokens, &[])).expect("valid tokens"));
    assert_eq!(max_difference(&unfused.logits, &fused.logits), 0.0, "{case}");
    seen.take()
}

#[test]
fn activations_beyond_f16_give_the_products_of_their_rounded_values() {
    let config = std::fs::read(golden("f16-overflow").join("config.json")).unwrap();
    let experts =
        serde_json::from_slice::<serde_json::Value>(&config).unwrap()["num_experts"].clone();
    for instructions in with_integers() {
        let seen = audited("f16-overflow", instructions, 40);
        assert!(seen.integer_products > 10_000 && seen.largest_rounded_input > 65_504.0);
        assert!(!seen.float_rows.is_empty(), "the router stays in f32");
        assert!(seen.float_rows.iter().all(|&rows| experts == rows), "and nothing else does");
    }
}

#[test]
fn so_do_other_formats_and_shapes() {
    for instructions in with_integers() {
        for case in ["gguf/more-types", "w4a16-asym", "odd-shapes", "granite"] {
            assert!(audited(case, instructions, 3).integer_products > 0);
        }
    }
}

/// The products above are those of the weights on the device. This shows that those are the file's.
#[test]
fn interleaved_weights_stay_near_the_exact_logits_however_they_are_cut() {
    let cut = [Setup::CPU, Setup::CPU.split(), Setup::CPU.across(2, 1)];
    for (case, setup) in ["gguf/more-types", "s-w8a16", "granite"]
        .iter()
        .flat_map(|case| cut.map(|setup| (case, setup)))
    {
        let folder = golden(case);
        let expected = Tensors::expected(&folder);
        let mut engine = setup.engine(&folder, None, |s| {
            fast(s);
            s.kv_cache_dtype = CacheType::F32;
        });
        let found = block_on(engine.inspect(&expected.ids("input_ids"), &[])).unwrap();
        let (exact, median) = (expected.floats("logits"), |mut sizes: Vec<f32>| {
            sizes.sort_by(f32::total_cmp);
            sizes[sizes.len() / 2]
        });
        // The median, since a few rows pick other experts.
        let error = median(found.logits.iter().zip(&exact).map(|(a, b)| (a - b).abs()).collect());
        let share = error / median(exact.iter().map(|logit| logit.abs()).collect());
        println!("{case}: {share} of a logit's size");
        assert!((1e-4..0.1).contains(&share), "{case}, {setup:?}");
    }
}

#[test]
fn neither_drafting_nor_a_batch_changes_a_token_with_any_instructions() {
    for instructions in Instructions::available() {
        let (setup, quantised) = (Setup::CPU.using(instructions), ("s-w8a16", S.1, S.2));
        check_same_tokens(setup, &[quantised], &[1, 4, 15], 3, Precision::Fast);
    }
}

#[test]
fn a_row_has_the_same_bits_in_a_step_of_any_size_with_any_instructions() {
    let folder = golden("gguf/more-types");
    let tokens = Tensors::expected(&folder).ids("input_ids").repeat(2);
    for instructions in Instructions::available() {
        let logits = |chunk| {
            let mut engine = Setup::CPU.using(instructions).engine(&folder, None, |s| {
                fast(s);
                s.max_num_batched_tokens = chunk;
            });
            block_on(engine.inspect(&tokens, &[])).unwrap().logits
        };
        let one_by_one = logits(1);
        for chunk in [3, 9, 16] {
            assert_eq!(
                max_difference(&logits(chunk), &one_by_one),
                0.0,
                "{instructions:?}, {chunk}"
            );
        }
    }
}
