//! What may befall a server while it starts on a GPU.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use laguna_tests::{copy_of, exhaustive, golden};

use crate::server_process::{exit_code, signal};

/// A server with empty caches, once its log has had a line with `text`; and the rest of that log.
fn start_until(
    text: &str,
    model: &Path,
    caches: &Path,
    tunes: bool,
) -> (Child, BufReader<ChildStderr>) {
    let mut serve = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
    serve.arg("serve").arg(model).args(["--backend", "wgpu", "--port", "0"]);
    serve.env("LAGUNA_WGPU_CACHE", caches).env("MESA_SHADER_CACHE_DISABLE", "true");
    serve.env("LAGUNA_WGPU_TUNE", u8::from(tunes).to_string()).env_remove("RUST_LOG");
    let mut child = serve.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap());
    assert!(log.by_ref().lines().any(|line| line.unwrap().contains(text)), "no {text}");
    (child, log)
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_signal_at_any_moment_ends_it_cleanly() {
    let mut rng = fastrand::Rng::with_seed(0);
    for round in 0..if exhaustive() { 200 } else { 10 } {
        let caches = tempfile::tempdir().unwrap();
        let (mut child, _log) =
            start_until("listening on", &golden("w4a16-asym"), caches.path(), true);
        // In its first second, it loads the driver and has it compile candidates.
        sleep(Duration::from_secs_f64(rng.f64()));
        signal(&child, ["TERM", "INT"][round % 2]);
        assert_eq!(exit_code(&mut child), Some(0), "round {round}");
    }
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_checkpoint_that_is_cut_short_while_it_loads_is_explained() {
    let (model, caches) = (copy_of("w4a16-asym"), tempfile::tempdir().unwrap());
    let (mut child, mut log) = start_until("running on", model.path(), caches.path(), false);
    // The file is mapped by now, and its weights are read only after the kernels have been checked.
    fs::write(model.path().join("model.safetensors"), "").unwrap();
    let mut rest = String::new();
    log.read_to_string(&mut rest).unwrap();
    assert_eq!(exit_code(&mut child), Some(1), "{rest}");
    assert!(rest.contains("cut short or became unreadable"), "{rest}");
}
