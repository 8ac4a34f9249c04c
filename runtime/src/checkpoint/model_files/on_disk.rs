//! Which model a path or a folder holds.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use laguna_compiler::config::gguf::Header;
use laguna_compiler::tensors::Role;

use super::{CONFIG, INDEX, ModelFiles, has_safetensors};
use crate::LoadError;
use crate::checkpoint::folder::{Folder, StaticFiles, is_unfinished};
use crate::checkpoint::{StreamedFile, gguf};
use crate::paths::snapshot_of_ref;

impl ModelFiles {
    /// The model at a path: a folder, any file of one, or any part of a GGUF.
    pub fn at(path: &Path) -> Result<Self, LoadError> {
        Self::on_disk(path, Role::Target)
    }

    /// A model whose files are in memory, by name. `name` stands for their folder in messages.
    pub fn in_memory(name: &str, files: StaticFiles) -> Result<Self, LoadError> {
        Self::in_folder(Folder::Memory(name.into(), files), Role::Target)
    }

    /// The GGUF of which `parts` are all the parts.
    #[doc(hidden)]
    pub fn streamed(parts: Vec<Arc<dyn StreamedFile>>) -> Result<Self, LoadError> {
        let first = parts.first().map(|part| gguf::first_part(part.name()));
        let first = first.ok_or_else(|| LoadError("no file was given".into()))?;
        Ok(Self::new(Folder::Streamed(parts), Some(first)))
    }

    pub(super) fn on_disk(path: &Path, role: Role) -> Result<Self, LoadError> {
        if path.is_dir() {
            let folder = snapshot_of_ref(path, "main").unwrap_or_else(|| path.to_owned());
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
            return Ok(Self::new(folder, Some(gguf::first_part(&name))));
        }
        if name.ends_with(".safetensors") || [CONFIG, INDEX].contains(&&*name) {
            return Ok(Self::new(folder, None));
        }
        let problem = "is not a model: give a GGUF file, or the folder that holds config.json and \
                       the safetensors";
        Err(LoadError::at(path, problem))
    }

    fn in_folder(folder: Folder, role: Role) -> Result<Self, LoadError> {
        if has_safetensors(&folder) {
            return Ok(Self::new(folder, None));
        }
        match &gguf::models(&folder.names(), role)[..] {
            [] => Ok(Self::new(folder, None)),
            [only] => Ok(Self::new(folder, Some(only.clone()))),
            several => {
                let problem = format!("holds several GGUFs; name one of: {}", several.join(", "));
                Err(LoadError::at(folder.path(), problem))
            }
        }
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Says why there may be nothing at `path`.
pub(super) fn absent(path: &Path) -> LoadError {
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
