//! The interpreters of a session and of its forks. Each has its own socket to the server, and ends alone.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags};

use crate::commands::Command;
use crate::tree::{self, Times};
use crate::{Limit, Plan, Tier, checkpoint, sys};

/// An interpreter that runs scripts.
pub(crate) struct Member {
    pub pid: i32,
    /// `None` for a cell's only interpreter, whose orders come on the keeper's own socket.
    pub socket: Option<OwnedFd>,
    /// Its times when its run was first watched. `None` between runs.
    pub watched_since: Option<Times>,
    /// The processes that its earlier runs left.
    pub earlier: HashSet<i32>,
    pub was_interrupted: bool,
    pub is_killed: bool,
    pub killed_for: Option<Limit>,
    _own_proc: Option<File>,
}

impl Member {
    pub(crate) fn new(plan: &Plan, pid: i32, socket: Option<OwnedFd>) -> Self {
        Member {
            pid,
            socket,
            watched_since: None,
            earlier: HashSet::new(),
            was_interrupted: false,
            is_killed: false,
            killed_for: None,
            _own_proc: hold_proc(plan, pid),
        }
    }

    /// Kills it with all that is beneath it, which the keeper could not tell from others' afterwards.
    pub(crate) fn kill(&mut self) {
        self.is_killed = true;
        self.signal(libc::SIGSTOP);
        self.descendants().into_iter().for_each(|pid| drop(sys::kill(pid, libc::SIGKILL)));
        self.signal(libc::SIGKILL);
    }

    pub(crate) fn signal(&self, signal: i32) {
        if self.is_in_cell() {
            let _ = sys::kill(self.pid, signal);
        }
    }

    /// With the orphans among them, which are known by their process session.
    pub(crate) fn descendants(&self) -> HashSet<i32> {
        let beneath = if self.is_in_cell() { tree::beneath(self.pid) } else { Vec::new() };
        let all = tree::beneath(tree::own_pid()).into_iter();
        all.filter(|&pid| pid != self.pid && self.leads(pid)).chain(beneath).collect()
    }

    fn leads(&self, pid: i32) -> bool {
        tree::session_of(pid) == Some(self.pid)
    }

    /// A script may have named a process that another has reaped, and whose id is now a stranger's.
    fn is_in_cell(&self) -> bool {
        self.socket.is_none() || tree::is_beneath(self.pid, tree::own_pid())
    }

    /// Kills the processes that its present run has started.
    pub(crate) fn kill_started(&self) {
        let started = self.descendants().into_iter().filter(|pid| !self.earlier.contains(pid));
        started.for_each(|pid| drop(sys::kill(pid, libc::SIGKILL)));
    }

    /// Kills what it left when it ended, and says whether there was anything. A daemon has left its
    /// process session, and so is known to be its own only if it `was_alone`.
    pub(crate) fn kill_orphans(&self, was_alone: bool, commands: &[Command]) -> bool {
        let others = tree::families(|child| !commands.iter().any(|command| command.owns(child)));
        let orphans = others.into_iter().filter(|&pid| self.leads(pid) || was_alone && !is_checkpoint(pid));
        orphans.filter(|&pid| sys::kill(pid, libc::SIGKILL).is_ok()).count() > 0
    }
}

pub(crate) fn is_checkpoint(pid: i32) -> bool {
    tree::field(pid, "status", "Name").is_some_and(|name| name.as_bytes() == checkpoint::NAME.to_bytes())
}

/// A process's folder in `/proc`, to hold open so that the Landlock rule on it keeps matching.
pub(crate) fn hold_proc(plan: &Plan, pid: i32) -> Option<File> {
    (plan.tier == Tier::Landlock).then(|| File::open(format!("/proc/{pid}")).ok())?
}

pub(crate) fn pidfd_of(pid: i32) -> Option<OwnedFd> {
    rustix::process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()
}
