//! The files and the made-up host of the unit tests.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::ZonedDateTime;

use crate::host::Host;

/// A file or a folder of `tests/data`.
pub(crate) fn committed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data").join(path)
}

/// A golden Laguna checkpoint. Its tokenizer has one id for each byte.
pub(crate) fn golden() -> PathBuf {
    committed("golden/s-bf16")
}

/// A folder with the golden tokenizer and the given files.
pub(crate) fn folder_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(golden().join("tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

pub(crate) fn date() -> ZonedDateTime {
    "2001-02-03T04:05:06+00:00[+00:00]".parse().unwrap()
}

/// A host whose time passes only when a test says so.
#[derive(Default)]
pub(crate) struct MadeUpHost {
    now: Mutex<Duration>,
    tick: Mutex<Duration>,
}

impl MadeUpHost {
    pub(crate) fn new() -> Arc<Self> {
        Arc::default()
    }

    pub(crate) fn advance(&self, time: Duration) {
        *self.now.lock().unwrap() += time;
    }

    pub(crate) fn advance_at_each_reading(&self, time: Duration) {
        *self.tick.lock().unwrap() = time;
    }
}

impl Host for MadeUpHost {
    fn now(&self) -> Duration {
        self.advance(*self.tick.lock().unwrap());
        *self.now.lock().unwrap()
    }

    fn date(&self) -> ZonedDateTime {
        date()
    }
}
