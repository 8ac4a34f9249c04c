//! Sums across emulated cards, by themselves, against their definition.

use std::collections::BTreeMap;

use bytemuck::{Zeroable, cast_slice};
use laguna_compiler::Layout;
use laguna_compiler::plan::*;
use laguna_compiler::step::Header;
use laguna_cuda::{Cuda, Transport};
use laguna_device::{Device, Job, PlanId};
use laguna_tests::{emulator_counts, on_emulator};
use pollster::block_on;

const PEERS: (&str, &str) = ("LAGUNA_EMULATOR_PEER", "1");
const WORKSPACE: BufferId = BufferId::Scratch(0);
const GATHERED: BufferId = BufferId::Scratch(100);

/// A plan of several sums, each with its own parts and results; and perhaps an all-gather of the
/// first one's parts.
struct Sums {
    cuda: Cuda,
    plan: PlanId,
    sums: Vec<Sum>,
    gathers: bool,
    rng: fastrand::Rng,
}

impl Sums {
    fn new(transport: Transport, cards: usize, like: &Sum, count: u32) -> Self {
        let sum = |index: u32| {
            let view = |which: u32| View::whole(BufferId::Scratch(2 * index + which), like.width);
            let (part, epilogue) = (view(1), Epilogue::store(view(2)));
            let term = Term { card: 0, part, workspace: WORKSPACE, epilogue, prefetch: Vec::new() };
            Sum {
                terms: (0..cards).map(|card| Term { card, ..term.clone() }).collect(),
                ..like.clone()
            }
        };
        let sums: Vec<Sum> = (0..count).map(sum).collect();
        let value_bytes = 4 * u64::from(like.rows.capacity * sums[0].terms[0].part.stride);
        let mut sizes: BTreeMap<_, _> =
            (1..=2 * count).map(|id| (BufferId::Scratch(id), value_bytes)).collect();
        sizes.extend([(BufferId::Step, 32), (WORKSPACE, 4 * sums[0].workspace_words())]);

        sizes.insert(GATHERED, cards as u64 * value_bytes);

        let mut cuda = Cuda::open(&Vec::from_iter(0..cards)).unwrap();
        cuda.transport = Some(transport);
        cuda.connect(&Layout { tensor: cards as u32, ..Layout::one_card() }).unwrap();
        block_on(cuda.allocate(&vec![sizes; cards])).unwrap();
        let launch = |kernel| Launch { card: 0, scope: "test".into(), ops: Vec::new(), kernel };
        let (gathers, words) = (count > 1, value_bytes as u32 / 4);
        let piece = |term: &Term| Piece { card: term.card, buffer: term.part.buffer, words };
        let gather = Kernel::Exchange(Exchange {
            rows: like.rows,
            sources: sums[0].terms.iter().map(piece).collect(),
            destinations: (0..cards).map(|card| (card, GATHERED)).collect(),
        });
        let kernels = sums.iter().cloned().map(Kernel::Sum).chain(gathers.then_some(gather));
        let mut plan = Plan::of(kernels.map(launch).collect());
        plan.shape.family = like.family;
        let plan = block_on(cuda.prepare(&plan)).unwrap();
        Self { cuda, plan, sums, gathers, rng: fastrand::Rng::with_seed(1) }
    }

    /// Runs a step on new parts, of which one value in `one_odd_in` is not finite. Gives, for each
    /// sum and active element, the parts and the result, which is the same on every card.
    fn step(&mut self, rows: u32, one_odd_in: u32) -> Vec<(Vec<f32>, f32)> {
        let View { width, stride, .. } = self.sums[0].terms[0].part;
        let words = (rows * stride) as usize;
        let mut value = || match self.rng.u32(..one_odd_in) {
            // This NaN has every bit that a tag takes.
            0 => [f32::INFINITY, f32::NEG_INFINITY, f32::from_bits(!0)][self.rng.usize(..3)],
            _ => self.rng.f32() - 0.5,
        };
        let (mut parts, mut reads) = (Vec::new(), Vec::new());
        for term in self.sums.iter().flat_map(|sum| &sum.terms) {
            let part: Vec<f32> = (0..words).map(|_| value()).collect();
            self.cuda.write(term.card, term.part.buffer, 0, cast_slice(&part)).unwrap();
            parts.push(part);
            reads.push((term.card, term.epilogue.out.buffer, words));
        }
        let (cards, room) =
            (self.sums[0].terms.len(), (self.sums[0].rows.capacity * stride) as usize);
        reads
            .extend((0..cards).filter(|_| self.gathers).map(|card| (card, GATHERED, cards * room)));
        let header = [Header { rows, ..Header::zeroed() }];
        let writes = [(BufferId::Step, 0, cast_slice(&header))];
        let job = Job { writes: &writes, plan: self.plan, context: 1, reads: &reads };
        let found = block_on(self.cuda.complete(job)).unwrap();

        for (gathered, part) in
            found[parts.len()..].iter().flat_map(|all| all.chunks(room).zip(&parts))
        {
            assert_eq!(gathered[..words], *cast_slice::<f32, u32>(part));
        }
        let mut elements = Vec::new();
        for (parts, results) in parts.chunks(cards).zip(found.chunks(cards)) {
            assert!(results.iter().all(|result| *result == results[0]), "the cards disagree");
            for at in (0..words).filter(|at| at % (stride as usize) < width as usize) {
                elements.push((
                    parts.iter().map(|part| part[at]).collect(),
                    f32::from_bits(results[0][at]),
                ));
            }
        }
        elements
    }

