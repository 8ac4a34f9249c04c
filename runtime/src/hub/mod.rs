//! Reads repositories on the Hugging Face Hub, and downloads their files into its standard cache.
//!
//! A [`Repository`] gives a [`Snapshot`], which is one commit: the hub's, or one from the cache.
//! Nothing here knows what the files hold.

mod cache;
mod cached_file;
mod checksum;
mod client;
mod environment;
mod failure;
mod http;
mod retry;
mod snapshot;

use std::path::PathBuf;

use cache::Cache;
pub(crate) use cached_file::Scrutiny;
use client::Client;
use environment::Environment;
pub(crate) use retry::Patience;
pub(crate) use snapshot::Snapshot;

use crate::LoadError;
use crate::paths::is_inside;

const DEFAULT_BRANCH: &str = "main";

/// A model's repository, at a branch, tag or commit.
pub(crate) struct Repository {
    id: String,
    revision: String,
    environment: Environment,
    cache: Cache,
}

impl Repository {
    /// `id` is `ORG/REPO`. The hub is not asked yet.
    pub(crate) fn new(id: &str, revision: Option<&str>) -> Result<Self, LoadError> {
        let revision = revision.unwrap_or(DEFAULT_BRANCH);
        // It becomes a part of a URL, and a path in the cache.
        if !is_inside(revision) || revision.split('/').any(|part| matches!(part, "" | ".")) {
            return Err(LoadError(format!("`{revision}` is not a branch, tag or commit")));
        }
        let environment = Environment::read()?;
        let cache = Cache::new(&environment, id);
        Ok(Self { id: id.to_owned(), revision: revision.to_owned(), environment, cache })
    }

    /// The variable that forbids asking the hub, if one does.
    pub(crate) fn offline_variable(&self) -> Option<&'static str> {
        self.environment.offline_variable
    }

    /// The commit that the revision names now.
    pub(crate) fn ask_hub(&self, patience: Patience) -> Result<Snapshot, LoadError> {
        let client = Client::new(&self.environment, &self.id)?;
        let commit = client.commit(&self.revision, patience)?;
        let files = client.list(&commit, patience)?;
        Ok(Snapshot::on_hub(client, self.cache.clone(), &self.revision, commit, files))
    }

    /// The cached commits that may stand for the revision, the best first. Only the default branch
    /// takes others than its own, since an earlier commit may hold another of its GGUFs.
    pub(crate) fn cached(&self) -> impl Iterator<Item = Snapshot> {
        let own = self.cache.snapshot_of(&self.revision);
        let mut others: Vec<PathBuf> = self.cache.snapshots();
        others.retain(|other| self.revision == DEFAULT_BRANCH && Some(other) != own.as_ref());
        let folders = own.into_iter().chain(others);
        folders.map(|folder| Snapshot::in_cache(&self.id, self.cache.clone(), folder))
    }

    /// For a cached commit that is not the one that the revision was last seen at.
    pub(crate) fn stand_in_warning(&self, snapshot: &Snapshot) -> Option<String> {
        let (id, revision, commit) = (&self.id, &self.revision, snapshot.commit());
        (self.cache.snapshot_of(revision).as_deref() != Some(snapshot.folder())).then(|| {
            format!("the cache has no whole copy of {id} at {revision}; using commit {commit}")
        })
    }
}
