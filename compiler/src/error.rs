//! Why a model cannot be compiled for some cards.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CompileError {
    #[error("the values of a step of {0} rows are larger than this device can bind")]
    StepTooLarge(u32),
    #[error("one head's cache for this context is larger than this device can bind")]
    CacheTooLarge,
    #[error("{0} query heads for each key-value head do not fit this device's workgroup memory")]
    GroupTooWide(u32),
    #[error("{0}")]
    CannotCut(String),
}
