//! The server's side of one of a session's interpreters, and of its checkpoint.
//!
//! A checkpoint is a sleeping copy of the interpreter. Waking one makes a fork if the interpreter is
//! still there, and restores it if not.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use toolcell_keeper::wire::{self, Order};

use super::ends::read_line;
use super::marshal::Marshal;
use super::source::{may_end_in_value, mentions_tools};
use super::{Cell, Enclosure, Ends, KEEPER_PATIENCE, Keeper, Script};
use crate::Result;
use crate::broker::Broker;
use crate::error::Context;
use crate::rpc::Seat;
use crate::rpc::wakeups::pollable;
use crate::stub::Stub;

const WAKE_PATIENCE: Duration = Duration::from_secs(30);
/// How long exit handlers and finalisers may take.
const END_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it ends the interpreter and its checkpoint.
pub struct Member {
    pub keeper: Keeper,
    pub ends: Ends,
    /// Whether its last run left threads or processes, which may change its variables at any time.
    pub has_company: bool,
    /// Whether a script has run since the last checkpoint was taken.
    pub has_changed: bool,
    /// The most that it has reported.
    pub peak_memory_kb: u64,
    checkpoint: Option<OwnedFd>,
    seat: Arc<Seat>,
    /// The stub that it was sent last, with its seat's token.
    stub: Option<Arc<Stub>>,
    pub process: Pidfd,
}

/// Of an interpreter or a command.
pub struct Pidfd(pub(super) Option<OwnedFd>);

impl Pidfd {
    /// When a cell runs out of memory, the script or command that is running should pay, and not a checkpoint or an idle fork.
    pub fn offer_to_oom_killer(&self, is_offered: bool) {
        let adjust = |pidfd: &OwnedFd| {
            let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
            let pid: u32 = facts.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())?;
            let score =
                if is_offered { "1000".into() } else { std::fs::read_to_string("/proc/self/oom_score_adj").ok()? };
            std::fs::write(format!("/proc/{pid}/oom_score_adj"), score).ok()
        };
        self.0.as_ref().and_then(adjust);
    }
}

impl Member {
    /// Takes over a cell that was offered a session.
    pub async fn first(cell: Cell) -> Result<(Enclosure, Member)> {
        let Cell { mut enclosure, ends, seat, .. } = cell;
        enclosure.open_transport().context("listen for tool calls")?;
        let followed = enclosure.keeper.follow(Order::Follow { pid: None, is_fork: false }, &[]).await?;
        Ok((enclosure, Member::new(followed, ends, seat)))
    }

    /// A new interpreter, with no variables, in a cell that has had others.
    pub async fn spawn(cell: &Enclosure) -> Result<Member> {
        const WHAT: &str = "start a new interpreter";
        let (mut ends, theirs) = Ends::new().context(WHAT)?;
        let followed = cell.keeper.follow(Order::Spawn, &theirs.each_ref().map(AsFd::as_fd)).await?;
        drop(theirs);
        let seat = cell.link.new_seat();
        let orders = [cell.factory.setup_message(cell, seat.token(), false), Marshal::message(Vec::new())].concat();
        let start = async {
            ends.orders.write_all(&orders).await?;
            read_line(&mut ends.reports).await?;
            read_line(&mut ends.reports).await
        };
        timeout(WAKE_PATIENCE, start).await.context(WHAT)?.context(WHAT)?;
        Ok(Member::new(followed, ends, seat))
    }

    fn new((keeper, pidfd): (Keeper, Option<OwnedFd>), ends: Ends, seat: Arc<Seat>) -> Self {
        let process = Pidfd(pidfd);
        Member {
            keeper,
            ends,
            has_company: false,
            has_changed: true,
            peak_memory_kb: 0,
            checkpoint: None,
            seat,
            stub: None,
            process,
        }
    }

    /// Orders a new checkpoint in place of the old, and does not wait for it.
    pub fn take_checkpoint(&mut self) {
        let take = |control| {
            let (ours, theirs) = wire::pair()?;
            // It has read all earlier orders, so there is room for this one.
            rustix::io::write(control, &order("checkpoint", Vec::new()))?;
            wire::send_descriptors(control, &[theirs.as_fd()]).map(|()| ours)
        };
        (self.checkpoint, self.has_changed) = (take(self.ends.orders.as_fd()).ok(), false);
    }

