//! `plan --rig`, `bench`, and the flags that spread a model over cards.

use std::process::Command;

use laguna_tests::golden;
use serde_json::{Value, json};

/// Standard output, and the log.
pub(crate) fn laguna_rt(arguments: &str) -> Result<(String, String), String> {
    let case = |word: &str| {
        word.strip_prefix("golden:")
            .map(golden)
            .map_or(word.into(), |folder| folder.into_os_string())
    };
    let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
    let output = command
        .args(arguments.split(' ').map(case))
        .env_remove("RUST_LOG")
        .output()
        .expect("the binary starts");
    let [stdout, log] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok((stdout, log)) } else { Err(log) }
}

pub(crate) fn report(arguments: &str) -> Value {
    laguna_rt(&format!("{arguments} --json"))
        .expect("the command succeeds")
        .0
        .parse()
        .expect("JSON")
}

#[test]
fn s_in_w8a16_fits_eight_3090s_with_room_for_three_long_requests() {
    let plan = report(
        "plan s-2.1 --weights w8a16 --rig 8x3090 --max-model-len 262144 --gpu-memory-utilization 0.9",
    );
    assert!(plan["fits"] == true && plan["layout"]["tensor"] == 8);
    let tokens = plan["kv_tokens"].as_f64().unwrap();
    assert!(tokens >= 3.18 * 262_144.0, "{tokens}");

    // All of it adds up: 128.7 GB of weights, a drafter of 1.2 GB, and 48 KiB for each token.
    let cards = plan["layout"]["cards"].as_array().unwrap();
    let sum = |key: &str| cards.iter().map(|card| card[key].as_f64().unwrap()).sum::<f64>();
    assert!(cards.len() == 8 && (129.9e9..131.5e9).contains(&sum("weight_bytes")));
    let used = sum("weight_bytes")
        + sum("sliding_cache_bytes")
        + sum("kept_window_bytes")
        + sum("workspace_bytes")
        + tokens * 49_152.0;
    assert!(used <= 8.0 * (0.9 * 24.0 - 0.5) * f64::from(1 << 30));

    let predicted = |tensor: u64, key: &str| {
        let layouts = plan["layouts"].as_array().unwrap().iter();
        let mut layouts =
            layouts.filter(|layout| layout["tensor"] == tensor && layout["pipeline"] == 8 / tensor);
        layouts.next().unwrap()["predicted"][1][key].as_f64().unwrap()
    };
    assert!(predicted(8, "tokens_per_second") > predicted(1, "tokens_per_second"));
    assert!(predicted(8, "first_token_seconds") > predicted(1, "first_token_seconds"));
}

#[test]
fn plan_counts_the_bytes_of_any_weight_format_and_of_an_int8_cache() {
    let plan = |flags: &str| {
        report(&format!("plan xs-2.1 --layers 4 --rig 1x3090 --max-model-len 4096 {flags}"))
    };
    let card = |plan: &Value, key: &str| plan["layout"]["cards"][0][key].as_f64().unwrap();
    let (bf16, small) = (plan("--weights bf16"), plan("--weights Q4_K --kv-cache-dtype fp8_e4m3"));
    let expert_weights = f64::from(3 * 256 * 3 * 512) * 2048.0;
    let saved = card(&bf16, "weight_bytes") - card(&small, "weight_bytes");
    assert_eq!(saved, expert_weights * (2.0 - 144.0 / 256.0));
    let ratio = card(&small, "sliding_cache_bytes") / card(&bf16, "sliding_cache_bytes");
    assert!((ratio - 132.0 / 256.0).abs() < 1e-3, "{ratio}");

    let (_, log) = laguna_rt("plan xs-2.1 --layers 1 --rig 1x3090 --kv-cache-dtype fp8").unwrap();
    assert!(log.contains("fp8 is taken as int8"), "{log}");
    let refusal = laguna_rt("plan xs-2.1 --kv-cache-dtype int3").unwrap_err();
    assert!(refusal.contains("the types are auto, f16, f32 and int8"), "{refusal}");
}

#[test]
fn plan_says_what_does_not_fit_and_deals_layers_to_any_number_of_cards() {
    assert_eq!(report("plan s-2.1 --rig 2x3090 --host-memory 64GiB")["fits"], false);
    let plan = report("plan xs-2.1 --weights w8a16 --rig 3x4090 --pipeline-parallel-size 3");
    let stages: Vec<u64> = serde_json::from_value(plan["layout"]["stage_layers"].clone()).unwrap();
    assert!(
        plan["fits"] == true
            && stages.iter().sum::<u64>() == 40
            && stages.iter().all(|layers| (11..=16).contains(layers)),
        "{stages:?}"
    );
    assert!(
        laguna_rt("plan xs-2.1 --rig 1xH200").unwrap().0.contains("Predictions, not measurements")
    );
    assert!(laguna_rt("plan s-2.1 --rig 8x1080").unwrap_err().contains("3090, 4090"));
}

