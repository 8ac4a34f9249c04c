use super::*;
use crate::plan::{Cost, Kernel};

#[test]
fn experts_are_dealt_out_to_buffers_and_to_launches_that_can_bind_them() {
    let (_, whole, _) = Bench::new(&[mixture]).split(8).unwrap();
    assert_eq!(kernels(&whole), "embed matmul route group experts experts map");
    // One expert's matrix to a buffer.
    let bench = Bench::new(&[mixture]).on(CARD.split_at(4 << 10));
    let (before, after, placement) = bench.split(8).unwrap();
    assert_eq!(kernels(&after), "embed matmul route group experts experts experts experts map");
    assert!(placement.weight_buffers.iter().all(|&bytes| bytes <= 4 << 10));
    insta::assert_snapshot!(before_and_after(&print(&before), &print(&after)));
}

#[test]
fn a_matmul_is_halved_until_it_fits_a_submission() {
    let longest_submission = Cost::at_most(3 << 20, u64::MAX);
    let bench = Bench::new(&[mlp]).on(Capabilities { longest_submission, ..CARD });
    let (before, after, _) = bench.split(64).unwrap();
    assert_eq!(kernels(&after), "embed matmul matmul matmul");
    assert!(after.iter().all(|launch| launch.kernel.cost(0).within(longest_submission)));
    insta::assert_snapshot!(before_and_after(&print(&before), &print(&after)));
}

#[test]
fn attention_goes_over_ranges_of_keys_where_loops_or_work_are_limited() {
    let passes = |card| {
        let (_, after, _) = Bench::new(&[attention]).on(card).split(1).unwrap();
        let keys = after.into_iter().filter_map(|launch| match launch.kernel {
            Kernel::Attention(attention) => Some((attention.keys.start, attention.keys.end)),
            _ => None,
        });
        keys.collect::<Vec<_>>()
    };
    assert_eq!(passes(CARD), [(0, 1024)]);
    // A block of keys takes 42 iterations, and a round of both splits 128 keys of 256 FLOPs each.
    let thirds = [(0, 384), (384, 768), (768, 1024)];
    assert_eq!(passes(Capabilities { max_loop_iterations: 3 * 42, ..CARD }), thirds);
    let longest_submission = Cost::at_most(384 * 256, u64::MAX);
    assert_eq!(passes(Capabilities { longest_submission, ..CARD }), thirds);
}

#[test]
fn the_cache_is_cut_by_pages_and_when_bindings_run_out_by_heads() {
    // A head's 64 pages take 64 KiB, and eight bindings leave three for the cache.
    let card = |max_binding_bytes| {
        Capabilities { max_binding_bytes, max_bindings: 8, ..CARD }.split_at(max_binding_bytes)
    };
    let split = |bytes| Bench::new(&[attention]).on(card(bytes)).split(1);
    let (_, by_pages, placement) = split(64 << 10).unwrap();
    assert_eq!(kernels(&by_pages), "embed matmul spans attention map matmul");
    assert_eq!(placement.cache_buffers, [64 << 10; 2]);

    let (before, by_heads, placement) = split(32 << 10).unwrap();
    assert_eq!(kernels(&by_heads), "embed matmul spans attention attention map matmul");
    assert_eq!(placement.cache_buffers, [32 << 10; 4]);
    insta::assert_snapshot!(before_and_after(&print(&before), &print(&by_heads)));

    assert_eq!(split(16 << 10).err(), Some(CompileError::CacheTooLarge));
}