    fn check_exact_step(&mut self, rows: u32) {
        let cleared = |value: f32| f32::from_bits(value.to_bits() & !3);
        for (parts, found) in self.step(rows, 100) {
            let expected = cleared(parts.iter().copied().map(cleared).sum());
            let agree =
                found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan());
            assert!(agree, "{parts:?} gave {found}, not {expected}");
        }
    }
}

fn sum(family: Family, capacity: u32, width: u32, rounded: bool) -> Sum {
    let rows = Rows { outputs: false, capacity, slots: 1 };
    Sum { family, rows, width, rounded, terms: Vec::new() }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn every_transport_gives_the_bits_of_the_definition() {
    on_emulator(&[PEERS], || {
        for transport in Transport::ALL {
            // The last has more units than the warps that wait, and the first leaves cards no share.
            for (family, width, rows) in
                [(Family::Decode, 6, 4), (Family::Prefill, 403, 5), (Family::Decode, 403, 50)]
            {
                let mut sums = Sums::new(transport, 3, &sum(family, rows, width, false), 2);
                [rows, 0, 1, rows].into_iter().for_each(|rows| sums.check_exact_step(rows));
            }
        }
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn ten_thousand_sums_through_mailboxes_neither_hang_nor_go_stale() {
    on_emulator(&[], || {
        let mut sums = Sums::new(Transport::Mailbox, 4, &sum(Family::Decode, 4, 64, false), 5);
        for _ in 0..2000 {
            let rows = sums.rng.u32(1..=4);
            sums.check_exact_step(rows);
        }
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn sixteen_bits_on_the_wire_lose_half_a_step_a_hop_and_hide_no_nan() {
    on_emulator(&[], || {
        let [host, nccl] = [Transport::Host, Transport::Nccl].map(|transport| {
            let mut sums = Sums::new(transport, 3, &sum(Family::Prefill, 9, 403, true), 2);
            let spoilt = sums.step(9, 5000);
            let is_odd = |parts: &[f32]| parts.iter().any(|part| !part.is_finite());
            assert!(spoilt.iter().any(|(parts, _)| is_odd(parts)));
            for row in spoilt.chunks(403) {
                assert!(row.iter().all(|(parts, found)| !is_odd(parts) || !found.is_finite()));
                let is_clean = !row.iter().any(|(parts, _)| is_odd(parts));
                assert!(!is_clean || row.iter().all(|(_, found)| found.is_finite()));
            }
            sums.step(7, u32::MAX)
        });
        assert_eq!(host, nccl);
        // Three parts of at most 0.5, and their sum.
        let most = (3.0 * 0.5 + 1.5) / 32767.0 / 2.0;
        let errors = host.iter().map(|(parts, found)| (parts.iter().sum::<f32>() - found).abs());
        assert!((most / 10.0..most).contains(&errors.fold(0.0, f32::max)));
    });
}

/// The bytes that each card moves for each row and sum, less those of a step with no rows.
fn bytes_per_row(like: &Sum, counts: [&str; 2]) -> [Vec<u64>; 2] {
    const ROWS: u32 = 3;
    let mut sums = Sums::new(Transport::Mailbox, 8, like, 1);
    let mut moved = |rows| {
        let before = counts.map(emulator_counts);
        let header = [Header { rows, ..Header::zeroed() }];
        let writes = [(BufferId::Step, 0, cast_slice(&header))];
        block_on(sums.cuda.complete(Job {
            writes: &writes,
            plan: sums.plan,
            context: 1,
            reads: &[],
        }))
        .unwrap();
        let since = |index: usize| {
            emulator_counts(counts[index])
                .into_iter()
                .zip(&before[index])
                .map(|(now, before)| now - before)
                .collect::<Vec<u64>>()
        };
        [0, 1].map(since)
    };
    let [_, idle, busy] = [0, 0, ROWS].map(&mut moved);
    let per_row = |(busy, idle): (&u64, &u64)| (busy - idle) / u64::from(ROWS);
    [0, 1].map(|index| busy[index].iter().zip(&idle[index]).map(per_row).collect())
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn the_bytes_that_a_row_of_s_moves_on_eight_cards() {
    on_emulator(&[], || {
        let decode = sum(Family::Decode, 8, 3072, false);
        let [read, written] = bytes_per_row(&decode, ["link_bytes_read", "link_bytes_written"]);
        assert_eq!([read, written], [[21 << 10; 8], [12 << 10; 8]]);
        let prefill = sum(Family::Prefill, 64, 3072, true);
        let [received, sent] = bytes_per_row(&prefill, ["uploaded_bytes", "downloaded_bytes"]);
        // 11 KiB is 11,264.
        assert_eq!([received, sent], [[10_976; 8], [6_272; 8]]);
    });
}
