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

enum Answer {
    /// The supervisor made the call, and it returned 0.
    Done,
    /// The kernel decides, under the cell's Landlock domain.
    Continue,
    /// The call returns this file.
    File { file: OwnedFd, close_on_exec: bool },
    /// The answer has to wait, and the keeper must not.
    Later(Connecting),
}

pub(crate) struct Supervisor {
    notifications: OwnedFd,
    connecting: Vec<(Caller, Connecting)>,
}

impl Supervisor {
    pub(crate) fn new(notifications: OwnedFd) -> Self {
        caller::prefer_synchronous_wake_ups(notifications.as_fd());
        Supervisor { notifications, connecting: Vec::new() }
    }

    pub(crate) fn next_retry(&self) -> Option<Instant> {
        (!self.connecting.is_empty()).then(|| Instant::now() + RETRY_PAUSE)
    }

    pub(crate) fn serve(&mut self, plan: &Plan, has_call: bool) {
        for (caller, connecting) in std::mem::take(&mut self.connecting) {
            let answer = caller.still_waiting().and_then(|()| connecting.retry(&caller));
            self.answer(caller, answer);
        }
        if has_call && let Some(caller) = Caller::receive(self.notifications.as_fd()) {
            let answer = decide(plan, &caller);
            self.answer(caller, answer);
        }
    }

    fn answer(&mut self, caller: Caller, answer: Result<Answer>) {
        match answer {
            Ok(Answer::Done) => caller.respond(Ok(())),
            Ok(Answer::Continue) => caller.let_through(),
            Ok(Answer::File { file, close_on_exec }) => caller.respond_with_file(file.as_fd(), close_on_exec),
            Ok(Answer::Later(connecting)) => self.connecting.push((caller, connecting)),
            Err(error) => caller.respond(Err(error)),
        }
    }
}

impl AsFd for Supervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifications.as_fd()
    }
}

fn decide(plan: &Plan, caller: &Caller) -> Result<Answer> {
    let name = Sysno::new(caller.number).ok_or(Errno::NOSYS)?.name();
    files::answer(plan, caller, name)
        .or_else(|| attributes::answer(plan, caller, name))
        .or_else(|| sockets::answer(plan, caller, name))
        .or_else(|| processes::answer(caller, name))
        .unwrap_or(Err(Errno::PERM))
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
