use super::*;
use crate::plan::Kernel;

fn lowered(bench: &Bench, rows: u32) -> (Vec<Launch>, String) {
    bench.lowered(rows, |graph, schedule, _| {
        let launches = launches(&schedule.unwrap());
        let text = before_and_after(&graph, &print(&launches));
        (launches, text)
    })
}

#[test]
fn attention_becomes_cache_writes_splits_and_their_merge() {
    let (launches, text) = lowered(&Bench::new(&[attention]), 1);
    assert_eq!(kernels(&launches), "embed matmul spans spans spans attention map matmul");
    insta::assert_snapshot!(text);
}

#[test]
fn rows_are_grouped_by_expert_only_where_there_are_several() {
    let bench = Bench::new(&[mixture]);
    assert_eq!(kernels(&lowered(&bench, 1).0), "embed matmul route experts experts map");
    let (launches, text) = lowered(&bench, 8);
    assert_eq!(kernels(&launches), "embed matmul route group experts experts map");
    insta::assert_snapshot!(text);
}

#[test]
fn a_sum_is_left_to_the_cards_only_if_all_can_make_it() {
    let launches = |able: [bool; 2]| {
        let mut bench = Bench::new(&[mlp]).across(2, &[1]);
        bench.cards = able.map(|sums| Capabilities { sums, ..CARD }).into();
        let (_, launches, _) = bench.split(1).unwrap();
        kernels(&launches[launches.len() - 3..])
    };
    assert_eq!(launches([true, true]), "matmul matmul sum");
    assert_eq!(launches([true, false]), "matmul exchange map");
    insta::assert_snapshot!(lowered(&Bench::new(&[mlp]).across(2, &[1]), 1).1);
}

#[test]
fn each_card_gets_its_own_blocking() {
    let mut bench = Bench::new(&[attention]).across(2, &[1]);
    bench.cards[1].blocking = Blocking { key_block: 32, splits: 8, ..CARD.blocking };
    let blocks = lowered(&bench, 1).0.into_iter().filter_map(|launch| match launch.kernel {
        Kernel::Attention(attention) => Some((launch.card, attention.key_block, attention.splits)),
        _ => None,
    });
    assert_eq!(blocks.collect::<Vec<_>>(), [(0, 64, 2), (1, 32, 8)]);
}

#[test]
fn a_step_beyond_a_cards_limits_is_refused() {
    let refusal =
        |layer, card| Bench::new(&[layer]).on(card).lowered(64, |_, schedule, _| schedule.err());
    // Two slots for each of 64 rows.
    assert_eq!(refusal(mixture as Layer, Capabilities { max_grid: 128, ..CARD }), None);
    let too_large = Some(CompileError::StepTooLarge(64));
    assert_eq!(refusal(mixture, Capabilities { max_grid: 127, ..CARD }), too_large);
    assert_eq!(refusal(mlp, Capabilities { max_binding_bytes: 64 << 10, ..CARD }), too_large);
    let cramped = Capabilities { workgroup_bytes: 256, ..CARD };
    assert_eq!(refusal(attention, cramped), Some(CompileError::GroupTooWide(2)));
}
