//! Joins a profile, a tier and what Linux offers here into a plan for each cell.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use toolcell_keeper::{Filter, Limits, Listener, Plan, Tier, View, Watched, private};

use super::view::{Grants, PRIVATE};
use super::{Cgroups, Enforcement, Mechanism, Policy, Profile, WorkspaceAccess, seccomp};
use crate::util::random_hex;
use crate::{Error, Result};

/// The newest Landlock ABI that the policy was written and tested for.
const KNOWN_LANDLOCK_ABI: u8 = 10;
const THREAD_STACK_BYTES: u64 = 8 << 20;

/// What this machine offers. Two variables lower it, to show how an older one would behave.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub landlock_abi: u8,
    pub cgroups: Cgroups,
}

impl Machine {
    pub fn detect() -> Result<Self> {
        let cap = match std::env::var("TOOLCELL_LANDLOCK_ABI") {
            Ok(text) => text
                .parse()
                .map_err(|_| Error::invalid(format_args!("TOOLCELL_LANDLOCK_ABI must be a number, not {text:?}")))?,
            Err(_) => u8::MAX,
        };
        let cgroups = match std::env::var_os("TOOLCELL_CGROUPS").is_some_and(|value| value == "off") {
            true => Cgroups::default(),
            false => Cgroups::find(),
        };
        Ok(Machine { landlock_abi: toolcell_keeper::landlock_abi().min(cap).min(KNOWN_LANDLOCK_ABI), cgroups })
    }
}

#[derive(Default)]
pub(super) struct Kernel {
    machine: Machine,
    cell_filters: Mutex<HashMap<seccomp::Needs, (Filter, bool)>>,
}

impl Policy {
    pub fn new(tier: Tier, profile: Profile, machine: Machine) -> Result<Self> {
        if tier != Tier::None && machine.landlock_abi == 0 {
            return Err(Error::unavailable("this kernel has no Landlock, or it is switched off"));
        }
        let kernel_only = profile.limits.enforcement == Enforcement::Kernel;
        let user = rustix::process::geteuid();
        let memory = match machine.cgroups.hold_memory() {
            true => Mechanism::Cgroup,
            false if kernel_only && tier != Tier::None => Mechanism::Rlimit,
            false => Mechanism::Watchdog,
        };
        let tasks = match machine.cgroups.hold_tasks() {
            true => Mechanism::Cgroup,
            // It counts the cell alone only in a user namespace, and never binds root.
            false if tier == Tier::Namespaces && !user.is_root() => Mechanism::Rlimit,
            false => Mechanism::Watchdog,
        };
        let scratch = if tier == Tier::Namespaces { Mechanism::Tmpfs } else { Mechanism::Watchdog };
        let fixes = [
            (scratch, "scratch space; that needs the namespaces tier"),
            (tasks, "root's processes; that needs a writable cgroup, or an ordinary user"),
        ];
        if let Some((_, fix)) = fixes.iter().find(|(mechanism, _)| kernel_only && *mechanism == Mechanism::Watchdog) {
            return Err(Error::unavailable(format_args!(
                "the profile allows only limits that the kernel enforces, and here it cannot limit {fix}"
            )));
        }
        let user_name = uzers::get_user_by_uid(user.as_raw()).and_then(|user| user.name().to_str().map(str::to_owned));
        let user_name = user_name.unwrap_or_else(|| "user".into());
        Ok(Policy {
            tier,
            memory,
            tasks,
            scratch,
            grants: Grants::new(&profile.files)?,
            profile,
            user_name,
            kernel: Kernel { machine, ..Kernel::default() },
        })
    }

    pub fn allow_list(&self) -> Option<Filter> {
        (self.tier != Tier::None).then(|| seccomp::allow_list(self.tier, self.has_stand_ins()))
    }

    /// For commands too, so that one that tries to listen can be told why it may not.
    fn has_stand_ins(&self) -> bool {
        self.tier == Tier::Landlock && (self.has_proxy() || self.profile.terminal.is_granted)
    }

