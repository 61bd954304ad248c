//! The Landlock domains of a cell and of its keeper.

use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::fs::{Mode, OFlags};

use crate::failure::{Result, Step};
use crate::{Access, Plan, Tier, mounts, sys};

/// Facts about the machine that libraries look up, and that say nothing of other processes.
const MACHINE_FACTS: [&str; 5] = ["/proc/cpuinfo", "/proc/loadavg", "/proc/meminfo", "/proc/stat", "/proc/uptime"];

pub(crate) fn restrict_cell(plan: &Plan) -> Result<()> {
    let abi = ABI::from(i32::from(plan.landlock_abi));
    let (read, all) = (AccessFs::from_read(abi), AccessFs::from_all(abi));
    // A socket that the cell did not make stays out of reach, even in a writable tree.
    let write = all & !(AccessFs::ResolveUnix | AccessFs::MakeBlock | AccessFs::MakeChar);
    let mut domain = Domain::new(abi, all, plan.tier == Tier::Landlock)?;
    domain.allow(&plan.private, all)?;
    if plan.tier == Tier::Namespaces {
        // The root holds only the view. A path that leads out of it matches no rule.
        domain.allow(Path::new("/"), read)?;
        domain.allow(Path::new("/tmp"), write)?;
        domain.allow(Path::new("/dev/shm"), write)?;
        domain.allow(Path::new("/dev"), all & (AccessFs::WriteFile | AccessFs::IoctlDev))?;
    } else {
        let use_device = all & (AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev);
        for device in mounts::DEVICES {
            domain.allow(Path::new(device), use_device)?;
        }
        if plan.has_terminal() {
            domain.allow(Path::new(mounts::OWN_TERMINAL), use_device)?;
            domain.allow_file(rustix::io::dup(rustix::stdio::stdin()).step("open the terminal")?, use_device)?;
        }
        for folder in &plan.view.listable {
            domain.allow(folder, AccessFs::ReadDir.into())?;
        }
        for path in MACHINE_FACTS.into_iter().chain(["/proc/self/"]) {
            if let Ok(file) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                domain.allow_file(file, read)?;
            }
        }
    }
    for (path, access) in &plan.view.entries {
        match (plan.tier, access) {
            (Tier::Namespaces, Access::Write) => domain.allow(path, write)?,
            (Tier::Namespaces, _) | (_, Access::Hidden) => {}
            // Writes to a guarded tree are the supervisor's to make.
            (_, Access::Write) if !plan.view.is_guarded(path) => domain.allow(path, write)?,
            _ => domain.allow(path, read)?,
        }
    }
    domain.enter()
}

/// Lets the keeper write only where its cell may, so that tricking the supervisor gains little.
pub(crate) fn restrict_keeper(plan: &Plan) -> Result<()> {
    let abi = ABI::from(i32::from(plan.landlock_abi));
    let write = AccessFs::from_write(abi) & !(AccessFs::ResolveUnix | AccessFs::IoctlDev);
    let mut domain = Domain::new(abi, write, false)?;
    let trees = plan.view.entries.iter().filter(|(_, access)| *access == Access::Write).map(|(path, _)| path.as_path());
    for path in trees.chain(mounts::DEVICES.map(Path::new)).chain([plan.private.as_path()]) {
        domain.allow(path, write)?;
    }
    // A command's domain lies within this one, and narrows these to its own terminal.
    for terminals in
        [mounts::OWN_TERMINAL, "/dev/pts"].map(Path::new).into_iter().filter(|path| plan.has_commands && path.exists())
    {
        domain.allow(terminals, AccessFs::WriteFile.into())?;
    }
    for parent in plan.cgroups.iter().map(|cgroup| cgroup.parent.as_path()).chain(plan.private.parent()) {
        domain.allow(parent, AccessFs::RemoveDir.into())?;
    }
    domain.enter()
}

struct Domain {
    rules: RulesetCreated,
    abi: ABI,
}

impl Domain {
    fn new(abi: ABI, files: BitFlags<AccessFs>, close_network: bool) -> Result<Self> {
        let create = || {
            let mut ruleset =
                Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(files)?;
            if close_network && !AccessNet::from_all(abi).is_empty() {
                ruleset = ruleset.handle_access(AccessNet::from_all(abi))?;
            }
            if !Scope::from_all(abi).is_empty() {
                ruleset = ruleset.scope(Scope::from_all(abi))?;
            }
            ruleset.create()
        };
        Ok(Domain { rules: create().tier_step("create a Landlock ruleset")?, abi })
    }

    fn allow(&mut self, path: &Path, rights: BitFlags<AccessFs>) -> Result<()> {
        self.allow_file(sys::open_planned(path).step(format_args!("open {}", path.display()))?, rights)
    }

    fn allow_file(&mut self, file: OwnedFd, mut rights: BitFlags<AccessFs>) -> Result<()> {
        if !sys::is_folder(&file).step("add a Landlock rule")? {
            rights &= AccessFs::from_file(self.abi);
        }
        (&mut self.rules).add_rule(PathBeneath::new(file, rights)).map(drop).step("add a Landlock rule")
    }

    fn enter(self) -> Result<()> {
        match self.rules.restrict_self().tier_step("enter the Landlock domain")?.ruleset {
            RulesetStatus::FullyEnforced => Ok(()),
            _ => Err("the kernel enforces only a part of it").tier_step("enter the Landlock domain"),
        }
    }
}
