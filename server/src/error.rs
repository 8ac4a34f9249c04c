//! What can end a server or a conversation.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use laguna_chat::{BoxError, SetupError};

/// Why a server or a conversation could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message is its variant's documentation")]
pub enum Error {
    #[error("port {port} on {host} is already in use; stop what uses it, or pass another --port")]
    PortInUse { host: String, port: u16 },
    #[error("cannot listen on {host}, port {port}")]
    Bind { host: String, port: u16, source: io::Error },
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    #[error("{0}")]
    Option(String),
    #[error(transparent)]
    Load(BoxError),
    #[error("the device failed")]
    Device(#[source] BoxError),
    #[error(
        "a step took more than {0:?}, so the device has hung; if it is just slow, raise --step-timeout"
    )]
    StepTimeout(Duration),
    #[error("the engine's thread ended unexpectedly")]
    EngineLost,
    /// One request was refused or went wrong. The model can still answer others.
    #[error("{0}")]
    Request(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<SetupError> for Error {
    fn from(error: SetupError) -> Self {
        match error {
            SetupError::File { path, reason } => Self::File { path, reason },
            SetupError::Load(error) => Self::Load(error),
        }
    }
}
