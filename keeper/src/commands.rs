//! The programs that a keeper starts beside the interpreters. Each is confined as they are, and has its own socket
//! to the server.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use rustix::process::Pid;

use crate::failure::{Result, Step};
use crate::keeper::Keeper;
use crate::member::{hold_proc, is_checkpoint, pidfd_of};
use crate::supervisor::Supervisor;
use crate::wire::{self, Ending, Order, Report};
use crate::{Limit, cell, sys, tree};

pub(crate) struct Command {
    /// Of its first process, which leads a process session and adopts the others' orphans.
    pub pid: i32,
    /// `None` once the server has let go of it.
    pub socket: Option<OwnedFd>,
    /// Open until that process has executed its program. It is never waited on, since the cell can stop the process.
    pub confirmation: Option<OwnedFd>,
    stage: Stage,
    /// The last signal that it was told to stop with, and the processes that it had then.
    stopping: Option<(i32, HashSet<i32>)>,
    /// The keeper's other children when it started, and then those that its first process left.
    strangers: Vec<i32>,
    pub orphans: Vec<i32>,
    killed_for: Option<Limit>,
    pub has_tried_to_listen: bool,
    _own_proc: Option<File>,
}

enum Stage {
    Running,
    /// Its first process has ended.
    Reaped(Ending),
    /// The server knows that. What it left in the background goes on.
    Reported,
}

impl Command {
    /// Whether a child of the keeper is its own, with all that is beneath that.
    pub(crate) fn owns(&self, child: i32) -> bool {
        matches!(self.stage, Stage::Running) && child == self.pid
            || tree::session_of(child).is_some_and(|session| session == self.pid || self.orphans.contains(&session))
            || self.orphans.contains(&child)
            || self.stopping.as_ref().is_some_and(|(_, known)| known.contains(&child))
    }

    fn processes(&self) -> Vec<i32> {
        tree::families(|child| self.owns(child))
    }

    fn stop(&mut self, signal: i32) {
        let processes = self.processes();
        let is_in_group = |&pid: &i32| rustix::process::getpgid(Pid::from_raw(pid)).ok() == Pid::from_raw(self.pid);
        // At one stroke, which processes that keep forking cannot outrun.
        if signal == libc::SIGKILL && processes.iter().any(is_in_group) {
            let _ = sys::kill(-self.pid, signal);
        }
        processes.iter().for_each(|&pid| drop(sys::kill(pid, signal)));
        self.stopping = Some((signal, processes.into_iter().collect()));
    }

    pub(crate) fn kill_for(&mut self, limit: Limit) {
        self.killed_for = Some(limit);
        self.stop(libc::SIGKILL);
    }

    pub(crate) fn report(&self, report: &Report) {
        // If the server has let go of it, that is noticed next.
        let _ = self.socket.as_ref().map(|socket| wire::send(socket, report, &[]));
    }

    pub(crate) fn obey(&mut self) {
        match self.socket.as_ref().and_then(|socket| wire::receive_order(socket).ok()?) {
            Some((Order::Interrupt, _)) if self.stopping.is_none() => self.stop(libc::SIGTERM),
            Some((Order::Interrupt, _)) => {}
            Some(_) => self.stop(libc::SIGKILL),
            None => {
                self.socket = None;
                self.stop(libc::SIGKILL);
            }
        }
    }

    /// Reads how its confinement went. Returns the supervisor of its referred calls, if it has any.
    pub(crate) fn hear_confirmation(&mut self) -> Option<Supervisor> {
        match wire::receive_into::<Result<()>>(self.confirmation.as_ref()?, &mut [0; 1024]) {
            Ok(Some((Ok(()), mut fds))) => return fds.pop().map(|fd| Supervisor::new(fd, self.pid)),
            Ok(Some((Err(failure), _))) => self.report(&Report::Failed(failure)),
            Ok(None) | Err(_) => {}
        }
        self.confirmation = None;
        None
    }
}

impl Keeper {
    /// `fds` are as `Order::Start` lists them.
    pub(crate) fn start_command(&mut self, socket: OwnedFd, fds: Vec<OwnedFd>) {
        match self.fork_command(fds) {
            Ok((pid, confirmation)) => {
                let _ = wire::send(
                    &socket,
                    &Report::Started(pid),
                    &Vec::from_iter(pidfd_of(pid).as_ref().map(AsFd::as_fd)),
                );
                self.commands.push(Command {
                    pid,
                    socket: Some(socket),
                    confirmation: Some(confirmation),
                    stage: Stage::Running,
                    stopping: None,
                    strangers: tree::children(),
                    orphans: Vec::new(),
                    killed_for: None,
                    has_tried_to_listen: false,
                    _own_proc: hold_proc(&self.plan, pid),
                });
                self.watchdog.stir(&self.plan);
                self.guards.stir();
            }
            Err(failure) => drop(wire::send(socket, &Report::Failed(failure), &[])),
        }
    }

