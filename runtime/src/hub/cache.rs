//! One repository's place in the cache that Hugging Face's libraries share.
//!
//! `blobs/` has each file's contents once, under its checksum. `snapshots/COMMIT/` links to those
//! by name, and `refs/` has the commit that each branch or tag was last seen at. Python may make a
//! blob a link into a store for the whole cache, and then counts the blobs that link there, so a
//! snapshot must never link past its blob.
//!
//! `.verified/` is our own. It has an empty file for each large one that has been hashed, with the
//! same time of change, so that a copy of the cache that rounds times rounds both.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::checksum::{Checksum, is_hex};
use super::environment::Environment;
use crate::paths::snapshot_of_ref;

const MARKS: &str = ".verified";
const SET_ASIDE: &str = ".replaced";
/// As in git.
const SHORTEST_COMMIT_PREFIX: usize = 7;

#[derive(Clone)]
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    allows_symlinks: bool,
}

impl Cache {
    pub(super) fn new(environment: &Environment, id: &str) -> Self {
        let (root, name) =
            (&environment.cache_folder, format!("models--{}", id.replace('/', "--")));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
            allows_symlinks: environment.allows_symlinks,
        }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Copies a file to where no snapshot reads it, and gives the copy's path.
    pub(super) fn set_aside(&self, file: &Path) -> io::Result<PathBuf> {
        let folder = self.folder.join(SET_ASIDE);
        fs::create_dir_all(&folder)?;
        let own_folder = tempfile::Builder::new().prefix("").tempdir_in(folder)?.keep();
        let copy = own_folder.join(file.file_name().unwrap_or_default());
        fs::copy(file, &copy).map(|_| copy)
    }

    /// The newer first.
    pub(super) fn snapshots(&self) -> Vec<PathBuf> {
        let mut all: Vec<_> =
            children(&self.folder.join("snapshots")).filter(|path| path.is_dir()).collect();
        all.sort_by_cached_key(|path| Reverse(changed(path)));
        all
    }

    /// That of a branch, a tag, or a commit or the start of one.
    pub(super) fn snapshot_of(&self, revision: &str) -> Option<PathBuf> {
        snapshot_of_ref(&self.folder, revision).or_else(|| {
            let mut found = self.snapshots();
            found.retain(|snapshot| commit_of(snapshot).starts_with(revision));
            let is_commit = is_hex(revision) && revision.len() >= SHORTEST_COMMIT_PREFIX;
            found.pop().filter(|_| is_commit && found.is_empty())
        })
    }

    pub(super) fn set_ref(&self, name: &str, commit: &str) -> io::Result<()> {
        let path = self.folder.join("refs").join(name);
        if fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        fs::create_dir_all(parent(&path))?;
        // Outside `refs/`, where Python would take it for a branch.
        let draft = self.folder.join(format!(".ref-{}", std::process::id()));
        fs::write(&draft, commit)?;
        fs::rename(draft, path)
    }

    pub(super) fn blob(&self, checksum: &Checksum) -> PathBuf {
        self.folder.join("blobs").join(checksum.as_str())
    }

    /// Not Python's `.incomplete`, which may have been written out of order.
    pub(super) fn partial(&self, git_id: &Checksum) -> PathBuf {
        self.blob(git_id).with_extension("partial")
    }

    /// Keeps other processes, Python's too, from writing this blob until the result is dropped.
    pub(super) fn lock(&self, checksum: &Checksum, name: &str) -> io::Result<File> {
        fs::create_dir_all(self.folder.join("blobs"))?;
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(checksum.as_str()).with_extension("lock");
        // The holder may delete the file as it lets go, so it is opened again after a wait.
        loop {
            // Another user's file can be locked without the right to write it.
            let lock = File::create(&path).or_else(|error| File::open(&path).or(Err(error)))?;
            let Err(TryLockError::WouldBlock) = lock.try_lock() else { return Ok(lock) };
            tracing::info!("waiting for another process that is downloading or checking {name}");
            lock.lock()?;
        }
    }

