//! Where a model's files are, and the small ones among them.

mod locate;
mod name;
mod on_disk;
#[cfg(feature = "hub")]
mod on_hub;
mod shards;

use std::fmt;
use std::path::PathBuf;

pub use name::ModelName;
use serde_json::{Map, Value};

use super::folder::{Folder, is_unfinished};
use super::gguf;
use super::overrides::Overrides;
use crate::LoadError;

pub(super) const CONFIG: &str = "config.json";
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Where a model's files are: a folder of safetensors with their config, or a GGUF.
#[derive(Clone)]
pub struct ModelFiles {
    pub(super) folder: Folder,
    /// The name of the GGUF, or of its first part.
    pub(super) gguf: Option<String>,
    /// Where these are not quite the files that were asked for, why.
    pub(super) warnings: Vec<String>,
    overrides: Overrides,
}

impl ModelFiles {
    fn new(folder: Folder, gguf: Option<String>) -> Self {
        Self { folder, gguf, warnings: Vec::new(), overrides: Overrides::default() }
    }

    fn with_overrides(mut self, overrides: Overrides) -> Result<Self, LoadError> {
        let own = match self.gguf_keys()? {
            Some(keys) => keys,
            None => self.config()?.as_object().cloned().unwrap_or_default(),
        };
        self.warnings.extend(overrides.new_keys(&own).iter().map(|key| {
            format!("the checkpoint has no `{key}` to override; if misspelt, it has no effect")
        }));
        Ok(Self { overrides, ..self })
    }

    /// The keys of the GGUF's header, with the user's in place of its own.
    pub(super) fn overridden(
        &self,
        mut keys: Map<String, Value>,
    ) -> Result<Map<String, Value>, LoadError> {
        let applied = self.overrides.apply_to_gguf(&mut keys);
        applied.map(|()| keys).map_err(|problem| LoadError::at(&self.path(), problem))
    }

    fn log_warnings(&self) {
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }

    /// For messages: the GGUF, or else the folder.
    pub fn path(&self) -> PathBuf {
        self.gguf.as_ref().map_or_else(|| self.folder.path().to_owned(), |name| self.path_of(name))
    }

    /// For messages: one of the files.
    #[doc(hidden)]
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The text of a small file beside the weights; `None` if there is no such file.
    #[doc(hidden)]
    pub fn text(&self, name: &str) -> Result<Option<String>, LoadError> {
        self.folder.text(name)
    }

    /// The keys of the header, if the model is a GGUF.
    #[doc(hidden)]
    pub fn gguf_keys(&self) -> Result<Option<Map<String, Value>>, LoadError> {
        let keys = |first| self.overridden(gguf::open_first(&self.folder, first)?.1.keys);
        self.gguf.as_deref().map(keys).transpose()
    }

    /// What vLLM's `--quantization` calls the checkpoint's.
    #[doc(hidden)]
    pub fn quantization_method(&self) -> Result<Option<String>, LoadError> {
        if self.gguf.is_some() {
            return Ok(Some("gguf".into()));
        }
        Ok(self.config()?["quantization_config"]["quant_method"].as_str().map(str::to_owned))
    }

    fn json(&self, name: &str) -> Result<Option<Value>, LoadError> {
        let json = self.text(name)?.map(|text| text.parse()).transpose();
        json.map_err(|error| LoadError::at(&self.path_of(name), format!("not valid JSON: {error}")))
    }

    /// `config.json`, with the user's keys in place of its own; `None` if there is no such file.
    #[doc(hidden)]
    pub fn config_json(&self) -> Result<Option<Value>, LoadError> {
        let Some(mut config) = self.json(CONFIG)? else { return Ok(None) };
        let applied = self.overrides.apply_to_json(&mut config);
        applied.map(|()| Some(config)).map_err(|problem| LoadError::at(&self.path(), problem))
    }

    pub(super) fn config(&self) -> Result<Value, LoadError> {
        let config = self.config_json()?;
        config.ok_or_else(|| self.lacks("no model: it has no config.json and no GGUF"))
    }

    /// Adds the likely reason why a file is not there.
    fn lacks(&self, problem: &str) -> LoadError {
        let names = self.folder.names();
        let hint = if let Some(name) = names.iter().find(|name| is_unfinished(name, None)) {
            format!("; {name} is a half-finished download: finish it")
        } else if names.iter().any(|name| name.starts_with("pytorch_model")) {
            "; PyTorch's .bin files are not read: save the model as safetensors".into()
        } else {
            "; if it is being downloaded, finish the download".into()
        };
        LoadError::at(self.folder.path(), format_args!("{problem}{hint}"))
    }
}

impl fmt::Debug for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ModelFiles").field(&self.path()).finish()
    }
}

fn has_safetensors(folder: &Folder) -> bool {
    folder.has(CONFIG) && (folder.has(SINGLE) || folder.has(INDEX))
}
