//! The server's side of a cell's keeper.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio_util::task::TaskTracker;
use toolcell_keeper::wire::{self, Ending, Order, Report};

use crate::error::Context;
use crate::rpc::wakeups::pollable;
use crate::{Error, Result};

const READY_PATIENCE: Duration = Duration::from_secs(30);
/// How long the keeper gets to answer, or the kernel to end a killed cell, before the result goes out regardless.
pub const KEEPER_PATIENCE: Duration = Duration::from_secs(10);

/// The socket to a cell's keeper. Closing it ends the cell, and so does the server's death.
/// A session's interpreter has one of its own, which ends only that, and so has a command.
pub struct Keeper {
    socket: Option<UnixStream>,
    /// Set if the server forked it, and so must reap it.
    pub(super) child: Option<rustix::process::Pid>,
    tasks: TaskTracker,
}

impl Keeper {
    pub(super) fn new(socket: OwnedFd, tasks: TaskTracker) -> io::Result<Self> {
        Ok(Keeper { socket: Some(pollable(socket)?), child: None, tasks })
    }

    fn socket(&self) -> &UnixStream {
        self.socket.as_ref().expect("only `drop` takes it")
    }

    pub fn order(&self, order: Order) -> io::Result<()> {
        wire::send(self.socket(), &order, &[])
    }

    /// Gives an order that is answered on a socket of its own, and returns that.
    pub(super) async fn open(&self, order: Order, fds: &[BorrowedFd<'_>]) -> Result<Keeper> {
        const WHAT: &str = "reach the cell's keeper";
        let (ours, theirs) = wire::pair().context(WHAT)?;
        let fds = [&[theirs.as_fd()], fds].concat();
        self.socket().async_io(Interest::WRITABLE, || wire::send(self.socket(), &order, &fds)).await.context(WHAT)?;
        Keeper::new(ours, self.tasks.clone()).context(WHAT)
    }

    /// Gives an order that starts to follow an interpreter. Returns the socket for that one, and its pidfd.
    pub(super) async fn follow(&self, order: Order, fds: &[BorrowedFd<'_>]) -> Result<(Keeper, Option<OwnedFd>)> {
        let keeper = self.open(order, fds).await?;
        let pidfd = keeper.ready().await?.pop();
        Ok((keeper, pidfd))
    }

    /// Gives an order that `Ready` answers.
    pub async fn ask(&self, order: Order) -> Result<()> {
        self.order(order).context("reach the cell's keeper")?;
        self.ready().await.map(drop)
    }

    pub(super) async fn ready(&self) -> Result<Vec<OwnedFd>> {
        self.answer(|report, handles| matches!(report, Report::Ready).then_some(handles)).await
    }

    /// A command's process id and pidfd.
    pub(super) async fn started(&self) -> Result<(i32, Option<OwnedFd>)> {
        self.answer(|report, mut fds| if let Report::Started(pid) = report { Some((pid, fds.pop())) } else { None })
            .await
    }

    async fn answer<T>(&self, expected: impl FnOnce(Report, Vec<OwnedFd>) -> Option<T>) -> Result<T> {
        let heard = tokio::time::timeout(READY_PATIENCE, receive(self.socket())).await;
        match heard.context("hear from the cell's keeper")? {
            Some((Report::Failed(failure), _)) => Err(failure.into()),
            heard => (heard.and_then(|(report, fds)| expected(report, fds)))
                .ok_or_else(|| Error::internal("the cell or its keeper has died")),
        }
    }

    /// Completes when the keeper closes this socket.
    pub(super) async fn gone(&self) {
        while self.report().await.is_some() {}
    }

    /// Whether it has something to say unasked, which can only be of an end.
    pub fn has_news(&self) -> bool {
        let peek = || Ok(rustix::net::recv(self.socket(), &mut [0], rustix::net::RecvFlags::PEEK)?);
        self.socket().try_io(Interest::READABLE, peek).is_ok()
    }

    /// `None` if the keeper itself was killed.
    pub async fn report(&self) -> Option<Report> {
        Some(receive(self.socket()).await?.0)
    }

    /// The account of a session's run, and whether its interpreter is still there.
    pub async fn settle(&self, was_stopped: bool) -> Option<(Ending, bool)> {
        let _ = self.order(Order::Settle { was_stopped });
        loop {
            match self.report().await? {
                Report::Settled(ending) => return Some((ending, true)),
                Report::Ended(ending) => return Some((ending, false)),
                _ => {}
            }
        }
    }

    /// Waits until no process of the cell is left. `None` if the keeper itself was killed.
    pub async fn ending(&self) -> Option<Ending> {
        loop {
            if let Report::Ended(ending) = self.report().await? {
                return Some(ending);
            }
        }
    }

    /// Kills the cell, and waits until it can change nothing more. That may be its ending already.
    pub async fn stop(&self) -> Option<Ending> {
        self.order(Order::Kill).ok()?;
        loop {
            match self.report().await? {
                Report::Ended(ending) => return Some(ending),
                Report::Stopped => return None,
                _ => {}
            }
        }
    }
}

pub fn quarantine_notice(ending: &Ending) -> Option<String> {
    let moved: Vec<_> = ending.quarantined.iter().map(|path| path.display().to_string()).collect();
    let what = "a file that the host would run or trust appeared during the run";
    (!moved.is_empty()).then(|| format!("{what}; it is now {}", moved.join(", ")))
}

async fn receive(socket: &UnixStream) -> Option<(Report, Vec<OwnedFd>)> {
    socket.async_io(Interest::READABLE, || wire::receive(socket)).await.ok()?
}

impl Drop for Keeper {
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
