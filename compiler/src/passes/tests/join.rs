use super::*;
use crate::FastPaths;
use crate::passes::join::join;

/// The launches of a layer, before and after.
fn joined(layer: Layer, card: Capabilities, rows: u32) -> [Vec<Launch>; 2] {
    let bench = Bench::new(&[layer]).on(card);
    let (_, before, _) = bench.split(rows).unwrap();
    let mut after = before.clone();
    bench.lowered(rows, |_, _, context| join(&mut after, context));
    [before, after]
}

#[test]
fn at_one_row_the_experts_route_and_combine_by_themselves() {
    let [before, after] = joined(mixture, CARD, 1);
    assert_eq!(kernels(&after), "embed matmul experts experts");
    insta::assert_snapshot!(before_and_after(&print(&before), &print(&after)));
}

#[test]
fn several_rows_are_left_alone() {
    let [before, after] = joined(mixture, CARD, 4);
    assert_eq!(before, after);
}

#[test]
fn a_launch_that_has_only_some_of_the_experts_cannot_combine() {
    let [before, after] = joined(mixture, CARD.split_at(4 << 10), 1);
    assert_eq!(kernels(&after), "embed matmul experts experts experts experts map");
    insta::assert_snapshot!(before_and_after(&print(&before), &print(&after)));
}

#[test]
fn nothing_joins_a_launch_that_has_no_binding_left() {
    let [_, after] = joined(mixture, Capabilities { max_bindings: 5, ..CARD }, 1);
    assert_eq!(kernels(&after), "embed matmul route experts experts map");
}

#[test]
fn with_the_fast_paths_a_mixture_is_three_launches_at_any_width() {
    let fast = FastPaths { joins_router: true, joins_combine: true, ..FastPaths::NONE };
    for rows in [1, 4, 16] {
        let [before, after] = joined(mixture, Capabilities { fast, ..CARD }, rows);
        assert_eq!(kernels(&after), "embed matmul experts experts");
        let stages =
            |launch: &Launch| launch.kernel.stages().unwrap_or(vec![launch.kernel.clone()]);
        assert!(after.iter().flat_map(stages).eq(before.into_iter().map(|launch| launch.kernel)));
    }
}

#[test]
fn attention_that_is_cut_into_passes_is_left_alone() {
    let card =
        Capabilities { fast: FastPaths { joins_attention: true, ..FastPaths::NONE }, ..CARD };
    assert_eq!(kernels(&joined(attention, card, 4)[1]), "embed matmul spans attention matmul");
    let [before, after] = joined(attention, Capabilities { max_loop_iterations: 100, ..card }, 4);
    assert_eq!(before, after);
}
