//! What a keeper does for each of the server's orders.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{Pid, Resource, Rlimit};

use crate::failure::{Result, Step};
use crate::keeper::{Exit, Keeper};
use crate::member::{Member, pidfd_of};
use crate::wire::{self, Ending, Order, Report};
use crate::{cell, tree};

/// The runner's handler for it flushes output and unwinds the script.
const INTERRUPT: i32 = libc::SIGXCPU;
/// For the checkpoints of a fork and of its session, and for the next one while the last is still ending.
const TASKS_TO_SPARE: u64 = 4;

impl Keeper {
    pub(crate) fn obey_for_cell(&mut self) -> io::Result<Option<Exit>> {
        let Some((order, fds)) = wire::receive_order(&self.server)? else { return Ok(Some(Exit::ServerLeft)) };
        let (mut fds, only) = (fds.into_iter(), self.members.iter().position(|member| member.socket.is_none()));
        match (order, fds.next(), only) {
            (Order::Kill, ..) => return Ok(Some(Exit::Ended)),
            (Order::LowerMemory(bytes), ..) => {
                let lowered = self.lower_memory(bytes).map_or_else(Report::Failed, |()| Report::Ready);
                wire::send(&self.server, &lowered, &[])?;
            }
            (Order::Follow { pid: None, .. }, Some(socket), Some(only)) => {
                self.guards.adopt_view(&self.plan).map_err(io::Error::other)?;
                // Kept until its successor has opened the /proc folder too, or the Landlock rule on that could lapse.
                let first = self.members.remove(only);
                self.follow(Ok(first.pid), socket);
            }
            (Order::Follow { pid: Some(pid), is_fork }, Some(socket), None) => {
                let is_new = tree::is_beneath(pid, tree::own_pid()) && self.members.iter().all(|old| old.pid != pid);
                let checked = if is_fork { self.check_room(TASKS_TO_SPARE) } else { Ok(()) };
                let checked = checked.and_then(|()| is_new.then_some(pid).ok_or("its interpreter has ended".into()));
                self.follow(checked.step("copy the session"), socket);
            }
            (Order::Spawn, Some(socket), None) => {
                let Ok([control, stdin, stdout, stderr]) = <[_; 4]>::try_from(fds.collect::<Vec<_>>()) else {
                    return Ok(None);
                };
                match cell::fork_interpreter(self, control, [stdin, stdout, stderr]).transpose() {
                    Some(forked) => self.follow(forked, socket),
                    None => {
                        std::mem::forget(socket);
                        return Ok(Some(Exit::Interpreter));
                    }
                }
            }
            (Order::Start, Some(socket), _) => self.start_command(socket, fds.collect()),
            (Order::Renew, Some(socket), None) => {
                let renewed = fds.next().ok_or("too many files are open").step("read the view");
                let renewed = renewed.and_then(|file| self.adopt_view(file));
                let _ = wire::send(socket, &renewed.map_or_else(Report::Failed, |()| Report::Ready), &[]);
            }
            (order, _, Some(only)) => return Ok(self.obey(only, order)),
            _ => {}
        }
        Ok(None)
    }

    pub(crate) fn obey_for_member(&mut self, index: usize) -> io::Result<Option<Exit>> {
        let member = &mut self.members[index];
        match wire::receive_order(member.socket.as_ref().unwrap_or(&self.server))? {
            Some((Order::Kill, _)) => member.kill(),
            Some((order, _)) => return Ok(self.obey(index, order)),
            None => {
                member.kill();
                // A socket that is never readable, until its end is noticed.
                member.socket = Some(rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?);
            }
        }
        Ok(None)
    }

    /// The orders that concern one interpreter's run.
    fn obey(&mut self, index: usize, order: Order) -> Option<Exit> {
        let member = &mut self.members[index];
        let reply = match order {
            Order::Begin => {
                self.guards.begin(&self.plan);
                return None;
            }
            Order::Watch => {
                member.watched_since.get_or_insert_with(|| tree::times(member.pid));
                self.watchdog.start(&self.plan);
                return None;
            }
            Order::Interrupt => {
                let is_repeated = std::mem::replace(&mut member.was_interrupted, true);
                if !is_repeated || member.socket.is_some() {
                    member.signal(INTERRUPT);
                }
                if is_repeated && member.socket.is_some() {
                    member.kill_started();
                }
                return None;
            }
            Order::Measure => {
                Report::Waited(tree::times(member.pid).waited_since(member.watched_since.unwrap_or_default()))
            }
            Order::Resume => {
                member.earlier = member.descendants();
                Report::Ready
            }
            Order::Settle { was_stopped } => {
                if was_stopped {
                    member.kill_started();
                }
                (member.earlier, member.was_interrupted) = (member.descendants(), false);
                // Before its next checkpoint is taken, while there is still one to go back to.
                member.watched_since.get_or_insert_default();
                self.watchdog.start(&self.plan);
                let exit = self.hold_limits();
                if exit.is_some() || self.members[index].is_killed {
                    return exit;
                }
                self.members[index].watched_since = None;
                Report::Settled(self.complete(Ending::default()))
            }
            Order::Kill | Order::LowerMemory(_) | Order::Follow { .. } | Order::Spawn | Order::Start | Order::Renew => {
                return None;
            }
        };
        // If the server has dropped this interpreter, that is noticed next.
        let _ = wire::send(self.members[index].socket.as_ref().unwrap_or(&self.server), &reply, &[]);
        None
    }

    pub(crate) fn check_room(&self, tasks: u64) -> std::result::Result<(), String> {
        let most = self.plan.limits.tasks;
        match tree::census(most).1 + tasks > most {
            true => Err(format!(
                "the cell is at its limit of {most} processes; end a fork or a process, or raise processes in the profile"
            )),
            false => Ok(()),
        }
    }

    fn follow(&mut self, pid: Result<i32>, socket: OwnedFd) {
        // What copying it ran into is no script's doing.
        self.cgroups.limits_reached();
        match pid {
            Ok(pid) => {
                let _ = wire::send(&socket, &Report::Ready, &Vec::from_iter(pidfd_of(pid).as_ref().map(AsFd::as_fd)));
                self.members.push(Member::new(&self.plan, pid, Some(socket)));
                // A checkpoint that had just woken may have been taken for one.
                self.commands.iter_mut().for_each(|command| command.orphans.retain(|orphan| *orphan != pid));
                self.watchdog.start(&self.plan);
                self.guards.stir();
            }
            Err(failure) => drop(wire::send(socket, &Report::Failed(failure), &[])),
        }
    }

    fn adopt_view(&mut self, file: OwnedFd) -> Result<()> {
        self.plan.view = wire::read_file(file).step("read the view")?;
        self.guards.adopt_view(&self.plan)
    }

    fn lower_memory(&mut self, bytes: u64) -> Result<()> {
        let limits = &mut self.plan.limits;
        let less = limits.memory_bytes.saturating_sub(bytes);
        (limits.memory_bytes, limits.data_bytes) = (limits.memory_bytes - less, limits.data_bytes - less);
        self.cgroups.set_memory(limits.memory_bytes)?;
        for pid in self.members.iter().filter(|_| limits.stack_bytes.is_some()).map(|member| member.pid) {
            let data = Some(limits.data_bytes + tree::memory_of(pid).map_or(0, |memory| memory.data));
            rustix::process::prlimit(Pid::from_raw(pid), Resource::Data, Rlimit { current: data, maximum: data })
                .step("lower the memory limit")?;
        }
        Ok(())
    }
}
