//! `--revision` pins a commit.

use std::fs;
use std::path::Path;

use super::stand_in::{Fault, commit};
use super::user::{OFFLINE, User};
use super::{PULL, RUN, SHARDS, gguf_hub, safetensors_hub, with_last_byte_changed};

#[test]
fn a_revision_pins_a_commit_with_and_without_the_hub() {
    let hub = safetensors_hub();
    let (old, old_shard) = (commit(0), hub.files()[SHARDS[0]].clone());
    hub.upload([(SHARDS[0].to_owned(), with_last_byte_changed(&old_shard))]);
    hub.state().refs.extend([("v1", 0), ("refs%2Fpr%2F7", 0)]);
    for revision in ["v1", "refs/pr/7", &old, &old[..8]] {
        let (user, pinned) = (User::new(), format!("{PULL} --revision {revision}"));
        let newest = user.run(PULL, &hub.url, &[]).unwrap();
        let error = user.run(&pinned, &hub.url, &[OFFLINE]).unwrap_err();
        assert!(error.contains(&format!("at revision {revision} is not in the cache")), "{error}");

        let printed = user.run(&pinned, &hub.url, &[]).unwrap();
        let folder = Path::new(printed.trim());
        assert!(folder.ends_with(&old) && fs::read(folder.join(SHARDS[0])).unwrap() == old_shard);
        assert_eq!(user.run(&pinned, &hub.url, &[OFFLINE]).unwrap(), printed);
        assert_eq!(user.run(PULL, &hub.url, &[OFFLINE]).unwrap(), newest);
    }
}

#[test]
fn every_command_reads_all_files_from_the_revisions_commit() {
    for command in [RUN, "plan --backend cpu", "inspect"] {
        let (hub, user) = (safetensors_hub(), User::new());
        hub.upload([("config.json".to_owned(), b"broken".to_vec())]);
        hub.state().refs.insert("v1", 0);
        user.run(&format!("{command} org/open --revision v1"), &hub.url, &[]).unwrap();
        let state = hub.state();
        let (first, later) = state.requests.split_first().unwrap();
        assert!(first.target.ends_with("/revision/v1") && !later.is_empty());
        assert!(later.iter().all(|request| request.target.contains(&commit(0))), "{command}");
    }
}

#[test]
fn a_drafter_has_its_own_revision_or_that_of_its_repository() {
    let (hub, user) = (gguf_hub(), User::new());
    hub.upload([]);
    hub.state().refs.insert("v1", 0);
    for (flags, commits) in [
        ("--draft org/open:BF16 --revision v1", [0, 0]),
        ("--draft org/open:BF16 --revision v1 --draft-revision main", [0, 1]),
        ("--draft org/open:BF16 --draft-revision v1", [1, 0]),
        ("--draft org/gated:BF16 --revision v1", [0, 1]),
    ] {
        let token = [("HF_TOKEN", super::stand_in::TOKEN)];
        let printed = user.run(&format!("{PULL} {flags}"), &hub.url, &token).unwrap();
        let found: Vec<_> = printed
            .lines()
            .map(|path| (0..2).find(|&index| path.contains(&commit(index))))
            .collect();
        assert_eq!(found, commits.map(Some), "{flags}");
    }
}

#[test]
fn a_revision_that_cannot_be_had_is_explained() {
    let (hub, user) = (safetensors_hub(), User::new());
    user.run(PULL, &hub.url, &[]).unwrap();
    let local = format!("{} --revision v1", user.snapshot(&hub).display());
    for (words, cause) in [
        ("org/open --revision v9", "org/open has no branch, tag or commit `v9`"),
        ("org/open --revision ../v1", "`../v1` is not a branch, tag or commit"),
        (&local, "is on this machine, so it has no revision `v1`"),
        ("builtin --revision v1", "is on this machine, so it has no revision `v1`"),
        ("xs-2.1 --load-format dummy --revision v1", "so it has no revision `v1`"),
        ("builtin --draft builtin --draft-revision v1", "so it has no revision `v1`"),
        ("org/open --draft-revision v1", "--draft <PATH>"),
    ] {
        let error = user.run(&format!("{RUN} {words}"), &hub.url, &[]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    // A mirror that knows only `main` may give that for every revision.
    hub.state().faults.push_back(("/revision/", Fault::Status(307, "location: main")));
    let error = user.run(&format!("{PULL} --revision {}", commit(9)), &hub.url, &[]).unwrap_err();
    assert!(error.contains(&format!("the hub gives commit {}", commit(0))), "{error}");
}
