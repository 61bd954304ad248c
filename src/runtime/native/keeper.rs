//! The server's side of a cell's keeper.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio_util::task::TaskTracker;
use toolcell_keeper::wire::{self, Order, Report};

use crate::error::Context;
use crate::runtime::Keeper;
use crate::sandbox::os::wakeups::pollable;
use crate::util::BoxFuture;
use crate::{Error, Result};

const READY_PATIENCE: Duration = Duration::from_secs(30);

/// The socket to a cell's keeper. Closing it ends the cell, and so does the server's death.
/// A session's interpreter has one of its own, which ends only that, and so has a command.
pub struct KeeperSocket {
    socket: Option<UnixStream>,
    /// Set if the server forked it, and so must reap it.
    pub(super) child: Option<rustix::process::Pid>,
    /// The pidfd of the interpreter or command that it follows.
    pub(super) process: Option<OwnedFd>,
    tasks: TaskTracker,
}

impl KeeperSocket {
    pub(super) fn new(socket: OwnedFd, tasks: TaskTracker) -> io::Result<Self> {
        Ok(KeeperSocket { socket: Some(pollable(socket)?), child: None, process: None, tasks })
    }

    fn socket(&self) -> &UnixStream {
        self.socket.as_ref().expect("only `drop` takes it")
    }

    /// Gives an order that is answered on a socket of its own, and returns that.
    pub(super) async fn open(&self, order: Order, fds: &[BorrowedFd<'_>]) -> Result<Self> {
        const WHAT: &str = "reach the cell's keeper";
        let (ours, theirs) = wire::pair().context(WHAT)?;
        let fds = [&[theirs.as_fd()], fds].concat();
        self.socket().async_io(Interest::WRITABLE, || wire::send(self.socket(), &order, &fds)).await.context(WHAT)?;
        Self::new(ours, self.tasks.clone()).context(WHAT)
    }

    /// Gives an order that starts to follow an interpreter. Returns the socket for that one.
    pub(super) async fn follow(&self, order: Order, fds: &[BorrowedFd<'_>]) -> Result<Self> {
        let mut keeper = self.open(order, fds).await?;
        keeper.process = keeper.ready().await?.pop();
        Ok(keeper)
    }

    /// Gives an order that `Ready` answers.
    pub async fn ask(&self, order: Order) -> Result<()> {
        self.order(order).context("reach the cell's keeper")?;
        self.ready().await.map(drop)
    }

    pub(super) async fn ready(&self) -> Result<Vec<OwnedFd>> {
        self.answer(|report, handles| matches!(report, Report::Ready).then_some(handles)).await
    }

    /// A command's process id.
    pub(super) async fn started(&mut self) -> Result<i32> {
        let started =
            |report, mut fds: Vec<_>| if let Report::Started(pid) = report { Some((pid, fds.pop())) } else { None };
        let pid;
        (pid, self.process) = self.answer(started).await?;
        Ok(pid)
    }

    async fn answer<T>(&self, expected: impl FnOnce(Report, Vec<OwnedFd>) -> Option<T>) -> Result<T> {
        let heard = tokio::time::timeout(READY_PATIENCE, receive(self.socket())).await;
        match heard.context("hear from the cell's keeper")? {
            Some((Report::Failed(failure), _)) => Err(failure.into()),
            heard => (heard.and_then(|(report, fds)| expected(report, fds)))
                .ok_or_else(|| Error::internal("the cell or its keeper has died")),
        }
    }
}

impl Keeper for KeeperSocket {
    fn order(&self, order: Order) -> io::Result<()> {
        wire::send(self.socket(), &order, &[])
    }

    fn report(&self) -> BoxFuture<'_, Option<Report>> {
        Box::pin(async { Some(receive(self.socket()).await?.0) })
    }

    fn has_news(&self) -> bool {
        let peek = || Ok(rustix::net::recv(self.socket(), &mut [0], rustix::net::RecvFlags::PEEK)?);
        self.socket().try_io(Interest::READABLE, peek).is_ok()
    }

    fn resume(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.ask(Order::Resume))
    }

    fn offer_to_oom_killer(&self, is_offered: bool) {
        let adjust = |pidfd: &OwnedFd| {
            let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
            let pid: u32 = facts.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())?;
            let score =
                if is_offered { "1000".into() } else { std::fs::read_to_string("/proc/self/oom_score_adj").ok()? };
            std::fs::write(format!("/proc/{pid}/oom_score_adj"), score).ok()
        };
        self.process.as_ref().and_then(adjust);
    }
}

async fn receive(socket: &UnixStream) -> Option<(Report, Vec<OwnedFd>)> {
    socket.async_io(Interest::READABLE, || wire::receive(socket)).await.ok()?
}

impl Drop for KeeperSocket {
    fn drop(&mut self) {
        let (Some(socket), Ok(runtime)) = (self.socket.take(), tokio::runtime::Handle::try_current()) else { return };
        let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Write);
        let child = self.child;
        let see_it_out = async move {
            while receive(&socket).await.is_some() {}
            if let Some(child) = child {
                let _ = tokio::task::spawn_blocking(move || {
                    rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())
                })
                .await;
            }
        };
        self.tasks.spawn_on(see_it_out, &runtime);
    }
}
