//! A set of named files: on disk, in memory, streamed, or on the hub.

use std::borrow::Cow;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use laguna_compiler::config::gguf::HeaderError;

use super::streamed::{StreamedFile, read_start};
use crate::LoadError;

/// Files by name, such as those that a program embeds.
pub(super) type StaticFiles = &'static [(&'static str, &'static [u8])];

/// What browsers and download tools add to the name of a file until it is whole.
const UNFINISHED: [&str; 5] =
    [".part", ".partial", ".incomplete", ".crdownload", ".downloadInProgress"];

#[derive(Clone)]
pub(super) enum Folder {
    Disk(PathBuf),
    /// With a name for messages.
    Memory(PathBuf, StaticFiles),
    /// The parts of a GGUF.
    Streamed(Vec<Arc<dyn StreamedFile>>),
    /// Only small files and headers are read from here.
    #[cfg(feature = "hub")]
    Hub(Arc<crate::hub::Snapshot>),
}

/// A file of weights.
pub(super) struct File {
    pub path: PathBuf,
    pub size: u64,
    contents: Contents,
    /// If so, `contents` are empty.
    streamed: Option<Arc<dyn StreamedFile>>,
}

enum Contents {
    #[cfg(feature = "native")]
    Mapped(memmap2::Mmap),
    /// For a file on the hub, only its start.
    Bytes(Cow<'static, [u8]>),
}

impl Folder {
    /// For messages.
    pub(super) fn path(&self) -> &Path {
        match self {
            Self::Disk(path) | Self::Memory(path, _) => path,
            Self::Streamed(_) => Path::new(""),
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => Path::new(snapshot.id()),
        }
    }

    /// The files, and those one folder down, sorted.
    pub(super) fn names(&self) -> Vec<String> {
        let mut names = match self {
            Self::Disk(path) => list(path),
            Self::Memory(_, files) => files.iter().map(|(name, _)| (*name).to_owned()).collect(),
            Self::Streamed(files) => files.iter().map(|file| file.name().to_owned()).collect(),
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => snapshot.names(),
        };
        names.sort_unstable();
        names
    }

    pub(super) fn has(&self, name: &str) -> bool {
        match self {
            Self::Disk(path) => path.join(name).is_file(),
            Self::Memory(_, files) => files.iter().any(|(own, _)| *own == name),
            Self::Streamed(files) => streamed(files, name).is_ok(),
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => snapshot.has(name),
        }
    }

    /// Checks that all of a model's `pieces` (shards, or parts) are there.
    pub(super) fn expect_all(&self, kind: &str, pieces: &[String]) -> Result<(), LoadError> {
        let missing: Vec<_> = pieces.iter().filter(|name| !self.has(name)).collect();
        let Some(first) = missing.first() else { return Ok(()) };
        let (missing, all) = (missing.len(), pieces.len());
        let problem =
            format!("the {kind} {first} is missing ({missing} of {all} are); finish the download");
        Err(LoadError::at(self.path(), problem))
    }

    /// A file's text without its byte order mark; `None` if there is no such file.
    pub(super) fn text(&self, name: &str) -> Result<Option<String>, LoadError> {
        if !self.has(name) {
            return Ok(None);
        }
        let path = self.path().join(name);
        let bytes = match self {
            Self::Disk(_) => fs::read(&path),
            Self::Memory(_, files) => embedded(files, name).map(Vec::from),
            Self::Streamed(files) => streamed(files, name).and_then(|it| it.read(0..it.size())),
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => {
                snapshot.download(
                    &[name.to_owned()],
                    crate::hub::Scrutiny::ChangedFiles,
                    || Ok(()),
                )?;
                fs::read(snapshot.folder().join(name))
            }
        };
        let bytes = bytes.map_err(|error| LoadError::at(&path, error))?;
        refuse_pointer(&path, &bytes)?;
        let text = String::from_utf8(bytes)
            .map_err(|_| LoadError::at(&path, "the file is not UTF-8 text; save it as UTF-8"))?;
        Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
    }

    /// Opens a file of weights, and gives its first bytes to `parse` until they hold its header.
    pub(super) fn open<T>(
        &self,
        name: &str,
        parse: impl Fn(&[u8]) -> Result<T, HeaderError>,
    ) -> Result<(File, T), LoadError> {
        let path = self.path().join(name);
        // aria2 gives the file its final name and size from the start.
        if self.has(&format!("{name}.aria2")) {
            return Err(LoadError::at(&path, "aria2 has not finished this file; let it finish"));
        }
        let whole = |contents: io::Result<Contents>| {
            let contents = contents.map_err(|error| LoadError::at(&path, error))?;
            Ok::<_, LoadError>((contents.len() as u64, contents))
        };
        let is_enough = |start: &[u8]| !matches!(parse(start), Err(HeaderError::Truncated));
        let mut source = None;
        let (size, contents) = match self {
            Self::Streamed(files) => {
                let file = streamed(files, name).map_err(|error| LoadError::at(&path, error))?;
                let start = read_start(file.as_ref(), is_enough);
                source = Some(file.clone());
                (file.size(), whole(start.map(|start| Contents::Bytes(start.into())))?.1)
            }
            Self::Disk(_) => whole(map(&path))?,
            Self::Memory(_, files) => {
                whole(embedded(files, name).map(|bytes| Contents::Bytes(bytes.into())))?
            }
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) if snapshot.is_cached(name) => {
                whole(map(&snapshot.folder().join(name)))?
            }
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => {
                let (size, start) = snapshot.read_start(name, is_enough)?;
                (size, Contents::Bytes(start.into()))
            }
        };
        let mut file = File { path, size, contents, streamed: source };
        refuse_pointer(&file.path, &file.contents)?;
        let header = parse(&file.contents);
        if file.streamed.is_some() {
            file.contents = Contents::Bytes(Cow::default());
        }
        match header {
            Ok(header) => Ok((file, header)),
            Err(HeaderError::Truncated) => Err(file.truncated(None)),
            Err(HeaderError::Invalid(problem)) => Err(LoadError::at(&file.path, problem)),
        }
    }
}

