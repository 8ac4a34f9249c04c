//! Files that only save time: compiled kernels, and the results of tuning.
//!
//! A file is a checksum and the contents, and appears whole or not at all. One that is damaged or
//! stale reads as missing, and one that cannot be written is made again the next time.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: Option<PathBuf>,
}

pub(crate) struct HeldByAnother;

impl DiskCache {
    /// In the folder that `variable` names, or else in `laguna-rt/{name}` of the user's caches.
    pub fn new(variable: &str, name: &str) -> Self {
        let named = std::env::var_os(variable).filter(|folder| !folder.is_empty());
        let usual = || Some(dirs::cache_dir()?.join("laguna-rt").join(name));
        Self { folder: named.map(PathBuf::from).or_else(usual) }
    }

    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()) }
    }

    /// The contents, if they were written with the same `version`: all that they depend on.
    pub fn read(&self, name: &str, version: &str) -> Option<Vec<u8>> {
        let file = std::fs::read(self.folder.as_ref()?.join(name)).ok()?;
        let (stored, contents) = file.split_first_chunk()?;
        (*stored == checksum(name, version, contents)).then(|| contents.to_vec())
    }

    pub fn write(&self, name: &str, version: &str, contents: &[u8]) {
        self.store(name, version, contents, |_| Ok(()));
    }

    /// The file is on the disk when this returns, for a step that may hang the machine.
    pub(crate) fn write_durably(&self, name: &str, version: &str, contents: &[u8]) {
        self.store(name, version, contents, File::sync_all);
    }

    /// Keeps other processes out until the file is dropped or this process ends. It is `Ok(None)`
    /// where there can be no lock, as in a folder that is read-only.
    pub(crate) fn lock(&self, name: &str) -> Result<Option<File>, HeldByAnother> {
        let file = self.folder.as_ref().and_then(|folder| {
            std::fs::create_dir_all(folder).and_then(|()| File::create(folder.join(name))).ok()
        });
        match file.as_ref().map(File::try_lock) {
            Some(Err(TryLockError::WouldBlock)) => Err(HeldByAnother),
            _ => Ok(file),
        }
    }

    fn store(
        &self,
        name: &str,
        version: &str,
        contents: &[u8],
        finish: fn(&File) -> std::io::Result<()>,
    ) {
        let write = || -> std::io::Result<()> {
            let Some(folder) = &self.folder else { return Ok(()) };
            std::fs::create_dir_all(folder)?;
            // With the usual permissions, so that a cache can be shared.
            let create = |path: &_| File::create_new(path);
            let mut file = tempfile::Builder::new().make_in(folder, create)?;
            file.write_all(&checksum(name, version, contents))?;
            file.write_all(contents)?;
            finish(&file.persist(folder.join(name))?)
        };
        if let Err(error) = write() {
            tracing::debug!("{name} is not cached: {error}");
        }
    }
}

/// Some texts as 32 hexadecimal digits, for a file's name or version.
pub fn digest<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let digest = texts.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    digest[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// It covers the name, so that a sound file under another's name is not taken.
fn checksum(name: &str, version: &str, contents: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(name).chain_update(version).chain_update(contents).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_file_of_its_own_name_and_version_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::at(folder.path());
        cache.write("a", "1", b"machine code");
        assert_eq!(cache.read("a", "1").unwrap(), b"machine code");
        assert_eq!(cache.read("a", "2"), None);

        let sound = std::fs::read(folder.path().join("a")).unwrap();
        std::fs::write(folder.path().join("b"), &sound).unwrap();
        assert_eq!(cache.read("b", "1"), None);
        for index in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[index] ^= 1;
            for damaged in [&flipped[..], &sound[..index]] {
                std::fs::write(folder.path().join("a"), damaged).unwrap();
                assert_eq!(cache.read("a", "1"), None);
            }
        }
    }
}
