//! A session's interpreter in a cell on this machine.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use toolcell_keeper::wire::{self, Order};

use super::ends::Ends;
use super::keeper::KeeperSocket;
use super::{Enclosure, Waiting};
use crate::Result;
use crate::error::Context;
use crate::runtime::member::{END_PATIENCE, WAKE_PATIENCE, WAKING};
use crate::runtime::orders::{become_session, for_session, read_line};
use crate::runtime::{Cell, Channels, Keeper, Member, Runner};
use crate::sandbox::os::wakeups::pollable;
use crate::util::BoxFuture;

pub struct Followed {
    keeper: KeeperSocket,
    ends: Ends,
    checkpoint: Option<OwnedFd>,
    cell: Arc<Enclosure>,
}

impl Followed {
    /// Takes over a cell that was offered a session.
    pub async fn first(Waiting { mut enclosure, ends, seat, .. }: Waiting) -> Result<(Arc<dyn Cell>, Member)> {
        enclosure.open_transport().context("listen for tool calls")?;
        let keeper = enclosure.keeper.follow(Order::Follow { pid: None, is_fork: false }, &[]).await?;
        let cell = Arc::new(enclosure);
        Ok((cell.clone(), Member::new(Box::new(Followed { keeper, ends, checkpoint: None, cell }), seat)))
    }

    pub async fn spawn(cell: Arc<Enclosure>) -> Result<Member> {
        const WHAT: &str = "start a new interpreter";
        let (mut ends, theirs) = Ends::new().context(WHAT)?;
        let keeper = cell.keeper.follow(Order::Spawn, &theirs.each_ref().map(AsFd::as_fd)).await?;
        drop(theirs);
        let seat = cell.premises.link.new_seat();
        let orders = [cell.factory.setup_message(&cell, seat.token(), false), become_session()].concat();
        let start = async {
            ends.orders.write_all(&orders).await?;
            read_line(&mut ends.reports).await?;
            read_line(&mut ends.reports).await
        };
        timeout(WAKE_PATIENCE, start).await.context(WHAT)?.context(WHAT)?;
        Ok(Member::new(Box::new(Followed { keeper, ends, checkpoint: None, cell }), seat))
    }
}

impl Runner for Followed {
    fn keeper(&self) -> &dyn Keeper {
        &self.keeper
    }

    fn channels(&mut self) -> Channels<'_> {
        self.ends.channels(&self.keeper)
    }

    fn set_stdin(&mut self, content: &[u8]) -> io::Result<()> {
        self.ends.set_stdin(content)
    }

    fn take_checkpoint(&mut self) {
        let take = |control| {
            let (ours, theirs) = wire::pair()?;
            // It has read all earlier orders, so there is room for this one.
            rustix::io::write(control, &for_session("checkpoint", Vec::new()))?;
            wire::send_descriptors(control, &[theirs.as_fd()]).map(|()| ours)
        };
        self.checkpoint = take(self.ends.orders.as_fd()).ok();
    }

    fn has_checkpoint(&self) -> bool {
        self.checkpoint.is_some()
    }

    fn wake_checkpoint(&mut self, is_fork: bool) -> BoxFuture<'_, Result<Box<dyn Runner>>> {
        Box::pin(async move {
            let checkpoint = self.checkpoint.take().ok_or("it has no checkpoint").context(WAKING)?;
            let (mut ends, theirs) = Ends::new().context(WAKING)?;
            wire::send_descriptors(checkpoint, &theirs.each_ref().map(AsFd::as_fd)).context(WAKING)?;
            drop(theirs);
            // The keeper follows no process but the cell's own, whatever this says.
            let pid = timeout(WAKE_PATIENCE, read_line(&mut ends.reports)).await.context(WAKING)?.context(WAKING)?;
            let (order, cell) = (Order::Follow { pid: Some(pid.parse().context(WAKING)?), is_fork }, self.cell.clone());
            let keeper = cell.keeper.follow(order, &[]).await?;
            Ok(Box::new(Followed { keeper, ends, checkpoint: None, cell }) as Box<dyn Runner>)
        })
    }

    fn hibernate(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            // The pages that they share become its own once the checkpoint is gone.
            if let Some(mut checkpoint) = self.checkpoint.take().and_then(|socket| pollable(socket).ok()) {
                let _ = checkpoint.shutdown().await;
                let _ = timeout(END_PATIENCE, checkpoint.read(&mut [0])).await;
            }
            let _ = rustix::io::write(&self.ends.orders, &for_session("hibernate", Vec::new()));
        })
    }
}
