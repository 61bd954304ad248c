//! Calls that change a file's mode, owner, times or length, which Landlock lets through anywhere.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::{Errno, Result};

use super::Answer;
use super::caller::{At, Caller, location_of};
use super::files::check_writable;
use crate::{Plan, sys};

/// How a call names its file.
enum Target {
    Descriptor(u64),
    /// With `AT_*` flags.
    Path(At, u64),
}

enum Change {
    Mode(u64),
    Owner(u64, u64),
    /// The address of two times, and the nanoseconds in a unit of their second field, if any.
    Times(u64, Option<i64>),
    Length(u64),
}

pub(super) fn answer(plan: &Plan, caller: &Caller, name: &str) -> Option<Result<Answer>> {
    let [a, b, c, d, e, _] = caller.args;
    let path = Target::Path(At::cwd(a), 0);
    let at = |flags| if b == 0 { Target::Descriptor(a) } else { Target::Path(At(a as i32, b), flags) };
    let (target, change) = match name {
        "chmod" => (path, Change::Mode(b)),
        "fchmod" => (Target::Descriptor(a), Change::Mode(b)),
        "fchmodat" => (at(0), Change::Mode(c)),
        "fchmodat2" => (at(d), Change::Mode(c)),
        "chown" => (path, Change::Owner(b, c)),
        "lchown" => (Target::Path(At::cwd(a), libc::AT_SYMLINK_NOFOLLOW as u64), Change::Owner(b, c)),
        "fchown" => (Target::Descriptor(a), Change::Owner(b, c)),
        "fchownat" => (at(e), Change::Owner(c, d)),
        "utime" => (path, Change::Times(b, None)),
        "utimes" => (path, Change::Times(b, Some(1000))),
        "futimesat" => (at(0), Change::Times(c, Some(1000))),
        "utimensat" => (at(d), Change::Times(c, Some(1))),
        "truncate" => (path, Change::Length(b)),
        _ => return None,
    };
    Some(find(plan, caller, target).and_then(|file| {
        check_writable(plan, &location_of(&file)?).map_err(|_| Errno::PERM)?;
        apply(plan, caller, &sys::path_of(&file), change).map(|()| Answer::Done)
    }))
}

fn find(plan: &Plan, caller: &Caller, target: Target) -> Result<OwnedFd> {
    match target {
        Target::Descriptor(fd) => caller.file(fd as i32),
        Target::Path(at, flags) => {
            let (lookup, flags) = (caller.lookup(plan, at)?, flags as i32);
            match lookup.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
                true => caller.file(at.0),
                false => lookup.target(flags & libc::AT_SYMLINK_NOFOLLOW == 0),
            }
        }
    }
}

fn apply(plan: &Plan, caller: &Caller, file: &Path, change: Change) -> Result<()> {
    match change {
        Change::Mode(mode) => rustix::fs::chmod(file, Mode::from_raw_mode(mode as u32)),
        Change::Owner(user, group) => {
            let given = |id: u64| Some(id as u32).filter(|&id| id != u32::MAX);
            rustix::fs::chown(file, given(user).map(Uid::from_raw), given(group).map(Gid::from_raw))
        }
        Change::Times(address, unit) => {
            rustix::fs::utimensat(CWD, file, &read_times(caller, address, unit)?, AtFlags::empty())
        }
        Change::Length(length) if length > plan.limits.file_bytes => Err(Errno::FBIG),
        Change::Length(length) => {
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            rustix::fs::ftruncate(rustix::fs::open(file, flags, Mode::empty())?, length)
        }
    }
}

fn read_times(caller: &Caller, address: u64, unit: Option<i64>) -> Result<Timestamps> {
    let mut times = [Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW }; 2];
    if address != 0 {
        let fields = if unit.is_some() { 2 } else { 1 };
        let mut bytes = [0; 32];
        caller.read(address, &mut bytes[..fields * 16])?;
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes).collect();
        for (time, words) in times.iter_mut().zip(words.chunks(fields)) {
            *time = Timespec { tv_sec: words[0], tv_nsec: unit.map_or(0, |unit| words[1].saturating_mul(unit)) };
        }
    }
    Ok(Timestamps { last_access: times[0], last_modification: times[1] })
}
