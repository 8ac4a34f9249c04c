//! Which files of a repository make a model, and when the cache stands in for the hub.

use laguna_compiler::tensors::Role;

use super::name::HubName;
use super::{CONFIG, ModelFiles, ModelName, has_safetensors};
use crate::LoadError;
use crate::checkpoint::folder::Folder;
use crate::checkpoint::{Checkpoint, gguf};
use crate::hub::{Patience, Repository, Scrutiny, Snapshot};

impl ModelFiles {
    /// Downloads a model from huggingface.co, as [`Self::locate`] does. But it reads every byte
    /// that the cache already has, replaces what is damaged, and does not fall back on the cache
    /// when the hub cannot be asked.
    pub fn pull<'a>(name: impl Into<ModelName<'a>>) -> Result<Self, LoadError> {
        Self::pull_as(name.into(), Role::Target)
    }

    /// The same, but where a target and its drafter lie together, the drafter.
    pub fn pull_drafter<'a>(name: impl Into<ModelName<'a>>) -> Result<Self, LoadError> {
        Self::pull_as(name.into(), Role::Drafter)
    }

    fn pull_as(name: ModelName, role: Role) -> Result<Self, LoadError> {
        let name = name.on_hub().ok_or_else(|| {
            let why =
                if name.is_local() { "is already on this machine" } else { "is not a model's id" };
            LoadError(format!(
                "{} {why}; only a huggingface.co id like ORG/REPO can be pulled",
                name.text()
            ))
        })?;
        let repository = Repository::new(name.id, name.revision)?;
        let files = match repository.offline_variable() {
            Some(_) => Self::on_hub(name, role).inspect(Self::log_warnings)?,
            None => Self::in_snapshot(repository.ask_hub(Patience::Full)?, name, role)?,
        };
        files.downloaded_with(Scrutiny::EveryByte)
    }

    pub(super) fn on_hub(name: HubName, role: Role) -> Result<Self, LoadError> {
        let repository = Repository::new(name.id, name.revision)?;
        let cached = || repository.cached().map(|snapshot| Self::in_snapshot(snapshot, name, role));
        let whole = cached().flatten().find(|files| files.needed().is_ok());
        let mut warnings = Vec::new();
        let reason = if let Some(variable) = repository.offline_variable() {
            format!("{variable} is set")
        } else {
            match repository.ask_hub(if whole.is_some() { Patience::Brief } else { Patience::Full })
            {
                Ok(snapshot) => return Self::in_snapshot(snapshot, name, role),
                Err(error) if cached().next().is_none() => return Err(error),
                Err(error) => warnings.push(format!("{error}; using the cached copy")),
            }
            "the hub cannot be asked".to_owned()
        };
        if let Some(whole) = whole {
            if let Folder::Hub(snapshot) = &whole.folder {
                warnings.extend(repository.stand_in_warning(snapshot));
            }
            return Ok(Self { warnings, ..whole });
        }
        // A config is enough for a plan, and else the error names what is missing.
        let incomplete = cached().next();
        let incomplete = incomplete
            .ok_or_else(|| LoadError(format!("{name} is not in the cache, and {reason}")))?;
        warnings.push(format!("the cached copy of {name} is incomplete, and {reason}"));
        match incomplete {
            Ok(files) => Ok(Self { warnings, ..files }),
            Err(error) => Err(LoadError(format!("{error} ({})", warnings.join("; ")))),
        }
    }

    fn in_snapshot(snapshot: Snapshot, name: HubName, role: Role) -> Result<Self, LoadError> {
        let folder = Folder::Hub(snapshot.into());
        if name.tag.is_none() && has_safetensors(&folder) {
            return Ok(Self::new(folder, None));
        }
        let gguf = gguf::choose(&folder.names(), name.tag, role);
        let gguf = gguf.map_err(|problem| LoadError::at(folder.path(), problem))?;
        Ok(Self::new(folder, gguf))
    }

    /// The files that running the model reads.
    fn needed(&self) -> Result<Vec<String>, LoadError> {
        const TEMPLATE: &str = "chat_template.jinja";
        let (optional, weights): (&[&str], _) = match &self.gguf {
            Some(first) => (&[TEMPLATE], gguf::parts(&self.folder, first)?),
            None => (
                &[
                    CONFIG,
                    "tokenizer.json",
                    "tokenizer_config.json",
                    "generation_config.json",
                    TEMPLATE,
                ],
                self.shards()?,
            ),
        };
        let present = optional.iter().filter(|name| self.folder.has(name));
        Ok(present.map(|&name| name.to_owned()).chain(weights).collect())
    }

    pub(super) fn downloaded(self) -> Result<Self, LoadError> {
        self.downloaded_with(Scrutiny::ChangedFiles)
    }

    fn downloaded_with(self, scrutiny: Scrutiny) -> Result<Self, LoadError> {
        let Folder::Hub(snapshot) = &self.folder else { return Ok(self) };
        // What would be refused after an hour's download is refused before it.
        snapshot.download(&self.needed()?, scrutiny, || Checkpoint::from_files(&self).map(drop))?;
        snapshot.record_revision();
        Ok(Self { folder: Folder::Disk(snapshot.folder().to_owned()), ..self })
    }
}
