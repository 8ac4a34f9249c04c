//! From what a user calls a model to its files.

use std::path::Path;

use laguna_compiler::tensors::Role;

use super::on_disk::absent;
use super::{ModelFiles, ModelName};
use crate::checkpoint::{Checkpoint, dimensions};
use crate::{LoadError, builtin};

impl ModelFiles {
    /// The model at a path, or the cached copy of a huggingface.co id, downloaded first if need be.
    /// `ORG/REPO:Q4_K_M` picks one of a repository's GGUFs, and a [`ModelName`] can pick a
    /// revision.
    pub fn locate<'a>(name: impl Into<ModelName<'a>>) -> Result<Self, LoadError> {
        let files = Self::find(name.into(), Role::Target).inspect(Self::log_warnings)?;
        // The tokenizer is read before the weights, and its absence would hide these mistakes.
        if files.gguf.is_none() && files.config()?["dflash_config"].is_object() {
            Checkpoint::from_config(&files)?.target_config()?;
        }
        files.downloaded()
    }

    /// The same, but where a target and its drafter lie together, the drafter.
    pub fn locate_drafter<'a>(name: impl Into<ModelName<'a>>) -> Result<Self, LoadError> {
        Self::find(name.into(), Role::Drafter).inspect(Self::log_warnings)?.downloaded()
    }

    /// Downloads nothing large: the weights of a model on the hub cannot be read through the
    /// result.
    pub(in crate::checkpoint) fn find(name: ModelName, role: Role) -> Result<Self, LoadError> {
        let files = Self::find_as_stored(name, role)?;
        if name.has_overrides() { files.with_overrides(name.overrides()) } else { Ok(files) }
    }

    fn find_as_stored(name: ModelName, role: Role) -> Result<Self, LoadError> {
        if let Some(name) = name.on_hub() {
            return Self::on_hub(name, role);
        }
        name.expect_no_revision()?;
        let (name, path) = (name.text(), Path::new(name.text()));
        if name == builtin::NAME {
            let (label, files) = builtin::files(role);
            return Self::in_memory(label, files);
        }
        if path.exists() {
            return Self::on_disk(path, role);
        }
        if dimensions::config(name).is_some() {
            return Err(LoadError(format!(
                "{name} stands for a model's dimensions and has no weights; pass \
                 --load-format dummy"
            )));
        }
        Err(absent(path))
    }
}

#[cfg(not(feature = "hub"))]
impl ModelFiles {
    fn on_hub(name: super::name::HubName, _: Role) -> Result<Self, LoadError> {
        Err(LoadError(format!("{name}: no such folder, and this build cannot download models")))
    }

    fn downloaded(self) -> Result<Self, LoadError> {
        Ok(self)
    }
}
