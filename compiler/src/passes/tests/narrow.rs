use super::*;
use crate::FastPaths;
use crate::plan::{BufferId, Kernel};

const ROUNDING: Capabilities =
    Capabilities { fast: FastPaths { rounds_prefill: true, ..FastPaths::NONE }, ..CARD };

/// For each matmul, the rows of its tiles, and the bytes of its narrowed input if it has one.
fn narrowed(bench: &Bench, rows: u32) -> Vec<(u32, Option<u64>)> {
    let graph = bench.sharded().unwrap().target;
    bench.lowered(rows, |_, schedule, context| {
        let mut schedule = schedule.unwrap();
        crate::passes::fuse::fuse(&mut schedule, context);
        crate::passes::narrow::narrow(&mut schedule, &graph, context).unwrap();
        let bytes = |buffer| match buffer {
            BufferId::Scratch(value) => schedule.sizes[value as usize].1,
            other => panic!("{other} is no value"),
        };
        let matmuls = launches(&schedule).into_iter().filter_map(|launch| match launch.kernel {
            Kernel::Matmul(matmul) => Some((matmul.tile_rows, matmul.narrowed.map(bytes))),
            _ => None,
        });
        matmuls.collect()
    })
}

#[test]
fn all_but_routers_get_room_for_each_row_of_their_input() {
    let room = |rows: u64, columns: u64| Some(rows * (2 * columns + 64));
    let bench = Bench::new(&[mlp, mixture]).on(ROUNDING);
    let dense = [(128, room(70, 64)), (128, room(70, 256))];
    let sparse = [(64, None), (64, room(70, 64)), (64, room(140, 32))];
    assert_eq!(narrowed(&bench, 70), [&dense[..], &sparse].concat());
}

#[test]
fn only_prefill_is_narrowed_and_only_where_both_card_and_options_allow() {
    let is_narrowed = |card, round_inputs, rows| {
        let mut bench = Bench::new(&[mlp]).on(card);
        bench.options.round_inputs = round_inputs;
        narrowed(&bench, rows).iter().any(|(_, room)| room.is_some())
    };
    assert!(is_narrowed(ROUNDING, true, 17) && !is_narrowed(ROUNDING, true, 16));
    assert!(!is_narrowed(ROUNDING, false, 17) && !is_narrowed(CARD, true, 17));
}
