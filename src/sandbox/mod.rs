//! From a profile to kernel policy. It decides; the `toolcell-keeper` crate applies.

mod cgroups;
mod git;
mod hosts;
mod paths;
mod policy;
mod profile;
mod seccomp;
mod view;

pub use self::profile::Files;
pub use self::view::{holds_code, real_workspace};
pub use cgroups::Cgroups;
pub use hosts::{Host, Hosts};
pub use policy::{Machine, Mechanism, Policy};
pub use profile::{Enforcement, Limits, Profile, SearchProvider, TerminalOptions, WorkspaceAccess};
pub use toolcell_keeper::Tier;
pub use view::{InterpreterFolders, PATROL_PAUSE, Snapshot};
