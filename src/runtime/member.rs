//! The server's side of one of a session's interpreters, and of its checkpoint.
//!
//! A checkpoint is a sleeping copy of the interpreter. Waking one makes a fork if the interpreter is
//! still there, and restores it if not.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::marshal::Marshal;
use super::orders::for_session;
use super::source::{may_end_in_value, mentions_tools};
use super::{Cell, Channels, KEEPER_PATIENCE, Runner, Script};
use crate::Result;
use crate::broker::Broker;
use crate::rpc::Seat;
use crate::stub::Stub;

pub(super) const WAKE_PATIENCE: Duration = Duration::from_secs(30);
pub(super) const WAKING: &str = "copy the session, which may be at its limit on processes or memory";
/// How long exit handlers and finalisers may take.
pub(super) const END_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it ends the interpreter and its checkpoint.
pub struct Member {
    pub runner: Box<dyn Runner>,
    /// Whether its last run left threads or processes, which may change its variables at any time.
    pub has_company: bool,
    /// Whether a script has run since the last checkpoint was taken.
    pub has_changed: bool,
    /// The most that it has reported.
    pub peak_memory_kb: u64,
    seat: Arc<Seat>,
    /// The stub that it was sent last, with its seat's token.
    stub: Option<Arc<Stub>>,
}

impl Member {
    pub(super) fn new(runner: Box<dyn Runner>, seat: Arc<Seat>) -> Self {
        Member { runner, has_company: false, has_changed: true, peak_memory_kb: 0, seat, stub: None }
    }

    pub fn take_checkpoint(&mut self) {
        self.runner.take_checkpoint();
        self.has_changed = false;
    }

    pub async fn wake_checkpoint(&mut self, cell: &dyn Cell, is_fork: bool) -> Result<Member> {
        self.has_changed = true;
        Ok(Member::new(self.runner.wake_checkpoint(is_fork).await?, cell.premises().link.new_seat()))
    }

    pub async fn hibernate(&mut self) {
        self.has_changed = true;
        self.runner.hibernate().await;
    }

    /// Readies its cell and its keeper for a script. `workspace` is `None` if it is a throw-away one.
    pub async fn resume(&self, cell: &dyn Cell, workspace: Option<&Path>) -> Result<()> {
        cell.renew_guards(workspace).await?;
        if self.has_company { self.runner.keeper().resume().await } else { Ok(()) }
    }

    /// Readies the script numbered `number`, and returns the orders that start it. `out` is its folder for artifacts.
    pub fn prepare(
        &mut self,
        (script, number): (&Script, u64),
        out: &str,
        stub: &Arc<Stub>,
        broker: Arc<Broker>,
    ) -> io::Result<Vec<u8>> {
        self.runner.set_stdin(&script.stdin)?;
        self.seat.attach(broker);
        self.has_changed = true;
        let mut orders = Vec::new();
        if self.stub.replace(stub.clone()).is_none_or(|sent| !Arc::ptr_eq(&sent, stub)) {
            orders = for_session("place", [out, self.seat.token(), &stub.source].map(Marshal::text).into());
        }
        let flags = [may_end_in_value(&script.source), !script.stdin.is_empty(), mentions_tools(&script.source)];
        let number = number.to_string();
        let fields =
            [Marshal::Bytes(&script.source), Marshal::text(&number)].into_iter().chain(flags.map(Marshal::Bool));
        orders.extend(for_session("run", fields.collect()));
        Ok(orders)
    }

    /// Leaves the calls that a stopped run had queued with that run's closed broker.
    pub fn change_seat(&mut self, cell: &dyn Cell) {
        (self.seat, self.stub) = (cell.premises().link.new_seat(), None);
    }

    /// Lets it flush its files, and if it `is_last` in its cell, run its exit handlers and finalisers too.
    pub async fn end(mut self, is_last: bool) {
        let Channels { keeper, orders, .. } = self.runner.channels();
        let end = async {
            let _ = orders.write_all(&for_session("end", vec![Marshal::Bool(is_last)])).await;
            keeper.ending().await
        };
        if timeout(END_PATIENCE, end).await.is_err() {
            let _ = timeout(KEEPER_PATIENCE, keeper.stop()).await;
        }
    }
}
