//! Which files are fetched, and when none are.

use std::fs;

use laguna_tests::golden;
use serde_json::Value;

use super::user::{OFFLINE, User, files_in};
use super::{PULL, RUN, SHARDS, dead_hub, gguf_hub, safetensors_hub};

#[test]
fn a_downloaded_model_also_runs_without_the_hub() {
    let (hub, user, run) = (safetensors_hub(), User::new(), format!("{RUN} org/open"));
    let answer = user.run(&run, &hub.url, &[]).unwrap();

    let files: Vec<_> = files_in(&user.snapshot(&hub)).into_keys().collect();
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
fn a_tag_picks_a_gguf_with_all_its_parts() {
    let (hub, user) = (gguf_hub(), User::new());
    let run = |name: &str, variables| user.run(&format!("{RUN} {name}"), &hub.url, variables);
    let answer = run("org/open:bf16", &[]).unwrap();
    let (first, whole) = (user.snapshot(&hub), "m-Q4_K_M.gguf");
    assert!(files_in(&first.join("BF16")).len() == 3 && !first.join(whole).exists());

    // After another upload, what is unchanged is not fetched again, and both work offline.
    hub.upload([]);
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
            let (files, state) = (hub.files(), hub.state());
            let smallest =
                files.iter().filter(|(name, _)| name.contains("Q4") || name.contains("2.safe"));
            assert!(
                state.sent < smallest.map(|(_, bytes)| bytes.len()).min().unwrap() / 3,
                "{}",
                state.sent
            );
        }
    }
}

#[test]
fn pull_prints_where_a_model_and_its_drafter_are() {
    let (hub, user, odd_name) = (gguf_hub(), User::new(), "m #2-Q5_0.gguf");
    hub.upload([(odd_name.to_owned(), hub.files()["m-Q4_K_M.gguf"].clone())]);
    let pull = "pull org/open:Q5_0 --draft org/open:BF16";
    let printed = user.run(pull, &hub.url, &[]).unwrap();
    let (names, paths) = ([odd_name, "m-DFlash-BF16.gguf"], printed.lines().collect::<Vec<_>>());
    assert_eq!(paths, names.map(|name| user.snapshot(&hub).join(name).display().to_string()));
    assert!(
        names.iter().zip(paths).all(|(name, path)| fs::read(path).unwrap() == hub.files()[*name])
    );
    assert_eq!(user.run(pull, &dead_hub(), &[OFFLINE]).unwrap(), printed);

    for (name, cause) in
        [("builtin", "is already on this machine"), ("a/b/c", "is not a model's id")]
    {
        let error = user.run(&format!("pull {name}"), &hub.url, &[]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_cache_without_symbolic_links_fetches_nothing_twice() {
    let (hub, user, variables) =
        (safetensors_hub(), User::new(), [("HF_HUB_DISABLE_SYMLINKS", "1")]);
    user.run(PULL, &hub.url, &variables).unwrap();
    // Python leaves no blobs in such a cache.
    fs::remove_dir_all(user.repository().join("blobs")).unwrap();
    hub.upload([]);
    hub.take_sent();
    user.run(PULL, &hub.url, &variables).unwrap();
    assert_eq!(hub.take_sent(), 0);
    let shard = user.snapshot(&hub).join(SHARDS[0]);
    assert!(!shard.is_symlink() && fs::read(shard).unwrap() == hub.files()[SHARDS[0]]);
}
