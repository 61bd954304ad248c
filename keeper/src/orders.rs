//! What a keeper does for each of the server's orders.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{Pid, PidfdFlags, Resource, Rlimit};

use crate::failure::{Result, Step};
use crate::keeper::{Exit, Keeper};
use crate::member::Member;
use crate::wire::{self, Ending, Order, Report};
use crate::{Tier, cell, mounts, tree};

/// The runner's handler for it flushes output and unwinds the script.
const INTERRUPT: i32 = libc::SIGXCPU;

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
            (Order::Follow(None), Some(socket), Some(only)) => {
                // The old one holds a folder open until the new one does.
                let first = self.members.remove(only);
                self.follow(Ok(first.pid), socket);
            }
            (Order::Follow(Some(pid)), Some(socket), None) => {
                let is_new = tree::is_beneath(pid, tree::own_pid()) && self.members.iter().all(|old| old.pid != pid);
                self.follow(is_new.then_some(pid).ok_or("it has ended").step("follow an interpreter"), socket);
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
            (order, _, Some(only)) => self.obey(only, order),
            _ => {}
        }
        Ok(None)
    }

    pub(crate) fn obey_for_member(&mut self, index: usize) -> io::Result<Option<Exit>> {
        let member = &mut self.members[index];
        match wire::receive_order(member.socket.as_ref().unwrap_or(&self.server))? {
            Some((Order::Kill, _)) => member.kill(),
            Some((order, _)) => self.obey(index, order),
            None => {
                member.kill();
                // A socket that is never readable, until its end is noticed.
                member.socket = Some(rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?);
            }
        }
        Ok(None)
    }

    /// The orders that concern one interpreter's run.
    fn obey(&mut self, index: usize, order: Order) {
        let member = &mut self.members[index];
        let reply = match order {
            Order::Begin => {
                self.forbidden.clone_from(&self.plan.view.absent);
                return;
            }
            Order::Watch => {
                member.watched_since.get_or_insert_with(|| tree::times(member.pid));
                self.watchdog.start(&self.plan);
                return;
            }
            Order::Interrupt => return member.signal(INTERRUPT),
            Order::Measure => {
                Report::Waited(tree::times(member.pid).waited_since(member.watched_since.unwrap_or_default()))
            }
            Order::Resume => {
                member.earlier = member.descendants().into_iter().collect();
                self.renew_guards().map_or_else(Report::Failed, |()| Report::Ready)
            }
            Order::Settle { was_stopped } => {
                if was_stopped {
                    member.kill_started();
                }
                member.earlier.clear();
                member.watched_since = None;
                Report::Settled(self.complete(Ending::default()))
            }
            Order::Kill | Order::LowerMemory(_) | Order::Follow(_) | Order::Spawn => return,
        };
        // If the server has dropped this interpreter, that is noticed next.
        let _ = wire::send(self.members[index].socket.as_ref().unwrap_or(&self.server), &reply, &[]);
    }

    fn follow(&mut self, pid: Result<i32>, socket: OwnedFd) {
        let open = |pid| rustix::process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok();
        match pid {
            Ok(pid) => {
                let _ = wire::send(&socket, &Report::Ready, &Vec::from_iter(open(pid).as_ref().map(AsFd::as_fd)));
                self.members.push(Member::new(&self.plan, pid, Some(socket)));
                self.watchdog.start(&self.plan);
            }
            Err(failure) => drop(wire::send(socket, &Report::Failed(failure), &[])),
        }
    }

    /// The host may have replaced or removed a guarded file since the last run, and its mount with it.
    fn renew_guards(&mut self) -> Result<()> {
        let removed = match self.plan.tier {
            Tier::Namespaces => cell::with_privileges(|| mounts::renew(&self.plan))?,
            Tier::Landlock | Tier::None => Vec::new(),
        };
        self.forbidden = [&self.plan.view.absent[..], &removed].concat();
        Ok(())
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
