//! Calls that act on another process, which without a PID namespace could be any of the user's.

use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::Answer;
use super::caller::Caller;
use crate::{sys, tree};

pub(super) fn answer(caller: &Caller, name: &str) -> Option<Result<Answer>> {
    let [a, b, ..] = caller.args.map(|argument| argument as i32);
    let target = match name {
        "kill" if a < 0 => return Some(signal_many(caller, a, b)),
        "kill" | "tkill" | "tgkill" | "rt_sigqueueinfo" | "rt_tgsigqueueinfo" | "prlimit64" | "sched_setaffinity"
        | "sched_setattr" | "sched_setparam" | "sched_setscheduler" => a,
        "setpriority" if a == libc::PRIO_PROCESS as i32 => b,
        _ => return None,
    };
    // The target is in a register, which the cell cannot change while it waits.
    Some(match target {
        0 => Ok(Answer::Continue),
        _ if tree::is_beneath(target, tree::own_pid()) => Ok(Answer::Continue),
        _ if tree::field(target, "status", "PPid").is_none() => Err(Errno::SRCH),
        _ => Err(Errno::PERM),
    })
}

/// `kill` of a process group, or with -1 of everything, narrowed to the cell.
fn signal_many(caller: &Caller, target: i32, signal: i32) -> Result<Answer> {
    let own = tree::field(caller.thread, "status", "Tgid").and_then(|pid| pid.parse().ok());
    let is_meant = |&pid: &i32| match target {
        -1 => Some(pid) != own,
        _ => rustix::process::getpgid(Pid::from_raw(pid)).is_ok_and(|group| -group.as_raw_pid() == target),
    };
    let signalled =
        tree::beneath(tree::own_pid()).into_iter().filter(is_meant).filter(|&pid| sys::kill(pid, signal).is_ok());
    if signalled.count() > 0 { Ok(Answer::Done) } else { Err(Errno::SRCH) }
}
