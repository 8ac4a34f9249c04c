//! What both checkpoints and downloads need to know of paths.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// Whether a name from an index or a listing stays inside its folder.
pub(crate) fn is_inside(name: &str) -> bool {
    Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// For a repository's folder in the hub's cache, the commit that a branch or tag was last seen at.
pub(crate) fn snapshot_of_ref(repository: &Path, name: &str) -> Option<PathBuf> {
    let commit = fs::read_to_string(repository.join("refs").join(name)).ok()?;
    let commit = Some(commit.trim()).filter(|commit| !commit.is_empty())?;
    Some(repository.join("snapshots").join(commit)).filter(|snapshot| snapshot.is_dir())
}
