//! A keeper's life once its cell is built: wait, watch, end everything, clean up.

use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};

use crate::cgroup::Cgroups;
use crate::commands::Command;
use crate::guards::Guards;
use crate::member::{Member, is_checkpoint};
use crate::supervisor::Supervisor;
use crate::watchdog::Watchdog;
use crate::wire::{self, Ending, Report};
use crate::{Failure, Limit, Plan, Tier, cell, leftovers, sys, tree};

/// How many times the keeper looks for what an interpreter left, before it ends the whole cell.
const MAX_SWEEPS: usize = 2000;

pub(crate) struct Keeper {
    pub plan: Plan,
    pub server: OwnedFd,
    pub cgroups: Cgroups,
    pub made_private: bool,
    pub members: Vec<Member>,
    pub commands: Vec<Command>,
    pub supervisors: Vec<Supervisor>,
    pub watchdog: Watchdog,
    pub guards: Guards,
    pub ending: Ending,
    child_signals: Option<OwnedFd>,
}

/// Why the keeper stops watching.
pub(crate) enum Exit {
    ServerLeft,
    Ended,
    /// This process is a new interpreter, and no keeper.
    Interpreter,
}

impl Keeper {
    pub(crate) fn new(plan: Plan, server: OwnedFd) -> Self {
        Keeper {
            plan,
            server,
            cgroups: Cgroups::default(),
            made_private: false,
            members: Vec::new(),
            commands: Vec::new(),
            supervisors: Vec::new(),
            watchdog: Watchdog::default(),
            guards: Guards::default(),
            ending: Ending::default(),
            child_signals: None,
        }
    }

    pub(crate) fn fail(mut self, failure: Failure) -> ! {
        self.members.clear();
        self.kill_all();
        self.clean_up();
        let _ = wire::send(&self.server, &Report::Failed(failure), &[]);
        sys::exit(1)
    }

    /// Returns only in a further interpreter that the server has asked for, once that is confined.
    pub(crate) fn keep(mut self) {
        // Whatever goes wrong in here, the cell ends.
        let exit = self.watch().unwrap_or(Exit::Ended);
        if let Exit::Interpreter = exit {
            return std::mem::forget(self);
        }
        self.kill_all();
        if let Exit::ServerLeft = exit {
            self.guards.inspect();
        } else {
            (self.ending.cpu_seconds, self.ending.peak_memory_kb) = sys::usage_of_children();
            let ending = std::mem::take(&mut self.ending);
            let killed = Report::Ended(Ending { exit_code: -libc::SIGKILL, was_stopped: true, ..ending.clone() });
            self.commands.drain(..).for_each(|command| command.report(&killed));
            let report = Report::Ended(self.complete(ending));
            for socket in self.members.drain(..).filter_map(|member| member.socket) {
                let _ = wire::send(socket, &report, &[]);
            }
            let _ = wire::send(&self.server, &report, &[]);
            // The server still reads what the cell left in its folder.
            while let Ok(Some(_)) = wire::receive_order(&self.server) {}
        }
        self.clean_up();
        sys::exit(0)
    }

