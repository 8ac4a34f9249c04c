//! A damaged, cut or swapped file is never used or kept.

use std::fs::{self, File};
use std::time::Duration;

use super::stand_in::{git_id, sha256};
use super::user::{OFFLINE, User};
use super::{PULL, RUN, SHARDS, safetensors_hub, with_last_byte_changed};

#[test]
fn a_damaged_cut_or_swapped_download_is_neither_used_nor_kept() {
    let files = safetensors_hub().files();
    let (shard, config) = (&files[SHARDS[1]], &files["generation_config.json"]);
    let mut other_shard = files[SHARDS[0]].clone();
    other_shard.resize(shard.len(), 0);
    for (name, impostor, cause) in [
        (SHARDS[1], with_last_byte_changed(shard), "does not have the SHA-256"),
        ("generation_config.json", with_last_byte_changed(config), "does not have the git blob id"),
        (SHARDS[1], shard[..shard.len() - 1].to_vec(), "bytes, but the hub lists"),
        (SHARDS[1], files[SHARDS[0]].clone(), "bytes, but the hub lists"),
        // Its header gives this one away, before the download.
        (SHARDS[1], other_shard, SHARDS[1]),
    ] {
        let (hub, user, run) = (safetensors_hub(), User::new(), format!("{RUN} org/open"));
        hub.state().impostors.insert(name.into(), impostor);
        let error = user.run(&run, &hub.url, &[]).unwrap_err();
        let error = error.lines().last().unwrap();
        assert!(error.contains(name) && error.contains(cause), "{error}");
        assert!(user.snapshot(&hub).join(name).symlink_metadata().is_err());
        user.assert_keeps_only(&files);
        user.run(&run, &hub.url, &[OFFLINE]).unwrap_err();

        hub.state().impostors.clear();
        user.run(PULL, &hub.url, &[]).unwrap();
        assert!(fs::read(user.snapshot(&hub).join(name)).unwrap() == files[name]);
    }
}

#[test]
fn a_file_with_no_listed_checksum_is_refused() {
    let (hub, user) = (safetensors_hub(), User::new());
    hub.state().hides_checksums = true;
    let error = user.run(PULL, &hub.url, &[]).unwrap_err();
    assert!(error.contains(&format!("lists no checksum for {}", SHARDS[0])), "{error}");
}

#[test]
fn a_damaged_partial_download_is_started_again() {
    let files = safetensors_hub().files();
    let shard = &files[SHARDS[0]];
    for partial in
        [with_last_byte_changed(&shard[..shard.len() / 2]), [shard, &b"more"[..]].concat()]
    {
        let (hub, user) = (safetensors_hub(), User::new());
        let blobs = user.repository().join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(git_id(SHARDS[0], shard) + ".partial"), partial).unwrap();
        let (_, log) = user.run_logged(PULL, &hub.url, &[]).unwrap();
        assert!(log.contains("starting again"), "{log}");
        assert!(fs::read(user.snapshot(&hub).join(SHARDS[0])).unwrap() == *shard);
        user.assert_keeps_only(&files);
    }
}

/// A client that only names a blob by its hash leaves such a cache.
#[cfg(unix)]
#[test]
fn a_damaged_download_that_the_cache_already_has_is_replaced_in_every_commit() {
    let (hub, user) = (safetensors_hub(), User::new());
    let (files, blobs) = (hub.files(), user.repository().join("blobs"));
    let damaged = with_last_byte_changed(&files[SHARDS[0]]);
    let entries = [(); 2].map(|()| {
        hub.upload([]);
        user.run(PULL, &hub.url, &[]).unwrap();
        user.snapshot(&hub).join(SHARDS[0])
    });
    fs::remove_file(blobs.join(sha256(&files[SHARDS[0]]))).unwrap();
    fs::write(blobs.join(sha256(&damaged)), &damaged).unwrap();
    for entry in &entries {
        fs::remove_file(entry).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{}", sha256(&damaged)), entry).unwrap();
    }

    user.run(&format!("{RUN} org/open"), &hub.url, &[]).unwrap();
    assert!(fs::read(&entries[1]).unwrap() == files[SHARDS[0]]);
    assert!(entries[0].symlink_metadata().is_err());
    user.assert_keeps_only(&files);
}

