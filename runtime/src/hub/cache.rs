//! One repository's place in the cache that Hugging Face's libraries share.
//!
//! `blobs/` has each file's contents once, `snapshots/COMMIT/` links to those by name, and
//! `refs/main` names the commit that was last seen.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::checkpoint::model_files::main_snapshot;

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// That of `main` first, and then the newer.
    pub(super) fn snapshots(&self) -> Vec<PathBuf> {
        let main = main_snapshot(&self.folder);
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let mut all: Vec<_> =
            entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
        all.sort_by_cached_key(|path| {
            let changed = fs::metadata(path).and_then(|found| found.modified()).ok();
            Reverse((Some(path) == main.as_ref(), changed))
        });
        all
    }

    pub(super) fn set_main(&self, commit: &str) -> io::Result<()> {
        let refs = self.folder.join("refs");
        fs::create_dir_all(&refs)?;
        fs::write(refs.join("main"), commit)
    }

    pub(super) fn blob(&self, id: &str) -> PathBuf {
        self.folder.join("blobs").join(id)
    }

    /// Not Python's `.incomplete`, which may have been written out of order.
    pub(super) fn partial(&self, id: &str) -> PathBuf {
        self.blob(&format!("{id}.partial"))
    }

    /// Keeps other processes from writing this blob until the result is dropped.
    pub(super) fn lock(&self, id: &str, name: &str) -> io::Result<File> {
        fs::create_dir_all(self.folder.join("blobs"))?;
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join(format!("{id}.lock")))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another process that is downloading {name}");
            lock.lock()?;
        }
        Ok(lock)
    }

    /// `None` on a file system that is not listed among the disks, such as a network's.
    pub(super) fn free_bytes(&self) -> Option<u64> {
        let existing = self.folder.ancestors().find(|folder| folder.exists())?;
        let disks = sysinfo::Disks::new_with_refreshed_list();
        let own = disks.iter().find(|disk| is_on(existing, disk.mount_point()))?;
        Some(own.available_space())
    }
}

#[cfg(unix)]
fn is_on(path: &Path, mount_point: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let device = |path| fs::metadata(path).map(|found| found.dev()).ok();
    device(path).is_some_and(|own| Some(own) == device(mount_point))
}

#[cfg(not(unix))]
fn is_on(path: &Path, mount_point: &Path) -> bool {
    let [path, mount_point] = [path, mount_point].map(fs::canonicalize);
    path.is_ok_and(|path| mount_point.is_ok_and(|mount_point| path.starts_with(mount_point)))
}

/// Makes `path`, in a snapshot, stand for `blob`.
pub(super) fn link(blob: &Path, path: &Path) -> io::Result<()> {
    let folder = path.parent().expect("a file of a snapshot lies in it");
    fs::create_dir_all(folder)?;
    // A link whose blob was deleted.
    fs::remove_file(path).ok();
    #[cfg(unix)]
    {
        // Relative, so that the cache can be moved or mounted elsewhere.
        let (folder, blob) = (fs::canonicalize(folder)?, fs::canonicalize(blob)?);
        let shared = folder.iter().zip(&blob).take_while(|(a, b)| a == b).count();
        let up = folder.iter().skip(shared).map(|_| "..".as_ref());
        let relative: PathBuf = up.chain(blob.iter().skip(shared)).collect();
        // Another process may have been faster.
        if std::os::unix::fs::symlink(relative, path).is_ok() || path.is_file() {
            return Ok(());
        }
    }
    // Windows lets only administrators make symbolic links, and exFAT has neither kind.
    fs::hard_link(blob, path).or_else(|_| fs::rename(blob, path))
}
