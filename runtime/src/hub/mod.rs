//! Reads repositories on the Hugging Face Hub, and downloads their files into its standard cache.
//!
//! `hf-hub` reads `HF_TOKEN`, `HF_HOME`, `HF_HUB_CACHE` and `HF_ENDPOINT`, and speaks the protocol.
//! Its own downloads start again from nothing, so the cache is written here.

mod cache;
mod client;

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cache::Cache;
use client::{Client, RemoteFile};
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};

use crate::LoadError;
use laguna_compiler::human_bytes;

/// How long a cached model waits for a hub that does not answer.
const PATIENCE_WHEN_CACHED: Duration = Duration::from_secs(10);
/// A header is fetched in pieces that start at this size and double.
const FIRST_PIECE_BYTES: u64 = 64 << 10;
/// Fifty times the header of Laguna's GGUF.
const MAX_HEADER_BYTES: u64 = 256 << 20;

pub(crate) enum Access {
    Online(Snapshot),
    /// The folders of the cached commits, the newest first, and why the hub is not asked.
    Offline(Vec<PathBuf>, String),
}

/// The newest commit of the model `ORG/REPO`, or the cache when the hub cannot be asked.
pub(crate) fn open(id: &str) -> Result<Access, LoadError> {
    let client = Client::new(id)?;
    let cache = Cache::new(client.cache_folder(), id);
    let cached = cache.snapshots();
    let is_offline = env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| matches!(value.to_lowercase().as_str(), "1" | "on" | "yes" | "true"));
    if is_offline {
        let reason = "HF_HUB_OFFLINE is set".to_owned();
        if cached.is_empty() {
            return Err(LoadError(format!("{id} is not in the cache, and {reason}")));
        }
        return Ok(Access::Offline(cached, reason));
    }
    let patience = if cached.is_empty() { client::PATIENCE } else { PATIENCE_WHEN_CACHED };
    let listing =
        (client.newest_commit(patience)).and_then(|commit| Ok((client.list(&commit)?, commit)));
    match listing {
        Ok((files, commit)) => {
            let folder = cache.snapshot(&commit);
            Ok(Access::Online(Snapshot { client, cache, folder, commit, files }))
        }
        Err(error) if cached.is_empty() => Err(error),
        Err(error) => {
            tracing::warn!("{error}; using the cached copy");
            Ok(Access::Offline(cached, "the hub cannot be asked".to_owned()))
        }
    }
}

/// One commit of a repository, so that an upload during a download cannot mix two versions.
pub(crate) struct Snapshot {
    client: Client,
    cache: Cache,
    folder: PathBuf,
    commit: String,
    files: BTreeMap<String, RemoteFile>,
}

impl Snapshot {
    pub(crate) fn id(&self) -> &str {
        self.client.id()
    }

    /// Where downloaded files appear.
    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub(crate) fn is_cached(&self, name: &str) -> bool {
        self.folder.join(name).is_file()
    }

    /// A file's size, and as much of its start as `is_enough` wants. Nothing is cached.
    pub(crate) fn read_start(
        &self,
        name: &str,
        is_enough: impl Fn(&[u8]) -> bool,
    ) -> Result<(u64, Vec<u8>), LoadError> {
        let (size, mut start) = (self.files[name].size, Vec::new());
        loop {
            let have = start.len() as u64;
            let wanted = (2 * have).clamp(FIRST_PIECE_BYTES, MAX_HEADER_BYTES).min(size);
            if have == wanted || is_enough(&start) {
                return Ok((size, start));
            }
            self.client.read(&self.commit, name, have..wanted, |bytes| start.write_all(bytes))?;
        }
    }

