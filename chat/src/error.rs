//! Why a model cannot be set up, and why a request is refused.

use std::path::PathBuf;

use laguna_runtime::RequestError;

/// Any error from a [`ModelSource`](crate::ModelSource).
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why there is no session.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    #[error(transparent)]
    Load(BoxError),
}

/// Why a request cannot be made into a generation. The model can still answer others.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ChatError {
    /// The part at fault, such as `messages[1].role`.
    pub param: String,
    pub message: String,
    pub kind: ChatErrorKind,
}

#[derive(Debug, PartialEq)]
pub enum ChatErrorKind {
    Invalid,
    /// It asks for what is not implemented.
    Unsupported,
    /// The engine would refuse it.
    Engine(RequestError),
    /// The request is sound, and may be sent again later.
    Busy,
}

impl ChatError {
    pub(crate) fn new(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self { param: param.into(), message: message.into(), kind: ChatErrorKind::Invalid }
    }

    pub(crate) fn cannot_apply(param: &str, reason: &str) -> Self {
        Self::new(param, format!("`{param}` cannot be applied: {reason}"))
    }

    pub(crate) fn of_kind(self, kind: ChatErrorKind) -> Self {
        Self { kind, ..self }
    }
}
