//! Counts from the plans of S 2.1 in W8A16 on eight RTX 3090s.

use std::collections::BTreeMap;

use laguna_compiler::plan::*;
use laguna_compiler::tensors::Role;
use laguna_compiler::{Layout, Program, compile_shapes};
use laguna_cuda::kernels::Card;
use laguna_runtime::{Blueprint, Settings};
use laguna_tests::config;

const RTX_3090: Card = Card {
    compute_capability: (8, 6),
    multiprocessors: 82,
    shared_bytes: 99 << 10,
    has_watchdog: false,
};

/// With decode plans of so many rows, and last the plan of a prefill step.
fn program(rows: &[u32]) -> Program {
    let (blueprint, formats) = Blueprint::from_configs(&config("s-2.1-w8a16"), None).unwrap();
    let (settings, cards) = (Settings::default(), [RTX_3090.capabilities(); 8]);
    let layout = Layout { tensor: 8, ..Layout::one_card() };
    let options = settings.in_layout(&settings.options(&blueprint).unwrap(), layout, &cards);
    let steps = rows
        .iter()
        .map(|&rows| (Family::Decode, rows))
        .chain([(Family::Prefill, options.prefill_rows)]);
    let shapes: Vec<_> =
        steps.map(|(family, rows)| options.step_shape(Role::Target, family, rows)).collect();
    compile_shapes(&blueprint.model, &formats, &cards, &options, &shapes).unwrap()
}

fn launches_on(plan: &Plan, card: usize) -> impl Iterator<Item = &Launch> {
    plan.launches
        .iter()
        .filter(move |launch| launch.card == card || matches!(launch.kernel, Kernel::Sum(_)))
}

#[test]
fn a_layer_is_six_launches_and_two_sums_at_every_width() {
    const ATTENTION: [&str; 4] = ["matmul", "attention", "matmul", "sum"];
    let dense = [ATTENTION.as_slice(), &["matmul", "matmul", "sum"]].concat();
    let sparse = [ATTENTION, ["matmul", "experts", "experts", "sum"]].concat();
    for plan in &program(&[1, 8, 16, 128]).plans[..4] {
        for card in 0..8 {
            let in_layers =
                launches_on(plan, card).filter(|launch| launch.scope.starts_with("layers."));
            let names: Vec<&str> = in_layers.map(|launch| launch.kernel.name()).collect();
            assert_eq!(names, [dense.clone(), sparse.repeat(47)].concat(), "{}", plan.shape);
        }
    }
}

#[test]
fn a_chunk_is_two_steps_of_1024_rows_whose_sums_send_a_card_under_11_kib_a_token() {
    let program = program(&[]);
    let plan = &program.plans[0];
    assert_eq!(plan.shape.rows, 1024);
    assert!(program.buffers.iter().all(|buffers| buffers.contains_key(&BufferId::Twin(0))));
    let received = plan.launches.iter().filter_map(|launch| match &launch.kernel {
        Kernel::Sum(sum) => Some(sum.received_bytes_per_row()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(received), [10_976; 96]);
}

#[test]
fn what_is_prefetched_is_at_most_4_mb_of_what_the_next_launches_read() {
    let program = program(&[1, 8]);
    for (plan, card) in program.plans[..2].iter().zip([0, 7]) {
        let stretches = |launch: &Launch| match &launch.kernel {
            Kernel::Sum(sum) => sum.terms[card].prefetch.clone(),
            Kernel::Attention(attention) => attention.prefetch.clone(),
            _ => Vec::new(),
        };
        let launches: Vec<&Launch> = launches_on(plan, card).collect();
        let mut totals = BTreeMap::<_, u32>::new();
        for (index, launch) in launches.iter().enumerate() {
            let matmuls = launches[index + 1..].iter().map_while(|next| match &next.kernel {
                Kernel::Matmul(matmul) => Some(matmul),
                _ => None,
            });
            // The bytes of each part that every step reads: a dense matrix, or the shared expert.
            let always_read = matmuls.flat_map(|matmul| {
                let expert = matmul.experts.map_or(0, |experts| experts.routed);
                let parts =
                    matmul.weights.parts.iter().filter(move |part| part.experts.contains(&expert));
                parts.map(move |part| {
                    let start =
                        part.offset + u64::from(expert - part.experts.start) * part.expert_stride;
                    let layout = part.format.row_layout(matmul.weights.columns);
                    (part.buffer, start..start + layout.matrix_bytes(part.rows.len() as u32))
                })
            });
            let always_read: Vec<_> = always_read.collect();
            for Stretch { buffer, offset, bytes } in stretches(launch) {
                let end = offset + u64::from(bytes);
                assert!(end <= program.buffers[card][&buffer]);
                let own = always_read.iter().filter(|(id, _)| *id == buffer);
                let overlap =
                    own.map(|(_, read)| read.end.min(end).saturating_sub(read.start.max(offset)));
                assert_eq!(overlap.sum::<u64>(), u64::from(bytes), "{}", launch.scope);
            }
            let bytes: u32 = stretches(launch).iter().map(|stretch| stretch.bytes).sum();
            *totals.entry((launch.kernel.name(), bytes)).or_default() += u32::from(bytes > 0);
        }
        totals.retain(|_, launches| *launches > 0);
        // The router and the shared expert, after a sparse layer's attention; else the start of a matrix.
        let expected =
            [(("attention", 4_000_000), 36), (("sum", 3_932_160), 47), (("sum", 4_000_000), 49)];
        assert_eq!(totals, expected.into());
    }
}
