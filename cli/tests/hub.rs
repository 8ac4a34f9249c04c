//! Models named by id, downloaded from a stand-in hub.
#![cfg(test)]
#![cfg(feature = "hub")]

#[path = "hub/stand_in.rs"]
mod stand_in;

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use laguna_tests::{Gguf, golden};
use serde_json::Value;
use stand_in::{Hub, TOKEN};
use tempfile::{TempDir, tempdir};

const RUN: &str =
    "run --backend cpu --max-model-len 256 --prompt Hi --max-tokens 8 --temperature 0";
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

fn files_in(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let files = folder.read_dir().unwrap().map(Result::unwrap);
    files
        .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
        .collect()
}

fn safetensors_hub() -> Hub {
    Hub::start(files_in(&golden("s-w8a16")))
}

/// Has a model in three parts in a folder, a drafter that does not fit it, and one that we refuse.
fn gguf_hub() -> Hub {
    let (mut gguf, folder) = (Gguf::convert(&golden("f16-overflow")), tempdir().unwrap());
    gguf.write_split(folder.path(), "m-BF16", 3);
    let parts =
        files_in(folder.path()).into_iter().map(|(name, bytes)| (format!("BF16/{name}"), bytes));
    let whole = ("m-Q4_K_M.gguf".into(), gguf.to_bytes());
    let drafter = Gguf::convert(&golden("odd-dflash")).to_bytes();
    gguf.tensors.get_mut("output.weight").unwrap().0 = 34;
    let others = [("m-TQ1_0.gguf".into(), gguf.to_bytes()), ("m-DFlash-BF16.gguf".into(), drafter)];
    Hub::start(parts.chain([whole]).chain(others))
}

/// A URL on this machine where nothing listens.
fn dead_hub() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

/// Someone with an empty cache.
struct User(TempDir);

