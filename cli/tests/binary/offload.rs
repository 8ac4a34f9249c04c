//! One card that cannot hold the model: what `plan` says, and what the commands then do.

use laguna_tests::{Tensors, golden};
use serde_json::Value;

use crate::rigs::{laguna_rt, report};

const GIB: f64 = (1 << 30) as f64;
/// It holds the case's other weights and a short context, and not all of its experts.
const SMALL_CARD: &str =
    "--backend cpu --device-memory 8704KiB --max-model-len 64 --max-num-seqs 1";

fn card(plan: &Value, key: &str) -> f64 {
    plan["layout"]["cards"][0][key].as_f64().unwrap()
}

#[test]
fn s_fits_one_3090_and_xs_a_card_of_8_gib() {
    let flags = "--weights q4_k_m --rig 1x3090 --host-memory 128GiB --max-model-len 65536";
    let plan = report(&format!("plan s-2.1 {flags}"));
    assert!(plan["fits"] == true && plan["kv_tokens"] == 65_536);
    assert!((60.0..70.0).contains(&(card(&plan, "host_bytes") / GIB)));
    let keys = ["weight_bytes", "slot_bytes", "sliding_cache_bytes", "workspace_bytes"];
    let used = keys.map(|key| card(&plan, key)).iter().sum::<f64>() + 65_536.0 * 49_152.0;
    let usable = (0.95 * 24.0 - 0.5) * GIB;
    assert!((usable - 0.05 * GIB..=usable).contains(&used), "{used}");
    let speed = |key: &str| plan["layout"][key][0]["tokens_per_second"].as_f64().unwrap();
    assert!(speed("predicted_cpu_computes_misses") > 1.5 * speed("predicted"));
    assert_eq!(plan["prediction_sources"]["expert_hit_rate"], "a guess");

    let plan = report("plan xs-2.1 --weights q4_k_m --rig 8GiB --host-memory 32GiB");
    assert!(plan["fits"] == true && plan["kv_tokens"] == 65_536);
}

#[test]
fn xs_in_q4_k_m_is_resident_on_24_gib_with_its_drafter_unless_flags_forbid_it() {
    let plan = |flags: &str| {
        report(&format!("plan xs-2.1 --weights q4_k_m --rig 3090 --host-memory 64GiB{flags}"))
    };
    let free = plan("");
    assert!(
        free["kv_tokens"] == 65_536
            && card(&free, "host_bytes") == 0.0
            && free["draft"].is_object()
    );
    assert!(card(&plan(" --gpu-memory-utilization 0.9"), "host_bytes") > 0.0);
    let share = |flags| plan(flags)["layout"]["resident_share"].as_f64().unwrap();
    assert!((0.49..0.52).contains(&share(" --n-cpu-moe 20")));
    assert!(share(" --cpu-moe") < 8.5 / f64::from(39 * 256) * 1.1);
}

/// A comment in each row has the arguments that stand for its files and its machine.
#[test]
fn every_row_of_the_readmes_table_fits() {
    let readme = include_str!("../../../README.md");
    let rows =
        readme.lines().filter_map(|line| line.split_once("<!-- plan ")?.1.split_once(" -->"));
    let planned = rows.map(|(flags, _)| (flags, report(&format!("plan {flags}"))));
    let count = planned.inspect(|(flags, plan)| {
        assert!(plan["fits"] == true && plan["kv_tokens"].as_u64() >= Some(32_768), "{flags}");
    });
    assert_eq!(count.count(), readme.matches("| `laguna-rt serve ").count().max(6));
}

#[test]
fn what_does_not_fit_has_no_speed_and_ends_with_a_command_that_does() {
    for flags in [
        "s-2.1 --layers 12 --rig 3060 --host-memory 16GiB",
        "xs-2.1 --layers 8 --weights q4_k --rig 2GiB --host-memory 8GiB --max-model-len=200000",
    ] {
        let (text, _) = laguna_rt(&format!("plan {flags}")).unwrap();
        assert!(text.contains("does not fit") && !text.contains("tok/s"), "{text}");
        assert!(report(&format!("plan {flags}"))["layout"]["predicted"].is_null());
        let command = text.lines().last().unwrap().strip_prefix("laguna-rt ").unwrap();
        assert_eq!(report(command)["fits"], true, "{command}");
    }
}

#[test]
fn a_rig_is_any_common_cards() {
    let rig = |rig: &str| {
        let flags = "xs-2.1 --layers 2 --weights q4_k_m --host-memory 48GiB";
        report(&format!("plan {flags} --rig {rig}"))["rig"].as_str().unwrap().to_owned()
    };
    for (given, expected) in [
        ("1x3090,1x4090", "3090 + 4090"),
        ("2xRTX-4060-ti:16GB", "2 x 4060Ti"),
        ("rx7900xtx", "Radeon 7900XTX"),
        ("1xm4max", "Apple M4MAX"),
        ("12GB", "a card of 12.00 GiB"),
    ] {
        assert_eq!(rig(given), expected);
    }
}

#[test]
fn experts_leave_a_small_card_by_themselves_and_no_bit_changes() {
    let folder = tempfile::tempdir().unwrap();
    let (tokens, out) = (folder.path().join("tokens.json"), folder.path().join("out"));
    let ids = Tensors::expected(&golden("s-bf16")).ids("input_ids");
    std::fs::write(&tokens, format!("{:?}", &ids[..24])).unwrap();
    let dump = |flags: &str| {
        let files = format!("--tokens {} --out {}", tokens.display(), out.display());
        let (_, log) = laguna_rt(&format!("dump golden:s-bf16 {files} {flags}")).unwrap();
        let line = log.lines().find(|line| line.contains("placement: ")).unwrap().to_owned();
        (Tensors::read(&out).floats("logits"), line)
    };
    let (resident, line) = dump("--backend cpu --max-model-len 64 --max-num-seqs 1 --cpu-moe");
    assert!(line.contains("all 7.1 MiB of weights are on the device"), "{line}");
    for (flags, part) in [
        ("", "4.5 MiB of experts are in host memory"),
        (" --host-memory 4MiB", "the experts of 1 layers that RAM has no room for"),
    ] {
        let (logits, line) = dump(&format!("{SMALL_CARD}{flags}"));
        assert!(logits == resident && line.contains(part), "{line}");
    }
}

#[test]
fn too_little_ram_is_one_message_with_the_advice_of_plan() {
    let flags = format!("golden:s-bf16 {SMALL_CARD} --host-memory 1MiB");
    let refusal = laguna_rt(&format!("run {flags} --prompt hi")).unwrap_err();
    let errors: Vec<_> = refusal.lines().filter(|line| line.starts_with("error:")).collect();
    let [error] = errors[..] else { panic!("{refusal}") };
    assert!(
        error.contains("of the host's RAM") && error.ends_with("--quantize int8 would fit"),
        "{error}"
    );
    let (text, _) = laguna_rt(&format!("plan {flags}")).unwrap();
    let command = text.lines().last().unwrap();
    assert!(
        command.starts_with("laguna-rt serve ") && command.ends_with("--quantize int8"),
        "{text}"
    );
}
