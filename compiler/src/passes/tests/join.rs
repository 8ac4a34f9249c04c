use super::*;
use crate::passes::join::join;

/// The launches of a mixture of experts, before and after.
fn joined(card: Capabilities, rows: u32) -> [Vec<Launch>; 2] {
    let (_, before, _) = Bench::new(&[mixture]).on(card).split(rows).unwrap();
    let mut after = before.clone();
    join(&mut after, &[card]);
    [before, after]
}

#[test]
fn at_one_row_the_experts_route_and_combine_by_themselves() {
    let [before, after] = joined(CARD, 1);
    assert_eq!(kernels(&after), "embed matmul experts experts");
    insta::assert_snapshot!(before_and_after(&print(&before), &print(&after)));
}

#[test]
fn several_rows_are_left_alone() {
    let [before, after] = joined(CARD, 4);
    assert_eq!(before, after);
}

#[test]
fn a_launch_that_has_only_some_of_the_experts_cannot_combine() {
    let [before, after] = joined(CARD.split_at(4 << 10), 1);
    assert_eq!(kernels(&after), "embed matmul experts experts experts experts map");
    insta::assert_snapshot!(before_and_after(&print(&before), &print(&after)));
}

#[test]
fn nothing_joins_a_launch_that_has_no_binding_left() {
    let [_, after] = joined(Capabilities { max_bindings: 5, ..CARD }, 1);
    assert_eq!(kernels(&after), "embed matmul route experts experts map");
}
