//! Answers the system calls that a cell's filter refers to its keeper.
//!
//! The supervisor covers what Landlock cannot on this kernel. A call that takes a path or an
//! address is never checked and then let through, since the cell could change its memory in
//! between: the supervisor makes the call itself, on its own copy. It lets a call through only
//! where the kernel's answer is safe whatever the arguments have become.

mod attributes;
mod caller;
mod files;
mod processes;
mod sockets;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use syscalls::Sysno;

use self::caller::Caller;
use self::sockets::Connecting;
use crate::Plan;

const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// Whether a process is one that the caller may not `kill`.
type Spared<'a> = &'a dyn Fn(i32) -> bool;

enum Answer {
    /// The supervisor made the call, and it returned 0.
    Done,
    /// The kernel decides, under the cell's Landlock domain.
    Continue,
    /// The call returns this file.
    File { file: OwnedFd, close_on_exec: bool },
    /// The answer has to wait, and the keeper must not.
    Later(Connecting),
    /// It would listen on a port that the whole host can reach.
    NoLoopback,
}

pub(crate) struct Supervisor {
    /// The interpreter or command that installed the filter.
    pub first_process: i32,
    notifications: OwnedFd,
    connecting: Vec<(Caller, Connecting)>,
}

impl Supervisor {
    pub(crate) fn new(notifications: OwnedFd, first_process: i32) -> Self {
        caller::prefer_synchronous_wake_ups(notifications.as_fd());
        Supervisor { first_process, notifications, connecting: Vec::new() }
    }

    pub(crate) fn next_retry(&self) -> Option<Instant> {
        (!self.connecting.is_empty()).then(|| Instant::now() + RETRY_PAUSE)
    }

    /// Says whether it has refused a listener.
    pub(crate) fn serve(&mut self, plan: &Plan, has_call: bool, is_spared: Spared) -> bool {
        for (caller, connecting) in std::mem::take(&mut self.connecting) {
            let answer = caller.still_waiting().and_then(|()| connecting.retry(&caller));
            self.answer(caller, answer);
        }
        let Some(caller) = has_call.then(|| Caller::receive(self.notifications.as_fd())).flatten() else {
            return false;
        };
        let answer = decide(plan, &caller, is_spared);
        let is_listener = matches!(answer, Ok(Answer::NoLoopback));
        self.answer(caller, answer);
        is_listener
    }

    fn answer(&mut self, caller: Caller, answer: Result<Answer>) {
        match answer {
            Ok(Answer::Done) => caller.respond(Ok(())),
            Ok(Answer::Continue) => caller.let_through(),
            Ok(Answer::File { file, close_on_exec }) => caller.respond_with_file(file.as_fd(), close_on_exec),
            Ok(Answer::Later(connecting)) => self.connecting.push((caller, connecting)),
            Ok(Answer::NoLoopback) => caller.respond(Err(Errno::ACCESS)),
            Err(error) => caller.respond(Err(error)),
        }
    }
}

impl AsFd for Supervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifications.as_fd()
    }
}

fn decide(plan: &Plan, caller: &Caller, is_spared: Spared) -> Result<Answer> {
    let name = Sysno::new(caller.number).ok_or(Errno::NOSYS)?.name();
    files::answer(plan, caller, name)
        .or_else(|| attributes::answer(plan, caller, name))
        .or_else(|| sockets::answer(plan, caller, name))
        .or_else(|| processes::answer(plan, caller, name, is_spared))
        .unwrap_or(Err(Errno::PERM))
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
