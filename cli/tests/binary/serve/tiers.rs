//! The cache's tiers as an operator meets them: restarts, crashes, bad disks, and what is reported.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use laguna_tests::golden;
use serde_json::{Value, json};

use super::cache::{cached, noise};
use super::{COMPLETIONS, ServerProcess, command};
use crate::server_process::under_ulimit;

/// Every row goes through the decode kernels, so what is cached changes no bit.
fn small(flags: &str) -> Command {
    let mut serve = command("serve", &golden("w4a16-asym"));
    let usual = "--num-speculative-tokens 0 --max-num-batched-tokens 16 --max-model-len 512 --max-num-seqs 2";
    serve.args(usual.split(' ').chain(flags.split_whitespace()));
    serve
}

fn on_disk(folder: &Path) -> Command {
    let mut serve = small("--cache-dir");
    serve.arg(folder);
    serve
}

fn request(seed: u64) -> Value {
    json!({"prompt": noise(seed, 300), "temperature": 0, "max_tokens": 3, "logprobs": 2, "ignore_eos": true})
}

/// The answer with its log-probabilities, and the cached tokens.
fn ask(server: &ServerProcess, seed: u64) -> (Value, usize) {
    let mut reply = server.ask(COMPLETIONS, &request(seed));
    (reply["choices"].take(), cached(&reply))
}

fn of_tier(server: &ServerProcess, name: &str, tier: &str) -> f64 {
    server.series(&format!("kv_cache_{name}"), &format!("tier=\"{tier}\""))[0]
}

#[test]
fn after_sigterm_every_finished_turn_is_cached_and_all_reports_name_the_disk() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = ServerProcess::start(small("--slot-save-path").arg(folder.path()));
    let answers = [0, 1, 2].map(|seed| ask(&server, seed).0);
    assert_eq!(server.terminate(), Some(0));

    let trace = folder.path().join("trace.jsonl");
    let mut server = ServerProcess::start(on_disk(folder.path()).arg("--trace-file").arg(&trace));
    assert!(of_tier(&server, "tier_bytes", "disk") > 0.0);
    assert_eq!([0, 1, 2].map(|seed| ask(&server, seed)), answers.map(|answer| (answer, 288)));
    let line = server.wait_for_log("the first 288 cached (288 from disk in ");
    let tokens = ["host", "disk"].map(|tier| of_tier(&server, "restored_tokens_total", tier));
    assert_eq!(tokens, [0.0, 3.0 * 288.0]);
    assert!(of_tier(&server, "restore_seconds_total", "disk") > 0.0);
    assert_eq!(server.terminate(), Some(0));

    let restored = r#""cached":288,"restored":{"host":0,"disk":288,"seconds":"#;
    assert_eq!(fs::read_to_string(&trace).unwrap().matches(restored).count(), 3);
    #[cfg(feature = "viewer")]
    {
        let mut view = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
        let summary = super::trace::view(view.arg("view").arg(&trace));
        let told = &line[line.find("the first").unwrap()..=line.find(" s)").unwrap() + 2];
        assert!(summary.contains(told) && summary.contains("to be copied back"), "{summary}");
    }
}

#[test]
fn after_sigkill_at_any_moment_a_turn_is_cached_or_computed_again_and_never_wrong() {
    const KILLS: u64 = 50;
    let plain = ServerProcess::start(&mut small("--no-enable-prefix-caching"));
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::new());
    let mut hits = Vec::new();
    for round in 0..=KILLS {
        let server = ServerProcess::start(&mut on_disk(folder.path()));
        for seed in (2 * round).saturating_sub(2)..2 * round {
            let (answer, cached) = ask(&server, seed);
            assert_eq!(answer, ask(&plain, seed).0, "round {round}");
            hits.push(cached);
        }
        // The first is being written, and the second computed or written.
        let started = std::time::Instant::now();
        ask(&server, 2 * round);
        let _connection = server.open(COMPLETIONS, &request(2 * round + 1));
        thread::sleep(
            started.elapsed().mul_f64(2.0 * random.f64().powi(4)).min(Duration::from_secs(1)),
        );
    }
    println!("{hits:?}");
    assert!(hits.contains(&288) && hits.contains(&0));
}