    /// Puts files of the listing into [`Self::folder`]. If any has to be fetched, there must be
    /// room for all, and `check` must pass first.
    pub(crate) fn download(
        &self,
        names: &[String],
        check: impl FnOnce() -> Result<(), LoadError>,
    ) -> Result<(), LoadError> {
        let mut missing = Vec::new();
        for name in names.iter().filter(|name| !self.is_cached(name)) {
            match self.known_blob(name) {
                Some(blob) => self.link(name, &blob)?,
                None => missing.push(name),
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        let left = |name: &&String| {
            let file = &self.files[*name];
            let have = fs::metadata(self.cache.partial(&file.id)).map_or(0, |found| found.len());
            file.size.saturating_sub(have)
        };
        let needed = missing.iter().map(left).fold(0, u64::saturating_add);
        if let Some(free) = self.cache.free_bytes().filter(|&free| free < needed) {
            return Err(LoadError(format!(
                "{} needs {} more on the disk of {}, which has {} free; make room, or set HF_HOME \
                 to a folder on another disk",
                self.id(),
                human_bytes(needed),
                self.client.cache_folder().display(),
                human_bytes(free),
            )));
        }
        check()?;
        missing.into_iter().try_for_each(|name| self.fetch(name))
    }

    /// Makes this the commit that is tried first without the hub.
    pub(crate) fn mark_as_newest(&self) {
        // A cache that is shared and read-only still works.
        if let Err(error) = self.cache.set_main(&self.commit) {
            tracing::debug!("cannot record the commit of {}: {error}", self.id());
        }
    }

    /// The same contents, if they were downloaded for another commit.
    fn known_blob(&self, name: &str) -> Option<PathBuf> {
        let file = &self.files[name];
        let is_same = |snapshot: &PathBuf| {
            let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
            fs::metadata(snapshot.join(name)).is_ok_and(|found| found.len() == file.size)
                && self.client.list(&commit).is_ok_and(|files| files.get(name) == Some(file))
        };
        // A large file is kept under its SHA-256, which `hf-hub` drops from the listing.
        let older =
            || fs::canonicalize(self.cache.snapshots().into_iter().find(is_same)?.join(name)).ok();
        Some(self.cache.blob(&file.id)).filter(|blob| blob.is_file()).or_else(older)
    }

    fn link(&self, name: &str, blob: &Path) -> Result<(), LoadError> {
        let path = self.folder.join(name);
        cache::link(blob, &path).map_err(|error| LoadError::at(&path, error))
    }

    /// Downloads a file, going on from where an earlier try stopped.
    fn fetch(&self, name: &str) -> Result<(), LoadError> {
        let file = &self.files[name];
        let path = self.cache.partial(&file.id);
        let failed = |error: io::Error| LoadError::at(&path, error);
        let _lock = self.cache.lock(&file.id, name).map_err(failed)?;
        if self.is_cached(name) {
            return Ok(());
        }
        let mut partial = File::options().read(true).append(true).create(true).open(&path);
        let partial = partial.as_mut().map_err(|error| LoadError::at(&path, error))?;
        let mut hash = Hashing(Sha256::new());
        let have = io::copy(partial, &mut hash).map_err(failed)?;

        // The bar is drawn on terminals only; a log still shows what is taking the time.
        let resumed =
            if have > 0 { format!(", going on from {}", human_bytes(have)) } else { String::new() };
        tracing::info!("downloading {name} ({}){resumed}", human_bytes(file.size));
        let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::new(file.size).with_style(style).with_message(name.to_owned());
        let bar = bar.with_position(have);
        bar.reset_eta();
        let fetched = self.client.read(&self.commit, name, have..file.size, |bytes| {
            bar.inc(bytes.len() as u64);
            hash.write_all(bytes).and(partial.write_all(bytes))
        });
        bar.finish_and_clear();
        fetched?;
        partial.sync_all().map_err(failed)?;

        // The Python libraries find a blob by these names.
        let sha256: String = hash.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        let blob = self.cache.blob(if file.is_large { &sha256 } else { &file.id });
        fs::rename(&path, &blob).map_err(failed)?;
        self.link(name, &blob)
    }
}

struct Hashing(Sha256);

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
