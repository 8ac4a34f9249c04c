//! What `plan` predicts, from what, and the layout that follows.

use std::fs;
use std::path::Path;
use std::process::Command;

use laguna_compiler::config::dimensions;
use serde_json::{Value, json};

use crate::rigs::{laguna_rt, report};

const SMALL: &str = "plan s-2.1 --weights w8a16 --layers 2 --max-model-len 8192";

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn s_on_eight_3090s_is_predicted_to_reach_its_goals_with_these_constants() {
    let plan = report(
        "plan s-2.1 --weights w8a16 --rig 8x3090 --max-model-len 262144 --tensor-parallel-size 8",
    );
    let [short, long] = &plan["layout"]["predicted"].as_array().unwrap()[..] else { panic!() };
    assert_eq!([&short["context"], &long["context"]], [4096, 150_000]);
    assert_eq!(
        keys(short),
        ["context", "first_token_seconds", "tokens_per_second", "drafted_tokens_per_second"]
    );
    assert!(number(&short["tokens_per_second"]) >= 200.0, "{short}");
    assert!(number(&short["drafted_tokens_per_second"]) >= 300.0, "{short}");
    assert!(number(&long["first_token_seconds"]) <= 35.0, "{long}");
    assert!(number(&plan["kv_tokens"]) >= 3.18 * 262_144.0);

    // The goals are for plans to reach: a kinder constant must not do it for them.
    let constants = json!({
        "bytes_per_second": 936e9, "flops_per_second": 71e12, "bandwidth_share": 0.75,
        "compute_share": 0.25, "rounded_matmul_share": 55.0 / 71.0, "rounded_attention_share": 45.0 / 71.0,
        "launch_seconds": 3e-6, "host_seconds": 100e-6, "prefetch_share": 0.65, "acceptance": 0.75,
        "exchange_seconds": 12e-6, "link_bytes_per_second": 8e9,
        "prefill_exchange_seconds": 39e-6, "prefill_link_bytes_per_second": 8e9,
    });
    for (key, value) in constants.as_object().unwrap() {
        assert!((number(&plan["prediction_constants"][key]) / number(value) - 1.0).abs() < 1e-12);
    }
    assert_eq!(keys(&plan["prediction_constants"])[1..], keys(&plan["prediction_sources"]));

    let case = |name: &str, key: &str| {
        number(&plan["layout"][format!("predicted_{name}")][0][key]) / number(&short[key])
    };
    assert!(case("poor_host", "tokens_per_second") < 0.8);
    assert!(case("poor_host", "first_token_seconds") > 1.5);
    assert!(case("peer_access", "tokens_per_second") > 1.1);
    assert!(case("low_acceptance", "drafted_tokens_per_second") < 0.9);
}

#[test]
fn each_card_is_planned_with_its_own_figures() {
    for (card, splits) in [("3090", 20), ("4090", 32), ("5090", 36), ("A100", 27), ("H100", 33)] {
        let (plan, _) = laguna_rt(&format!("{SMALL} --rig 1x{card} --emit plan")).unwrap();
        assert!(plan.contains(&format!("keys 0..8192, {splits} splits")), "{card}: {plan}");
    }
    let (text, _) = laguna_rt(&format!("{SMALL} --rig 2xH100 --tensor-parallel-size 2")).unwrap();
    for line in ["132 multiprocessors: the maker's figure", "3 us a launch: a guess", "poor host"] {
        assert!(text.contains(line), "{text}");
    }
}

#[test]
fn fast_paths_that_are_turned_off_leave_the_plan() {
    let launches = |plain: &str| {
        let mut plan = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
        plan.args(SMALL.split(' ')).args(["--rig", "1x3090", "--rows", "8", "--json"]);
        let output = plan.env("LAGUNA_CUDA_PLAIN", plain).output().unwrap();
        let report = serde_json::from_slice::<Value>(&output.stdout);
        report
            .map(|it| number(&it["launches"]))
            .map_err(|_| String::from_utf8(output.stderr).unwrap())
    };
    let [fast, some, none] =
        ["", "joins_router, joins_combine", "all"].map(|it| launches(it).unwrap());
    assert!(fast < some && some < none, "{fast} {some} {none}");
    assert!(launches("joins").unwrap_err().contains("joins_attention, joins_spans, joins_router"));
}

/// By its own name, a model would be planned with its drafter anyway.
fn config_folder(model: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), dimensions::config(model).unwrap().to_string())
        .unwrap();
    folder
}

#[test]
fn a_drafter_does_not_change_the_automatic_layout() {
    let mut sizes = Vec::new();
    for (model, rig) in [
        ("xs-2.1", "--rig 3x3090 --gpu-memory-utilization 0.2"),
        ("xs-2.1", "--rig 2xH100"),
        ("s-2.1", "--rig 4x3090 --max-model-len 4096"),
        ("xs-2.1", "--backend cpu --device-ids 0,0,0 --device-memory 4GiB"),
    ] {
        let folder = config_folder(model);
        let plan = format!("plan {} --weights w8a16 --layers 6 {rig}", folder.path().display());
        let [alone, drafting] = [plan.clone(), format!("{plan} --draft {model}-dflash")]
            .map(|plan| report(&plan)["layout"].take());
        for key in ["tensor", "pipeline", "stage_layers"] {
            assert_eq!(alone[key], drafting[key], "{model} {rig}");
        }
        assert!(drafting["fits"] == true && drafting["cards"] != alone["cards"]);
        sizes.push((number(&alone["tensor"]), number(&alone["pipeline"])));
    }
    assert!(sizes.iter().any(|size| size.0 > 1.0) && sizes.iter().any(|size| size.1 > 1.0));
}

