//! Blocking requests to the hub, each with a time limit.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;
use std::{env, io};

use futures_util::TryStreamExt;
use hf_hub::repository::RepoTreeEntry;
use hf_hub::repository::download::HFByteStream;
use hf_hub::{HFClient, HFError, HFRepository, HFResult, RepoTypeModel};
use tokio::runtime::{Builder, Runtime};

use crate::LoadError;
use crate::checkpoint::model_files::is_inside;

/// How long an answer, or the next piece of one, may take. A mirror may first fetch the whole file.
pub(super) const PATIENCE: Duration = Duration::from_secs(300);
/// The hub's CDN refuses to send more than 50 GB in one answer.
const MAX_ANSWER_BYTES: u64 = 1 << 30;
/// A transfer is given up after this many answers in a row that broke off before their first byte.
const MAX_FRUITLESS: u32 = 3;

#[derive(PartialEq)]
pub(super) struct RemoteFile {
    /// Git's, which changes with the contents.
    pub id: String,
    pub size: u64,
    /// Kept in Git LFS.
    pub is_large: bool,
}

pub(super) struct Client {
    id: String,
    client: HFClient,
    repository: HFRepository<RepoTypeModel>,
    honours_ranges: OnceLock<bool>,
}

/// Works on any thread, even within another program's runtime.
fn wait<T>(patience: Duration, request: impl Future<Output = HFResult<T>>) -> HFResult<T> {
    static RUNTIME: LazyLock<io::Result<Runtime>> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());
    let _context = RUNTIME.as_ref().map_err(|error| HFError::Other(error.to_string()))?.enter();
    let late = |_| HFError::Other(format!("no answer in {patience:?}"));
    pollster::block_on(tokio::time::timeout(patience, request)).map_err(late)?
}

impl Client {
    pub(super) fn new(id: &str) -> Result<Self, LoadError> {
        let mut builder = HFClient::builder().retry_max_attempts(3);
        // With none of these set, as is usual on Windows, `hf-hub` would put the cache under /tmp.
        let places = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"];
        if places.iter().all(|place| env::var_os(place).is_none())
            && let Some(home) = env::home_dir()
        {
            builder = builder.cache_dir(home.join(".cache").join("huggingface").join("hub"));
        }
        let client = builder.build().map_err(|error| match error {
            HFError::Url(error) => LoadError(format!("HF_ENDPOINT is not a valid URL: {error}")),
            error => LoadError(format!("cannot set up downloads: {error}")),
        })?;
        let (owner, name) = hf_hub::split_id(id);
        let repository = client.model(owner, name);
        Ok(Self { id: id.to_owned(), client, repository, honours_ranges: OnceLock::new() })
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn cache_folder(&self) -> &Path {
        self.client.cache_dir()
    }

    pub(super) fn newest_commit(&self, patience: Duration) -> Result<String, LoadError> {
        let info = wait(patience, self.repository.info().revision("main").send());
        let commit = info.map_err(|error| self.explain("the files", &error))?.sha;
        let commit = commit.filter(|commit| is_hash(commit));
        commit.ok_or_else(|| LoadError(format!("the hub names no commit for {}", self.id)))
    }

    /// Names and ids become paths in the cache, so those that would leave it are dropped.
    pub(super) fn list(&self, commit: &str) -> Result<BTreeMap<String, RemoteFile>, LoadError> {
        let tree = self.repository.list_tree().revision(commit).recursive(true);
        let entries = wait(PATIENCE, async { tree.send()?.try_collect::<Vec<_>>().await });
        let file = |entry| match entry {
            RepoTreeEntry::File { oid, size, path, lfs, .. }
                if is_hash(&oid) && is_inside(&path) =>
            {
                Some((path, RemoteFile { id: oid, size, is_large: lfs.is_some() }))
            }
            _ => None,
        };
        let entries = entries.map_err(|error| self.explain("the files", &error))?;
        Ok(entries.into_iter().filter_map(file).collect())
    }

    /// Gives `sink` a range of a file in order, asking again for the rest when an answer breaks off.
    pub(super) fn read(
        &self,
        commit: &str,
        name: &str,
        mut range: Range<u64>,
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<(), LoadError> {
        let failed = |error| self.explain(name, &error);
        let mut fruitless = 0;
        while !range.is_empty() {
            let first = range.start;
            let is_ranged = first == 0 || self.honours_ranges(commit, name).map_err(failed)?;
            let mut unwanted = if is_ranged { 0 } else { first };
            let asked = first..range.end.min(first.saturating_add(MAX_ANSWER_BYTES));
            let mut answer = self.request(commit, name, asked).map_err(failed)?;
            let broke_off = loop {
                let piece = match wait(PATIENCE, answer.try_next()) {
                    Ok(Some(piece)) => piece,
                    Ok(None) => break HFError::Other("the file ends early".into()),
                    Err(error) => break error,
                };
                let skipped = unwanted.min(piece.len() as u64);
                let taken = (piece.len() as u64 - skipped).min(range.end - range.start);
                sink(&piece[skipped as usize..][..taken as usize])
                    .map_err(|error| failed(error.into()))?;
                (unwanted, range.start) = (unwanted - skipped, range.start + taken);
                if range.is_empty() {
                    return Ok(());
                }
            };
            fruitless = if range.start == first { fruitless + 1 } else { 0 };
            if fruitless == MAX_FRUITLESS {
                let error = failed(broke_off);
                return Err(LoadError(format!("{error}; the same command goes on from here")));
            }
        }
        Ok(())
    }

    fn request(&self, commit: &str, name: &str, range: Range<u64>) -> HFResult<HFByteStream> {
        let request = self.repository.download_file_stream().filename(name).revision(commit);
        Ok(wait(PATIENCE, request.range(range).send())?.1)
    }

    /// Some mirrors answer with the whole file, and `hf-hub` does not pass the status on.
    fn honours_ranges(&self, commit: &str, name: &str) -> HFResult<bool> {
        if let Some(&known) = self.honours_ranges.get() {
            return Ok(known);
        }
        let (mut answer, mut bytes) = (self.request(commit, name, 0..1)?, 0);
        while bytes <= 1
            && let Some(piece) = wait(PATIENCE, answer.try_next())?
        {
            bytes += piece.len();
        }
        Ok(*self.honours_ranges.get_or_init(|| bytes == 1))
    }

    fn explain(&self, file: &str, error: &HFError) -> LoadError {
        let id = &self.id;
        LoadError(match error {
            // The hub answers alike for a private model and for one that does not exist.
            HFError::AuthRequired { .. } => format!(
                "{id} is not a folder, and the hub has no public model of that name; \
                 if it is private or gated, set HF_TOKEN to a valid token"
            ),
            HFError::Forbidden { .. } => format!(
                "the hub refuses access to {id}; if it is gated, accept its terms on its page \
                 and set HF_TOKEN"
            ),
            HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
                format!("{id} is not a folder, and the hub has no such model")
            }
            HFError::Request { source, .. } => {
                let mut cause: &dyn std::error::Error = source;
                while let Some(deeper) = cause.source() {
                    cause = deeper;
                }
                format!("cannot reach the hub for {file} of {id}: {cause}")
            }
            _ => format!("cannot download {file} of {id}: {error}"),
        })
    }
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
