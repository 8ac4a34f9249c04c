//! Where a recording goes. Nothing that is there already is ever written over.

use std::fs::{self, File, FileType, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::error::Error;

/// Checks the path, so that a bad one does not wait for the model. An earlier recording stays as it is.
pub(crate) fn check(path: &Path) -> Result<(), Error> {
    let checked = match fs::metadata(path) {
        Ok(found) if is_stream(found.file_type()) => Ok(()),
        Ok(found) if !found.is_file() => Err(not_a_recording()),
        Ok(_) => {
            File::open(path).and_then(|file| is_empty(&file)).and_then(|_| open(path).map(drop))
        }
        Err(_) => open(path).map(drop),
    };
    checked.map_err(|error| Error::File { path: path.to_owned(), reason: error.to_string() })
}

/// Readies a new recording. What this returns opens it, which for a pipe waits until it has a reader.
pub(crate) fn claim(path: &Path) -> impl FnOnce() -> io::Result<File> + use<> {
    let is_file = !fs::metadata(path).is_ok_and(|found| is_stream(found.file_type()));
    let (file, path) = (is_file.then(|| claim_file(path)), path.to_owned());
    move || file.unwrap_or_else(|| OpenOptions::new().write(true).open(path))
}

fn claim_file(path: &Path) -> io::Result<File> {
    let file = open(path)?;
    // A lock on Windows would also keep the viewer out. There the other server's file is moved.
    let is_in_use = cfg!(unix) && matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if !is_in_use && is_empty(&file)? {
        // Such a file comes from `mktemp` or from a shell's `>`. Only its owner can do this.
        #[cfg(unix)]
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(PRIVATE)).ok();
        return Ok(file);
    }
    // A link keeps pointing at the newest recording.
    let path = fs::canonicalize(path)?;
    let (numbered, spare) = create_numbered(&path)?;
    let (name, other_name) = (path.display(), numbered.display());
    if is_in_use {
        tracing::warn!("another server records in {name}, so this one records in {other_name}");
    } else if let Err(error) = fs::rename(&path, &numbered) {
        tracing::warn!("{name} cannot be moved: {error}; the new recording is {other_name}");
    } else {
        tracing::info!("the earlier recording in {name} is now {other_name}");
        return claim_file(&path);
    }
    Ok(spare)
}

/// For `run.jsonl`, the first of `run.1.jsonl`, `run.2.jsonl` and so on that does not exist.
fn create_numbered(path: &Path) -> io::Result<(PathBuf, File)> {
    let mut number = 0_u64;
    loop {
        number += 1;
        let mut numbered = path.with_extension(number.to_string());
        numbered.add_extension(path.extension().unwrap_or_default());
        match private().create_new(true).open(&numbered) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return Ok((numbered, created?)),
        }
    }
}

/// False for a recording of any version, and an error for any other file.
fn is_empty(file: &File) -> io::Result<bool> {
    let mut start = Vec::new();
    file.take(64).read_to_end(&mut start)?;
    start.retain(|byte| !byte.is_ascii_digit());
    match start.starts_with(br#"{"header":{"version":,"producer":"laguna-rt"#) {
        true => Ok(false),
        false if file.metadata()?.len() == 0 => Ok(true),
        false => Err(not_a_recording()),
    }
}

fn not_a_recording() -> io::Error {
    io::Error::other("this is not a recording, so it is left as it is; pass another --trace-file")
}

fn open(path: &Path) -> io::Result<File> {
    private().create(true).open(path)
}

/// The trace holds users' text, so only the file's owner may read it.
#[cfg(unix)]
const PRIVATE: u32 = 0o600;

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, PRIVATE);
    options.read(true).append(true);
    options
}

/// A pipe or a terminal has no content to lose, unlike a disk's device.
#[cfg(unix)]
fn is_stream(kind: FileType) -> bool {
    use std::os::unix::fs::FileTypeExt;
    kind.is_fifo() || kind.is_char_device()
}

#[cfg(windows)]
fn is_stream(kind: FileType) -> bool {
    !kind.is_file() && !kind.is_dir()
}