    /// Makes `entry`, in a snapshot, stand for a blob.
    pub(super) fn link(&self, checksum: &Checksum, entry: &Path) -> io::Result<()> {
        fs::create_dir_all(parent(entry))?;
        remove(entry)?;
        // Relative, so that the cache can be moved or mounted elsewhere.
        let up =
            parent(entry).ancestors().take_while(|folder| *folder != self.folder).map(|_| "..");
        let relative: PathBuf = up.chain(["blobs", checksum.as_str()]).collect();
        // It leads nowhere if a folder on the way is itself a link.
        if self.allows_symlinks && symlink(&relative, entry).is_ok() && entry.is_file() {
            return Ok(());
        }
        remove(entry)?;
        // Windows lets only administrators make symbolic links, and exFAT has neither kind.
        let blob = self.blob(checksum);
        fs::hard_link(fs::canonicalize(&blob)?, entry).or_else(|_| {
            if blob.is_symlink() {
                fs::copy(&blob, entry).map(drop)
            } else {
                fs::rename(&blob, entry)
            }
        })
    }

    /// Whether any snapshot links to this blob.
    pub(super) fn is_linked(&self, checksum: &Checksum) -> bool {
        let mut entries = self.snapshots().into_iter().flat_map(|snapshot| files_under(&snapshot));
        entries.any(|entry| linked_blob(&entry).as_ref() == Some(checksum))
    }

    /// Whether `path` has not changed since it was found to have this checksum.
    pub(super) fn is_marked(&self, checksum: &Checksum, path: &Path) -> bool {
        changed(path).is_some_and(|time| Some(time) == changed(&self.mark_of(checksum)))
    }

    pub(super) fn mark(&self, checksum: &Checksum, changed: SystemTime) -> io::Result<()> {
        let mark = self.mark_of(checksum);
        fs::create_dir_all(parent(&mark))?;
        // Only its owner may set a file's time.
        self.unmark(checksum)?;
        File::create(mark)?.set_modified(changed)
    }

    pub(super) fn unmark(&self, checksum: &Checksum) -> io::Result<()> {
        remove(&self.mark_of(checksum))
    }

    pub(super) fn can_mark(&self) -> bool {
        let marks = self.folder.join(MARKS);
        fs::create_dir_all(&marks).and_then(|()| tempfile::tempfile_in(marks)).is_ok()
    }

    fn mark_of(&self, checksum: &Checksum) -> PathBuf {
        self.folder.join(MARKS).join(checksum.as_str())
    }

    pub(super) fn free_bytes(&self) -> Option<u64> {
        let existing = self.folder.ancestors().find(|folder| folder.exists())?;
        // Some network file systems give no figures.
        let known = fs4::statvfs(existing).ok().filter(|disk| disk.total_space() > 0);
        known.map(|disk| disk.available_space())
    }
}

#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The checksum in the name of the blob that a snapshot's file links to.
pub(super) fn linked_blob(entry: &Path) -> Option<Checksum> {
    let target = fs::read_link(entry).ok()?;
    // The names in Python's shared store look alike, but are hashes of another kind.
    let name = target.file_name().filter(|_| parent(&target).ends_with("blobs"))?;
    Checksum::parse(name.to_str()?)
}

pub(super) fn commit_of(snapshot: &Path) -> String {
    snapshot.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// At any depth, with links that lead nowhere.
pub(super) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let is_folder = |path: &Path| path.is_dir() && !path.is_symlink();
    let files = |path: PathBuf| if is_folder(&path) { files_under(&path) } else { vec![path] };
    children(folder).flat_map(files).collect()
}

/// Removes a file or a link, if there is one.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_ok() { fs::remove_file(path) } else { Ok(()) }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn changed(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|found| found.modified()).ok()
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
