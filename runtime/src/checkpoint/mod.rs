//! Checkpoints: safetensors files with a `config.json`, or a GGUF.

mod blueprint;
mod files;
mod folder;
mod gguf;
mod matrix;
mod model_files;
mod overrides;
mod quantization;
mod safetensors;
mod streamed;
mod summary;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub use blueprint::Blueprint;
use files::{Tensor, TensorFiles};
use laguna_compiler::config::{Config, ConfigError, Mlp, dimensions};
use laguna_compiler::tensors::{Matrix, Role, Tensors, Vector};
pub(crate) use matrix::StoredMatrix;
pub use model_files::{ModelFiles, ModelName};
pub use overrides::merge_json;
use quantization::Declared;
use serde_json::Value;
pub use streamed::StreamedFile;
pub use summary::{Summary, TensorGroup};

use crate::LoadError;

/// A target or a drafter, with its files mapped and their headers checked.
pub struct Checkpoint {
    config: Config,
    /// `config.json`, or the GGUF.
    config_path: PathBuf,
    /// What `config.json` says of the formats. `None` for a GGUF.
    declared: Option<Declared>,
    /// There are none if only the config has been read.
    tensors: TensorFiles,
}

impl Checkpoint {
    /// Opens the model at a [path](ModelFiles::at). Its files must not change until the engine has
    /// been built from it.
    pub fn open(path: &Path) -> Result<Self, LoadError> {
        Self::from_files(&ModelFiles::at(path)?)
    }

    /// The same, for files that have been found.
    pub fn from_files(files: &ModelFiles) -> Result<Self, LoadError> {
        let Some(first) = &files.gguf else {
            return Self::from_config(files)?.with_tensors(safetensors::open(files)?);
        };
        let config_path = files.path();
        let (config, tensors) = gguf::open(&files.folder, first, |keys| {
            let keys = files.overridden(keys)?;
            Config::from_gguf(&keys).map_err(|error| LoadError::at(&config_path, error))
        })?;
        Self::without_tensors(config, config_path, None).with_tensors(tensors)
    }

    /// For planning: the headers of a path, a huggingface.co id or a built-in name, with nothing
    /// large downloaded. Where the safetensors cannot be opened, their config is enough.
    /// What stood in for something else is among the config's warnings.
    fn outline(name: ModelName, role: Role) -> Result<(Self, Option<ModelFiles>), LoadError> {
        let text = name.text();
        if let Some(mut json) = dimensions::config(text).filter(|_| !Path::new(text).exists()) {
            name.expect_no_revision()?;
            name.overrides().apply_to_json(&mut json).map_err(LoadError)?;
            return Ok((Self::from_json(&json, text.into())?, None));
        }
        let files = ModelFiles::find(name, role)?;
        let mut warnings = files.warnings.clone();
        let mut checkpoint = match files.gguf {
            Some(_) => Self::from_files(&files)?,
            None => match (Self::from_config(&files)?, safetensors::open(&files)) {
                (config, Ok(tensors)) => config.with_tensors(tensors)?,
                (config, Err(_)) if files.is_config_only() => config,
                (config, Err(error)) => {
                    warnings.push(format!("going by config.json alone, because of {error}"));
                    config
                }
            },
        };
        checkpoint.config.body_mut().warnings.extend(warnings);
        Ok((checkpoint, Some(files)))
    }

    fn from_config(files: &ModelFiles) -> Result<Self, LoadError> {
        Self::from_json(&files.config()?, files.path_of(model_files::CONFIG))
    }

    fn from_json(json: &Value, path: PathBuf) -> Result<Self, LoadError> {
        let declared = Declared::new(json).map_err(|problem| LoadError::at(&path, problem))?;
        let config = Config::parse(json).map_err(|error| LoadError::at(&path, error))?;
        Ok(Self::without_tensors(config, path, Some(declared)))
    }

    fn without_tensors(config: Config, config_path: PathBuf, declared: Option<Declared>) -> Self {
        Self { config, tensors: TensorFiles::new(config_path.clone()), config_path, declared }
    }

    /// Lets the tensors settle what the config leaves open.
    fn with_tensors(mut self, tensors: TensorFiles) -> Result<Self, LoadError> {
        let prefix = if self.role() == Role::Target { "model." } else { "" };
        let body = self.config.body_mut();
        match self.declared {
            Some(_) => body.settle_gates(|layer| safetensors::gate_rows(&tensors, prefix, layer)),
            None if body.architecture.attends_as_llama() => gguf::settle_llama(&tensors, body)?,
            None => body.settle_gates(|layer| gguf::gate_rows(&tensors, layer)),
        }
        self.tensors = tensors;
        self.check_experts().map(|()| self)
    }

