//! Why toolcell could not run a script. A script that fails is a result, not an error.

use std::fmt::Display;

use serde::Serialize;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error, Serialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The request or the configuration is wrong.
    Invalid,
    /// The machine cannot confine a script as asked.
    Unavailable,
    Internal,
}

impl Error {
    pub fn invalid(message: impl Display) -> Self {
        Error { kind: ErrorKind::Invalid, message: message.to_string() }
    }

    pub fn unavailable(message: impl Display) -> Self {
        Error { kind: ErrorKind::Unavailable, message: message.to_string() }
    }

    pub fn internal(message: impl Display) -> Self {
        Error { kind: ErrorKind::Internal, message: message.to_string() }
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
