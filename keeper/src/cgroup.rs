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
            sys::write_setting(&folder, file, value)?;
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

    pub(crate) fn limits_reached(&self) -> Vec<Limit> {
        let mut reached = Vec::new();
        for (parent, cgroup) in &self.made {
            for (file, key, limit) in &cgroup.counters {
                let mut text = String::new();
                if let Ok(file) =
                    rustix::fs::openat(parent, format!("{}/{file}", cgroup.name), OFlags::CLOEXEC, Mode::empty())
                {
                    let _ = File::from(file).read_to_string(&mut text);
                }
                if text.lines().filter_map(|line| line.split_once(' ')).any(|(name, count)| name == key && count != "0")
                {
                    reached.push(*limit);
                }
            }
        }
        reached
    }

    pub(crate) fn remove(&mut self) {
        for (parent, cgroup) in self.made.drain(..) {
            let _ = rustix::fs::unlinkat(parent, &cgroup.name, AtFlags::REMOVEDIR);
        }
    }
}
