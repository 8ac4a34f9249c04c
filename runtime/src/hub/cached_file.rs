//! One file of a snapshot: whether the cache has it undamaged, and how it gets there.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::cache::{Cache, commit_of, linked_blob, remove};
use super::checksum::{Checksum, Hasher};
use super::client::{Client, Listing};
use super::retry::Patience;
use crate::LoadError;
use laguna_compiler::human_bytes;

const READ_BYTES: usize = 1 << 20;

/// How far what is already in the cache is checked. Small files are always hashed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scrutiny {
    /// A large file is hashed unless it has not changed since the last time.
    ChangedFiles,
    /// Every byte is read, which also finds what a failing disk has done.
    EveryByte,
}

pub(super) struct CachedFile<'a> {
    pub cache: &'a Cache,
    pub commit: &'a str,
    /// All files of the commit.
    pub listing: &'a Listing,
    pub name: &'a str,
    pub size: u64,
    pub checksum: &'a Checksum,
    /// Where a download is kept until it has been verified.
    pub partial: PathBuf,
    pub scrutiny: Scrutiny,
}

impl CachedFile<'_> {
    fn entry(&self) -> PathBuf {
        self.cache.snapshot(self.commit).join(self.name)
    }

    /// Whether the snapshot has the file, as far as is known without hashing anything large.
    pub(super) fn is_verified(&self) -> bool {
        let entry = self.entry();
        linked_blob(&entry).is_none_or(|linked| linked == *self.checksum)
            && if self.checksum.is_of_large_file() {
                self.has_size(&entry) && self.cache.is_marked(self.checksum, &entry)
            } else {
                self.is_sound(&entry).unwrap_or(false)
            }
    }

    /// Whether the snapshot has the file.
    pub(super) fn is_in_place(&self) -> io::Result<bool> {
        let entry = self.entry();
        Ok(!self.links_to_other_contents(&entry) && self.is_sound(&entry)?)
    }

    pub(super) fn bytes_left(&self) -> u64 {
        self.size.saturating_sub(fs::metadata(&self.partial).map_or(0, |found| found.len()))
    }

    /// Puts the file into the snapshot if the cache has it anywhere, and removes damaged copies.
    pub(super) fn recover(&self, client: &Client) -> Result<bool, LoadError> {
        // A cache that is read-only has no locks, and needs none.
        let _lock = self.cache.lock(self.checksum, self.name).ok();
        self.recover_locked(client).map_err(|error| LoadError::at(&self.entry(), error))
    }

    /// Downloads the file, going on from where an earlier try stopped.
    pub(super) fn download(&self, client: &Client) -> Result<(), LoadError> {
        let failed = |error| LoadError::at(self.cache.folder(), error);
        let _lock = self.cache.lock(self.checksum, self.name).map_err(failed)?;
        // Another process may have been faster.
        if self.is_in_place().map_err(failed)? || self.link_blob().map_err(failed)? {
            return Ok(());
        }
        loop {
            let is_resumed = self.bytes_left() < self.size;
            if self.complete_partial(client)? {
                break;
            }
            remove(&self.partial).map_err(failed)?;
            let (name, id, checksum) = (self.name, client.id(), self.checksum);
            let problem = format!("{name} of {id} does not have the {checksum} that the hub lists");
            if !is_resumed {
                return Err(LoadError(format!(
                    "{problem}, so it was not kept; try again, and then check any proxy or mirror"
                )));
            }
            tracing::warn!("{problem}; starting again without what an earlier run had fetched");
        }
        let blob = self.cache.blob(self.checksum);
        fs::rename(&self.partial, &blob).map_err(failed)?;
        self.mark(&fs::metadata(blob).map_err(failed)?);
        self.cache.link(self.checksum, &self.entry()).map_err(failed)
    }

    /// Fetches the rest, and tells whether the whole has the checksum.
    fn complete_partial(&self, client: &Client) -> Result<bool, LoadError> {
        let failed = |error| LoadError::at(&self.partial, error);
        let opened = File::options().read(true).append(true).create(true).open(&self.partial);
        let mut partial = opened.map_err(failed)?;
        let (mut hasher, have) = self.hash(&partial).map_err(failed)?;

        // The bar is drawn on terminals only; a log still shows what is taking the time.
        let resumed =
            if have > 0 { format!(", going on from {}", human_bytes(have)) } else { String::new() };
        tracing::info!("downloading {} ({}){resumed}", self.name, human_bytes(self.size));
        let bar = self.progress_bar().with_position(have);
        bar.reset_eta();
        let fetched = client.read(self.commit, (self.name, self.size), have..self.size, |bytes| {
            bar.inc(bytes.len() as u64);
            hasher.write_all(bytes).and(partial.write_all(bytes))
        });
        let length = partial.metadata().map_err(failed)?.len();
        if fetched.is_err() && length == 0 {
            remove(&self.partial).map_err(failed)?;
        }
        fetched?;
        partial.sync_all().map_err(failed)?;
        // Where locks do not work, another process may have written to it too.
        Ok(length == self.size && hasher.matches())
    }

    fn recover_locked(&self, client: &Client) -> io::Result<bool> {
        let entry = self.entry();
        if self.is_in_place()? {
            // A link past the blob would dangle once Python prunes the commit that it came from.
            if entry.is_symlink()
                && linked_blob(&entry).as_ref() != Some(self.checksum)
                && let Err(error) = self.adopt(&entry)
            {
                tracing::debug!("cannot link {} to its blob: {error}", entry.display());
            }
            return Ok(entry.is_file());
        }
        self.discard_entry(client)?;
        if self.link_blob()? {
            return Ok(true);
        }
        // Without symbolic links, Python keeps each file in its snapshot alone.
        for older in self.cache.snapshots().iter().map(|snapshot| snapshot.join(self.name)) {
            if !self.links_to_other_contents(&older) && self.is_sound(&older)? {
                return Ok(self.adopt(&older).unwrap_or(false));
            }
        }
        Ok(false)
    }

    /// Makes a sound file the blob, unless there is one, and links the snapshot to that.
    fn adopt(&self, sound: &Path) -> io::Result<bool> {
        let blob = self.cache.blob(self.checksum);
        if !blob.is_file() {
            remove(&blob)?;
            fs::hard_link(fs::canonicalize(sound)?, blob)?;
        }
        self.link_blob()
    }

    /// Links the snapshot to the blob if that is sound, and removes the blob if not.
    fn link_blob(&self) -> io::Result<bool> {
        let blob = self.cache.blob(self.checksum);
        if !self.is_sound(&blob)? {
            self.discard(&blob)?;
            return Ok(false);
        }
        self.cache.link(self.checksum, &self.entry())?;
        remove(&self.partial)?;
        Ok(true)
    }

    /// Removes the snapshot's wrong file, and the blob behind it unless that is some file's right
    /// one.
    fn discard_entry(&self, client: &Client) -> io::Result<()> {
        let linked = linked_blob(&self.entry()).filter(|_| self.entry().is_file());
        // People edit configs and templates in place, and that work must not be lost.
        if !self.checksum.is_of_large_file() && self.entry().is_file() {
            let copy = self.cache.set_aside(&self.entry())?;
            tracing::warn!("a copy of the changed {} is in {}", self.name, copy.display());
        }
        self.discard(&self.entry())?;
        let Some(linked) = linked else { return Ok(()) };
        if linked == *self.checksum {
            return remove(&self.cache.blob(&linked));
        }
        // Other commits may have been given the same wrong blob, and are used without the hub.
        for snapshot in self.cache.snapshots() {
            let is_wrong = || {
                let files = client.list(&commit_of(&snapshot), Patience::Brief).unwrap_or_default();
                let listed = files.get(self.name).and_then(|file| file.checksum.as_ref());
                listed.is_some_and(|listed| listed.contradicts(&linked))
            };
            let entry = snapshot.join(self.name);
            if linked_blob(&entry).as_ref() == Some(&linked) && is_wrong() {
                remove(&entry)?;
            }
        }
        let is_listed = self.listing.values().any(|file| file.checksum.as_ref() == Some(&linked));
        if is_listed || self.cache.is_linked(&linked) {
            Ok(())
        } else {
            remove(&self.cache.blob(&linked))
        }
    }

    fn discard(&self, path: &Path) -> io::Result<()> {
        if path.is_file() {
            tracing::warn!("{} is damaged or was changed, so it is replaced", path.display());
        }
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("it is damaged, and cannot be removed: {error}"))
        };
        remove(path).map_err(explain)
    }

    fn links_to_other_contents(&self, entry: &Path) -> bool {
        linked_blob(entry).is_some_and(|linked| linked.contradicts(self.checksum))
    }

    fn has_size(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() == self.size)
    }

    /// Whether `path` holds this file's contents.
    fn is_sound(&self, path: &Path) -> io::Result<bool> {
        if !self.has_size(path) {
            return Ok(false);
        }
        if self.checksum.is_of_large_file() {
            // In a read-only cache the result could not be kept, and each start would pay for it.
            if self.scrutiny == Scrutiny::ChangedFiles
                && (self.cache.is_marked(self.checksum, path) || !self.cache.can_mark())
            {
                return Ok(true);
            }
            tracing::info!("checking {} ({})", self.name, human_bytes(self.size));
        }
        let file = File::open(path)?;
        let before = file.metadata()?;
        let is_sound = self.hash(&file)?.0.matches();
        if is_sound {
            self.mark(&before);
        } else if self.cache.is_marked(self.checksum, path) {
            self.cache.unmark(self.checksum).ok();
        }
        Ok(is_sound)
    }

    /// Reads a file to its end, and also gives its length.
    fn hash(&self, file: &File) -> io::Result<(Hasher<'_>, u64)> {
        let mut hasher = self.checksum.hasher(self.size);
        let mut reader = BufReader::with_capacity(READ_BYTES, self.progress_bar().wrap_read(file));
        let length = io::copy(&mut reader, &mut hasher)?;
        Ok((hasher, length))
    }

    fn mark(&self, sound: &fs::Metadata) {
        if self.checksum.is_of_large_file()
            && let Err(error) =
                sound.modified().and_then(|time| self.cache.mark(self.checksum, time))
        {
            tracing::debug!("cannot record that {} has been checked: {error}", self.name);
        }
    }

    fn progress_bar(&self) -> ProgressBar {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::new(self.size).with_style(style).with_message(self.name.to_owned());
        bar.with_finish(ProgressFinish::AndClear)
    }
}
