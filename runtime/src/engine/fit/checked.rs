//! Fitting a model to a device whose kernels for it are known to be right.

use laguna_compiler::format::Format;
use laguna_compiler::{Options, Program};
use laguna_device::check::{self, Loading};

use super::Fitting;
use crate::{Blueprint, LoadError, OpenDevice, Settings};

/// Compiles the model for `open`, less any fast path that fails the check. If the plain kernels
/// fail, and the device was chosen automatically, the next best takes its place.
pub(crate) async fn fit_checked(
    mut open: OpenDevice,
    blueprint: &Blueprint,
    formats: &[Format],
    settings: &Settings,
) -> Result<(OpenDevice, Options, Program), LoadError> {
    let mut checked_layout = None;
    loop {
        let (options, program) = Fitting::new(blueprint, formats, &open.cards, settings)?.best()?;
        if !open.needs_check || checked_layout.take().as_ref() == Some(&options.layout) {
            return Ok((open, options, program));
        }
        let loading = Loading {
            config: &blueprint.config,
            matrices: &blueprint.model.tensors().matrices,
            formats,
            options: &options,
            plans: &program.plans,
        };
        match check::model(open.device.as_mut(), &mut open.cards, loading).await {
            Ok(false) => return Ok((open, options, program)),
            // Other plans may mean another layout, which has kernels of its own.
            Ok(true) => checked_layout = Some(options.layout),
            Err(failure) => open = open.next_best(failure).await?,
        }
    }
}
