//! Why a cell could not be built.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    /// The machine lacks this tier, as opposed to something being wrong with the request.
    pub tier_missing: bool,
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

#[cfg(target_os = "linux")]
pub(crate) type Result<T> = std::result::Result<T, Failure>;

#[cfg(target_os = "linux")]
pub(crate) trait Step<T>: Sized {
    /// Names the step in its error: "could not {what}".
    fn step(self, what: impl Display) -> Result<T>;

    /// A step that fails when the machine lacks the tier.
    fn tier_step(self, what: impl Display) -> Result<T> {
        self.step(what).map_err(|failure| Failure { tier_missing: true, ..failure })
    }
}

#[cfg(target_os = "linux")]
impl<T, E: Display> Step<T> for std::result::Result<T, E> {
    fn step(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Failure { message: format!("could not {what}: {cause}"), tier_missing: false })
    }
}