#[cfg(unix)]
#[test]
fn files_that_were_swapped_in_the_cache_are_put_right_without_a_download() {
    let (hub, user) = (safetensors_hub(), User::new());
    user.run(PULL, &hub.url, &[]).unwrap();
    let [first, second, spare] =
        [SHARDS[0], SHARDS[1], "spare"].map(|name| user.snapshot(&hub).join(name));
    for (from, to) in [(&first, &spare), (&second, &first), (&spare, &second)] {
        fs::rename(from, to).unwrap();
    }
    hub.take_sent();
    user.run(&format!("{RUN} org/open"), &hub.url, &[]).unwrap();
    assert_eq!(hub.take_sent(), 0);
    assert!(
        [first, second].map(|path| fs::read(path).unwrap())
            == SHARDS.map(|name| hub.files()[name].clone())
    );
}

#[cfg(unix)]
#[test]
fn a_file_that_changes_in_the_cache_is_refused_offline_and_replaced_online() {
    let (hub, user, run) = (safetensors_hub(), User::new(), format!("{RUN} org/open"));
    let (answer, files) = (user.run(&run, &hub.url, &[]).unwrap(), hub.files());
    for (name, changed) in [
        (SHARDS[0], with_last_byte_changed(&files[SHARDS[0]])),
        (SHARDS[1], files[SHARDS[1]][..1000].to_vec()),
        ("tokenizer.json", with_last_byte_changed(&files["tokenizer.json"])),
    ] {
        let path = user.snapshot(&hub).join(name);
        // Some file systems keep times only to the second, or to two.
        let later = fs::metadata(&path).unwrap().modified().unwrap() + Duration::from_secs(2);
        fs::write(&path, changed).unwrap();
        File::open(&path).unwrap().set_modified(later).unwrap();
        let error = user.run(&run, &hub.url, &[OFFLINE]).unwrap_err();
        assert!(error.contains(&format!("{name}: the file is damaged")), "{error}");

        assert_eq!(user.run(&run, &hub.url, &[]).unwrap(), answer);
        assert!(fs::read(path).unwrap() == files[name]);
        user.assert_keeps_only(&files);
    }
}

#[test]
fn a_config_that_was_edited_in_the_cache_is_replaced_but_not_lost() {
    let (hub, user) = (safetensors_hub(), User::new());
    user.run(PULL, &hub.url, &[]).unwrap();
    let (path, edited) = (user.snapshot(&hub).join("generation_config.json"), r#"{"top_k": 3}"#);
    fs::write(&path, edited).unwrap();
    let (_, log) = user.run_logged(&format!("{RUN} org/open"), &hub.url, &[]).unwrap();
    assert!(fs::read(path).unwrap() == hub.files()["generation_config.json"]);
    let (_, rest) = log.split_once("the changed generation_config.json is in ").expect(&log);
    assert_eq!(fs::read_to_string(rest.lines().next().unwrap()).unwrap(), edited);
}

#[test]
fn a_start_hashes_weights_once_and_pull_reads_every_byte() {
    let (hub, user) = (safetensors_hub(), User::new());
    user.run(PULL, &hub.url, &[]).unwrap();
    let hashed_at_start = || {
        let (_, log) = user.run_logged(&format!("{RUN} org/open"), &hub.url, &[]).unwrap();
        log.matches("checking model-").count()
    };
    assert_eq!(hashed_at_start(), 0);
    fs::remove_dir_all(user.repository().join(".verified")).unwrap();
    assert_eq!([hashed_at_start(), hashed_at_start()], [2, 0]);

    // A failing disk changes neither the size nor the time.
    let (path, files) = (user.snapshot(&hub).join(SHARDS[0]), hub.files());
    let time = fs::metadata(&path).unwrap().modified().unwrap();
    fs::write(&path, with_last_byte_changed(&files[SHARDS[0]])).unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
    user.run(PULL, &hub.url, &[]).unwrap();
    assert!(fs::read(path).unwrap() == files[SHARDS[0]]);
    user.assert_keeps_only(&files);
}
