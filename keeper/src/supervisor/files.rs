//! Calls that change a folder or open a file for writing, in the `landlock` tier.
//!
//! The supervisor makes them in two places: a writable tree with exceptions, which Landlock holds
//! read-only, and `/dev/shm`, which it swaps for the cell's own. Elsewhere Landlock decides.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::Answer;
use super::caller::{At, Caller, Entry, Lookup, location_of};
use crate::{Access, Plan, sys};

pub(super) fn answer(plan: &Plan, caller: &Caller, name: &str) -> Option<Result<Answer>> {
    let [a, b, c, d, e, _] = caller.args;
    let at = |folder: u64, path| At(folder as i32, path);
    let call = Call { plan, caller };
    Some(match name {
        "open" => call.open(At::cwd(a), b, c),
        "openat" => call.open(at(a, b), c, d),
        "creat" => call.open(At::cwd(a), (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, b),
        "mkdir" => call.make_folder(At::cwd(a), b),
        "mkdirat" => call.make_folder(at(a, b), c),
        "mknod" => call.make_node(At::cwd(a), b),
        "mknodat" => call.make_node(at(a, b), c),
        "symlink" => call.symlink(a, At::cwd(b)),
        "symlinkat" => call.symlink(a, at(b, c)),
        "unlink" => call.remove(At::cwd(a), 0),
        "rmdir" => call.remove(At::cwd(a), libc::AT_REMOVEDIR as u64),
        "unlinkat" => call.remove(at(a, b), c),
        "rename" => call.rename(At::cwd(a), At::cwd(b), 0),
        "renameat" => call.rename(at(a, b), at(c, d), 0),
        "renameat2" => call.rename(at(a, b), at(c, d), e),
        "link" => call.link(At::cwd(a), At::cwd(b), 0),
        "linkat" => call.link(at(a, b), at(c, d), e),
        _ => return None,
    })
}

pub(super) fn check_writable(plan: &Plan, location: &Path) -> Result<()> {
    let writable = location.starts_with(&plan.private) || plan.view.access(location) == Some(Access::Write);
    if writable { Ok(()) } else { Err(Errno::ACCESS) }
}

struct Call<'a> {
    plan: &'a Plan,
    caller: &'a Caller,
}

