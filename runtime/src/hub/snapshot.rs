//! One commit of a repository, so that an upload during a download cannot mix two versions.

use std::fs;
use std::io::Write;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use super::cache::{Cache, commit_of, files_under, linked_blob};
use super::cached_file::{CachedFile, Scrutiny};
use super::client::{Client, ListedFile, Listing};
use crate::LoadError;
use laguna_compiler::human_bytes;

/// A header is fetched in pieces that start at this size and double.
const FIRST_PIECE_BYTES: u64 = 64 << 10;
/// Fifty times the header of Laguna's GGUF.
const MAX_HEADER_BYTES: u64 = 256 << 20;

pub(crate) struct Snapshot {
    id: String,
    cache: Cache,
    commit: String,
    folder: PathBuf,
    files: Listing,
    /// `None` if the hub is not asked, and the files are those that the cache has.
    online: Option<Online>,
}

struct Online {
    client: Client,
    /// What the user called the commit.
    revision: String,
}

impl Snapshot {
    pub(super) fn on_hub(
        client: Client,
        cache: Cache,
        revision: &str,
        commit: String,
        files: Listing,
    ) -> Self {
        let (id, folder) = (client.id().to_owned(), cache.snapshot(&commit));
        let online = Some(Online { client, revision: revision.to_owned() });
        Self { id, cache, commit, folder, files, online }
    }

    /// The names of the blobs stand in for the hub's checksums.
    pub(super) fn in_cache(id: &str, cache: Cache, folder: PathBuf) -> Self {
        let listed = |entry: PathBuf| {
            let name = entry.strip_prefix(&folder).ok()?.to_str()?.replace(MAIN_SEPARATOR, "/");
            let size = fs::metadata(&entry).ok()?.len();
            Some((name, ListedFile { size, checksum: linked_blob(&entry), git_id: None }))
        };
        let files = files_under(&folder).into_iter().filter_map(listed).collect();
        Self { id: id.to_owned(), cache, commit: commit_of(&folder), folder, files, online: None }
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn commit(&self) -> &str {
        &self.commit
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

    /// Whether the start of a file is better read from [`Self::folder`] than from the hub.
    pub(crate) fn is_cached(&self, name: &str) -> bool {
        let file = self.cached_file(name, Scrutiny::ChangedFiles);
        self.online.is_none() || file.map_or_else(|| self.has_size(name), |file| file.is_verified())
    }

    /// A file's size, and as much of its start as `is_enough` wants. Nothing is cached.
    pub(crate) fn read_start(
        &self,
        name: &str,
        is_enough: impl Fn(&[u8]) -> bool,
    ) -> Result<(u64, Vec<u8>), LoadError> {
        let client = &self.online.as_ref().expect("without the hub, all files are cached").client;
        let (size, mut start) = (self.files[name].size, Vec::new());
        loop {
            let have = start.len() as u64;
            let wanted = (2 * have).clamp(FIRST_PIECE_BYTES, MAX_HEADER_BYTES).min(size);
            if have == wanted || is_enough(&start) {
                return Ok((size, start));
            }
            client
                .read(&self.commit, (name, size), have..wanted, |bytes| start.write_all(bytes))?;
        }
    }

    /// Puts files of the listing into [`Self::folder`], verified. If any has to be fetched, there
    /// must be room for all, and `check` must pass first.
    pub(crate) fn download(
        &self,
        names: &[String],
        scrutiny: Scrutiny,
        check: impl FnOnce() -> Result<(), LoadError>,
    ) -> Result<(), LoadError> {
        let Some(Online { client, .. }) = &self.online else {
            return names.iter().try_for_each(|name| self.verify_offline(name, scrutiny));
        };
        let mut missing = Vec::new();
        for name in names {
            match self.cached_file(name, scrutiny) {
                Some(file) if file.recover(client)? => {}
                Some(file) => missing.push(file),
                None if scrutiny == Scrutiny::ChangedFiles && self.has_size(name) => {
                    self.verify_offline(name, scrutiny)?;
                }
                None => return Err(self.unverifiable(name)),
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        self.expect_room(missing.iter().map(CachedFile::bytes_left).fold(0, u64::saturating_add))?;
        check()?;
        missing.iter().try_for_each(|file| file.download(client))
    }

    /// Makes this the commit that its branch or tag means without the hub.
    pub(crate) fn record_revision(&self) {
        // A cache that is shared and read-only still works.
        if let Some(Online { revision, .. }) = &self.online
            && *revision != self.commit
            && self.folder.is_dir()
            && let Err(error) = self.cache.set_ref(revision, &self.commit)
        {
            tracing::debug!("cannot record the commit of {}: {error}", self.id);
        }
    }

    fn cached_file<'a>(&'a self, name: &'a str, scrutiny: Scrutiny) -> Option<CachedFile<'a>> {
        self.cached_as(name, self.files.get(name)?, scrutiny)
    }

    /// `None` without a checksum.
    fn cached_as<'a>(
        &'a self,
        name: &'a str,
        ListedFile { size, checksum, git_id }: &'a ListedFile,
        scrutiny: Scrutiny,
    ) -> Option<CachedFile<'a>> {
        let (cache, commit, checksum) = (&self.cache, &self.commit, checksum.as_ref()?);
        let partial = cache.partial(git_id.as_ref().unwrap_or(checksum));
        let (listing, size) = (&self.files, *size);
        Some(CachedFile { cache, commit, listing, name, size, checksum, partial, scrutiny })
    }

    fn has_size(&self, name: &str) -> bool {
        fs::metadata(self.folder.join(name)).is_ok_and(|found| found.len() == self.files[name].size)
    }

    /// Against its blob's name, if it has one. Nothing is removed, since nothing could replace it.
    fn verify_offline(&self, name: &str, scrutiny: Scrutiny) -> Result<(), LoadError> {
        let path = self.folder.join(name);
        let listed =
            ListedFile { size: self.files[name].size, checksum: linked_blob(&path), git_id: None };
        let Some(file) = self.cached_as(name, &listed, scrutiny) else {
            if scrutiny == Scrutiny::EveryByte {
                tracing::warn!(
                    "{name} cannot be checked without the hub: it is not a link to a blob"
                );
            }
            return Ok(());
        };
        if file.is_in_place().map_err(|error| LoadError::at(&path, error))? {
            return Ok(());
        }
        let problem = "the file is damaged or was changed; with the hub in reach, the same command \
                       replaces it";
        Err(LoadError::at(&path, problem))
    }

    fn unverifiable(&self, name: &str) -> LoadError {
        // If the model is gated, the refusal says what to do.
        self.read_start(name, |start| !start.is_empty()).err().unwrap_or_else(|| {
            let id = &self.id;
            LoadError(format!(
                "the hub lists no checksum for {name} of {id}, so it cannot be verified"
            ))
        })
    }

    fn expect_room(&self, needed: u64) -> Result<(), LoadError> {
        let Some(free) = self.cache.free_bytes().filter(|&free| free < needed) else {
            return Ok(());
        };
        Err(LoadError(format!(
            "{} needs {} more on the disk of {}, which has {} free; make room, or set HF_HOME to a \
             folder on another disk",
            self.id,
            human_bytes(needed),
            self.cache.folder().display(),
            human_bytes(free),
        )))
    }
}