    pub fn has_checkpoint(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// Turns the checkpoint into an interpreter of its own.
    pub async fn wake_checkpoint(&mut self, cell: &Enclosure, is_fork: bool) -> Result<Member> {
        const WHAT: &str = "copy the session, which may be at its limit on processes or memory";
        self.has_changed = true;
        let checkpoint = self.checkpoint.take().ok_or("it has no checkpoint").context(WHAT)?;
        let (mut ends, theirs) = Ends::new().context(WHAT)?;
        wire::send_descriptors(checkpoint, &theirs.each_ref().map(AsFd::as_fd)).context(WHAT)?;
        drop(theirs);
        // The keeper follows no process but the cell's own, whatever this says.
        let pid = timeout(WAKE_PATIENCE, read_line(&mut ends.reports)).await.context(WHAT)?.context(WHAT)?;
        let followed =
            cell.keeper.follow(Order::Follow { pid: Some(pid.parse().context(WHAT)?), is_fork }, &[]).await?;
        Ok(Member::new(followed, ends, cell.link.new_seat()))
    }

    /// Gives its checkpoint up, and has it compress the memory that is its own until its next order.
    pub async fn hibernate(&mut self) {
        self.has_changed = true;
        // The pages that they share become its own once the checkpoint is gone.
        if let Some(mut checkpoint) = self.checkpoint.take().and_then(|socket| pollable(socket).ok()) {
            let _ = checkpoint.shutdown().await;
            let _ = timeout(END_PATIENCE, checkpoint.read(&mut [0])).await;
        }
        let _ = rustix::io::write(&self.ends.orders, &order("hibernate", Vec::new()));
    }

    /// Readies its cell and its keeper for a script. `workspace` is `None` if it is a throw-away one.
    pub async fn resume(&self, cell: &Enclosure, workspace: Option<&Path>) -> Result<()> {
        cell.renew_guards(workspace).await?;
        if self.has_company { self.keeper.ask(Order::Resume).await } else { Ok(()) }
    }

    /// Readies the script numbered `number`, and returns the orders that start it. `out` is its folder for artifacts.
    pub fn prepare(
        &mut self,
        (script, number): (&Script, u64),
        out: &str,
        stub: &Arc<Stub>,
        broker: Arc<Broker>,
    ) -> io::Result<Vec<u8>> {
        self.ends.set_stdin(&script.stdin)?;
        self.seat.attach(broker);
        self.has_changed = true;
        let mut orders = Vec::new();
        if self.stub.replace(stub.clone()).is_none_or(|sent| !Arc::ptr_eq(&sent, stub)) {
            orders = order("place", [out, self.seat.token(), &stub.source].map(Marshal::text).into());
        }
        let flags = [may_end_in_value(&script.source), !script.stdin.is_empty(), mentions_tools(&script.source)];
        let number = number.to_string();
        let fields =
            [Marshal::Bytes(&script.source), Marshal::text(&number)].into_iter().chain(flags.map(Marshal::Bool));
        orders.extend(order("run", fields.collect()));
        Ok(orders)
    }

    /// Leaves the calls that a stopped run had queued with that run's closed broker.
    pub fn change_seat(&mut self, cell: &Enclosure) {
        (self.seat, self.stub) = (cell.link.new_seat(), None);
    }

    /// Lets it flush its files, and if it `is_last` in its cell, run its exit handlers and finalisers too.
    pub async fn end(mut self, is_last: bool) {
        self.checkpoint = None;
        let order = order("end", vec![Marshal::Bool(is_last)]);
        let end = async {
            let _ = self.ends.orders.write_all(&order).await;
            self.keeper.ending().await
        };
        if timeout(END_PATIENCE, end).await.is_err() {
            let _ = timeout(KEEPER_PATIENCE, self.keeper.stop()).await;
        }
    }
}

fn order<'a>(name: &'a str, fields: Vec<Marshal<'a>>) -> Vec<u8> {
    Marshal::message(vec![Marshal::text(name), Marshal::Tuple(fields)])
}
