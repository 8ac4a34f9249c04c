//! A model's graphs, from its configs.

use std::num::NonZeroU32;
use std::path::Path;

use laguna_compiler::Model;
use laguna_compiler::config::{DrafterConfig, ModelConfig};
use laguna_compiler::format::Format;
use laguna_compiler::tensors::{Matrix, Role};
use serde_json::json;

use super::{Checkpoint, Declared, ModelFiles, ModelName, Weights};
use crate::LoadError;

/// A target and perhaps a drafter, without their weights.
#[doc(hidden)]
pub struct Blueprint {
    pub config: ModelConfig,
    pub drafter: Option<DrafterConfig>,
    pub model: Model,
}

impl Checkpoint {
    pub(super) fn target_config(&self) -> Result<ModelConfig, LoadError> {
        self.config.clone().into_target().map_err(|error| self.config_error(error))
    }

    /// From the tensors if they are there, and else from the config.
    pub(super) fn format(&self, matrix: &Matrix) -> Result<Format, LoadError> {
        match &self.declared {
            Some(declared) if !self.has_tensors() => Ok(declared.format(matrix)),
            _ => Ok(self.matrix(matrix)?.format),
        }
    }
}

impl Blueprint {
    /// From folders that need hold only `config.json`. Also gives the format that the configs
    /// declare for each matrix.
    pub fn from_configs(
        target: &Path,
        drafter: Option<&Path>,
    ) -> Result<(Self, Vec<Format>), LoadError> {
        let read = |path| Checkpoint::from_config(&ModelFiles::at(path)?);
        Self::with_formats(&read(target)?, drafter.map(read).transpose()?.as_ref(), None)
    }

    /// The same for paths, huggingface.co ids or built-in names, of which only the configs and the
    /// headers are read; perhaps cut down to the target's first `layers`, or with its routed
    /// `experts` in another format and the rest in BF16, as in poolside's releases.
    pub fn from_names<'a, Name: Into<ModelName<'a>>>(
        target: Name,
        drafter: Option<Name>,
        experts: Option<Format>,
        layers: Option<NonZeroU32>,
    ) -> Result<(Self, Vec<Format>), LoadError> {
        let (mut target, _) = Checkpoint::outline(target.into(), Role::Target)?;
        if experts.is_some() {
            let declared = Declared::new(&json!({})).map_err(LoadError)?;
            target = Checkpoint::without_tensors(target.config, target.config_path, Some(declared));
        }
        let drafter =
            drafter.map(|name| Checkpoint::outline(name.into(), Role::Drafter)).transpose()?;
        let (blueprint, mut formats) =
            Self::with_formats(&target, drafter.as_ref().map(|(drafter, _)| drafter), layers)?;
        for (format, matrix) in formats.iter_mut().zip(&blueprint.model.tensors().matrices) {
            *format = experts.filter(|_| matrix.module.contains(".experts.")).unwrap_or(*format);
        }
        Ok((blueprint, formats))
    }

    fn with_formats(
        target: &Checkpoint,
        drafter: Option<&Checkpoint>,
        layers: Option<NonZeroU32>,
    ) -> Result<(Self, Vec<Format>), LoadError> {
        let blueprint = Self::new(target, drafter, layers)?;
        let tensors = blueprint.model.tensors();
        let checkpoints = [target, drafter.unwrap_or(target)];
        let formats = if layers.is_none() && checkpoints.iter().all(|one| one.has_tensors()) {
            // This refuses all that loading would.
            let weights = Weights::find(tensors, target, drafter)?;
            weights.matrices.iter().map(|matrix| matrix.format).collect()
        } else {
            let format = |matrix: &Matrix| checkpoints[matrix.role as usize].format(matrix);
            tensors.matrices.iter().map(format).collect::<Result<_, _>>()?
        };
        Ok((blueprint, formats))
    }

    pub(crate) fn from_checkpoints(
        target: &Checkpoint,
        drafter: Option<&Checkpoint>,
    ) -> Result<Self, LoadError> {
        Self::new(target, drafter, None)
    }

    fn new(
        target: &Checkpoint,
        drafting: Option<&Checkpoint>,
        layers: Option<NonZeroU32>,
    ) -> Result<Self, LoadError> {
        for checkpoint in [target].into_iter().chain(drafting) {
            checkpoint
                .config
                .body()
                .warnings
                .iter()
                .for_each(|warning| tracing::warn!("{warning}"));
        }
        let blamed = drafting.unwrap_or(target);
        let mut config = target.target_config()?;
        let drafter = drafting.map(|drafter| drafter.config.clone().into_drafter()).transpose();
        let mut drafter = drafter.map_err(|error| blamed.config_error(error))?;
        if let Some(layers) = layers {
            config.layers.truncate(layers.get() as usize);
            drafter.iter_mut().for_each(|drafter| drafter.shorten_target(layers.get()));
        }
        let model = Model::new(&config, drafter.as_ref());
        Ok(Self { model: model.map_err(|error| blamed.config_error(error))?, config, drafter })
    }
}