#[test]
fn a_layout_that_is_predicted_much_slower_gets_a_warning() {
    let log = |flag| {
        laguna_rt(&format!("plan s-2.1 --weights w8a16 --layers 8 --rig 8x3090 {flag}")).unwrap().1
    };
    let warning = log("--pipeline-parallel-size 8");
    let turn = "4096 new tokens after 100000 cached ones, with a reply of 512";
    assert!(warning.contains(&format!("{turn}, the layout 1x8 is predicted to take")), "{warning}");
    assert!(!log("--tensor-parallel-size 8").contains("predicted"));
}

#[test]
fn the_layout_flags_change_no_greedy_text() {
    let run = |flags: &str| {
        laguna_rt(&format!(
            "run golden:resaved --backend cpu --precision exact --prompt hi --temperature 0 --max-tokens 20 {flags}"
        ))
    };
    let (sharded, log) =
        run("--tensor-parallel-size 2 --pipeline-parallel-size 2 --device-ids 0,0,0,0").unwrap();
    assert!(log.contains("layout: 2 tensor x 2 pipeline"), "{log}");
    assert_eq!(sharded, run("--device-ids 0").unwrap().0);
    assert!(run("--tensor-parallel-size 4").unwrap_err().contains("possible layouts"));
    assert!(run("--tensor-parallel-size 2 --device-ids 0").unwrap_err().contains("may repeat"));
}

#[test]
fn bench_says_when_drafting_pays() {
    let bench = "bench golden:odd-shapes --draft golden:odd-dflash --backend cpu --rows 1 --contexts 64 --prefill-tokens 0";
    let drafting = &report(bench)["drafting"];
    let widths = drafting["widths"].as_array().unwrap();
    assert_eq!(
        widths.iter().map(|row| row["width"].clone()).collect::<Value>(),
        (1..=11).collect::<Value>()
    );
    for row in widths {
        let [drafter, verify, length] =
            ["drafter_milliseconds", "verify_milliseconds", "break_even_acceptance_length"]
                .map(|key| row[key].as_f64().unwrap());
        let plain = drafting["plain_milliseconds"].as_f64().unwrap();
        assert!(drafter > 0.0 && (length * plain / (drafter + verify) - 1.0).abs() < 1e-9, "{row}");
    }
    assert!(
        laguna_rt(bench).unwrap().0.contains("drafts  drafter ms   verify ms  acceptance length")
    );
}

#[test]
fn bench_times_steps_and_kernels_on_dummy_weights() {
    let bench = "bench golden:s-w8a16 --backend cpu --load-format dummy --layers 2 --rows 1,24 --contexts 64,600 --prefill-tokens 40 --prefill-context 48";
    let found = report(bench);
    let steps = found["steps"].as_array().unwrap();
    let shapes: Vec<Value> =
        steps.iter().map(|step| json!([step["rows"], step["context"]])).collect();
    assert_eq!(shapes, [json!([1, 64]), json!([24, 64]), json!([1, 600])]);
    let kernels = steps[0]["kernels"].as_array().unwrap();
    assert_eq!(
        kernels.iter().map(|kernel| kernel["launches"].as_u64().unwrap()).sum::<u64>(),
        1 + 7 + 8 + 4
    );
    assert!(steps[2]["bytes"].as_u64() > steps[0]["bytes"].as_u64());
    let rates = [
        &found["copy_gb_per_second"],
        &found["prefill"]["tokens_per_second"],
        &steps[1]["bandwidth_share"],
        &found["prefill_step"]["tflops_per_second"],
    ];
    assert!(rates.iter().all(|rate| rate.as_f64() > Some(0.0)), "{found}");

    assert!(found["drafting"].is_null() && found["prefill_step"]["rows"] == 48);

    assert!(laguna_rt("bench xs-2.1 --backend cpu").unwrap_err().contains("--load-format dummy"));
    assert!(
        laguna_rt("bench golden:resaved --backend cpu --layers 1")
            .unwrap_err()
            .contains("--load-format dummy")
    );
}

#[test]
fn dummy_weights_give_finite_logits_and_use_many_experts() {
    let folder = tempfile::tempdir().unwrap();
    let (tokens, out) = (folder.path().join("tokens.json"), folder.path().join("out"));
    std::fs::write(&tokens, format!("{:?}", (0..40).collect::<Vec<_>>())).unwrap();
    laguna_rt(&format!(
        "dump golden:s-w8a16 --backend cpu --load-format dummy --tokens {} --out {}",
        tokens.display(),
        out.display()
    ))
    .unwrap();
    let found = laguna_tests::Tensors::read(&out);
    let largest = found.floats("logits").into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap();
    assert!((1.0..20.0).contains(&largest), "{largest}");
    assert_eq!(
        found.ids("experts").into_iter().collect::<std::collections::HashSet<_>>().len(),
        16
    );
}