impl Call<'_> {
    fn is_ours(&self, lookup: &Lookup, location: &Path) -> bool {
        lookup.redirected || self.plan.view.is_guarded(location)
    }

    /// The entry that `at` names, and whether it is the supervisor's to change.
    /// `None` if it cannot be found, which the kernel will report in its own words.
    fn entry(&self, at: At) -> Option<(Entry, bool)> {
        let lookup = self.caller.lookup(self.plan, at).ok()?;
        if !lookup.redirected && !self.plan.view.has_guarded_tree() {
            return None;
        }
        let entry = lookup.entry().ok()?;
        let ours = self.is_ours(&lookup, &entry.location);
        Some((entry, ours))
    }

    fn check_replaceable(&self, entry: &Entry) -> Result<()> {
        check_writable(self.plan, &entry.location)?;
        let is_pinned = entry.location == self.plan.private || self.plan.view.is_pinned(&entry.location);
        if is_pinned { Err(Errno::BUSY) } else { Ok(()) }
    }

    fn create(&self, at: At, make: impl FnOnce(&OwnedFd, &Path) -> Result<()>) -> Result<Answer> {
        let Some((entry, true)) = self.entry(at) else { return Ok(Answer::Continue) };
        if rustix::fs::statat(&entry.folder, &entry.name, AtFlags::SYMLINK_NOFOLLOW).is_ok() {
            return Err(Errno::EXIST);
        }
        self.check_replaceable(&entry)?;
        self.caller.with_umask(|| make(&entry.folder, &entry.name)).map(|()| Answer::Done)
    }

    fn make_folder(&self, at: At, mode: u64) -> Result<Answer> {
        self.create(at, |folder, name| rustix::fs::mkdirat(folder, name, Mode::from_raw_mode(mode as u32)))
    }

    fn make_node(&self, at: At, mode: u64) -> Result<Answer> {
        let kind = match mode as u32 & libc::S_IFMT {
            0 | libc::S_IFREG => FileType::RegularFile,
            libc::S_IFIFO => FileType::Fifo,
            _ => return Err(Errno::PERM),
        };
        self.create(at, |folder, name| rustix::fs::mknodat(folder, name, kind, Mode::from_raw_mode(mode as u32), 0))
    }

    fn symlink(&self, target: u64, at: At) -> Result<Answer> {
        self.create(at, |folder, name| rustix::fs::symlinkat(self.caller.read_string(target)?, folder, name))
    }

    fn remove(&self, at: At, flags: u64) -> Result<Answer> {
        let Some((entry, true)) = self.entry(at) else { return Ok(Answer::Continue) };
        rustix::fs::statat(&entry.folder, &entry.name, AtFlags::SYMLINK_NOFOLLOW)?;
        self.check_replaceable(&entry)?;
        rustix::fs::unlinkat(&entry.folder, &entry.name, AtFlags::from_bits_retain(flags as u32)).map(|()| Answer::Done)
    }

    fn rename(&self, from: At, to: At, flags: u64) -> Result<Answer> {
        let Some(((from, from_ours), (to, to_ours))) = self.entry(from).zip(self.entry(to)) else {
            return Ok(Answer::Continue);
        };
        if !from_ours && !to_ours {
            return Ok(Answer::Continue);
        }
        self.check_replaceable(&from)?;
        self.check_replaceable(&to)?;
        let flags = RenameFlags::from_bits_retain(flags as u32);
        rustix::fs::renameat_with(&from.folder, &from.name, &to.folder, &to.name, flags).map(|()| Answer::Done)
    }

    fn link(&self, from: At, to: At, flags: u64) -> Result<Answer> {
        self.create(to, |folder, name| {
            let source = self.caller.lookup(self.plan, from)?.target(flags as i32 & libc::AT_SYMLINK_FOLLOW != 0)?;
            // A second name for a protected file would be a way to write to it.
            check_writable(self.plan, &location_of(&source)?).map_err(|_| Errno::XDEV)?;
            rustix::fs::linkat(CWD, sys::path_of(&source), folder, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    fn open(&self, at: At, flags: u64, mode: u64) -> Result<Answer> {
        let (flags, mode) = (OFlags::from_bits_retain(flags as u32), Mode::from_raw_mode(mode as u32));
        let Ok(mut lookup) = self.caller.lookup(self.plan, at) else { return Ok(Answer::Continue) };
        if flags.contains(OFlags::PATH) || !(lookup.redirected || self.plan.view.has_guarded_tree()) {
            return Ok(Answer::Continue);
        }
        let exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        // Never blocking, or a FIFO would stall the keeper.
        let own_flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = match lookup.target(!exclusive && !flags.contains(OFlags::NOFOLLOW)) {
            Ok(target) => {
                let location = location_of(&target)?;
                if !self.is_ours(&lookup, &location) {
                    return Ok(Answer::Continue);
                } else if exclusive {
                    return Err(Errno::EXIST);
                }
                check_writable(self.plan, &location)?;
                let reopen = || rustix::fs::open(sys::path_of(&target), own_flags - OFlags::NOFOLLOW, mode);
                if flags.contains(OFlags::TMPFILE) { self.caller.with_umask(reopen)? } else { reopen()? }
            }
            Err(Errno::NOENT) if flags.contains(OFlags::CREATE) => {
                lookup.follow_links();
                let Some(entry) = lookup.entry().ok().filter(|entry| self.is_ours(&lookup, &entry.location)) else {
                    return Ok(Answer::Continue);
                };
                self.check_replaceable(&entry)?;
                self.caller
                    .with_umask(|| rustix::fs::openat(&entry.folder, &entry.name, own_flags | OFlags::NOFOLLOW, mode))?
            }
            Err(error) if lookup.redirected => return Err(error),
            Err(_) => return Ok(Answer::Continue),
        };
        rustix::fs::fcntl_setfl(&file, flags)?;
        Ok(Answer::File { file, close_on_exec: flags.contains(OFlags::CLOEXEC) })
    }
}
