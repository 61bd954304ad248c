//! Why toolcell could not run a script. A script that fails is a result, not an error.

use std::fmt::Display;

use serde::Serialize;
use utoipa::ToSchema;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error, Serialize, ToSchema)]
#[schema(as = Refusal)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The request or the configuration is wrong.
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    /// The session was closed, expired or was lost.
    Gone,
    /// The request did not arrive in time.
    TooSlow,
    TooLarge,
    /// The queue is full, or so is the table of sessions.
    Busy,
    /// The machine cannot confine a script as asked, or the server is stopping.
    Unavailable,
    /// The environment that scripts run in cannot be reached or started.
    Unreachable,
    /// The broker has refused a direct tool call, which reached no tool.
    Denied,
    /// The tool of a direct call has failed.
    ToolFailed,
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Error { kind, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Error::new(ErrorKind::Invalid, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Error::new(ErrorKind::Unavailable, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Error::new(ErrorKind::Internal, message)
    }
}

impl From<toolcell_keeper::Failure> for Error {
    fn from(failure: toolcell_keeper::Failure) -> Self {
        if failure.tier_missing { Error::unavailable(failure) } else { Error::internal(failure) }
    }
}

pub(crate) trait Context<T> {
    /// An internal error: "could not {what}: {cause}".
    fn context(self, what: impl Display) -> Result<T>;

    /// The user's mistake: "{subject}: {cause}".
    fn blame(self, subject: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Error::internal(format_args!("could not {what}: {cause}")))
    }

    fn blame(self, subject: impl Display) -> Result<T> {
        self.map_err(|cause| Error::invalid(format_args!("{subject}: {cause}")))
    }
}
