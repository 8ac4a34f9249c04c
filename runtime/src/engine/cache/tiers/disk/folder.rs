//! The files of the disk tier.
//!
//! A file is named by its page's hash and pool. It holds [`MAGIC`], a checksum of its name and its
//! page, and the page. One that a crash cut short or left unwritten fails that like any other damage,
//! so none is synced or renamed.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use laguna_compiler::plan::Pool;
use twox_hash::XxHash3_128;

use super::Key;

const NAME: &str = crate::TierSizes::FOLDER;
const LOCK: &str = "lock";
/// It ends in the version of the format.
const MAGIC: [u8; 8] = *b"LAGUNKV1";
const HEADER_BYTES: usize = MAGIC.len() + size_of::<u128>();
const EXTENSIONS: [(Pool, &str); 2] = [(Pool::Full, "full"), (Pool::Sliding, "sliding")];

/// The disk keeps one part in so many free, up to so much.
const SPARE_DIVISOR: u64 = 20;
const MOST_SPARE_BYTES: u64 = 8 << 30;

/// While it is there, no other process uses the folder.
pub(super) struct Folder {
    path: PathBuf,
    _lock: File,
}

pub(super) fn file_bytes(page_bytes: usize) -> u64 {
    (HEADER_BYTES + page_bytes) as u64
}

impl Folder {
    pub(super) fn open(parent: &Path) -> io::Result<Self> {
        let (path, mut builder) = (parent.join(NAME), DirBuilder::new());
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&path)?;
        make_private(&path)?;
        let lock = private_file().create(true).open(path.join(LOCK))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(io::Error::other("another process is using it")),
            locked => Ok(locked.map(|()| Self { path, _lock: lock })?),
        }
    }

    /// Whether nobody has deleted it.
    pub(super) fn is_there(&self) -> bool {
        self.path.join(LOCK).exists()
    }

    /// Each page's last use and its file's length.
    pub(super) fn list(&self) -> io::Result<Vec<(Key, SystemTime, u64)>> {
        let describe = |entry: fs::DirEntry| {
            let (key, metadata) = (key_of(entry.file_name().to_str()?)?, entry.metadata().ok()?);
            Some((key, metadata.modified().ok()?, metadata.len()))
        };
        Ok(fs::read_dir(&self.path)?.flatten().filter_map(describe).collect())
    }

    pub(super) fn read(&self, key: Key, page_bytes: usize) -> io::Result<Vec<u8>> {
        let mut file = File::open(self.path.join(name_of(key)))?;
        let (mut stored, mut page) = ([0; HEADER_BYTES], Vec::with_capacity(page_bytes));
        file.read_exact(&mut stored)?;
        file.take(page_bytes as u64).read_to_end(&mut page)?;
        if page.len() != page_bytes || stored[..] != header(key, &page) {
            return Err(io::Error::other("its checksum is wrong"));
        }
        Ok(page)
    }

    pub(super) fn write(&self, key: Key, page: &[u8], used: SystemTime) -> io::Result<()> {
        self.remove(key);
        let mut file = private_file().create_new(true).open(self.path.join(name_of(key)))?;
        let written = file.write_all(&header(key, page)).and_then(|()| file.write_all(page));
        written.and_then(|()| file.set_modified(used)).inspect_err(|_| self.remove(key))
    }

    pub(super) fn touch(&self, key: Key, used: SystemTime) -> io::Result<()> {
        private_file().open(self.path.join(name_of(key)))?.set_modified(used)
    }

    /// A file that stays is listed again at the next start.
    pub(super) fn remove(&self, key: Key) {
        fs::remove_file(self.path.join(name_of(key))).ok();
    }

    /// What the tier may occupy, given that it has `occupied` now, so that the disk keeps some room.
    pub(super) fn room(&self, occupied: u64) -> u64 {
        disk_space(&self.path).map_or(u64::MAX, |(available, total)| {
            (occupied + available).saturating_sub((total / SPARE_DIVISOR).min(MOST_SPARE_BYTES))
        })
    }
}

fn header(key: Key, page: &[u8]) -> Vec<u8> {
    // The name is covered, so that a sound file under another's name is not taken.
    let seed = XxHash3_128::oneshot(name_of(key).as_bytes()) as u64;
    [&MAGIC[..], &XxHash3_128::oneshot_with_seed(seed, page).to_le_bytes()].concat()
}

fn name_of((pool, hash): Key) -> String {
    let [high, low] = [0, 1].map(|half| u128::from_be_bytes(hash.as_chunks().0[half]));
    format!("{high:032x}{low:032x}.{}", EXTENSIONS[pool as usize].1)
}

fn key_of(name: &str) -> Option<Key> {
    let (digits, extension) = name.split_once('.')?;
    let &(pool, _) = EXTENSIONS.iter().find(|&&(_, own)| own == extension)?;
    let half = |digits| u128::from_str_radix(digits, 16).ok().map(u128::to_be_bytes);
    let (high, low) = digits.split_at_checked(32)?;
    let key = (pool, [half(high)?, half(low)?].as_flattened().try_into().ok()?);
    (name_of(key) == name).then_some(key)
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}

/// In a place such as /tmp, another user may have made it first, to read pages or to plant them.
#[cfg(all(unix, feature = "native"))]
fn make_private(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    let folder = fs::symlink_metadata(path)?;
    if !folder.is_dir() || folder.uid() != tempfile::tempfile_in(path)?.metadata()?.uid() {
        return Err(io::Error::other(format!("{NAME} in it is a link, or another user's")));
    }
    let is_private = || fs::metadata(path).is_ok_and(|folder| folder.mode() & 0o077 == 0);
    if !is_private() {
        fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
    }
    is_private()
        .then_some(())
        .ok_or_else(|| io::Error::other("its file system cannot keep other users out"))
}

/// On Windows it inherits who may read it.
#[cfg(not(all(unix, feature = "native")))]
fn make_private(_: &Path) -> io::Result<()> {
    Ok(())
}

/// The bytes that are available, and all. Some network file systems give none.
#[cfg(feature = "native")]
fn disk_space(path: &Path) -> Option<(u64, u64)> {
    let disk = fs4::statvfs(path).ok().filter(|disk| disk.total_space() > 0)?;
    Some((disk.available_space(), disk.total_space()))
}

#[cfg(not(feature = "native"))]
fn disk_space(_: &Path) -> Option<(u64, u64)> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_file_under_its_own_name_is_read() {
        let parent = tempfile::tempdir().unwrap();
        let folder = Folder::open(parent.path()).unwrap();
        let (key, page) = ((Pool::Sliding, [7; 32]), *b"sixteen of bytes");
        folder.write(key, &page, SystemTime::UNIX_EPOCH).unwrap();
        fs::write(folder.path.join("notes.full"), "").unwrap();
        assert_eq!(folder.list().unwrap(), [(key, SystemTime::UNIX_EPOCH, file_bytes(16))]);
        assert_eq!(folder.read(key, 16).unwrap(), page);

        let path = folder.path.join(name_of(key));
        let sound = fs::read(&path).unwrap();
        for other in [(Pool::Full, key.1), (key.0, [8; 32])] {
            fs::write(folder.path.join(name_of(other)), &sound).unwrap();
            assert!(folder.read(other, 16).is_err());
        }
        for index in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[index] ^= 1;
            for damaged in [&flipped[..], &sound[..index]] {
                fs::write(&path, damaged).unwrap();
                assert!(folder.read(key, 16).is_err());
            }
        }
    }
}
