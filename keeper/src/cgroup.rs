//! A cell's control groups, from creation to removal.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Mode, OFlags};

use crate::failure::{Result, Step};
use crate::{Cgroup, Limit, sys};

#[derive(Default)]
pub(crate) struct Cgroups {
    /// By descriptor, since the `namespaces` tier leaves their paths behind.
    made: Vec<(OwnedFd, Cgroup)>,
    join_files: Vec<OwnedFd>,
    memory_files: Vec<OwnedFd>,
    /// How often each limit had been hit at the last look.
    hits: Vec<(Limit, u64)>,
}

impl Cgroups {
    pub(crate) fn create(&mut self, planned: &[Cgroup]) -> Result<()> {
        for cgroup in planned {
            self.create_one(cgroup).step(format_args!("create a control group in {}", cgroup.parent.display()))?;
        }
        Ok(())
    }

    fn create_one(&mut self, cgroup: &Cgroup) -> rustix::io::Result<()> {
        let parent = sys::open_planned(&cgroup.parent)?;
        rustix::fs::mkdirat(&parent, &cgroup.name, Mode::RWXU)?;
        let folder = rustix::fs::openat(&parent, &cgroup.name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.made.push((parent, cgroup.clone()));
        let folder = folder?;
        for (file, value) in &cgroup.settings {
            let opened = rustix::fs::openat(&folder, file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(&opened, value.as_bytes())?;
            self.memory_files.extend(cgroup.memory_files.contains(file).then_some(opened));
        }
        self.join_files.push(rustix::fs::openat(
            folder,
            &cgroup.join,
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        Ok(())
    }

    /// Moves the calling process in. The keeper stays out, so the cell's limits never starve it.
    pub(crate) fn join(&self) -> Result<()> {
        self.join_files.iter().try_for_each(|file| rustix::io::write(file, b"0").map(drop)).step("join a control group")
    }

    pub(crate) fn set_memory(&self, bytes: u64) -> Result<()> {
        let set = |file| rustix::io::write(file, bytes.to_string().as_bytes()).map(drop);
        self.memory_files.iter().try_for_each(set).step("lower the memory limit")
    }

    /// The limits that were hit since the last call.
    pub(crate) fn limits_reached(&mut self) -> Vec<Limit> {
        let mut hits = Vec::new();
        for (parent, cgroup) in &self.made {
            for (file, key, limit) in &cgroup.counters {
                let mut text = String::new();
                if let Ok(file) =
                    rustix::fs::openat(parent, format!("{}/{file}", cgroup.name), OFlags::CLOEXEC, Mode::empty())
                {
                    let _ = File::from(file).read_to_string(&mut text);
                }
                let count = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
                hits.extend(count.filter(|count| *count > 0).map(|count| (*limit, count)));
            }
        }
        let before = std::mem::replace(&mut self.hits, hits);
        self.hits.iter().filter(|hit| !before.contains(hit)).map(|hit| hit.0).collect()
    }

    pub(crate) fn remove(&mut self) {
        for (parent, cgroup) in self.made.drain(..) {
            let _ = rustix::fs::unlinkat(parent, &cgroup.name, AtFlags::REMOVEDIR);
        }
    }
}