#[test]
fn a_disk_that_is_full_or_cannot_be_written_and_a_second_server_cost_only_the_hit() {
    let folder = tempfile::tempdir().unwrap();
    let first = ServerProcess::start(&mut on_disk(folder.path()));
    let expected = ask(&first, 0);
    let full = tempfile::tempdir().unwrap();
    for (mut serve, warning) in [
        (on_disk(folder.path()), "another process is using it"),
        (on_disk(Path::new("/proc/self")), "is not used for now"),
        // Each write stops after its first block.
        (under_ulimit("-f 1", &on_disk(full.path())), "could not be written"),
    ] {
        let mut server = ServerProcess::start(&mut serve);
        assert_eq!(
            [ask(&server, 0), ask(&server, 0)],
            [expected.clone(), (expected.0.clone(), 288)]
        );
        server.wait_for_log(warning);
        assert_eq!(server.terminate(), Some(0));
    }
    assert_eq!(ask(&ServerProcess::start(&mut on_disk(full.path())), 0), expected);
}

#[test]
fn without_a_folder_the_host_tier_is_on_and_nothing_reaches_the_disk() {
    let home = tempfile::tempdir().unwrap();
    let mut serve = small("--device-memory 1GiB --max-total-tokens 512");
    for name in ["HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"] {
        serve.env(name, home.path());
    }
    // With no room for any file's contents, a write anywhere would end it or be reported.
    let mut server = ServerProcess::start(under_ulimit("-f 0", &serve).current_dir(&home));
    let answers = [0, 1, 2].map(|seed| ask(&server, seed).0);
    assert_eq!([0, 1, 2].map(|seed| ask(&server, seed)), answers.map(|answer| (answer, 288)));
    server.wait_for_log("the first 288 cached (288 from host memory in ");
    assert_eq!(of_tier(&server, "restored_tokens_total", "host"), 3.0 * 288.0);
    assert_eq!(of_tier(&server, "tier_limit_bytes", "disk"), 0.0);

    let open = fs::read_dir(format!("/proc/{}/fd", server.child.id())).unwrap();
    let files =
        open.flatten().filter(|it| it.file_name().to_str().unwrap().parse::<u32>().unwrap() > 2);
    assert_eq!(
        Vec::from_iter(files.map(|it| it.path()).filter(|path| path.is_file())),
        Vec::<std::path::PathBuf>::new()
    );
    assert_eq!(server.terminate(), Some(0));
    assert!(fs::read_dir(&home).unwrap().next().is_none() && !server.log().contains("WARN"));
}

#[test]
fn flags_size_the_tiers_and_plan_shows_their_room() {
    let tiers = |flags: &str| {
        let mut plan = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
        plan.args("plan xs-2.1 --weights q4_k --layers 4 --json --host-memory 40GiB".split(' '));
        let output = plan.args(flags.split(' ')).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["cache_tiers"]["device"]["tokens"], report["kv_tokens"]);
        // One full-attention layer takes 4 KiB a token.
        ["host", "disk"].map(|tier| report["cache_tiers"][tier]["tokens"].as_u64().unwrap() >> 8)
    };
    for (flags, mebibytes) in [
        ("--rig 1x3090", [18 << 10, 0]),
        ("--rig 1x3090 --cache-ram -1 --cache-dir somewhere", [36 << 10, 64 << 10]),
        (
            "--rig 1x3090 --cache-ram 8192 --cache-dir somewhere --cache-dir-size 1GiB",
            [8 << 10, 1 << 10],
        ),
        ("--rig 1x3090 --cache-ram 100GiB", [36 << 10, 0]),
        ("--rig 2x3090 --tensor-parallel-size 2 --swap-space 4", [8 << 10, 0]),
        ("--rig 1x3090 --swap-space 0", [0, 0]),
        ("--rig M4Max:64GiB --cache-ram 8192", [0, 0]),
        ("--rig 1x3090 --no-enable-prefix-caching --cache-dir somewhere", [0, 0]),
    ] {
        assert_eq!(tiers(flags), mebibytes, "{flags}");
    }
    assert!(tiers("--rig 1x3090 --cpu-moe")[0] < 18 << 10);
}