    /// The plan for one cell that is forked from a template.
    pub fn plan(&self, view: &View, workspace: Option<&Path>, listener: Option<Listener>) -> Result<Plan> {
        let name = format!("toolcell-{}", random_hex::<6>());
        let private = match self.tier {
            Tier::Namespaces => PRIVATE.into(),
            Tier::Landlock => temporary_root(view)?.join(&name),
            Tier::None => temporary_root(&View::default())?.join(&name),
        };
        let files = &self.profile.files;
        let needs = seccomp::Needs {
            tier: self.tier,
            landlock_abi: self.kernel.machine.landlock_abi,
            programs: self.profile.process.programs,
            single_process: self.memory == Mechanism::Rlimit,
            shares_folders: workspace.is_some() || !files.read.is_empty() || !files.write.is_empty(),
            has_guarded_tree: self.tier == Tier::Landlock && view.has_guarded_tree(),
            has_commands: self.profile.terminal.is_granted,
            holds_keeper: self.profile.process.is_keeper,
            has_stand_ins: self.has_stand_ins(),
        };
        let (cell_filter, supervised) = (self.tier != Tier::None)
            .then(|| {
                self.kernel.cell_filters.lock().entry(needs).or_insert_with(|| seccomp::cell_filter(needs)).clone()
            })
            .unzip();
        let limits = self.limits();
        Ok(Plan {
            tier: self.tier,
            landlock_abi: self.kernel.machine.landlock_abi,
            workspace: workspace.map_or_else(|| private.join(private::WORKSPACE), Into::into),
            workspace_is_writable: files.workspace == WorkspaceAccess::ReadWrite,
            shares_folders: needs.shares_folders,
            view: view.clone(),
            files: self.name_files(view, &private),
            private,
            listener,
            has_proxy: self.has_proxy(),
            has_commands: needs.has_commands,
            cgroups: self.kernel.machine.cgroups.plan(&name, limits.memory_bytes, limits.tasks),
            limits,
            base_filter: None,
            cell_filter,
            supervised: supervised.unwrap_or(false),
            program: None,
        })
    }

    fn limits(&self) -> Limits {
        let limits = &self.profile.limits;
        let memory_bytes = limits.memory_mb << 20;
        let by_rlimit = self.memory == Mechanism::Rlimit;
        Limits {
            memory_bytes,
            tasks: limits.processes,
            file_bytes: limits.file_mb << 20,
            scratch_bytes: limits.scratch_mb << 20,
            open_files: limits.open_files,
            // It counts the stacks that threads reserve and barely use. As a backstop it allows for them.
            data_bytes: memory_bytes + if by_rlimit { 0 } else { limits.processes * THREAD_STACK_BYTES },
            stack_bytes: by_rlimit.then_some(THREAD_STACK_BYTES),
            tasks_by_rlimit: self.tasks == Mechanism::Rlimit,
            watched: Watched {
                memory: self.memory == Mechanism::Watchdog,
                tasks: self.tasks == Mechanism::Watchdog,
                scratch: self.scratch == Mechanism::Watchdog,
            },
        }
    }

    /// The `namespaces` tier's own user and host databases.
    fn name_files(&self, view: &View, private: &Path) -> Vec<(PathBuf, String)> {
        if self.tier != Tier::Namespaces {
            return Vec::new();
        }
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let (name, home, system) = (&self.user_name, private.join(private::HOME), rustix::system::uname());
        let (home, host) = (home.display(), system.nodename().to_string_lossy());
        let files = [
            ("/etc/passwd", format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")),
            ("/etc/group", format!("{name}:x:{gid}:\nnogroup:x:65534:\n")),
            ("/etc/hosts", format!("127.0.0.1 localhost {host}\n::1 ip6-localhost\n")),
            ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".into()),
        ];
        files
            .into_iter()
            .map(|(path, text)| (PathBuf::from(path), text))
            .filter(|(path, _)| view.access(path).is_none())
            .collect()
    }
}

/// Where private folders go without a mount namespace. No cell may have it in view, or it would see the others'.
fn temporary_root(view: &View) -> Result<PathBuf> {
    // The supervisor gives /dev/shm another meaning.
    let named = std::env::temp_dir().canonicalize().ok().filter(|root| !root.starts_with("/dev/shm"));
    let root = named.unwrap_or_else(|| "/tmp".into());
    match view.access(&root) {
        None => Ok(root),
        Some(_) => Err(Error::invalid(format_args!(
            "{} holds each cell's private folder, so the landlock tier cannot open it to scripts; \
             open a folder inside it, or set TMPDIR to another",
            root.display()
        ))),
    }
}