    /// A graph has an entry for each expert, so the files must back their count before it is built.
    fn check_experts(&self) -> Result<(), LoadError> {
        let body = self.config.body();
        for (index, layer) in body.layers.iter().enumerate() {
            let Mlp::Sparse(experts) = layer.mlp else { continue };
            self.matrix(&Matrix {
                role: Role::Target,
                module: format!("model.layers.{index}.mlp.experts.{}.down_proj", experts.count - 1),
                stored_rows: body.hidden,
                rows: 0..body.hidden,
                columns: experts.width,
            })?;
        }
        Ok(())
    }

    fn role(&self) -> Role {
        if matches!(self.config, Config::Target(_)) { Role::Target } else { Role::Drafter }
    }

    fn has_tensors(&self) -> bool {
        !self.tensors.files().is_empty()
    }

    fn config_error(&self, error: ConfigError) -> LoadError {
        LoadError::at(&self.config_path, error)
    }

    fn matrix(&self, matrix: &Matrix) -> Result<StoredMatrix<'_>, LoadError> {
        match &self.declared {
            Some(declared) => safetensors::matrix(
                &self.tensors,
                declared,
                self.config.body().architecture,
                matrix,
            ),
            None => gguf::matrix(&self.tensors, self.config.body(), matrix),
        }
    }

    /// The tensor that holds a vector, and the row of it.
    fn vector(&self, vector: &Vector) -> Result<(Tensor<'_>, usize), LoadError> {
        match self.declared {
            Some(_) => Ok((safetensors::vector(&self.tensors, vector)?, 0)),
            None => gguf::vector(&self.tensors, &self.config, vector),
        }
    }

    /// A tensor that the model does not read means that it is not the model we take it for.
    fn check_all_used(&self, used: &HashSet<&str>) -> Result<(), LoadError> {
        // Scales for hardware that computes in 8 bits or fewer, and what older exporters add.
        const UNUSED: [&str; 5] =
            [".k_scale", ".v_scale", ".input_scale", ".input_global_scale", ".rotary_emb.inv_freq"];
        let body = self.config.body();
        let is_spare = |name: &str| {
            UNUSED.iter().any(|suffix| name.ends_with(suffix))
                || (body.tied_embeddings && name == "lm_head.weight")
                || (body.architecture.attends_as_llama() && name == gguf::ROPE_FACTORS)
        };
        let left: Vec<&str> =
            self.tensors.names().filter(|name| !used.contains(name) && !is_spare(name)).collect();
        let Some(first) = left.iter().min() else { return Ok(()) };
        let source = if self.declared.is_some() { "config.json" } else { "the header" };
        let mut problem =
            format!("the tensor {first} is not part of the model that {source} describes");
        if left.len() > 1 {
            problem += &format!(", nor are {} more", left.len() - 1);
        }
        Err(LoadError::at(&self.tensors.path, problem))
    }
}

/// Every weight of a model, found in its checkpoints and checked.
pub(crate) struct Weights<'a> {
    /// In the order of [`Tensors`].
    pub matrices: Vec<StoredMatrix<'a>>,
    pub vectors: Vec<Vec<f32>>,
}

impl<'a> Weights<'a> {
    pub(crate) fn find(
        tensors: &Tensors,
        target: &'a Checkpoint,
        drafter: Option<&'a Checkpoint>,
    ) -> Result<Self, LoadError> {
        let checkpoints = [target, drafter.unwrap_or(target)];
        let mut used = [HashSet::new(), HashSet::new()];
        let mut weights = Self { matrices: Vec::new(), vectors: Vec::new() };
        for matrix in &tensors.matrices {
            let stored = checkpoints[matrix.role as usize].matrix(matrix)?;
            used[matrix.role as usize].extend(stored.tensors().map(|tensor| tensor.name));
            weights.matrices.push(stored);
        }
        for vector in &tensors.vectors {
            let (tensor, row) = checkpoints[vector.role as usize].vector(vector)?;
            used[vector.role as usize].insert(tensor.name);
            weights.vectors.push(tensor.row(row)?);
        }
        for (checkpoint, used) in [Some(target), drafter].into_iter().flatten().zip(&used) {
            checkpoint.check_all_used(used)?;
        }
        Ok(weights)
    }
}