    fn watch(&mut self) -> std::io::Result<Exit> {
        self.child_signals = Some(sys::child_signals()?);
        loop {
            let retries = self.supervisors.iter().filter_map(Supervisor::next_retry);
            let wait = retries
                .chain(self.watchdog.due)
                .chain(self.guards.due)
                .min()
                .map(|due| due.saturating_duration_since(Instant::now()));
            let members = self.members.iter().map(|member| member.socket.as_ref().unwrap_or(&self.server));
            let commands = self.commands.iter().flat_map(|command| [&command.socket, &command.confirmation]).flatten();
            let sockets = [&self.server].into_iter().chain(&self.child_signals).chain(members).chain(commands);
            let watched = sockets.map(AsFd::as_fd).chain(self.supervisors.iter().map(AsFd::as_fd));
            let mut fds: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            match rustix::event::poll(&mut fds, wait.and_then(|wait| wait.try_into().ok()).as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
            let (member_events, other_events) = events[2..].split_at(self.members.len());
            self.serve_commands_and_calls(other_events.iter().copied());
            // Orders first: one that was sent before an interpreter ended must still be heard.
            let exit = match member_events.iter().position(|events| !events.is_empty()) {
                _ if !events[0].is_empty() => self.obey_for_cell()?,
                Some(index) => self.obey_for_member(index)?,
                None if !events[1].is_empty() => self.notice_exits(),
                None => None,
            };
            if let Some(exit) = exit.or_else(|| self.hold_limits()) {
                return Ok(exit);
            } else if self.guards.due.is_some_and(|due| due <= Instant::now())
                && self.guards.patrol(&self.plan).is_err()
            {
                return Ok(Exit::Ended);
            }
        }
    }

    /// `events` are in the order that `watch` polls in.
    fn serve_commands_and_calls(&mut self, mut events: impl Iterator<Item = PollFlags>) {
        let mut next = || events.next().unwrap_or(PollFlags::empty());
        for command in &mut self.commands {
            if command.socket.is_some() && !next().is_empty() {
                command.obey();
            }
            if command.confirmation.is_some() && !next().is_empty() {
                self.supervisors.extend(command.hear_confirmation());
            }
        }
        self.supervisors.retain_mut(|supervisor| {
            let events = next();
            let command = self.commands.iter_mut().find(|command| command.pid == supervisor.first_process);
            // `pkill python` is meant for a server, and must not take the session's variables with it.
            let is_interpreter = |pid| self.members.iter().any(|member| member.pid == pid) || is_checkpoint(pid);
            if supervisor
                .serve(&self.plan, events.contains(PollFlags::IN), &|pid| command.is_some() && is_interpreter(pid))
            {
                command.into_iter().for_each(|command| command.has_tried_to_listen = true);
            }
            !events.contains(PollFlags::HUP)
        });
    }

    /// A limit ends the command that takes the most, unless an interpreter takes more.
    ///
    /// Otherwise, in a session, it ends the interpreters that are running a script, or else all, and spares their checkpoints.
    #[must_use]
    pub(crate) fn hold_limits(&mut self) -> Option<Exit> {
        let is_any_running = self.members.iter().any(|member| member.watched_since.is_some());
        let limit = self.watchdog.check(&self.plan, is_any_running)?;
        if !self.watchdog.is_defied() && self.kill_commands_for(limit) && !(limit == Limit::Scratch && is_any_running) {
            return None;
        } else if self.watchdog.is_defied() || self.members.iter().all(|member| member.socket.is_none()) {
            self.ending.killed_for = Some(limit);
            return Some(Exit::Ended);
        }
        for member in self.members.iter_mut().filter(|member| member.watched_since.is_some() == is_any_running) {
            member.killed_for = Some(limit);
            member.kill();
        }
        None
    }

    fn notice_exits(&mut self) -> Option<Exit> {
        let _ = self.child_signals.as_ref().map(|signals| rustix::io::read(signals, &mut [0; 128]));
        let mut ended = Vec::new();
        for _ in 0..MAX_SWEEPS {
            while let Ok(Some((pid, ending))) = reap(WaitOptions::NOHANG) {
                match self.members.iter().position(|member| member.pid == pid.as_raw_pid()) {
                    Some(index) if self.members[index].socket.is_none() => {
                        self.ending.exit_code = ending.exit_code;
                        return Some(Exit::Ended);
                    }
                    Some(index) => ended.push((self.members.remove(index), ending)),
                    None => self.notice_exit_of_command(pid.as_raw_pid(), &ending),
                }
            }
            let has_orphans = |member: &Member| member.kill_orphans(self.members.is_empty(), &self.commands);
            if ended.iter().filter(|(member, _)| has_orphans(member)).count() == 0 {
                if !self.settle_commands() || !ended.is_empty() && !self.watchdog.excuse(&self.plan) {
                    self.ending.killed_for = Some(Limit::Scratch);
                    self.members.extend(ended.into_iter().map(|(member, _)| member));
                    return Some(Exit::Ended);
                }
                for (member, mut ending) in ended {
                    ending.cpu_seconds =
                        member.watched_since.map_or(0.0, |then| ending.cpu_seconds - then.cpu).max(0.0);
                    let report = Report::Ended(self.complete(Ending { killed_for: member.killed_for, ..ending }));
                    let _ = member.socket.map(|socket| wire::send(socket, &report, &[]));
                }
                return None;
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        Some(Exit::Ended)
    }

    /// Returns once no descendant is left.
    fn kill_all(&mut self) {
        let only = self.members.iter().find(|member| member.socket.is_none()).map(|member| member.pid);
        let mut reap = |options| {
            let reaped = reap(options)?;
            if let Some((_, ending)) =
                reaped.as_ref().filter(|(pid, _)| only.is_none_or(|only| only == pid.as_raw_pid()))
            {
                self.ending.exit_code = ending.exit_code;
            }
            Ok(reaped.is_some())
        };
        if self.plan.tier == Tier::Namespaces && rustix::process::getpid().is_init() {
            // In the cell's own PID namespace this reaches the cell and nothing else, atomically.
            let _ = sys::kill(-1, libc::SIGKILL);
            let is_absent = |path: &PathBuf| sys::open_planned(path).is_err_and(|error| error == Errno::NOENT);
            if only.is_some() && self.plan.view.absent.iter().all(is_absent) {
                let _ = wire::send(&self.server, &Report::Stopped, &[]);
            }
            while let Ok(_) | Err(Errno::INTR) = reap(WaitOptions::empty()) {}
            return;
        }
        let mut pause = Duration::from_micros(100);
        loop {
            match reap(WaitOptions::NOHANG) {
                Ok(true) => continue,
                Ok(false) => {}
                Err(_) => return,
            }
            // A process that was missed is orphaned to the keeper, and found in the next round.
            tree::walk(tree::own_pid(), |pid, _| {
                let _ = sys::kill(-pid, libc::SIGKILL);
                let _ = sys::kill(pid, libc::SIGKILL);
                ControlFlow::Continue(())
            });
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(2));
        }
    }

    /// Adds what the cell has done to its limits and its files since the last account.
    pub(crate) fn complete(&mut self, mut ending: Ending) -> Ending {
        ending.quarantined = self.guards.quarantined();
        if ending.exit_code != 0 || self.members.iter().any(|member| member.socket.is_some()) {
            ending.reached = self.limits_reached();
        }
        ending
    }

    pub(crate) fn limits_reached(&mut self) -> Vec<Limit> {
        let full = |path| rustix::fs::statvfs(path).is_ok_and(|space| space.f_bavail == 0 || space.f_favail == 0);
        let is_full = self.plan.tier == Tier::Namespaces && full(&self.plan.private);
        self.cgroups.limits_reached().into_iter().chain(is_full.then_some(Limit::Scratch)).collect()
    }

    fn clean_up(&mut self) {
        cell::with_privileges(|| {
            self.cgroups.remove();
            if self.made_private && self.plan.tier != Tier::Namespaces {
                let _ = leftovers::remove_tree(&self.plan.private);
            }
        });
    }
}

/// A child that has ended, with its exit code and what it used.
fn reap(options: WaitOptions) -> rustix::io::Result<Option<(Pid, Ending)>> {
    // Also children made with an exit signal other than SIGCHLD.
    let options = options | WaitOptions::from_bits_retain(libc::__WALL as u32);
    let (cpu_before, _) = sys::usage_of_children();
    let Some((pid, status)) = rustix::process::wait(options)? else { return Ok(None) };
    let exit_code = status.exit_status().or(status.terminating_signal().map(|signal| -signal)).unwrap_or(-1);
    let (cpu, peak_memory_kb) = sys::usage_of_children();
    Ok(Some((pid, Ending { exit_code, cpu_seconds: cpu - cpu_before, peak_memory_kb, ..Ending::default() })))
}
