//! Runs the command as someone with a home folder of their own.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use tempfile::{TempDir, tempdir};

use super::stand_in::{Files, Hub};

pub(super) type Variables<'a> = &'a [(&'a str, &'a str)];

pub(super) const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");
pub(super) const NO_RETRIES: (&str, &str) = ("LAGUNA_HUB_RETRY_SECONDS", "0");

/// Their cache starts empty.
pub(super) struct User(TempDir);

impl User {
    pub(super) fn new() -> Self {
        Self(tempdir().unwrap())
    }

    pub(super) fn home(&self) -> &Path {
        self.0.path()
    }

    pub(super) fn command(&self, words: &str, hub: &str, variables: Variables) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
        let prefixes = ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_CACHE", "LAGUNA_HUB", "RUST_LOG"];
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy().to_uppercase();
            if prefixes.iter().any(|prefix| text.starts_with(prefix)) || text.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.env("HF_ENDPOINT", hub).env("HOME", self.home()).env("USERPROFILE", self.home());
        command.args(words.split(' ')).envs(variables.iter().copied());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// What the command prints and logs, or its log if it fails.
    pub(super) fn run_logged(
        &self,
        words: &str,
        hub: &str,
        variables: Variables,
    ) -> Result<(String, String), String> {
        let output = self.command(words, hub, variables).output().unwrap();
        let [printed, log] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok((printed, log)) } else { Err(log) }
    }

    pub(super) fn run(
        &self,
        words: &str,
        hub: &str,
        variables: Variables,
    ) -> Result<String, String> {
        self.run_logged(words, hub, variables).map(|(printed, _)| printed)
    }

    /// The folder of `org/open` in the cache.
    pub(super) fn repository(&self) -> PathBuf {
        self.home().join(".cache/huggingface/hub/models--org--open")
    }

    pub(super) fn snapshot(&self, hub: &Hub) -> PathBuf {
        self.repository().join("snapshots").join(hub.main_commit())
    }

    /// Checks that every blob and unfinished download holds one of `files`, whole.
    #[track_caller]
    pub(super) fn assert_keeps_only(&self, files: &Files) {
        let blobs = files_in(&self.repository().join("blobs"));
        assert!(!blobs.is_empty());
        for (name, bytes) in blobs {
            assert!(files.values().any(|file| *file == bytes), "the cache keeps {name}");
        }
    }
}

pub(super) fn files_in(folder: &Path) -> Files {
    let files = folder.read_dir().unwrap().map(Result::unwrap);
    files
        .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
        .collect()
}
