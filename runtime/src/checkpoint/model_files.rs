//! From what a user calls a model to its files.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::{fmt, fs};

use laguna_compiler::config::gguf::Header;
use laguna_compiler::tensors::Role;
use serde_json::{Map, Value};

use super::folder::{Folder, StaticFiles, is_unfinished};
use super::{Checkpoint, dimensions, gguf};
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
}

impl ModelFiles {
    /// The model at a path: a folder, any file of one, or any part of a GGUF.
    pub fn at(path: &Path) -> Result<Self, LoadError> {
        Self::on_disk(path, Role::Target)
    }

    /// A model whose files are in memory, by name. `name` stands for their folder in messages.
    pub fn in_memory(name: &str, files: StaticFiles) -> Result<Self, LoadError> {
        Self::in_folder(Folder::Memory(name.into(), files), Role::Target)
    }

    /// The model at a path, or the cached copy of a huggingface.co id, downloaded first if need be.
    /// `ORG/REPO:Q4_K_M` picks one of a repository's GGUFs.
    pub fn locate(name: &str) -> Result<Self, LoadError> {
        let files = Self::find(name, Role::Target)?;
        // The tokenizer is read before the weights, and its absence would hide these mistakes.
        if files.gguf.is_none() && files.config()?["dflash_config"].is_object() {
            Checkpoint::from_config(&files)?.target_config()?;
        }
        files.downloaded()
    }

    /// The same, but where a target and its drafter lie together, the drafter.
    pub fn locate_drafter(name: &str) -> Result<Self, LoadError> {
        Self::find(name, Role::Drafter)?.downloaded()
    }

    /// Downloads nothing: the weights of a model on the hub cannot be read through the result.
    pub(super) fn find(name: &str, role: Role) -> Result<Self, LoadError> {
        if name == crate::builtin::NAME {
            return crate::builtin::files(role);
        }
        let path = Path::new(name);
        if path.exists() {
            return Self::on_disk(path, role);
        }
        if dimensions::config(name).is_some() {
            return Err(LoadError(format!(
                "{name} stands for a model's dimensions and has no weights; pass --load-format dummy"
            )));
        }
        let (id, tag) = name.split_once(':').map_or((name, None), |(id, tag)| (id, Some(tag)));
        let is_word = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_id = id.split_once('/').is_some_and(|(org, repo)| is_word(org) && is_word(repo));
        if !is_id || (tag.is_none() && gguf::has_extension(name)) {
            return Err(absent(path));
        }
        Self::on_hub(id, tag, role)
    }

    fn on_disk(path: &Path, role: Role) -> Result<Self, LoadError> {
        if path.is_dir() {
            let folder = main_snapshot(path).unwrap_or_else(|| path.to_owned());
            return Self::in_folder(Folder::Disk(folder), role);
        }
        let (Some(name), true) = (path.file_name(), path.is_file()) else {
            return Err(absent(path));
        };
        let (folder, name) = (Folder::Disk(parent(path).to_owned()), name.to_string_lossy());
        // The hub's cache and Ollama keep files under their hashes.
        let mut start = Vec::new();
        let read = fs::File::open(path).and_then(|file| file.take(4).read_to_end(&mut start));
        read.map_err(|error| LoadError::at(path, error))?;
        if gguf::has_extension(&name) || Header::is_gguf(&start) {
            return Ok(Self { folder, gguf: Some(gguf::first_part(&name)) });
        }
        if name.ends_with(".safetensors") || [CONFIG, INDEX].contains(&&*name) {
            return Ok(Self { folder, gguf: None });
        }
        let problem = "is not a model: give a GGUF file, or the folder that holds config.json and \
                       the safetensors";
        Err(LoadError::at(path, problem))
    }

