//! From a profile to kernel policy. It decides; the `toolcell-keeper` crate applies.

#[cfg(target_os = "linux")]
mod cgroups;
mod git;
mod hosts;
pub mod os;
pub mod paths;
#[cfg(target_os = "linux")]
mod plan;
mod policy;
mod profile;
pub mod seatbelt;
#[cfg(target_os = "linux")]
mod seccomp;
mod view;

pub use toolcell_keeper::Tier;

pub use self::hosts::{Host, Hosts};
pub use self::policy::{Mechanism, Policy};
pub use self::profile::{Enforcement, Files, Limits, Profile, SearchProvider, TerminalOptions, WorkspaceAccess};
pub use self::view::{InterpreterFolders, PATROL_PAUSE, PRIVATE, Snapshot, holds_code, real_workspace};
#[cfg(target_os = "linux")]
pub use self::{cgroups::Cgroups, plan::Machine};
