//! Finds where this process may make control groups, and words a cell's limits for them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use toolcell_keeper::{Cgroup, Limit};

const V2_SERVER_LEAF: &str = "toolcell-server";

#[derive(Clone, Debug, Default)]
pub struct Cgroups {
    memory: Option<PathBuf>,
    pids: Option<PathBuf>,
    is_v2: bool,
    limits_swap: bool,
}

impl Cgroups {
    pub fn find() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let (own, mounts) = (read("/proc/self/cgroup"), read("/proc/self/mountinfo"));
        let ours = |controller| folder_of(controller, &own, &mounts).filter(|folder| is_ours(folder));
        let (memory, pids) = (ours("memory"), ours("pids"));
        if memory.is_some() || pids.is_some() {
            let limits_swap = memory.as_ref().is_some_and(|folder| folder.join("memory.memsw.limit_in_bytes").exists());
            return Cgroups { memory, pids, is_v2: false, limits_swap };
        }
        let unified = ours("").filter(|folder| enable_controllers(folder).is_some());
        // The root has no such file, whatever its children have.
        let has_swap_file = |folder: &PathBuf| {
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .any(|inner| inner.path().join("memory.swap.max").exists())
        };
        let limits_swap = unified.as_ref().is_some_and(has_swap_file);
        Cgroups { memory: unified.clone(), pids: unified, is_v2: true, limits_swap }
    }

    pub fn hold_memory(&self) -> bool {
        self.memory.is_some()
    }

    pub fn hold_tasks(&self) -> bool {
        self.pids.is_some()
    }

    pub fn plan(&self, name: &str, memory_bytes: u64, tasks: u64) -> Vec<Cgroup> {
        let bytes = memory_bytes.to_string();
        let (memory_settings, memory_counter) = match self.is_v2 {
            true => ([("memory.max", &*bytes), ("memory.swap.max", "0")], "memory.events"),
            false => {
                ([("memory.limit_in_bytes", &*bytes), ("memory.memsw.limit_in_bytes", &*bytes)], "memory.oom_control")
            }
        };
        let memory_settings = &memory_settings[..if self.limits_swap { 2 } else { 1 }];
        let controllers = [
            (&self.memory, memory_settings, (memory_counter, "oom_kill", Limit::Memory)),
            (&self.pids, &[("pids.max", &*tasks.to_string())], ("pids.events", "max", Limit::Tasks)),
        ];
        let mut planned: Vec<Cgroup> = Vec::new();
        for (parent, settings, (file, key, limit)) in controllers {
            let Some(parent) = parent else { continue };
            if planned.last().is_none_or(|last| last.parent != *parent) {
                // A thread that moves only itself is spared a global lock that takes milliseconds.
                let join = if self.is_v2 { "cgroup.procs" } else { "tasks" }.into();
                planned.push(Cgroup {
                    parent: parent.clone(),
                    name: name.into(),
                    settings: Vec::new(),
                    memory_files: Vec::new(),
                    join,
                    counters: Vec::new(),
                });
            }
            let cgroup = planned.last_mut().expect("one was just added");
            cgroup.settings.extend(settings.iter().map(|&(file, value)| (file.into(), value.into())));
            let holds_limit = settings.iter().filter(|(_, value)| limit == Limit::Memory && *value == bytes);
            cgroup.memory_files.extend(holds_limit.map(|&(file, _)| file.into()));
            cgroup.counters.push((file.into(), key.into(), limit));
        }
        planned
    }
}

/// This process's group for a version 1 controller, or with "" in the unified hierarchy.
fn folder_of(controller: &str, own: &str, mounts: &str) -> Option<PathBuf> {
    let names = |list: &str| list.split(',').any(|name| name == controller);
    let group = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).find(|(list, _)| names(list))?.1;
    mounts.lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let (mount, source): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), source.split(' ').collect());
        let serves = match *source.first()? {
            "cgroup" => names(source.get(2)?),
            kind => kind == "cgroup2" && controller.is_empty(),
        };
        let inside = Path::new(group).strip_prefix(mount.get(3)?).ok().filter(|_| serves)?;
        Some(Path::new(mount.get(4)?).iter().chain(inside).collect())
    })
}

fn is_ours(folder: &Path) -> bool {
    folder.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
        && rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok()
}

/// A version 2 group hands controllers down only while no process is in it.
fn enable_controllers(folder: &Path) -> Option<()> {
    let read = |file| fs::read_to_string(folder.join(file)).ok();
    let lists_both =
        |text: String| ["memory", "pids"].iter().all(|wanted| text.split_whitespace().any(|name| name == *wanted));
    if lists_both(read("cgroup.subtree_control")?) {
        return Some(());
    }
    if !lists_both(read("cgroup.controllers")?) || read("cgroup.procs")?.trim() != std::process::id().to_string() {
        return None;
    }
    fs::create_dir_all(folder.join(V2_SERVER_LEAF)).ok()?;
    fs::write(folder.join(V2_SERVER_LEAF).join("cgroup.procs"), "0").ok()?;
    fs::write(folder.join("cgroup.subtree_control"), "+memory +pids").ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_its_group_in_each_layout() {
        let mounts = "30 22 0:26 / /sys/fs/cgroup/unified rw shared:5 - cgroup2 cgroup2 rw\n\
                      31 22 0:27 /docker/c1 /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                      32 22 0:28 / /sys/fs/cgroup/cpu,pids rw - cgroup cgroup rw,cpu,pids\n";
        let own = "4:memory:/docker/c1/job\n3:cpu,pids:/\n0::/user.slice/a:b.scope\n";
        let found = |controller| folder_of(controller, own, mounts).map(|path| path.to_str().unwrap().to_owned());
        assert_eq!(found("memory").unwrap(), "/sys/fs/cgroup/memory/job");
        assert_eq!(found("pids").unwrap(), "/sys/fs/cgroup/cpu,pids");
        assert_eq!(found("").unwrap(), "/sys/fs/cgroup/unified/user.slice/a:b.scope");
        assert_eq!(found("io"), None);
    }

    #[test]
    fn version_two_puts_both_limits_in_one_group() {
        let parent = Some(PathBuf::from("/group"));
        let planned =
            Cgroups { memory: parent.clone(), pids: parent, is_v2: true, limits_swap: true }.plan("cell", 1024, 8);
        let settings: Vec<_> = planned[0].settings.iter().map(|(file, value)| format!("{file}={value}")).collect();
        assert_eq!((planned.len(), settings.join(" ")), (1, "memory.max=1024 memory.swap.max=0 pids.max=8".into()));
    }
}
