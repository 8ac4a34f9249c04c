//! `dump`, `plan` and `doctor`, and what every command says about a model that it cannot load.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use laguna_tests::{
    Tensors, best_adapter, config, copy_of, golden, max_difference, rewrite_tensors,
};
use serde_json::{Value, json};
use tempfile::TempDir;

fn laguna_rt(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
    command.arg(subcommand).env_remove("RUST_LOG");
    command
}

fn output(command: &mut Command) -> Output {
    command.output().expect("the binary starts")
}

fn stdout(command: &mut Command) -> String {
    let output = output(command);
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

/// Checks that the command fails with one message, which has each of `causes`.
fn assert_refused(command: &mut Command, causes: &[&str]) {
    let output = output(command);
    let log = String::from_utf8_lossy(&output.stderr);
    let errors: Vec<&str> = log.lines().filter(|line| line.starts_with("error: ")).collect();
    assert!(output.status.code() == Some(1) && errors.len() == 1, "{log}");
    assert!(causes.iter().all(|cause| errors[0].contains(cause)), "{causes:?} are not in: {log}");
}

/// `dump` of `tokens` on the CPU, into `out.safetensors` in `scratch`.
fn dump(model: &Path, tokens: &str, scratch: &TempDir) -> Command {
    let file = scratch.path().join("tokens.json");
    fs::write(&file, tokens).expect("room for the tokens");
    let mut command = laguna_rt("dump");
    command
        .arg(model)
        .arg("--tokens")
        .arg(file)
        .arg("--out")
        .arg(scratch.path().join("out.safetensors"));
    command.args(["--backend", "cpu", "--precision", "exact"]);
    command
}

fn scratch() -> TempDir {
    tempfile::tempdir().expect("a temporary folder")
}

fn assert_model_refused(model: &Path, causes: &[&str]) {
    assert_refused(&mut dump(model, "[2, 5]", &scratch()), causes);
}

/// A copy of a case, with the config's value at a JSON pointer replaced or added.
fn with_config(name: &str, pointer: &str, value: Value) -> TempDir {
    let copy = copy_of(name);
    let path = copy.path().join("config.json");
    let mut config: Value = fs::read_to_string(&path).expect("a config").parse().expect("JSON");
    let (parent, key) = pointer.rsplit_once('/').expect("a pointer");
    config.pointer_mut(parent).expect("the parent exists")[key] = value;
    fs::write(path, config.to_string()).expect("room for a config");
    copy
}

#[test]
fn dump_writes_the_tensors_of_the_golden_data() {
    let (target, drafter, scratch) = (golden("odd-shapes"), golden("odd-dflash"), scratch());
    let (expected, drafts) = (Tensors::expected(&target), Tensors::expected(&drafter));
    let tokens = format!("\u{feff}{:?}\r\n", expected.ids("input_ids"));
    let read = || Tensors::read(&scratch.path().join("out.safetensors"));

    stdout(dump(&target, &tokens, &scratch).arg("--no-fuse"));
    assert_eq!(read().0.keys().collect::<Vec<_>>(), ["experts", "logits"]);

    let lengths: Vec<String> = drafts.ids("context_lengths").iter().map(u32::to_string).collect();
    stdout(
        dump(&target, &tokens, &scratch)
            .args(["--hidden", "--draft-at", &lengths.join(","), "--draft"])
            .arg(&drafter),
    );
    let found = read();
    assert!(found.0["experts"] == expected.0["experts"]);
    for (name, golden, golden_name) in [
        ("logits", &expected, "logits"),
        ("hidden_states", &expected, "hidden_states"),
        ("draft_logits", &drafts, "logits"),
    ] {
        assert_eq!(found.0[name].1, golden.0[golden_name].1, "{name}");
        assert!(max_difference(&found.floats(name), &golden.floats(golden_name)) <= 1e-3, "{name}");
    }
}

#[test]
fn dump_refuses_bad_input() {
    let (model, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    for (tokens, cause) in [
        ("[2, 389]", "389 is out of range"),
        ("[]", "empty"),
        ("[2, -1]", "token ids"),
        ("2 5", "token ids"),
    ] {
        assert_refused(&mut dump(&model, tokens, &scratch()), &[cause]);
    }
    assert_refused(
        dump(&model, "[2, 5]", &scratch()).args(["--draft-at", "2", "--draft"]).arg(drafter),
        &["no anchor"],
    );
    assert_refused(
        dump(&model, "[2, 5, 6]", &scratch()).args(["--max-model-len", "2"]),
        &["3 positions"],
    );
}

#[test]
fn dump_replaces_only_a_dump_and_only_when_it_succeeds() {
    let (model, scratch) = (copy_of("f16-overflow"), scratch());
    let out = scratch.path().join("out.safetensors");
    let assert_kept = |path: &Path| {
        let before = fs::read(path).unwrap();
        assert_refused(&mut dump(model.path(), "[2]", &scratch), &["`dump` did not write it"]);
        assert!(fs::read(path).unwrap() == before && fs::read(&out).unwrap() == before);
        fs::remove_file(&out).unwrap();
    };
    for name in ["model.safetensors", "expected.safetensors", "config.json"] {
        let path = model.path().join(name);
        fs::hard_link(&path, &out).unwrap();
        assert_kept(&path);
        #[cfg(unix)]
        {
            std::os::unix::fs::symlink(&path, &out).unwrap();
            assert_kept(&path);
        }
    }

    let rows = || Tensors::read(&out).0["logits"].1[0];
    stdout(&mut dump(model.path(), "[2]", &scratch));
    assert_refused(&mut dump(model.path(), "[2, 5, 999]", &scratch), &["out of range"]);
    assert_eq!(rows(), 1);
    stdout(&mut dump(model.path(), "[2, 5]", &scratch));
    assert_eq!(rows(), 2);
}

#[test]
fn a_factor_alone_stretches_a_model_without_scaling_linearly() {
    let logits = |model: &Path, flags: &[&str]| {
        let scratch = scratch();
        stdout(dump(model, "[2, 5, 7, 9]", &scratch).args(flags));
        Tensors::read(&scratch.path().join("out.safetensors")).floats("logits")
    };
    let linear = json!({"rope_type": "linear", "factor": 4, "rope_theta": 100});
    let expected = logits(with_config("granite", "/rope_parameters", linear).path(), &[]);
    let flags = ["--hf-overrides", r#"{"rope_scaling": {"factor": 4}, "rope_theta": 100}"#];
    assert_eq!(logits(&golden("granite"), &flags), expected);
    assert_ne!(logits(&golden("granite"), &[]), expected);
}

#[test]
fn plan_needs_only_a_config() {
    let plan = |flags: &[&str]| stdout(laguna_rt("plan").arg(config("s-2.1-w8a16")).args(flags));
    let report: Value = plan(&["--json"]).parse().unwrap();
    assert_eq!(report["launches"], 340);
    assert_eq!(report["weight_bytes_read"].as_u64().unwrap() / 10_000_000, 1212);
    assert_eq!(report["kernels"].as_array().unwrap().len(), 340);

    // The target's head of 0.62 GB, and the drafter's 2.11 GB at 16 or at 8.5 bits a weight.
    let drafter = config("s-2.1-dflash");
    let verify = ["--json", "--rows", "8", "--draft", drafter.to_str().unwrap(), "--precision"];
    for (precision, tens_of_megabytes) in [("exact", 273.0), ("fast", 174.0)] {
        let report: Value = plan(&[&verify[..], &[precision]].concat()).parse().unwrap();
        assert_eq!((&report["rows"], &report["draft"]["rows"]), (&json!(8), &json!(8)));
        let bytes = report["draft"]["weight_bytes_read"].as_f64().unwrap();
        assert_eq!((bytes / 1e7).round(), tens_of_megabytes);
    }

    assert!(plan(&["--rows", "512", "--context", "262144"]).contains("target prefill, rows: 512"));
    assert!(plan(&["--emit", "graph"]).contains("= expert_linear("));
    assert!(plan(&["--emit", "plan"]).contains("norm expert_linear silu mul"));
    assert!(plan(&["--emit", "wgsl"]).contains("@compute"));
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn doctor_describes_the_adapter_and_runs_the_start_up_check() {
    let report = stdout(laguna_rt("doctor").arg("--quick"));
    assert!(
        report.contains(&best_adapter().name()) && report.contains("start-up check: ok"),
        "{report}"
    );
    assert!(!report.contains("launches agree"), "{report}");
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn doctor_checks_every_kernel_at_the_real_dimensions() {
    let adapter = best_adapter();
    let report = stdout(&mut laguna_rt("doctor"));
    println!("{report}");
    assert!(report.contains(&adapter.name()) && report.contains("start-up check: ok"), "{report}");
    assert!(
        report.contains("experts in the largest binding") && !report.contains("MISMATCH"),
        "{report}"
    );
}

#[test]
fn without_a_gpu_auto_says_that_it_takes_the_cpu_and_wgpu_says_what_to_install() {
    let plan = |backend| {
        let mut command = laguna_rt("plan");
        command
            .arg(golden("resaved"))
            .args(["--backend", backend])
            .env("WGPU_ADAPTER_NAME", "no such card");
        command.env("XDG_RUNTIME_DIR", std::env::temp_dir());
        command
    };
    let log = String::from_utf8(output(&mut plan("auto")).stderr).unwrap();
    assert!(log.contains("running on CPU") && log.contains("no GPU was found"), "{log}");
    assert_refused(&mut plan("wgpu"), &["no adapter", "Vulkan driver"]);
}

#[test]
fn missing_and_damaged_files_are_named() {
    let shard = "model-00002-of-00002.safetensors";
    let copy = copy_of("s-w8a16");
    let bytes = fs::read(copy.path().join(shard)).unwrap();
    for length in [bytes.len() - 1, 1000, 4, 0] {
        fs::write(copy.path().join(shard), &bytes[..length]).unwrap();
        assert_model_refused(copy.path(), &[shard, "truncated"]);
    }
    fs::remove_file(copy.path().join(shard)).unwrap();
    assert_model_refused(copy.path(), &[shard, "missing"]);
    fs::remove_file(copy.path().join("model.safetensors.index.json")).unwrap();
    assert_model_refused(copy.path(), &["no weights"]);
    fs::write(copy.path().join("config.json"), "{\"vocab_size\": ").unwrap();
    assert_model_refused(copy.path(), &["config.json", "not valid JSON"]);
    assert_model_refused(&copy.path().join("elsewhere"), &["elsewhere", "no such folder"]);
}

#[test]
fn wrong_tensors_are_named() {
    const EXPERT: &str = "model.layers.1.mlp.experts.3.up_proj";
    let refused = |change: &dyn Fn(&mut Tensors), causes: &[&str]| {
        assert_model_refused(rewrite_tensors(&golden("w4a16-asym"), change).path(), causes);
    };
    let transposed = |name: &str| {
        let name = name.to_owned();
        move |tensors: &mut Tensors| tensors.0.get_mut(&name).unwrap().1.reverse()
    };
    refused(&transposed("lm_head.weight"), &["lm_head.weight", "[64, 384]", "[384, 64]"]);
    for part in ["weight_packed", "weight_scale", "weight_zero_point"] {
        let name = format!("{EXPERT}.{part}");
        refused(&transposed(&name), &[&name, "shape"]);
        // Without its zero points, a matrix would pass for a symmetric one.
        refused(&|tensors| drop(tensors.0.remove(&name)), &[EXPERT, "missing"]);
    }
    let bias = "model.layers.1.mlp.experts.e_score_correction_bias";
    refused(&|tensors| drop(tensors.0.remove(bias)), &[bias, "missing"]);
    for extra in [
        "model.layers.0.self_attn.sink",
        &format!("{EXPERT}.weight_g_idx"),
        "model.layers.2.input_layernorm.weight",
    ] {
        refused(
            &|tensors| drop(tensors.0.insert(extra.into(), tensors.0["model.norm.weight"].clone())),
            &[extra],
        );
    }
    assert_model_refused(with_config("resaved", "/num_experts", json!(17)).path(), &["shape"]);
    assert_model_refused(with_config("resaved", "/num_experts", json!(15)).path(), &["shape"]);
}

#[test]
fn unsupported_and_impossible_options_are_refused_by_name() {
    let weights = "/quantization_config/config_groups/group_0/weights";
    for (pointer, value) in [
        ("/model_type", json!("qwen3")),
        ("/attention_bias", json!(true)),
        ("/moe_apply_router_weight_on_input", json!(true)),
        ("/hidden_act", json!("gelu")),
        ("/norm_topk_prob", json!(false)),
        ("/moe_router_score_func", json!("sqrtsoftplus")),
        ("/decoder_sparse_step", json!(2)),
        ("/swa_attention_sink_enabled", json!(true)),
        ("/tie_word_embeddings", json!(true)),
        ("/gating", json!("sometimes")),
        ("/layer_types", json!(["full_attention", "linear_attention"])),
        ("/rope_parameters/full_attention/mscale", json!(1.0)),
        ("/rope_parameters/full_attention/truncate", json!(false)),
        ("/rope_parameters/full_attention/rope_type", json!("longrope")),
        ("/quantization_config/quant_method", json!("awq")),
        ("/quantization_config/format", json!("marlin-24")),
        ("/quantization_config/sparsity_config", json!({ "format": "sparse-bitmask" })),
        (
            "/quantization_config/transform_config",
            json!({ "config_groups": { "R": { "apply": [{ "location": "input" }] } } }),
        ),
        (&format!("{weights}/num_bits"), json!(3)),
        (&format!("{weights}/actorder"), json!("group")),
        (&format!("{weights}/group_size"), json!(16)),
        ("/hidden_size", json!(0)),
        ("/hidden_size", json!("64")),
        ("/vocab_size", Value::Null),
        ("/num_hidden_layers", json!(4_000_000_000_u32)),
        ("/num_experts_per_tok", json!(17)),
        ("/num_attention_heads_per_layer", json!([4, 5])),
        ("/sliding_window", json!(0)),
    ] {
        let key = pointer.rsplit('/').next().unwrap();
        assert_model_refused(
            with_config("w4a16-asym", pointer, value).path(),
            &["config.json", key],
        );
    }
}

#[test]
fn an_unstated_gate_follows_its_tensor_and_a_stated_one_must_agree() {
    let gate = "model.layers.0.self_attn.g_proj.weight";
    let logits = |model: &Path| {
        let scratch = scratch();
        stdout(&mut dump(model, "[2, 5, 70, 9]", &scratch));
        Tensors::read(&scratch.path().join("out.safetensors")).floats("logits")
    };
    // The same gates, with each head's row repeated for its 32 channels.
    let per_element = |tensors: &mut Tensors| {
        let (_, shape, bytes) = tensors.0.get_mut(gate).unwrap();
        *bytes = bytes.chunks(2 * shape[1]).flat_map(|row| row.repeat(32)).collect();
        shape[0] *= 32;
    };
    assert_model_refused(rewrite_tensors(&golden("resaved"), per_element).path(), &[gate, "shape"]);
    let unstated = with_config("resaved", "/gating_types", json!([true, true]));
    assert_eq!(
        logits(rewrite_tensors(unstated.path(), per_element).path()),
        logits(&golden("resaved"))
    );
}

#[test]
fn a_drafter_must_fit_its_target() {
    let with_draft = |target: &str, drafter: &Path, flags: &[&str], causes: &[&str]| {
        assert_refused(
            dump(&golden(target), "[2, 5]", &scratch()).arg("--draft").arg(drafter).args(flags),
            causes,
        );
    };
    with_draft(
        "odd-shapes",
        &golden("s-dflash"),
        &[],
        &["does not fit", "hidden size of 64", "has 72"],
    );
    with_draft("resaved", &golden("s-dflash"), &[], &["does not fit", "layer count of 4", "has 2"]);
    with_draft("s-bf16", &golden("resaved"), &[], &["not a DFlash drafter"]);
    with_draft(
        "odd-shapes",
        &golden("odd-dflash"),
        &["--num-speculative-tokens", "12"],
        &["0 to 11"],
    );
    let bidirectional = with_config("odd-dflash", "/dflash_config/causal", json!(false));
    with_draft("odd-shapes", bidirectional.path(), &[], &["dflash_config.causal"]);
    assert_model_refused(&golden("s-dflash"), &["is a DFlash drafter", "--draft"]);
}

#[test]
fn a_model_too_big_for_the_device_is_refused_with_what_would_fit() {
    let run = |flags: &[&str]| {
        let mut command = laguna_rt("run");
        command
            .arg(golden("s-bf16"))
            .args(["--backend", "cpu", "--prompt", "hi", "--max-tokens", "2"])
            .args(flags);
        command
    };
    assert_refused(
        &mut run(&["--device-memory", "5MiB"]),
        &["does not fit", "even with 4.5 MiB of experts in host", "3.6 MiB of weights", "4.4 MiB"],
    );

    let too_long = ["--device-memory", "100MiB", "--max-model-len", "1000000"];
    assert_refused(&mut run(&too_long), &["does not fit", "would fit"]);
    let log = String::from_utf8(output(&mut run(&too_long)).stderr).unwrap();
    let advice = log.split("--max-model-len ").last().unwrap().split(' ').next().unwrap();
    stdout(&mut run(&["--device-memory", "100MiB", "--max-model-len", advice]));
    // With no length asked for, it finds one.
    stdout(&mut run(&["--device-memory", "100MiB"]));
}
