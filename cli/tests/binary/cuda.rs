//! The binary on the CUDA emulator.

use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use crate::server_process::ServerProcess;
use laguna_tests::{Tensors, emulated_command, golden, max_difference};
use serde_json::json;

fn command(subcommand: &str, case: &str) -> Command {
    let mut command = emulated_command(env!("CARGO_BIN_EXE_laguna-rt"));
    command.arg(subcommand).arg(golden(case)).args(["--backend", "cuda", "--precision", "exact"]);
    command.env_remove("RUST_LOG").env("NO_COLOR", "1");
    command
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_card_that_fails_mid_step_fails_the_requests_and_the_process() {
    for transport in ["mailbox", "nccl", "host"] {
        let mut serve = command("serve", "s-w8a16");
        let folder = tempfile::tempdir().unwrap();
        let trigger = folder.path().join("fail");
        serve.args(["--device-ids", "0,1", "--tensor-parallel-size", "2", "--max-num-seqs", "2"]);
        serve.args(["--max-model-len", "4096", "--max-num-batched-tokens", "32"]);
        serve.env("LAGUNA_CUDA_TRANSPORT", transport).env("LAGUNA_EMULATOR_FAIL", "1:7");
        let mut server = ServerProcess::start(serve.env("LAGUNA_EMULATOR_FAIL_TRIGGER", &trigger));

        let request = json!({ "prompt": [5, 6, 7], "max_tokens": 4000, "ignore_eos": true });
        thread::scope(|scope| {
            let ask = || server.post("/v1/completions", &request.to_string());
            let replies = [scope.spawn(ask), scope.spawn(ask)];
            server.wait_for_metric("num_requests_running", |running| running == 2.0);
            fs::write(&trigger, "").unwrap();
            for reply in replies {
                let (status, text) = reply.join().unwrap();
                assert!(status >= 500 && text.contains("CUDA card 1 failed"), "{status}: {text}");
            }
        });
        assert_eq!(server.child.wait().unwrap().code(), Some(1), "{transport}");
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_damaged_shared_or_unwritable_cache_does_no_harm() {
    let folder = tempfile::tempdir().unwrap();
    let (tokens, cache) = (folder.path().join("tokens.json"), folder.path().join("cache"));
    let expected = Tensors::expected(&golden("resaved"));
    fs::write(&tokens, json!([expected.ids("input_ids")[0]]).to_string()).unwrap();
    let check = |cache: &Path| {
        let out = tempfile::NamedTempFile::new().unwrap();
        let mut dump = command("dump", "resaved");
        // The check would compile every kernel into each of the caches.
        dump.args(["--skip-start-up-check", "--device-ids", "0", "--tokens"])
            .arg(&tokens)
            .arg("--out")
            .arg(out.path());
        assert!(dump.env("LAGUNA_CUDA_CACHE", cache).status().unwrap().success());
        let logits = Tensors::read(out.path()).floats("logits");
        assert!(max_difference(&logits, &expected.floats("logits")[..logits.len()]) <= 1e-3);
    };

    thread::scope(|scope| {
        scope.spawn(|| check(&cache));
        check(&cache);
    });
    let files: Vec<_> = fs::read_dir(&cache).unwrap().map(|file| file.unwrap().path()).collect();
    let [damaged, sound, ..] = &files[..] else { panic!("nothing was cached") };
    let written = || fs::metadata(sound).unwrap().modified().unwrap();
    let (before, bytes) = (written(), fs::read(damaged).unwrap().len());
    fs::write(damaged, vec![7; bytes]).unwrap();
    check(&cache);
    assert_ne!(fs::read(damaged).unwrap(), vec![7; bytes]);
    assert_eq!(written(), before, "a sound kernel was compiled again");
    // Permissions would not stop root, but a file in the folder's place does.
    check(&tokens.join("cache"));
}

/// The log of a short run across two cards, on which the kernels with `broken` in their source write
/// nothing; and the text, if it ran.
fn run_with_broken(broken: &str, backend: &str) -> (String, Option<Vec<u8>>) {
    let mut run = emulated_command(env!("CARGO_BIN_EXE_laguna-rt"));
    run.arg("run").arg(golden("resaved")).args(["--backend", backend, "--precision", "exact"]);
    run.args(["--prompt", "hi", "--max-tokens", "4", "--temperature", "0", "--max-num-seqs", "1"]);
    run.args(["--tensor-parallel-size", "2", "--max-model-len", "64"]);
    run.env_remove("RUST_LOG")
        .env("WGPU_ADAPTER_NAME", "none")
        .env("LAGUNA_EMULATOR_BREAK", broken);
    let output = run.output().unwrap();
    (String::from_utf8(output.stderr).unwrap(), output.status.success().then_some(output.stdout))
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_broken_kernel_is_found_before_the_model_runs() {
    let (log, text) = run_with_broken(" embed(", "cuda");
    assert!(text.is_none() && log.contains("failed the start-up check: on card 0, embed"), "{log}");
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn auto_takes_cuda_if_it_passes_its_check_and_says_why_if_not() {
    let log = |variables: &[(&str, &str)]| {
        let mut run = emulated_command(env!("CARGO_BIN_EXE_laguna-rt"));
        run.arg("run").arg(golden("resaved")).args(["--prompt", "hi", "--max-tokens", "2"]);
        run.args(["--device-ids", "0,1", "--max-model-len", "64", "--max-num-seqs", "1"]);
        run.env_remove("RUST_LOG").env("WGPU_ADAPTER_NAME", "none").envs(variables.iter().copied());
        let output = run.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        log
    };
    let sound = log(&[]);
    assert!(sound.contains("CUDA passed its start-up check"), "{sound}");
    let faulty = log(&[("LAGUNA_EMULATOR_FAIL", "1:3")]);
    assert!(faulty.contains("not using CUDA") && faulty.contains("running on 2 x CPU"), "{faulty}");
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_sound_card_keeps_fast_prefill_for_weights_in_bf16() {
    let mut run = emulated_command(env!("CARGO_BIN_EXE_laguna-rt"));
    run.arg("run").arg(golden("f16-overflow")).args(["--backend", "cuda", "--device-ids", "0"]);
    run.args(["--max-model-len", "256", "--prompt", "hi", "--max-tokens", "1"]);
    let log = String::from_utf8(run.env_remove("RUST_LOG").output().unwrap().stderr).unwrap();
    assert!(log.contains("rounds_prefill") && !log.contains("turned off"), "{log}");
}
