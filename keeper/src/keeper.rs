//! A keeper's life once its cell is built: wait, watch, end everything, clean up.

use std::fs;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions};

use crate::cgroup::Cgroups;
use crate::supervisor::Supervisor;
use crate::wire::{self, Ending, Order, Report};
use crate::{Failure, Limit, Plan, Tier, Watched, cell, leftovers, sys, tree, watchdog};

/// The runner's handler for it flushes output and unwinds the script.
const INTERRUPT: i32 = libc::SIGXCPU;

pub(crate) struct Keeper {
    pub plan: Plan,
    pub server: OwnedFd,
    pub cgroups: Cgroups,
    pub made_private: bool,
    supervisor: Option<Supervisor>,
    has_begun: bool,
    ending: Ending,
}

impl Keeper {
    pub(crate) fn new(plan: Plan, server: OwnedFd) -> Self {
        Keeper {
            plan,
            server,
            cgroups: Cgroups::default(),
            made_private: false,
            supervisor: None,
            has_begun: false,
            ending: Ending::default(),
        }
    }

    pub(crate) fn supervise(&mut self, notifications: Option<OwnedFd>) {
        self.supervisor = notifications.map(Supervisor::new);
    }

    pub(crate) fn fail(mut self, failure: Failure) -> ! {
        self.kill_all(None);
        self.clean_up();
        let _ = wire::send(&self.server, &Report::Failed(failure), &[]);
        sys::exit(1)
    }

    pub(crate) fn keep(mut self, interpreter: Pid) -> ! {
        // Whatever goes wrong in here, the cell ends.
        let server_left = self.watch(interpreter).unwrap_or(false);
        self.kill_all(Some(interpreter));
        if self.has_begun {
            self.ending.quarantined =
                self.plan.view.absent.iter().filter_map(|path| leftovers::quarantine(path)).collect();
        }
        if !server_left {
            self.report_ending();
            // The server still reads what the cell left in its folder.
            while let Ok(Some(_)) = wire::receive::<Order>(&self.server) {}
        }
        self.clean_up();
        sys::exit(0)
    }

    /// Returns when the cell is to end, and whether that is because the server hung up.
    fn watch(&mut self, interpreter: Pid) -> std::io::Result<bool> {
        let child_signals = sys::child_signals()?;
        // Held open, so that the Landlock rule on this folder keeps matching.
        let _own_proc = (self.plan.tier == Tier::Landlock).then(|| fs::File::open(format!("/proc/{interpreter}")));
        let mut next_sample = None;
        loop {
            let retry = self.supervisor.as_ref().and_then(Supervisor::next_retry);
            let wait = next_sample
                .into_iter()
                .chain(retry)
                .min()
                .map(|due: Instant| due.saturating_duration_since(Instant::now()));
            let mut fds = vec![PollFd::new(&self.server, PollFlags::IN), PollFd::new(&child_signals, PollFlags::IN)];
            fds.extend(self.supervisor.iter().map(|supervisor| PollFd::new(supervisor, PollFlags::IN)));
            match rustix::event::poll(&mut fds, wait.and_then(|wait| wait.try_into().ok()).as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
            if !events[0].is_empty() {
                match wire::receive(&self.server)? {
                    None => return Ok(true),
                    Some((Order::Begin, _)) => self.has_begun = true,
                    Some((Order::Kill, _)) => return Ok(false),
                    Some((Order::Interrupt, _)) => sys::kill(interpreter.as_raw_pid(), INTERRUPT)?,
                    Some((Order::Watch, _)) => {
                        next_sample = (self.plan.limits.watched != Watched::default()).then(Instant::now)
                    }
                }
            }
            // Orders first: one that was sent before the interpreter ended must still be heard.
            if events[0].is_empty() && !events[1].is_empty() {
                let _ = rustix::io::read(&child_signals, &mut [0; 128]);
                while let Ok(Some(pid)) = self.reap(Some(interpreter), WaitOptions::NOHANG) {
                    if pid == interpreter {
                        return Ok(false);
                    }
                }
            }
            if let Some(supervisor) = &mut self.supervisor {
                supervisor.serve(&self.plan, events[2].contains(PollFlags::IN));
            }
            if next_sample.is_some_and(|due| due <= Instant::now()) {
                match watchdog::sample(&self.plan) {
                    Ok(due) => next_sample = Some(due),
                    Err(limit) => {
                        self.ending.killed_for = Some(limit);
                        return Ok(false);
                    }
                }
            }
        }
    }

    fn reap(&mut self, interpreter: Option<Pid>, options: WaitOptions) -> rustix::io::Result<Option<Pid>> {
        // Also children made with an exit signal other than SIGCHLD.
        let options = options | WaitOptions::from_bits_retain(libc::__WALL as u32);
        let Some((pid, status)) = rustix::process::wait(options)? else { return Ok(None) };
        if Some(pid) == interpreter {
            self.ending.exit_code =
                status.exit_status().or(status.terminating_signal().map(|signal| -signal)).unwrap_or(-1);
        }
        Ok(Some(pid))
    }

    /// Returns once no descendant is left.
    fn kill_all(&mut self, interpreter: Option<Pid>) {
        if self.plan.tier == Tier::Namespaces && rustix::process::getpid().is_init() {
            // In the cell's own PID namespace this reaches the cell and nothing else, atomically.
            let _ = sys::kill(-1, libc::SIGKILL);
            let is_absent = |path: &PathBuf| sys::open_planned(path).is_err_and(|error| error == Errno::NOENT);
            if interpreter.is_some() && self.plan.view.absent.iter().all(is_absent) {
                let _ = wire::send(&self.server, &Report::Stopped, &[]);
            }
            while let Ok(_) | Err(Errno::INTR) = self.reap(interpreter, WaitOptions::empty()) {}
            return;
        }
        let mut pause = Duration::from_micros(100);
        loop {
            match self.reap(interpreter, WaitOptions::NOHANG) {
                Ok(Some(_)) => continue,
                Ok(None) => {}
                Err(_) => return,
            }
            // A process that was missed is orphaned to the keeper, and found in the next round.
            tree::walk(|pid, _| {
                let _ = sys::kill(-pid, libc::SIGKILL);
                let _ = sys::kill(pid, libc::SIGKILL);
                ControlFlow::Continue(())
            });
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(2));
        }
    }

    fn report_ending(&mut self) {
        let (plan, ending) = (&self.plan, &mut self.ending);
        (ending.cpu_seconds, ending.peak_memory_kb) = sys::usage_of_children();
        if ending.exit_code != 0 {
            ending.reached = self.cgroups.limits_reached();
            let full = |path| rustix::fs::statvfs(path).is_ok_and(|space| space.f_bavail == 0 || space.f_favail == 0);
            ending.reached.extend((plan.tier == Tier::Namespaces && full(&plan.private)).then_some(Limit::Scratch));
        }
        let _ = wire::send(&self.server, &Report::Ended(ending.clone()), &[]);
    }

    fn clean_up(&mut self) {
        if let Ok(held) = rustix::thread::capabilities(None) {
            let _ = cell::set_capabilities(held.permitted, held.permitted);
        }
        self.cgroups.remove();
        if self.made_private && self.plan.tier != Tier::Namespaces {
            let _ = leftovers::remove_tree(&self.plan.private);
        }
    }
}