impl User {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    /// What the command prints, or its log if it fails.
    fn run(&self, words: &str, hub: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
        for name in
            ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"]
        {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", hub).env("HF_HOME", self.0.path()).env("NO_PROXY", "127.0.0.1");
        let output =
            command.args(words.split(' ')).envs(variables.iter().copied()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    fn snapshot(&self, hub: &Hub) -> PathBuf {
        self.0.path().join("hub/models--org--open/snapshots").join(hub.state().commit())
    }
}

#[test]
fn a_downloaded_model_also_runs_without_the_hub() {
    let (hub, user, run) = (safetensors_hub(), User::new(), format!("{RUN} org/open"));
    let answer = user.run(&run, &hub.url, &[]).unwrap();

    let mut files: Vec<_> =
        files_in(&user.snapshot(&hub)).into_iter().map(|(name, _)| name).collect();
    files.sort();
    let needed = [
        "config.json",
        "generation_config.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ];
    assert_eq!(files, needed);
    assert_eq!(user.run(&run, &dead_hub(), &[]).unwrap(), answer);
    assert_eq!(user.run(&run, &hub.url, &[OFFLINE]).unwrap(), answer);

    fs::remove_file(user.snapshot(&hub).join(needed[3])).unwrap();
    let error = user.run(&run, &hub.url, &[OFFLINE]).unwrap_err();
    assert!(error.contains(needed[3]) && error.contains("HF_HUB_OFFLINE is set"), "{error}");
}

#[test]
fn a_model_that_cannot_be_had_is_explained() {
    let (hub, user) = (safetensors_hub(), User::new());
    for (id, hub, offline, cause) in [
        ("org/absent", &hub.url, "0", "the hub has no such model"),
        ("org/gated", &hub.url, "0", "set HF_TOKEN"),
        ("org/open", &hub.url, "1", "not in the cache, and HF_HUB_OFFLINE is set"),
        ("org/open", &dead_hub(), "0", "cannot reach the hub"),
    ] {
        let error =
            user.run(&format!("{RUN} {id}"), hub, &[("HF_HUB_OFFLINE", offline)]).unwrap_err();
        assert!(error.contains(id) && error.contains(cause), "{error}");
    }
    user.run(&format!("{RUN} org/gated"), &hub.url, &[("HF_TOKEN", TOKEN)]).unwrap();
}

#[test]
fn a_tag_picks_a_gguf_with_all_its_parts() {
    let (hub, user) = (gguf_hub(), User::new());
    let run = |name: &str, variables| user.run(&format!("{RUN} {name}"), &hub.url, variables);
    let answer = run("org/open:bf16", &[]).unwrap();
    let (first, whole) = (user.snapshot(&hub), "m-Q4_K_M.gguf");
    assert!(files_in(&first.join("BF16")).len() == 3 && !first.join(whole).exists());

    // After another upload, what is unchanged is not fetched again, and both work offline.
    hub.state().commit += 1;
    assert_eq!(run("org/open", &[]).unwrap(), answer);
    assert!(user.snapshot(&hub).join(whole).exists());
    assert_eq!(run("org/open:BF16", &[OFFLINE]).unwrap(), answer);
    hub.state().sent = 0;
    assert_eq!(run("org/open:BF16", &[]).unwrap(), answer);
    assert_eq!(hub.state().sent, 0);

    let error = run("org/open:Q8_0", &[]).unwrap_err();
    assert!(error.contains("no GGUF for `Q8_0`") && error.contains(whole), "{error}");
    let error = run("org/open --draft org/open:BF16", &[]).unwrap_err();
    assert!(error.contains("m-DFlash-BF16.gguf: the drafter does not fit"), "{error}");
}

#[test]
fn nothing_large_is_fetched_for_a_model_that_cannot_be_used_or_stored() {
    let (hub, user) = (gguf_hub(), User::new());
    let error = user.run(&format!("{RUN} org/open:TQ1_0"), &hub.url, &[]).unwrap_err();
    assert!(error.contains("has type TQ1_0"), "{error}");
    assert!(hub.state().sent <= 64 << 10);

    hub.state().claimed_size = Some(1 << 55);
    hub.state().sent = 0;
    let error = user.run(&format!("{RUN} org/open:Q4_K_M"), &hub.url, &[]).unwrap_err();
    assert!(error.contains("needs 33554432.00 GiB more") && error.contains("HF_HOME"), "{error}");
    assert_eq!(hub.state().sent, 0);
}

#[test]
fn a_broken_download_goes_on_from_where_it_stopped() {
    const BREAK: usize = 300_000;
    for ignores_ranges in [false, true] {
        let (hub, user, run) = (gguf_hub(), User::new(), format!("{RUN} org/open:Q4_K_M"));
        hub.state().ignores_ranges = ignores_ranges;
        hub.state().breaks_at = Some(BREAK);
        let error = user.run(&run, &hub.url, &[]).unwrap_err();
        assert!(error.contains("the same command goes on from here"), "{error}");

        hub.state().breaks_at = None;
        hub.state().sent = 0;
        user.run(&run, &hub.url, &[]).unwrap();
        let file = fs::read(user.snapshot(&hub).join("m-Q4_K_M.gguf")).unwrap();
        assert!(file == hub.state().files["m-Q4_K_M.gguf"]);
        // The header is read first, and one byte shows whether ranges work.
        assert!(ignores_ranges || hub.state().sent == (64 << 10) + 1 + file.len() - BREAK);
    }
}

#[test]
fn plan_and_inspect_read_only_configs_and_headers() {
    for (hub, id, local) in [
        (safetensors_hub(), "org/open", "s-w8a16"),
        (gguf_hub(), "org/open:Q4_K_M", "f16-overflow"),
    ] {
        let (user, local) = (User::new(), golden(local));
        for (command, key) in [("plan --backend cpu", "launches"), ("inspect", "parameters")] {
            hub.state().sent = 0;
            let report = |model: &str| {
                let report = user.run(&format!("{command} --json {model}"), &hub.url, &[]).unwrap();
                report.parse::<Value>().unwrap()[key].as_u64().unwrap()
            };
            assert_eq!(report(id), report(local.to_str().unwrap()), "{command} {id}");
            let state = hub.state();
            let smallest = state
                .files
                .iter()
                .filter(|(name, _)| name.contains("Q4") || name.contains("2.safe"));
            assert!(
                state.sent < smallest.map(|(_, bytes)| bytes.len()).min().unwrap() / 3,
                "{}",
                state.sent
            );
        }
    }
}
