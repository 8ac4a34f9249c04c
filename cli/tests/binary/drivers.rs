//! What the binary does when a Vulkan driver fails, through `tests/vulkan-stand-in.cpp`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use laguna_tests::{Tensors, golden};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server_process::{ServerProcess, exit_code};

const CASE: &str = "w4a16-asym";

/// A folder with the stand-in, the files that turn its faults on, and a cache of tuned tiles.
struct StandIn(TempDir);

impl StandIn {
    fn with(faults: &[&str]) -> Self {
        let driver = Self(tempfile::tempdir().unwrap());
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/vulkan-stand-in.cpp");
        let build = r#"g++ -std=c++20 -Wall -Werror -shared -fPIC -Wl,-z,nodelete "$1" -o libvulkan.so.1 \
            -DLOADER="\"$(g++ -print-file-name=libvulkan.so.1)\"" -ldl"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", build, "sh"]).arg(source).current_dir(&driver.0);
        assert!(shell.status().unwrap().success());
        faults.iter().for_each(|fault| driver.turn_on(fault));
        driver
    }

    fn turn_on(&self, fault: &str) {
        fs::write(self.0.path().join(fault), "").unwrap();
    }

    fn command(&self, subcommand: &str, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
        command.arg(subcommand).arg(golden(CASE)).args(flags.split_whitespace());
        command.args(["--precision", "exact", "--max-model-len", "128", "--max-num-seqs", "1"]);
        for name in ["LD_LIBRARY_PATH", "STAND_IN_FAULTS", "LAGUNA_WGPU_CACHE"] {
            command.env(name, self.0.path());
        }
        command.env_remove("RUST_LOG").env_remove("LAGUNA_API_KEY").env("NO_COLOR", "1");
        // On a machine with NVIDIA cards, `auto` would take those.
        command.env("CUDA_VISIBLE_DEVICES", "").env_remove("LAGUNA_WGPU_TUNE");
        command
    }
}

fn request() -> Value {
    let prompt = Tensors::expected(&golden(CASE)).ids("prompt_ids");
    json!({ "prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": true })
}

fn assert_golden_tokens(server: &ServerProcess) {
    let expected = Tensors::expected(&golden(CASE)).ids("greedy_ids");
    let reply = server.ask("/v1/completions", &request());
    assert_eq!(reply["choices"][0]["token_ids"], json!(expected[..4]), "{reply}");
}

#[test]
#[ignore = "needs the Vulkan stand-in"]
fn auto_takes_the_cpu_when_a_gpu_is_lost_at_start_up() {
    for fault in ["lose", "lose-in-wait"] {
        let driver = StandIn::with(&["discrete", fault]);
        let server = ServerProcess::start(driver.command("serve", "").env("LAGUNA_WGPU_TUNE", "0"));
        assert!(server.wait_for_log("not using llvmpipe").contains("lost"), "{fault}");
        assert!(server.wait_for_log("running on").contains("no GPU passed"), "{fault}");
        assert!(!server.log().contains("panicked"), "{fault}");
        assert_golden_tokens(&server);
    }
}

#[test]
#[ignore = "needs the Vulkan stand-in"]
fn a_lost_device_or_dropped_work_fails_the_request_and_the_process() {
    for (fault, cause) in [
        ("lose", "lost"),
        ("lose-in-wait", "lost"),
        ("drop-pass", "dropped some of its work"),
        ("drop-copies", "dropped some of its work"),
    ] {
        let driver = StandIn::with(&[]);
        let mut serve = driver.command("serve", "--backend wgpu --skip-start-up-check");
        let mut server = ServerProcess::start(serve.env("LAGUNA_WGPU_TUNE", "0"));
        assert_golden_tokens(&server);
        driver.turn_on(fault);
        let (status, text) = server.post("/v1/completions", &request().to_string());
        assert!(status == 500 && text.contains(cause), "{fault}: {status} {text}");
        assert_eq!(exit_code(&mut server.child), Some(1), "{fault}");
        assert!(!server.log().contains("panicked"), "{fault}");
    }
}

#[test]
#[ignore = "needs the Vulkan stand-in"]
fn weights_that_the_driver_dropped_are_never_served() {
    let driver = StandIn::with(&["drop-copies"]);
    let mut run = driver.command("run", "--backend wgpu --skip-start-up-check --prompt hi");
    let output = run.env("LAGUNA_WGPU_TUNE", "0").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && log.contains("dropped some of its work"), "{log}");
}

#[test]
#[ignore = "needs the Vulkan stand-in"]
fn a_discrete_gpu_is_chosen_and_tuned_without_the_knob_that_killed_the_last_start() {
    let driver = StandIn::with(&["discrete", "kill"]);
    let killed = driver.command("serve", "--port 0").stderr(Stdio::null()).status().unwrap();
    assert_eq!(killed.signal(), Some(libc::SIGKILL));

    fs::remove_file(driver.0.path().join("kill")).unwrap();
    let mut serve = driver.command("serve", "");
    let server = ServerProcess::start(serve.env("RUST_LOG", "info,laguna_device=debug"));
    let warning = server.wait_for_log(" is not tuned, since a start ended");
    let knob = warning.split(" is not tuned").next().unwrap().rsplit(' ').next().unwrap();
    let log = server.log();
    let timed: Vec<_> =
        log.lines().filter(|line| line.contains(" at ") && line.contains(" and [")).collect();
    assert!(!timed.is_empty() && timed.iter().all(|line| !line.contains(knob)), "{log}");
    assert!(server.wait_for_log("running on llvmpipe").contains("the best hardware GPU"));
    assert!(!log.contains("rounds steps of"), "{log}");
    assert_golden_tokens(&server);
}

#[test]
#[ignore = "needs the Vulkan stand-in"]
fn an_id_that_names_no_gpu_is_refused() {
    for (faults, flags, cause) in [
        (&[][..], "--device-ids 7", "no GPU 7"),
        (&["discrete"], "--device-ids 0,7", "no GPU 7"),
        (&["discrete"], "--tensor-parallel-size 8", "no GPU"),
    ] {
        let driver = StandIn::with(faults);
        let output = driver.command("run", flags).args(["--prompt", "hi"]).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && log.contains(cause), "{flags}: {log}");
    }
}
