//! What a checkpoint holds, from its config and its headers.

use std::collections::HashSet;

use laguna_compiler::Model;
use laguna_compiler::config::Config;
use laguna_compiler::format::{Float, Format};
use laguna_compiler::tensors::Role;

use super::files::Tensor;
use super::{Checkpoint, ModelFiles, ModelName};
use crate::LoadError;

/// One checkpoint, a target or a drafter, whose every tensor has been accounted for.
#[doc(hidden)]
pub struct Summary {
    pub config: Config,
    /// `None` for a built-in model's dimensions.
    pub files: Option<ModelFiles>,
    pub is_gguf: bool,
    /// Of each file of weights. There are none if only the config could be read.
    pub file_bytes: Vec<u64>,
    pub groups: Vec<TensorGroup>,
}

/// The weights that have one job and one format.
#[doc(hidden)]
pub struct TensorGroup {
    pub name: &'static str,
    pub format: Format,
    pub parameters: u64,
    /// 0 if only the config could be read.
    pub file_bytes: u64,
    pub device_bytes: u64,
}

/// By a part of their published names. The first that matches counts.
const GROUPS: [(&str, &str); 8] = [
    ("embed_tokens", "embedding"),
    (".self_attn.", "attention"),
    (".experts.", "routed experts"),
    (".shared_expert.", "shared experts"),
    ("_proj", "dense MLPs"),
    (".mlp.gate", "routers"),
    ("fc", "context projection"),
    ("lm_head", "output head"),
];
const VECTORS: &str = "norms and biases";

impl Summary {
    /// Of a path, a huggingface.co id or a built-in name. It downloads no weights.
    pub fn of<'a>(name: impl Into<ModelName<'a>>) -> Result<Self, LoadError> {
        let (checkpoint, files) = Checkpoint::outline(name.into(), Role::Target)?;
        Ok(Self {
            groups: groups(&checkpoint)?,
            file_bytes: checkpoint.tensors.files().iter().map(|file| file.size).collect(),
            is_gguf: checkpoint.declared.is_none(),
            config: checkpoint.config,
            files,
        })
    }
}

fn groups(checkpoint: &Checkpoint) -> Result<Vec<TensorGroup>, LoadError> {
    let model = match &checkpoint.config {
        Config::Target(config) => Model::new(config, None),
        Config::Drafter(drafter) => Model::new(&drafter.stand_in_target(), Some(drafter)),
    };
    let model = model.map_err(|error| checkpoint.config_error(error))?;
    let (role, has_tensors) = (checkpoint.role(), checkpoint.has_tensors());

    let mut tally = Tally::default();
    for matrix in model.tensors().matrices.iter().filter(|matrix| matrix.role == role) {
        let group = GROUPS.iter().find(|(mark, _)| matrix.module.contains(mark));
        let (format, rows) = (checkpoint.format(matrix)?, matrix.row_count());
        let stored = has_tensors.then(|| checkpoint.matrix(matrix)).transpose()?;
        let own = tally.group(
            group.map_or("other", |(_, name)| name),
            format,
            stored.iter().flat_map(|stored| stored.tensors()),
        );
        own.parameters += u64::from(rows) * u64::from(matrix.columns);
        own.device_bytes += format.row_layout(matrix.columns).matrix_bytes(rows);
    }
    for vector in model.tensors().vectors.iter().filter(|vector| vector.role == role) {
        let stored = has_tensors.then(|| checkpoint.vector(vector)).transpose()?;
        let stored = stored.map(|(tensor, _)| tensor);
        let float = stored.map_or(Ok(Float::F32), |tensor| tensor.float())?;
        let own = tally.group(VECTORS, Format::Float(float), stored);
        own.parameters += u64::from(vector.len);
        own.device_bytes += u64::from(vector.len * Float::F32.bytes());
    }
    checkpoint.check_all_used(&tally.used)?;

    let place = |name| GROUPS.iter().position(|&(_, group)| group == name).unwrap_or(GROUPS.len());
    tally.groups.sort_by_key(|group| place(group.name));
    Ok(tally.groups)
}

#[derive(Default)]
struct Tally<'a> {
    groups: Vec<TensorGroup>,
    used: HashSet<&'a str>,
}

impl<'a> Tally<'a> {
    /// The group of this name and format, with the bytes of `tensors` added if they are new.
    fn group(
        &mut self,
        name: &'static str,
        format: Format,
        tensors: impl IntoIterator<Item = Tensor<'a>>,
    ) -> &mut TensorGroup {
        let known = self.groups.iter().position(|own| (own.name, own.format) == (name, format));
        let index = known.unwrap_or_else(|| {
            let group = TensorGroup { name, format, parameters: 0, file_bytes: 0, device_bytes: 0 };
            self.groups.push(group);
            self.groups.len() - 1
        });
        let new = tensors.into_iter().filter(|tensor| self.used.insert(tensor.name));
        self.groups[index].file_bytes += new.map(|tensor| tensor.stored_bytes).sum::<u64>();
        &mut self.groups[index]
    }
}