    fn fork_command(&mut self, fds: Vec<OwnedFd>) -> Result<(i32, OwnedFd)> {
        const WHAT: &str = "start the command";
        let [program, notes, input, output] = fds.try_into().map_err(|_| "too many files are open").step(WHAT)?;
        // A control group lets a process join whatever its limit is.
        self.check_room(1).step(WHAT)?;
        let ((ours, theirs), errors) = (wire::pair().step(WHAT)?, output.try_clone().step(WHAT)?);
        if let Some(pid) = sys::fork().step(WHAT)? {
            return Ok((pid.as_raw_pid(), ours));
        }
        // Python and Rust both ignore some, and a program expects SIGPIPE to end it.
        (1..libc::SIGRTMIN()).for_each(|signal| sys::set_disposition(signal, libc::SIG_DFL));
        let adopts = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        if let (Ok(program), Ok(())) = (wire::read_file(program), adopts) {
            self.plan.program = Some(program);
            cell::start_confined(&self.plan, &self.cgroups, theirs, notes, [input, output, errors]);
        }
        sys::exit(127)
    }

    pub(crate) fn notice_exit_of_command(&mut self, pid: i32, ending: &Ending) {
        let is_it = |command: &Command| command.pid == pid && matches!(command.stage, Stage::Running);
        let Some(index) = self.commands.iter().position(is_it) else { return };
        // A daemon has left its process session, and is known only by having just become the keeper's child.
        let is_anothers = |child: i32| {
            let session = tree::session_of(child).unwrap_or(child);
            self.members.iter().any(|member| member.pid == session)
                || self.commands.iter().any(|other| other.pid != pid && other.owns(child))
                || is_checkpoint(child)
        };
        let is_new = |child: &i32| !self.commands[index].strangers.contains(child) && !is_anothers(*child);
        let orphans = tree::children().into_iter().filter(is_new).collect();
        (self.commands[index].orphans, self.commands[index].stage) = (orphans, Stage::Reaped(ending.clone()));
    }

    /// Reports each command that has ended, and forgets those that have no process left. False if the cell must end.
    pub(crate) fn settle_commands(&mut self) -> bool {
        let mut may_go_on = true;
        for mut command in std::mem::take(&mut self.commands) {
            if let Some((libc::SIGKILL, _)) = command.stopping {
                command.stop(libc::SIGKILL);
            }
            let has_processes = matches!(command.stage, Stage::Running) || !command.processes().is_empty();
            if let Stage::Reaped(ending) = &command.stage
                && (!has_processes || command.stopping.is_none())
            {
                let (killed_for, was_stopped) = (command.killed_for, command.stopping.is_some());
                let mut ending = Ending { killed_for, was_stopped, ..ending.clone() };
                // Its last words may be that it could not start.
                while command.confirmation.is_some() {
                    command.hear_confirmation();
                }
                may_go_on &= self.watchdog.excuse(&self.plan);
                ending.has_tried_to_listen = command.has_tried_to_listen;
                if command.socket.is_some() {
                    ending.quarantined = self.guards.quarantined();
                }
                if ending.exit_code != 0 {
                    ending.reached = self.limits_reached();
                    // A resource limit keeps no count of its refusals.
                    let is_full = self.plan.limits.tasks_by_rlimit && self.check_room(3).is_err();
                    ending.reached.extend(is_full.then_some(Limit::Tasks));
                }
                command.report(&Report::Ended(ending));
                command.stage = Stage::Reported;
            }
            self.commands.extend(has_processes.then_some(command));
        }
        may_go_on
    }

    /// Kills the commands that are to blame for the cell being over a limit. Says whether there were any.
    pub(crate) fn kill_commands_for(&mut self, limit: Limit) -> bool {
        let weigh = |processes: Vec<i32>| -> u64 {
            let weight = |pid| match limit {
                Limit::Memory => tree::memory_of(pid).map_or(0, |memory| memory.resident),
                _ => tree::field(pid, "status", "Threads").and_then(|count| count.parse().ok()).unwrap_or(0),
            };
            processes.into_iter().map(weight).sum()
        };
        // Nothing tells whose files they are.
        if limit == Limit::Scratch || self.commands.is_empty() {
            self.commands.iter_mut().for_each(|command| command.kill_for(limit));
            return !self.commands.is_empty();
        }
        let interpreters =
            self.members.iter().map(|member| weigh(member.descendants().into_iter().chain([member.pid]).collect()));
        let least = interpreters.max().unwrap_or(0);
        let weighed = self.commands.iter_mut().map(|command| (weigh(command.processes()), command));
        let heaviest = weighed.filter(|(weight, _)| *weight >= least).max_by_key(|(weight, _)| *weight);
        heaviest.map(|(_, command)| command.kill_for(limit)).is_some()
    }
}
