//! Where a model comes from.

use laguna_runtime::{Engine, ModelFiles};

use crate::error::BoxError;

/// Where a model comes from. `files` and `load` are called once, in that order, on the thread that
/// will drive the engine; both may block.
pub trait ModelSource: Send + 'static {
    /// What clients call the model.
    fn name(&self) -> &str;

    /// What the trace calls its drafter, if it has one.
    fn drafter_name(&self) -> Option<&str> {
        None
    }

    /// Where the tokenizer, the configs and the chat template are.
    fn files(&self) -> Result<ModelFiles, BoxError>;

    /// An engine that is ready to step.
    fn load(&self) -> Result<Engine, BoxError>;
}
