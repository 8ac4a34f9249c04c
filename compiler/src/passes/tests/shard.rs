use super::*;
use crate::format::Order;
use crate::ir::Op;

fn printed(bench: &Bench) -> String {
    let Sharded { resources, target, .. } = bench.sharded().unwrap();
    before_and_after(&bench.model.target.print(&bench.model.resources), &target.print(&resources))
}

#[test]
fn an_mlp_is_cut_by_rows_then_by_columns_and_summed_once() {
    let bench = Bench::new(&[mlp]).across(2, &[1]);
    let sharded = bench.sharded().unwrap();
    let cuts_of = |module: &str| {
        let own = sharded
            .shards
            .iter()
            .filter(|shard| bench.model.tensors()[shard.matrix].module == module);
        own.map(|shard| (shard.rows.clone(), shard.columns.clone())).collect::<Vec<_>>()
    };
    assert_eq!(cuts_of("l1.up_proj"), [(0..128, 0..64), (128..256, 0..64)]);
    assert_eq!(cuts_of("l1.down_proj"), [(0..64, 0..128), (0..64, 128..256)]);
    insta::assert_snapshot!(printed(&bench));
}

#[test]
fn attention_is_cut_between_kv_heads_and_so_is_its_cache() {
    let bench = Bench::new(&[attention]).across(2, &[1]);
    let caches = bench.sharded().unwrap().resources.caches;
    assert_eq!(caches.iter().map(|cache| cache.kv_heads).collect::<Vec<_>>(), [1, 1]);
    insta::assert_snapshot!(printed(&bench));

    let refusal = Bench::new(&[attention]).across(3, &[1]).sharded().err().unwrap().to_string();
    assert!(
        refusal.contains("cannot be cut 3 ways") && refusal.contains("2 key-value"),
        "{refusal}"
    );
}

#[test]
fn a_pipeline_sends_only_the_residual_and_sums_nothing() {
    let bench = Bench::new(&[mlp, mlp]).across(1, &[1, 1]);
    let graph = bench.sharded().unwrap().target;
    let crossing = graph
        .nodes
        .iter()
        .filter(|node| node.inputs.iter().any(|&input| graph[input].card != node.card));
    assert_eq!(crossing.map(|node| &node.op).collect::<Vec<_>>(), [&Op::Concat]);
    insta::assert_snapshot!(printed(&bench));
}

#[test]
fn only_a_card_with_integer_products_gets_interleaved_weights() {
    let mut bench = Bench { format: Format::Q8_0, ..Bench::new(&[mlp]).across(2, &[1]) };
    bench.cards[1].integer_products = true;
    let shards = bench.sharded().unwrap().shards;
    let down =
        shards.iter().filter(|shard| bench.model.tensors()[shard.matrix].module == "l1.down_proj");
    let orders: Vec<_> = down.map(|shard| shard.format.order()).collect();
    assert_eq!(orders, [Order::Bundled, Order::Interleaved]);
}
