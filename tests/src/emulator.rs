//! Running tests and commands on the CUDA emulator.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// A command that runs `program` on the emulator.
pub fn emulated_command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/emulated-cuda"));
    command.arg(program);
    command
}

/// Runs the current test again, in a process of its own on the emulator, where it calls `test`.
///
/// The loader reads its search path only when a process starts, and a card that fails stays failed.
pub fn on_emulator(variables: &[(&str, &str)], test: impl FnOnce()) {
    let log = log_on_emulator(variables, test).unwrap_or_default();
    assert!(!log.contains("emulated CUDA: refused"), "the emulator refused a call");
}

/// Like [`on_emulator`], but refusals are allowed. The outer process gets the inner one's stderr,
/// and the inner one `None`.
pub fn log_on_emulator(variables: &[(&str, &str)], test: impl FnOnce()) -> Option<String> {
    const INNER: &str = "LAGUNA_INNER_TEST";
    if let Ok(wanted) = std::env::var(INNER) {
        // A test may call this several times, with different variables.
        if wanted == format!("{variables:?}") {
            test();
            println!("{INNER} has passed");
        }
        return None;
    }
    let name = std::thread::current().name().expect("the harness names its threads").to_owned();
    let program = std::env::current_exe().expect("the test has a path");
    let mut command = emulated_command(program);
    let report = tempfile::NamedTempFile::new().expect("a temporary file");
    let output = command
        .args([&name, "--exact", "--include-ignored", "--nocapture"])
        .env(INNER, format!("{variables:?}"))
        .env("LAGUNA_EMULATOR_REPORT", report.path())
        .envs(variables.iter().copied())
        .output()
        .expect("the script starts");
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    print!("{stdout}{stderr}");
    assert!(output.status.success() && stdout.contains(INNER), "failed with {variables:?}");
    Some(stderr.into_owned())
}

/// One of the emulator's counts, for each of its cards. Only within [`on_emulator`].
pub fn emulator_counts(name: &str) -> Vec<u64> {
    let path = std::env::var_os("LAGUNA_EMULATOR_REPORT").expect("the test is on the emulator");
    let report = std::fs::read(path).expect("the emulator has written its report");
    let cards: Vec<Value> = serde_json::from_slice(&report).expect("the report is JSON");
    cards.iter().map(|card| card[name].as_u64().expect("the report has the count")).collect()
}
