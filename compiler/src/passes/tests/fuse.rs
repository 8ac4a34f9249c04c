use super::*;
use crate::plan::Kernel;

fn fused(layer: Layer) -> (Vec<Launch>, String) {
    Bench::new(&[layer]).lowered(1, |_, schedule, context| {
        let mut schedule = schedule.unwrap();
        let before = print(&launches(&schedule));
        crate::passes::fuse::fuse(&mut schedule, context);
        let after = launches(&schedule);
        let text = before_and_after(&before, &print(&after));
        (after, text)
    })
}

#[test]
fn an_mlp_becomes_two_matmuls() {
    let (launches, text) = fused(mlp);
    assert_eq!(kernels(&launches), "embed matmul matmul");
    assert!(
        matches!(&launches[1].kernel, Kernel::Matmul(first) if first.norm.is_some() && first.paired)
    );
    insta::assert_snapshot!(text);
}

#[test]
fn a_heads_norm_and_both_cache_writes_share_a_launch() {
    let (launches, text) = fused(attention);
    assert_eq!(kernels(&launches), "embed matmul spans attention map matmul");
    insta::assert_snapshot!(text);
}

#[test]
fn a_value_with_two_readers_is_computed_once() {
    let (launches, text) = fused(|b, x| {
        let shared = b.tanh(x);
        let left = b.linear("left", HIDDEN, shared);
        b.mul(left, shared)
    });
    assert_eq!(launches.iter().filter(|launch| launch.ops.contains(&"tanh")).count(), 1);
    insta::assert_snapshot!(text);
}

#[test]
fn a_value_that_the_host_reads_is_not_fused_away() {
    let (launches, _) = fused(|b, x| {
        let kept = b.linear("linear", HIDDEN, x);
        b.output(Output::Logits, kept);
        b.tanh(kept)
    });
    assert_eq!(kernels(&launches), "embed matmul map");
}
