//! Runs compiled models: checkpoints, devices, the KV cache and the engine.
//!
//! ```no_run
//! use laguna_runtime::{Backend, Checkpoint, DeviceSettings, Engine, Request, Settings};
//!
//! # pollster::block_on(async {
//! let device = DeviceSettings::new(Backend::Auto).open().await?;
//! let target = Checkpoint::open("models/laguna".as_ref())?;
//! let mut engine = Engine::new(device, &target, None, &Settings::default(), |_| {}).await?;
//! engine.submit(Request::new(vec![2, 97, 1437], 32))?;
//! while !engine.is_idle() {
//!     for update in engine.step().await? {
//!         println!("{:?}", update.tokens);
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(()) });
//! ```
//!
//! The items shown in these docs are the stable interface. Hidden ones serve laguna-rt's own
//! crates, and change with the compiler.
#![warn(missing_docs)]

pub mod builtin;
mod checkpoint;
mod engine;
#[cfg(feature = "hub")]
mod hub;
mod paths;
mod repack;
mod select;
#[doc(hidden)]
pub mod trace;

#[doc(hidden)]
pub use checkpoint::{Blueprint, StreamedFile, Summary, TensorGroup, merge_json};
pub use checkpoint::{Checkpoint, ModelFiles, ModelName};
#[doc(hidden)]
pub use engine::{Advice, Candidate, DraftTiming, Fitting, StepTiming, Survey, Tier, TierSizes};
pub use engine::{
    CacheType, Constraint, Engine, Finish, Inspection, Limits, Load, Logprobs, Penalties,
    Precision, Progress, Quantize, Request, RequestError, RequestId, Restored, Sampling, Settings,
    TierLoad, Update,
};
pub use laguna_device::DeviceError;
pub use laguna_device::cpu::Instructions;
pub use select::{Backend, DeviceSettings, OpenDevice};

/// Why a model could not be loaded. The message names the file, tensor or setting at fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(String);

impl LoadError {
    fn at(path: &std::path::Path, problem: impl std::fmt::Display) -> Self {
        let separator = if path.as_os_str().is_empty() { "" } else { ": " };
        Self(format!("{}{separator}{problem}", path.display()))
    }
}

impl From<DeviceError> for LoadError {
    fn from(error: DeviceError) -> Self {
        Self(error.to_string())
    }
}
