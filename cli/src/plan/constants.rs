//! The constants that `plan` predicts with, each with its source.

use laguna_compiler::predict::{Assumptions, Constant, EXPERTS_SOURCE, EXPERTS_TOUCHED, Source};
use serde_json::{Value, json};

/// What a value is multiplied by for people, and what follows it.
type Unit = (f64, &'static str);
const PERCENT: Unit = (100.0, "%");
const MICROSECONDS: Unit = (1e6, " us");
const GB_PER_SECOND: Unit = (1e-9, " GB/s");
const TFLOP_PER_SECOND: Unit = (1e-12, " TFLOP/s");
const KIB: Unit = (1.0 / 1024.0, " KiB");
const MIB: Unit = (1.0 / 1024.0 / 1024.0, " MiB");
const COUNT: Unit = (1.0, "");
/// The last so many of the list concern only experts that live in host memory.
const FOR_OFFLOADING: usize = 4;

/// Each with its key in JSON, and what it is for people.
#[rustfmt::skip]
fn listed(assumed: &Assumptions) -> [(&'static str, Constant, Unit, &'static str); 21] {
    let makers = |value: f64| Constant { value, source: Source::Maker };
    let Assumptions { card, decode_link, prefill_link, offload, .. } = assumed;
    [
        ("multiprocessors", makers(card.multiprocessors.into()), COUNT, "multiprocessors"),
        ("shared_bytes", makers(card.shared_bytes.into()), KIB, "of shared memory for a block"),
        ("l2_bytes", makers(card.l2_bytes.into()), MIB, "of L2"),
        ("bytes_per_second", makers(card.bytes_per_second), GB_PER_SECOND, "of memory bandwidth"),
        ("flops_per_second", makers(card.flops_per_second), TFLOP_PER_SECOND, "in BF16"),
        ("bandwidth_share", assumed.bandwidth_share, PERCENT, "of that bandwidth in kernels"),
        ("compute_share", assumed.compute_share, PERCENT, "of that rate with two products"),
        ("rounded_matmul_share", assumed.rounded_matmul_share, PERCENT, "of it in a matmul with one"),
        ("rounded_attention_share", assumed.rounded_attention_share, PERCENT, "of it in attention with one"),
        ("launch_seconds", assumed.launch_seconds, MICROSECONDS, "a launch"),
        ("host_seconds", assumed.host_seconds, MICROSECONDS, "a step on the host"),
        ("prefetch_share", assumed.prefetch_share, PERCENT, "of their reading saved by prefetching weights"),
        ("exchange_seconds", decode_link.seconds, MICROSECONDS, "a sum or exchange in decode"),
        ("link_bytes_per_second", decode_link.bytes_per_second, GB_PER_SECOND, "for what a card writes and reads in it"),
        ("prefill_exchange_seconds", prefill_link.seconds, MICROSECONDS, "a sum or exchange in prefill"),
        ("prefill_link_bytes_per_second", prefill_link.bytes_per_second, GB_PER_SECOND, "for what a card receives in it"),
        ("acceptance", assumed.acceptance, PERCENT, "of drafts accepted in turn"),
        ("expert_hit_rate", offload.hit_rate, PERCENT, "of a row's experts on a card that holds a quarter of all"),
        ("expert_copy_bytes_per_second", offload.copy_bytes_per_second, GB_PER_SECOND, "for copying the others to it"),
        ("cpu_bytes_per_second", offload.cpu_bytes_per_second, GB_PER_SECOND, "for the CPU to read them instead"),
        ("round_trip_seconds", offload.round_trip_seconds, MICROSECONDS, "a layer whose routing the host waits for"),
    ]
}

/// The values, and under the same keys their sources.
pub(super) fn as_json(assumed: &Assumptions) -> (Value, Value) {
    let mut values = json!({ "card": assumed.card.name, "experts_touched": EXPERTS_TOUCHED });
    let mut sources = json!({ "experts_touched": EXPERTS_SOURCE.to_string() });
    for (key, Constant { value, source }, ..) in listed(assumed) {
        (values[key], sources[key]) = (value.into(), source.to_string().into());
    }
    (values, sources)
}

pub(super) fn as_text(assumed: &Assumptions, offloads: bool) -> String {
    let mut text = format!("For a {}, they assume:\n", assumed.card.name);
    let all = listed(assumed);
    let shown = &all[..all.len() - if offloads { 0 } else { FOR_OFFLOADING }];
    for &(_, Constant { value, source }, unit, meaning) in shown {
        text += &format!("{:>14} {meaning}: {source}\n", in_unit(value, unit));
    }
    let [rows, experts] = [0, 1].map(|column| {
        EXPERTS_TOUCHED.map(|(rows, experts)| [rows, experts][column].to_string()).join(", ")
    });
    text + &format!("  and that {rows} rows touch {experts} experts:\n  {EXPERTS_SOURCE}\n")
}

/// Those of `case` that are not the `usual` ones.
pub(super) fn changes(usual: &Assumptions, case: &Assumptions) -> String {
    let pairs = listed(case).into_iter().zip(listed(usual));
    let changed = pairs.filter(|(case, usual)| case.1 != usual.1);
    let change = |((_, Constant { value, source }, unit, meaning), _)| {
        format!("{:>14} {meaning}: {source}\n", in_unit(value, unit))
    };
    changed.map(change).collect()
}

fn in_unit(value: f64, (factor, name): Unit) -> String {
    format!("{}{name}", (10.0 * value * factor).round() / 10.0)
}
