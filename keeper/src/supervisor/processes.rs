//! Calls that act on another process, which without a PID namespace could be any of the user's.

use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::caller::Caller;
use super::{Answer, Spared, errno};
use crate::{Plan, SCOPE_ABI, sys, tree};

pub(super) fn answer(plan: &Plan, caller: &Caller, name: &str, is_spared: Spared) -> Option<Result<Answer>> {
    let [a, b, ..] = caller.args.map(|argument| argument as i32);
    let target = match name {
        "kill" if a < 0 => return Some(signal_many(caller, a, b, is_spared)),
        "kill" if a > 0 && is_spared(a) => return Some(Err(Errno::PERM)),
        "kill" if a > 0 && plan.landlock_abi >= SCOPE_ABI => return Some(signal_across_domains(caller, a, b)),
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

/// Each command has a Landlock domain of its own, which keeps its signals in. The keeper's reach all of the cell,
/// and its PID namespace or its own domain keeps them there.
fn signal_across_domains(caller: &Caller, target: i32, signal: i32) -> Result<Answer> {
    let is_own = tree::session_of(target) == tree::session_of(caller.thread);
    match !is_own && tree::is_beneath(target, tree::own_pid()) {
        true => sys::kill(target, signal).map(|()| Answer::Done).map_err(errno),
        false => Ok(Answer::Continue),
    }
}

/// `kill` of a process group, or with -1 of everything, narrowed to the cell.
fn signal_many(caller: &Caller, target: i32, signal: i32, is_spared: Spared) -> Result<Answer> {
    let own = caller.process();
    let is_meant = |&pid: &i32| match target {
        -1 => Some(pid) != own,
        _ => rustix::process::getpgid(Pid::from_raw(pid)).is_ok_and(|group| -group.as_raw_pid() == target),
    };
    let meant = tree::beneath(tree::own_pid()).into_iter().filter(is_meant);
    let signalled = meant.filter(|&pid| !is_spared(pid) && sys::kill(pid, signal).is_ok());
    if signalled.count() > 0 { Ok(Answer::Done) } else { Err(Errno::SRCH) }
}