#[test]
fn a_drafter_that_does_not_fit_the_automatic_layout_gets_advice() {
    let flags = "xs-2.1 --weights w8a16 --layers 2 --max-model-len 4096 --backend cpu \
                 --device-ids 0,0 --device-memory 1280MiB --host-memory 0";
    assert_eq!(report(&format!("plan {flags}"))["fits"], true);
    let flags = format!("{flags} --draft xs-2.1-dflash");
    let (_, log) = laguna_rt(&format!("plan {flags}")).unwrap();
    let refusal = laguna_rt(&format!("bench {flags} --load-format dummy --rows 1")).unwrap_err();
    for text in [log, refusal] {
        assert!(text.contains("does not fit") && text.contains("name a layout"), "{text}");
    }
}

/// So a named layout may deal its layers with the drafter in mind.
#[test]
fn among_cards_of_one_kind_the_stages_of_a_pipeline_change_no_bit() {
    let digests = |stages: usize| {
        let ids = vec!["0"; 2 * stages].join(",");
        laguna_rt(&format!(
            "digests golden:s-w8a16 --repeats 2 --prompt-tokens 80 --backend cpu --device-ids {ids} \
             --tensor-parallel-size 2 --pipeline-parallel-size {stages}"
        ))
        .unwrap()
        .0
    };
    let whole = digests(1);
    assert_eq!([digests(2), digests(3)], [&*whole; 2]);

    let whole: Value = whole.parse().unwrap();
    assert!(whole["rows"]["1"].is_string() && whole["tokens"].as_array().unwrap().len() == 16);
    assert_eq!([&whole["rows"]["8"], &whole["rows"]["16"]], [&whole["rows"]["1"]; 2]);
    assert_eq!([keys(&whole["step"]).len(), keys(&whole["prompt"]).len()], [1, 1]);
    assert_ne!(keys(&whole["step"]), keys(&whole["prompt"]));
}

fn measurements() -> Value {
    let sum = |rows: u32, seconds: f64| json!({ "rows": rows, "received_bytes": 21_504 * rows, "seconds": seconds });
    let transport = |phase: &str, chosen: bool, sums: Value| json!({ "name": "any", "phase": phase, "chosen": chosen, "error": null, "sums": sums });
    let time = |rows: f64| 20e-6 + rows * 33_792.0 / 5e9;
    json!({
        "gpu_check": 1, "is_real": true, "cards": 8, "card": "NVIDIA GeForce RTX 3090 (CUDA 13.0, sm_86)",
        "links": { "cards": 8, "tensor": 8, "transports": [
            transport("decode", false, json!([sum(1, 1.0), sum(8, 2.0)])),
            transport("decode", true, json!([sum(1, time(1.0)), sum(8, time(8.0))])),
            transport("prefill", true, json!([sum(1000, 21_504e3 / 3e9)])),
        ] },
        "decode": { "bytes": 936e6, "launches": 300, "seconds": 3e-3 },
        "flops_per_second": { "rounded_matmul": 35.5e12 },
    })
}

fn write_report(path: &Path, block: &Value) {
    fs::write(path, format!("# gpu-check\r\n\r\n```json\r\n{block}\r\n```\r\n")).unwrap();
}

#[test]
fn a_report_of_gpu_check_replaces_the_guesses_that_it_measured() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_report(file.path(), &measurements());
    let flags = format!("{SMALL} --tensor-parallel-size 8");
    let plan = report(&format!("{flags} --measured {}", file.path().display()));
    assert_eq!(plan["rig"], "8 x 3090");
    for (key, expected) in [
        ("exchange_seconds", 20e-6),
        ("link_bytes_per_second", 5e9),
        ("prefill_link_bytes_per_second", 3e9),
        ("bandwidth_share", 0.5),
        ("rounded_matmul_share", 0.5),
    ] {
        assert!(
            (number(&plan["prediction_constants"][key]) / expected - 1.0).abs() < 1e-9,
            "{key}"
        );
        assert!(
            plan["prediction_sources"][key].as_str().unwrap().starts_with("measured by gpu-check")
        );
    }
    assert_eq!(plan["prediction_sources"]["rounded_attention_share"], "a guess");
    let speed = |plan: &Value| number(&plan["layout"]["predicted"][0]["tokens_per_second"]);
    assert!(speed(&plan) < 0.8 * speed(&report(&format!("{flags} --rig 8x3090"))));
}

#[test]
fn a_report_that_cannot_be_used_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let refusal = |rig: &str| {
        laguna_rt(&format!("{SMALL} --rig {rig} --measured {}", file.path().display())).unwrap_err()
    };
    assert!(refusal("1x3090").contains("not a report of scripts/gpu-check"));
    for (key, value, rig, message) in [
        ("cards", json!(8), "1xH100", "measured on NVIDIA GeForce RTX 3090"),
        ("is_real", json!(false), "1x3090", "from an emulator"),
        ("gpu_check", json!(2), "1x3090", "another version"),
        ("decode", json!({ "launches": -1 }), "1x3090", "`launches` is not a number above 0"),
    ] {
        let mut block = measurements();
        block[key] = value;
        write_report(file.path(), &block);
        assert!(refusal(rig).contains(message), "{}", refusal(rig));
    }
}