/// Whether `name` is that of a download in progress, and of `file` if one is given.
pub(super) fn is_unfinished(name: &str, file: Option<&str>) -> bool {
    let mut stems = UNFINISHED.iter().filter_map(|suffix| name.strip_suffix(suffix));
    stems.any(|stem| file.is_none_or(|file| stem == file))
}

/// The files in `folder` and one level below it, but for hidden ones.
fn list(folder: &Path) -> Vec<String> {
    let entries = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| !name.starts_with('.')).collect::<Vec<_>>()
    };
    let with_children = |name: String| {
        let children = entries(&folder.join(&name));
        let children = children.iter().map(|child| format!("{name}/{child}"));
        children.chain([name.clone()]).collect::<Vec<_>>()
    };
    let all = entries(folder).into_iter().flat_map(with_children);
    all.filter(|name| folder.join(name).is_file()).collect()
}

fn embedded(files: StaticFiles, name: &str) -> io::Result<&'static [u8]> {
    let file = files.iter().find(|(own, _)| *own == name);
    Ok(file.ok_or(io::ErrorKind::NotFound)?.1)
}

fn streamed<'a>(
    files: &'a [Arc<dyn StreamedFile>],
    name: &str,
) -> io::Result<&'a Arc<dyn StreamedFile>> {
    Ok(files.iter().find(|file| file.name() == name).ok_or(io::ErrorKind::NotFound)?)
}

fn refuse_pointer(path: &Path, contents: &[u8]) -> Result<(), LoadError> {
    if contents.starts_with(b"version https://git-lfs") {
        let problem = "a Git LFS pointer, not the file itself; run `git lfs pull` in its folder";
        return Err(LoadError::at(path, problem));
    }
    Ok(())
}

#[cfg(feature = "native")]
#[expect(unsafe_code)]
fn map(path: &Path) -> io::Result<Contents> {
    // SAFETY: the mapping is read-only, and `Checkpoint::open` asks that the files stay unchanged
    // while they are mapped. No loader can guard against another process rewriting them.
    unsafe { memmap2::Mmap::map(&fs::File::open(path)?) }.map(Contents::Mapped)
}

#[cfg(not(feature = "native"))]
fn map(path: &Path) -> io::Result<Contents> {
    Ok(Contents::Bytes(fs::read(path)?.into()))
}

impl std::ops::Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            #[cfg(feature = "native")]
            Self::Mapped(mapping) => mapping,
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl File {
    /// `None` unless the file is streamed.
    pub(super) fn fetch(&self, range: Range<u64>) -> Result<Option<Vec<u8>>, LoadError> {
        let bytes = self.streamed.as_ref().map(|file| file.read(range)).transpose();
        bytes.map_err(|error| LoadError::at(&self.path, error))
    }

    /// Empty if the file is streamed, or is on the hub and that part has not been fetched.
    pub(super) fn bytes(&self, range: &Range<u64>) -> &[u8] {
        self.contents.get(range.start as usize..range.end as usize).unwrap_or_default()
    }

    /// `expected` is the size that the header gives, if that much of it is there.
    pub(super) fn truncated(&self, expected: Option<u64>) -> LoadError {
        let expected = expected.map_or("more".into(), |bytes| bytes.to_string());
        let problem = format!(
            "the file is truncated or damaged: it has {} bytes, and its header describes \
             {expected}; finish the download, or download it again",
            self.size,
        );
        LoadError::at(&self.path, problem)
    }

    /// Lets the system take back the mapped pages of `bytes`, a part of this file, so that loading
    /// holds a piece of a model at a time.
    #[cfg(all(feature = "native", unix))]
    #[expect(unsafe_code)]
    pub(super) fn release(&self, bytes: &[u8]) {
        let Contents::Mapped(mapping) = &self.contents else { return };
        let offset = bytes.as_ptr().addr() - mapping.as_ptr().addr();
        // SAFETY: the mapping is shared and read-only, so a later read finds the same bytes again.
        let advised = unsafe {
            mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, bytes.len())
        };
        if let Err(error) = advised {
            tracing::debug!("could not release pages of {}: {error}", self.path.display());
        }
    }

    #[cfg(not(all(feature = "native", unix)))]
    pub(super) fn release(&self, _: &[u8]) {}
}
