//! A profile, with what holds it and the host's files that it opens.

use std::path::Path;

use toolcell_keeper::{Limit, Tier};

use super::git::IsOwn;
use super::view::{Grants, InterpreterFolders, Snapshot, cannot_hide};
use super::{Files, Profile, paths};
use crate::Result;

/// What holds a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mechanism {
    Cgroup,
    Rlimit,
    Tmpfs,
    Watchdog,
    /// A Job object of Windows.
    Job,
    /// The WebAssembly runtime.
    Runtime,
    /// Nothing does.
    Nothing,
}

pub struct Policy {
    pub tier: Tier,
    pub profile: Profile,
    pub memory: Mechanism,
    pub tasks: Mechanism,
    pub scratch: Mechanism,
    pub(super) grants: Grants,
    pub(super) user_name: String,
    #[cfg(target_os = "linux")]
    pub(super) kernel: super::plan::Kernel,
}

impl Policy {
    /// For cells that something else confines as `tier` would, and that have no keeper of this machine's. `files` are this machine's.
    pub fn elsewhere(
        tier: Tier,
        profile: Profile,
        files: &Files,
        [memory, tasks, scratch]: [Mechanism; 3],
    ) -> Result<Self> {
        Ok(Policy {
            tier,
            memory,
            tasks,
            scratch,
            grants: Grants::new(files)?,
            profile,
            user_name: "user".into(),
            #[cfg(target_os = "linux")]
            kernel: Default::default(),
        })
    }

    pub fn user_name(&self) -> &str {
        &self.user_name
    }

    /// Whether a session has the processes for a checkpoint.
    pub fn allows_checkpoints(&self) -> bool {
        self.memory != Mechanism::Rlimit && self.profile.limits.processes >= 4
    }

    /// Names a limit of a cell that has `memory_mb`, and how to raise it.
    pub fn explain(&self, limit: Limit, memory_mb: u64) -> String {
        let super::Limits { processes, scratch_mb, memory_mb: most, .. } = self.profile.limits;
        let (limit, setting) = match limit {
            Limit::Memory if memory_mb < most => {
                (format!("{memory_mb} MiB memory limit"), "the request's memory_mb, up to --memory-mb")
            }
            Limit::Memory => (format!("{memory_mb} MiB memory limit"), "--memory-mb"),
            Limit::Tasks => (format!("limit of {processes} processes and threads"), "processes in the profile"),
            Limit::Scratch => (format!("{scratch_mb} MiB scratch space limit"), "scratch_mb in the profile"),
        };
        format!("{limit}; raise it with {setting}")
    }

    /// Without confinement a script reaches the network by itself.
    pub fn has_proxy(&self) -> bool {
        self.tier != Tier::None && !self.profile.network.allow.is_empty()
    }

    pub fn explain_network(&self) -> &'static str {
        match self.has_proxy() {
            true => {
                "the network is reached only through the proxy in $HTTPS_PROXY, for the hosts that --allow-host names"
            }
            false => "there is no network here; open a host with --allow-host, or network.allow in the profile",
        }
    }

    pub fn snapshot(&self, interpreter: &InterpreterFolders, workspace: Option<&Path>) -> Result<Snapshot> {
        self.later_snapshot(interpreter, workspace, &|_, _| false)
    }

    /// For a cell that may have made repositories of its own.
    pub fn later_snapshot(
        &self,
        interpreter: &InterpreterFolders,
        workspace: Option<&Path>,
        is_own: IsOwn,
    ) -> Result<Snapshot> {
        self.grants.snapshot(self.tier, Some(interpreter), workspace, is_own)
    }

    /// What to mount in a container.
    pub fn shared(&self, workspace: Option<&Path>) -> Result<Snapshot> {
        self.grants.snapshot(self.tier, None, workspace, &|_, _| false)
    }

    /// Whether scripts can still run once a hidden file has come to exist at `path`.
    pub fn check_hidden(&self, snapshot: &Snapshot, path: &Path) -> Result<()> {
        let found = std::path::absolute(path).and_then(|path| paths::resolve(&path));
        match found.is_ok_and(|found| self.tier == Tier::Landlock && snapshot.view.access(&found.real).is_some()) {
            true => Err(cannot_hide(path)),
            false => Ok(()),
        }
    }
}