    fn in_folder(folder: Folder, role: Role) -> Result<Self, LoadError> {
        if has_safetensors(&folder) {
            return Ok(Self { folder, gguf: None });
        }
        match &gguf::models(&folder.names(), role)[..] {
            [] => Ok(Self { folder, gguf: None }),
            [only] => Ok(Self { gguf: Some(only.clone()), folder }),
            several => {
                let problem = format!("holds several GGUFs; name one of: {}", several.join(", "));
                Err(LoadError::at(folder.path(), problem))
            }
        }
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
        let keys = |first| Ok(gguf::open_first(&self.folder, first)?.1.keys);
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

    pub(super) fn config(&self) -> Result<Value, LoadError> {
        self.json(CONFIG)?.ok_or_else(|| self.lacks("no model: it has no config.json and no GGUF"))
    }

    /// Whether nothing suggests that weights were meant to be here.
    pub(super) fn is_config_only(&self) -> bool {
        !self.folder.names().iter().any(|name| name.contains(".safetensors"))
    }

    /// The safetensors files, which are all there.
    pub(super) fn shards(&self) -> Result<Vec<String>, LoadError> {
        // As in transformers, a single file wins over an index that an earlier save left behind.
        if self.folder.has(SINGLE) {
            return Ok(vec![SINGLE.into()]);
        }
        let index = self.json(INDEX)?;
        let index = index
            .ok_or_else(|| self.lacks(&format!("no weights: it has no {SINGLE} and no {INDEX}")))?;
        let shards = shards_in(&index).map_err(|why| LoadError::at(&self.path_of(INDEX), why))?;
        self.folder.expect_all("shard", &shards)?;
        Ok(shards)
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

#[cfg(feature = "hub")]
impl ModelFiles {
    fn on_hub(id: &str, tag: Option<&str>, role: Role) -> Result<Self, LoadError> {
        use crate::hub::{Access, open};

        let choose = |folder: Folder| {
            if tag.is_none() && has_safetensors(&folder) {
                return Ok(Self { folder, gguf: None });
            }
            let gguf = gguf::choose(&folder.names(), tag, role);
            Ok(Self {
                gguf: gguf.map_err(|problem| LoadError::at(folder.path(), problem))?,
                folder,
            })
        };
        let (snapshots, reason) = match open(id)? {
            Access::Online(snapshot) => return choose(Folder::Hub(snapshot.into())),
            Access::Offline(snapshots, reason) => (snapshots, reason),
        };
        let cached = || snapshots.iter().cloned().map(Folder::Disk).map(choose);
        if let Some(whole) = cached().flatten().find(|files| files.needed().is_ok()) {
            return Ok(whole);
        }
        tracing::warn!("the cached copy of {id} is incomplete, and {reason}");
        cached().next().expect("the cache has a snapshot")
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

    fn downloaded(self) -> Result<Self, LoadError> {
        let Folder::Hub(snapshot) = &self.folder else { return Ok(self) };
        // What would be refused after an hour's download is refused before it.
        snapshot.download(&self.needed()?, || Checkpoint::from_files(&self).map(drop))?;
        snapshot.mark_as_newest();
        Ok(Self { folder: Folder::Disk(snapshot.folder().to_owned()), gguf: self.gguf })
    }
}

#[cfg(not(feature = "hub"))]
impl ModelFiles {
    fn on_hub(id: &str, _: Option<&str>, _: Role) -> Result<Self, LoadError> {
        Err(LoadError::at(id.as_ref(), "no such folder, and this build cannot download models"))
    }

    fn downloaded(self) -> Result<Self, LoadError> {
        Ok(self)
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

fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// For a repository's folder in the hub's cache, the commit that `main` was last seen at.
pub(crate) fn main_snapshot(repository: &Path) -> Option<PathBuf> {
    let commit = fs::read_to_string(repository.join("refs").join("main")).ok()?;
    Some(repository.join("snapshots").join(commit.trim())).filter(|snapshot| snapshot.is_dir())
}

fn absent(path: &Path) -> LoadError {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let siblings = fs::read_dir(parent(path)).into_iter().flatten().flatten();
    let mut siblings = siblings.map(|entry| entry.file_name().to_string_lossy().into_owned());
    let problem = match siblings.find(|sibling| is_unfinished(sibling, Some(&name))) {
        Some(sibling) => format!("no such file; {sibling} is a half-finished download: finish it"),
        None if path.is_symlink() => "a link to a file that is gone; download it again".into(),
        None if gguf::has_extension(&name) => "no such file".into(),
        None => "no such folder or file, and not a huggingface.co id like ORG/REPO".into(),
    };
    LoadError::at(path, problem)
}

/// Whether a name from an index or a listing stays inside its folder.
pub(crate) fn is_inside(name: &str) -> bool {
    Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn shards_in(index: &Value) -> Result<Vec<String>, String> {
    let names = index["weight_map"].as_object().map(|map| map.values().map(Value::as_str));
    let names: BTreeSet<&str> =
        names.and_then(Iterator::collect).ok_or("`weight_map` must map tensors to file names")?;
    match names.iter().find(|name| !is_inside(name)) {
        Some(shard) => Err(format!("the shard `{shard}` lies outside the model's folder")),
        None => Ok(names.into_iter().map(str::to_owned).collect()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_index_names_each_shard_once_and_none_outside_its_folder() {
        let index = json!({ "weight_map": { "a": "2.st", "b": "1.st", "c": "2.st" } });
        assert_eq!(shards_in(&index).unwrap(), ["1.st", "2.st"]);
        let error = shards_in(&json!({ "weight_map": { "a": "../a.st" } })).unwrap_err();
        assert_eq!(error, "the shard `../a.st` lies outside the model's folder");
    }
}
